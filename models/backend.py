"""A back end runs a network: for training, for scoring, and to decode an answer token by token.

`Backend` itself is the reference, which simply calls the network. Each fast path is a subclass that computes the same
results faster.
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
    """A batch that can be sliced by example."""

    def rows(self, which: slice) -> Self: ...


class Differentiated(NamedTuple):
    """The result of one forward and backward pass."""

    loss: Tensor
    gradients: list[Tensor]
    run: Run
    """The run as it was executed. It is shorter than requested if the objective ended the loop early."""


Differentiate = Callable[[Examples, Run, Targets, Carry | None], Differentiated]
"""Computes a batch's loss and gradients. The next call may overwrite the gradient tensors."""

Decode = Callable[[int], Tensor]
"""Decodes an answer: called with 0, 1, 2, ..., it returns the logits [examples, outputs] of that token.

Between calls, the caller writes the token that it chose into the batch.
"""

Record = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a function's tensor operations, and returns their replay. Recording may call the function several times."""


class Backend:
    """The reference back end, and the base class of the fast paths."""

    name = "reference"

    def __init__(self, network: nn.Module, precision: torch.dtype = torch.float32) -> None:
        self.network = network
        self.precision = precision
        """The dtype of the matrix products in training. Scoring is always in float32."""
        self.device = next(network.parameters()).device
        self.segment = 0
        """The `Run.segment` of every scoring run."""
        self.micro_batch: int | None = None
        """The most examples whose activations are in memory at once."""
        self.notice = ""
        """Why training is slower than it could be, if a user can change that."""
        self.recorder: Callable[[], Record] | None = None
        """A factory of recorders, such as `CudaGraphs`. If it is set, training steps are recorded and replayed."""
        self.capture_failed = False
        self.with_a_loss: list[Any] = [module for module in network.modules() if hasattr(module, "extra_loss")]
        """The user's modules whose `extra_loss` adds a term to the training loss after each forward pass."""
        self._with_metrics: list[Any] = [each for each in network.modules() if callable(getattr(each, "metrics", None))]
        self.metrics: dict[str, Tensor] = {}
        """The metrics that a user's modules reported in the last training pass.

        The tensors are updated in place, so a replayed step sets them too.
        """

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    def set_up_as(self, other: "Backend") -> Self:
        """Copies another back end's segment length and micro-batch limit."""
        self.segment = other.segment
        self.micro_batch = other.micro_batch
        return self

    def scoring_run(self, unrolls: int, every_unroll: bool = False) -> Run:
        return Run.of(unrolls, every_unroll)._replace(segment=self.segment)

    def differentiator(self, parameters: list[Tensor]) -> Differentiate:
        """A function that computes the loss and the gradients of `parameters`.

        `parameters` must be all that require a gradient. Ask for a new function when that set changes.
        """
        return partial(self._loss_and_gradients, parameters)

    @torch.no_grad()
    def logits(
        self, inputs: Examples, unrolls: int, every_unroll: bool = False, needed_answers: Tensor | None = None
    ) -> Tensor:
        """The network's outputs: [1 or unrolls, examples, answers, outputs].

        `needed_answers` [examples] says how many leading answers each example needs. A fast path may return zeros for
        the later ones.
        """
        with self.products():
            return outputs_of(self.network, inputs, self.scoring_run(unrolls, every_unroll))

    def products(self) -> AbstractContextManager[Any]:
        """The context manager under which the network runs. A subclass uses it to reroute the matrix products."""
        return nullcontext()

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """A function that returns the logits of one answer at a time.

        It reruns the whole network for each answer, unless a user's network has a `decoding` method. That method is
        given each token only once.
        """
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
        """Accumulates the loss and the gradients over the micro-batches of a batch."""
        objective = targets.objective()
        examples = len(inputs.tokens)
        size = min(self._micro_batch_size(inputs, run, targets, carry), self.micro_batch or examples)
        losses = []
        total: list[Tensor] = []
        readouts = 0
        for metric in self.metrics.values():
            metric.zero_()
        for start in range(0, examples, size):
            rows = slice(start, start + size)
            micro_batch = inputs.rows(rows)
            micro_objective = objective.part(examples_in(rows))
            micro_carry = carry and carry.rows(rows)
            loss, readouts_used = self._loss(micro_batch, run, targets, micro_objective, micro_carry)
            loss = self._with_extra_losses(loss, share=len(micro_batch.tokens) / examples)
            losses.append(loss.detach())
            readouts = max(readouts, readouts_used)
            gradients = gradients_of(loss, parameters)
            if total:
                torch._foreach_add_(total, gradients)
            else:
                total = gradients
        return Differentiated(torch.stack(losses).sum(), total, run.with_only(readouts))

    def _micro_batch_size(self, inputs: Inputs, run: Run, targets: Targets, carry: Carry | None) -> int:
        """How many examples this back end prefers to compute at once."""
        return len(inputs.tokens)

    def _loss(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> tuple[Tensor, int]:
        """The loss of one micro-batch, and the number of readouts that contributed to it."""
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
        """The network's split readout, if it has one and the batch has too many logits to compute at once."""
        split = self.network.split_readout() if is_a_loop(self.network) else None
        answers = readouts * len(inputs.tokens) * inputs.answers
        return split if split and answers * split.head.out_features > logits_at_once(self.device) else None

    def _head(self, split: SplitReadout, features: Tensor) -> Tensor:
        with self._autocast():
            return split.head(features)

    def _with_extra_losses(self, loss: Tensor, share: float) -> Tensor:
        """Adds the extra losses of a user's modules to `loss`, and accumulates their metrics.

        `share` is the micro-batch's fraction of the batch.
        """
        for module in self.with_a_loss:
            extra = module.extra_loss()
            loss = loss + share * extra
            self._add_metric("extra_loss", extra, share)
        reports = [module.metrics() for module in self._with_metrics]
        for report in reports:
            for name, value in report.items():
                reporting_modules = sum(name in other for other in reports)
                self._add_metric(name, value, share / reporting_modules)
        return loss

    @torch.no_grad()
    def _add_metric(self, name: str, value: Tensor | float, weight: float) -> None:
        if name not in self.metrics:
            self.metrics[name] = torch.zeros((), device=self.device)
        self.metrics[name] += weight * (value.float().mean() if isinstance(value, Tensor) else value)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.precision == torch.float32:
            return self.products()
        # With the cache, all unrolls would share one cast of a weight, and sum its gradients in that precision.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)


def gradients_of(loss: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """The dense gradient of `loss` for each parameter, with zeros for a parameter that the loss does not depend on.

    It calls `backward`, because `torch.autograd.grad` skips some of the hooks that a user can set.
    """
    if loss.requires_grad:  # false if all trainable parameters are used only before the untrained unrolls
        loss.backward(inputs=parameters)
    gradients = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients.append(gradient.to_dense().contiguous())  # the fused optimizer ignores strides
        parameter.grad = None
    return gradients


def new_positions(inputs: Inputs, answer: int) -> range:
    """The positions that decoding first sees at this answer: the whole prompt for answer 0, and then one each."""
    end = inputs.tokens.shape[1] - inputs.answers + answer + 1
    return range(0 if answer == 0 else end - 1, end)
