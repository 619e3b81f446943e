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


class _Given(NamedTuple):
    """What stays the same through all unrolls."""

    x: Tensor  # [examples, positions, width]: the stem's output
    calls: list[Call]  # one for each layer of the source
    answers: int


class Readout(nn.Module):
    """The source's last norm and its head. A halting loop's gate is one more output."""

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
        logits = self.ends.logits(x)
        if self.gate is None:
            return logits
        return torch.cat([logits, self.gate(F.layer_norm(x, x.shape[-1:])).type_as(logits)], dim=-1)


class PretrainedLoop(Looped):
    """A state's positions are the tokenizer's start tokens, if it has any, and then those of the input."""

    start_tokens: Tensor

    def __init__(
        self, source: Source, settings: PretrainedSettings, most_unrolls: int, gate_bias: float | None = None
    ) -> None:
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
            nn.init.eye_(self.injection.weight)  # it starts by passing the state on
        self.coda = copies(self.window.coda)
        self.readout = Readout(source.copy_of(source.ends), source.width, source.rows, gate_bias)

    def begin(self, inputs: Inputs) -> State:
        """The embeddings and the stem."""
        return self._begin(self.with_start_tokens(inputs.tokens), inputs.answers)

    def step(self, state: State, unroll: int) -> State:
        x = state.x
        if self.injection is not None:
            x = self.injection(torch.cat([x, state.input.x], dim=-1)).type_as(x)
        x = _through(self.layers_of(unroll), self.window.looped, state.input.calls, x)
        if self.settings.update == "damped":
            x = state.x + self.settings.step_size * (x - state.x)
        return state._replace(x=x)

    def read(self, state: State) -> Tensor:
        """The coda and the head. Logits [examples, answers, outputs]."""
        return self.readout(self.before_the_head(state))

    def before_the_head(self, state: State) -> Tensor:
        return _through(self.coda, self.window.coda, state.input.calls, state.x)[:, -state.input.answers :]

    def split_readout(self) -> SplitReadout | None:
        return SplitReadout(self.before_the_head, self.readout) if is_as_defined(self, PretrainedLoop, "read") else None

    def layers_of(self, unroll: int) -> list[nn.Module]:
        """Past the trained count, an untied loop's last layers serve again."""
        depth = len(self.window.looped)
        first = min(depth * unroll, len(self.looped) - depth)
        return list(self.looped)[first : first + depth]

    def with_start_tokens(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.start_tokens.expand(len(tokens), -1), tokens], dim=1)

    def decoding(self, unrolls: int) -> Callable[[Tensor], Tensor]:
        """A function from further tokens, [examples, new positions], to the outputs of the last of them."""
        caches = Caches.of(self.readout.ends, self.window, unrolls)
        so_far: list[Tensor] = []

        @torch.no_grad()
        def advance(tokens: Tensor) -> Tensor:
            so_far.append(tokens.clone() if so_far else self.with_start_tokens(tokens))
            if caches is None:
                state = self._begin(torch.cat(so_far, dim=1), answers=1)
            else:
                state = self._begin(so_far[-1], answers=1, cache=caches.outside_the_loop)
            given = state.input
            for unroll in range(unrolls):
                calls = caches.calls_in(unroll, given.calls) if caches else given.calls
                state = self.step(State(state.x, input=given._replace(calls=calls)), unroll)
            return self.read(State(state.x, input=given))[:, 0]

        return advance

    def _begin(self, tokens: Tensor, answers: int, cache: Any = None) -> State:
        x, calls = self.readout.ends.embed(tokens, cache)
        x = _through(self.stem, self.window.stem, calls, x)
        return State(x, input=_Given(x, calls, answers))


def _through(layers: Iterable[nn.Module], numbers: range, calls: list[Call], x: Tensor) -> Tensor:
    """`numbers` are the places that these layers have in the source."""
    for layer, number in zip(layers, numbers, strict=True):
        x = calls[number].apply(layer, x)
    return x
