"""A back end runs a network: for training, for scoring, and to write an answer token by token.

This one calls the network as it is defined. Each fast path is a subclass that gives the same results sooner.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.carry import Carry
from models.loop import Run
from models.looped import SplitReadout, is_a_loop, outputs_of
from models.loss import Objective, Targets, examples_in, logits_at_once, loss_in_blocks


class Examples(Inputs, Protocol):
    def rows(self, which: slice) -> Self: ...


class Differentiated(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    run: Run
    """As far as it went: an objective may be settled early."""


Differentiate = Callable[[Examples, Run, Targets, Carry | None], Differentiated]
"""The next call may overwrite the gradients."""

Decode = Callable[[int], Tensor]
"""Called with 0, 1, 2, ..., it gives the logits of that answer, [examples, outputs].

Between calls, the caller writes the token that it chose into the batch.
"""

Record = Callable[[Callable[[], None]], Callable[[], None]]
"""Takes a function, and gives one that repeats its tensor operations. It may call the function several times."""


class Backend:
    name = "reference"

    def __init__(self, network: nn.Module, precision: torch.dtype = torch.float32) -> None:
        self.network = network
        self.precision = precision
        """That of training's matrix products. Scoring is in float32."""
        self.device = next(network.parameters()).device
        self.segment = 0
        """In scoring, the `segment` of every run."""
        self.micro_batch: int | None = None
        """The most examples whose activations are in memory at once."""
        self.notice = ""
        """Why training is slower than it could be, if a user can change that."""
        self.recorder: Callable[[], Record] | None = None
        """If it is set, training steps are recorded and replayed."""
        self.capture_failed = False
        self.with_a_loss: list[Any] = [module for module in network.modules() if hasattr(module, "extra_loss")]
        """A user's modules that add a term to the training loss, from their last forward pass."""
        self._with_metrics: list[Any] = [each for each in network.modules() if callable(getattr(each, "metrics", None))]
        self.metrics: dict[str, Tensor] = {}
        """What a user's modules said of the last training pass. The tensors stay, so a replayed step sets them too."""

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    def set_up_as(self, other: "Backend") -> Self:
        self.segment = other.segment
        self.micro_batch = other.micro_batch
        return self

    def scoring_run(self, unrolls: int, every_unroll: bool = False) -> Run:
        return Run.of(unrolls, every_unroll)._replace(segment=self.segment)

    def differentiator(self, parameters: list[Tensor]) -> Differentiate:
        """`parameters` are all that require a gradient. Ask again when those change."""
        return partial(self._loss_and_gradients, parameters)

    @torch.no_grad()
    def logits(
        self, inputs: Examples, unrolls: int, every_unroll: bool = False, needed_answers: Tensor | None = None
    ) -> Tensor:
        """The network's outputs: [1 or unrolls, examples, answers, outputs].

        `needed_answers` says how many of its first answers each example needs. The others may then get zeros.
        """
        with self.products():
            return outputs_of(self.network, inputs, self.scoring_run(unrolls, every_unroll))

    def products(self) -> AbstractContextManager[Any]:
        """A context in which the network's matrix products are computed."""
        return nullcontext()

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """A user's network may have a `decoding` method, which is given each token only once."""
        network: Any = self.network
        if not hasattr(network, "decoding"):
            return lambda answer: self.logits(inputs, unrolls)[0, :, answer]
        advance = network.decoding(unrolls)

        def decode(answer: int) -> Tensor:
            new = new_positions(inputs, answer)
            with self.products():
                return advance(inputs.tokens[:, new.start : new.stop])

        return decode

    def _loss_and_gradients(
        self, parameters: list[Tensor], inputs: Examples, run: Run, targets: Targets, carry: Carry | None = None
    ) -> Differentiated:
        objective = targets.objective()
        examples = len(inputs.tokens)
        size = min(self._piece_size(inputs, run, targets, carry), self.micro_batch or examples)
        losses = []
        total: list[Tensor] = []
        readouts = 0
        for metric in self.metrics.values():
            metric.zero_()
        for start in range(0, examples, size):
            rows = slice(start, start + size)
            piece = inputs.rows(rows)
            loss, read = self._loss(piece, run, targets, objective.part(examples_in(rows)), carry and carry.rows(rows))
            loss = self._with_extra_losses(loss, share=len(piece.tokens) / examples)
            losses.append(loss.detach())
            readouts = max(readouts, read)
            gradients = gradients_of(loss, parameters)
            if total:
                torch._foreach_add_(total, gradients)
            else:
                total = gradients
        return Differentiated(torch.stack(losses).sum(), total, run.with_only(readouts))

    def _piece_size(self, inputs: Inputs, run: Run, targets: Targets, carry: Carry | None) -> int:
        """How many examples are best computed together."""
        return len(inputs.tokens)

    def _loss(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> tuple[Tensor, int]:
        """The loss of one piece of a batch, and how many readouts bore on it."""
        last_outputs = carry.last_outputs if carry else None
        needs_whole_outputs = objective.may_end_early or last_outputs is not None
        if not needs_whole_outputs and (split := self._split_if_too_large(inputs, run.readouts)):
            with self._autocast():
                features = outputs_of(self.network, inputs, run, carry, split.features)
            loss = loss_in_blocks(objective, partial(self._head, split), split.head.out_features, features)
            return loss, run.readouts
        with self._autocast():
            outputs = objective.needed(self._training_outputs(inputs, run, targets, objective, carry))
        if last_outputs is not None:
            last_outputs.copy_(outputs[-1].detach())
        return objective(outputs), len(outputs)

    def _training_outputs(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> Tensor:
        return outputs_of(self.network, inputs, run, carry, is_settled_by=objective.is_settled_by)

    def _split_if_too_large(self, inputs: Inputs, readouts: int) -> SplitReadout | None:
        """The two halves of the network's readout, if it has such, and all its logits would not fit at once."""
        split = self.network.split_readout() if is_a_loop(self.network) else None
        answers = readouts * len(inputs.tokens) * inputs.answers
        return split if split and answers * split.head.out_features > logits_at_once(self.device) else None

    def _head(self, split: SplitReadout, features: Tensor) -> Tensor:
        with self._autocast():
            return split.head(features)

    def _with_extra_losses(self, loss: Tensor, share: float) -> Tensor:
        """Also notes the modules' metrics. `share` is the piece's of the batch."""
        for module in self.with_a_loss:
            extra = module.extra_loss()
            loss = loss + share * extra
            self._note("extra_loss", extra, share)
        reports = [module.metrics() for module in self._with_metrics]
        for name, value in (item for report in reports for item in report.items()):
            self._note(name, value, share / sum(name in report for report in reports))
        return loss

    @torch.no_grad()
    def _note(self, name: str, value: Tensor | float, weight: float) -> None:
        if name not in self.metrics:
            self.metrics[name] = torch.zeros((), device=self.device)
        self.metrics[name] += weight * (value.float().mean() if isinstance(value, Tensor) else value)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.precision == torch.float32:
            return self.products()
        # With the cache, all unrolls would share one cast of a weight, and sum its gradients in that precision.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)


def gradients_of(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """By `backward`, as `torch.autograd.grad` passes over some of the hooks that a user can set."""
    if loss.requires_grad:  # else all that trains lies before the unrolls that get no gradient
        loss.backward(inputs=parameters)
    gradients = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients.append(gradient.to_dense().contiguous())  # the fused optimizer ignores strides
        parameter.grad = None
    return gradients


def new_positions(inputs: Inputs, answer: int) -> range:
    """The positions that decoding sees for the first time on its way to this answer."""
    end = inputs.tokens.shape[1] - inputs.answers + answer + 1
    return range(0 if answer == 0 else end - 1, end)
