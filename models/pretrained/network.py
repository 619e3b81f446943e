"""A pretrained model whose middle layers loop."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.base import Inputs
from models.layers import start_at_zero
from models.looped import Looped, SplitReadout, State, is_as_defined
from models.pretrained.caches import Caches
from models.pretrained.ends import Call, Ends
from models.pretrained.settings import PretrainedSettings
from models.pretrained.source import Source


class _LoopInput(NamedTuple):
    """What every unroll gets beside the state, and which does not change between unrolls."""

    x: Tensor  # [examples, positions, width]: the stem's output
    calls: list[Call]  # one for each layer of the source
    answers: int


class Readout(nn.Module):
    """The source's final norm and its head. A halting loop's gate is one more output."""

    def __init__(self, ends: Ends, width: int, rows: int, gate_bias: float | None) -> None:
        super().__init__()
        self.ends = ends
        self.in_features = width
        self.out_features = rows
        self.gate = None
        if gate_bias is not None:
            self.out_features += 1
            self.gate = nn.Linear(width, 1)
            start_at_zero(self.gate)
            nn.init.constant_(self.gate.bias, gate_bias)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.ends.logits(x)  # [..., width] to [..., rows]
        if self.gate is None:
            return logits
        return torch.cat([logits, self.gate(F.layer_norm(x, x.shape[-1:])).type_as(logits)], dim=-1)


class PretrainedLoop(Looped):
    """A pretrained model as a stem that runs once, layers that loop, and a coda that runs once.

    A state is [examples, positions, width]. Its positions are the tokenizer's start tokens, if it has any, and then
    those of the input.
    """

    start_tokens: Tensor

    def __init__(
        self, source: Source, settings: PretrainedSettings, most_unrolls: int, gate_bias: float | None = None
    ) -> None:
        """Copies the source's layers into the stem, the loop and the coda.

        An untied loop gets `most_unrolls` copies of its layers. `gate_bias` is the initial bias of the halting gate,
        or None for a loop without one.
        """
        super().__init__()
        self.settings = settings
        self.window = settings.window(len(source.layers))
        self.register_buffer("start_tokens", torch.tensor([source.start_tokens], dtype=torch.int64), persistent=False)

        def copies(numbers: Iterable[int]) -> nn.ModuleList:
            return nn.ModuleList(source.copy_of(source.layers[number]) for number in numbers)

        self.stem = copies(self.window.stem)
        self.looped = copies([*self.window.looped] * (1 if settings.tied else most_unrolls))
        self.injection = None
        if settings.input_injection:
            self.injection = nn.Linear(2 * source.width, source.width, bias=False)
            nn.init.eye_(self.injection.weight)  # at first it passes the state on, and ignores the input
        self.coda = copies(self.window.coda)
        self.readout = Readout(source.copy_of(source.ends), source.width, source.rows, gate_bias)

    def begin(self, inputs: Inputs) -> State:
        """Runs the embeddings and the stem."""
        return self._begin(self.with_start_tokens(inputs.tokens), inputs.answers)

    def step(self, state: State, unroll: int) -> State:
        x = state.x
        if self.injection is not None:
            x = self.injection(torch.cat([x, state.input.x], dim=-1)).type_as(x)
        x = _run_layers(self.layers_of(unroll), self.window.looped, state.input.calls, x)
        if self.settings.update == "damped":
            x = state.x + self.settings.step_size * (x - state.x)
        return state._replace(x=x)

    def read(self, state: State) -> Tensor:
        """Runs the coda and the head, and returns logits [examples, answers, outputs]."""
        return self.readout(self.before_the_head(state))

    def before_the_head(self, state: State) -> Tensor:
        """The coda's output at the answer positions, [examples, answers, width]."""
        return _run_layers(self.coda, self.window.coda, state.input.calls, state.x)[:, -state.input.answers :]

    def split_readout(self) -> SplitReadout | None:
        return SplitReadout(self.before_the_head, self.readout) if is_as_defined(self, PretrainedLoop, "read") else None

    def layers_of(self, unroll: int) -> list[nn.Module]:
        """The layers that this unroll runs. Past its trained count, an untied loop repeats its last unroll's."""
        depth = len(self.window.looped)
        first = min(depth * unroll, len(self.looped) - depth)
        return list(self.looped)[first : first + depth]

    def with_start_tokens(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.start_tokens.expand(len(tokens), -1), tokens], dim=1)

    def decoding(self, unrolls: int) -> Callable[[Tensor], Tensor]:
        """A function for generating token by token, which remembers the tokens that it has been given.

        The function takes the next tokens, [examples, new positions], and returns the outputs at the last position,
        [examples, outputs].
        """
        caches = Caches.of(self.readout.ends, self.window, unrolls)
        so_far: list[Tensor] = []

        @torch.no_grad()
        def advance(tokens: Tensor) -> Tensor:
            so_far.append(tokens.clone() if so_far else self.with_start_tokens(tokens))
            if caches is None:
                state = self._begin(torch.cat(so_far, dim=1), answers=1)
            else:
                state = self._begin(so_far[-1], answers=1, cache=caches.outside_the_loop)
            loop_input = state.input
            for unroll in range(unrolls):
                calls = caches.calls_in(unroll, loop_input.calls) if caches else loop_input.calls
                state = self.step(State(state.x, input=loop_input._replace(calls=calls)), unroll)
            return self.read(State(state.x, input=loop_input))[:, 0]

        return advance

    def _begin(self, tokens: Tensor, answers: int, cache: Any = None) -> State:
        x, calls = self.readout.ends.embed(tokens, cache)
        x = _run_layers(self.stem, self.window.stem, calls, x)
        return State(x, input=_LoopInput(x, calls, answers))


def _run_layers(layers: Iterable[nn.Module], numbers: range, calls: list[Call], x: Tensor) -> Tensor:
    """Applies the layers to x, [examples, positions, width]. `numbers` are their indices in the source."""
    for layer, number in zip(layers, numbers, strict=True):
        x = calls[number].apply(layer, x)
    return x
