"""A back end runs a network: for training, for scoring, and to write an answer token by token.

This one calls the network as it is defined. Each fast path is a subclass that gives the same results sooner.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.carry import carry_of
from models.encoder_decoder import EncoderDecoder
from models.halting import HaltingLoss
from models.loop import Run
from models.loss import Targets, logits_at_once, loss_in_blocks, weighted_loss
from models.transformer import Transformer, ends_in_a_plain_head, is_its_seams, resumed


class Examples(Inputs, Protocol):
    def rows(self, which: slice) -> Self: ...


class Differentiated(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    run: Run
    """As far as it went: a halting loop may end early."""


Differentiate = Callable[[Examples, Run, Targets | HaltingLoss], Differentiated]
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
        self.forward = forward_of(network)
        self.precision = precision
        """That of training's matrix products. Scoring is in float32."""
        self.device = next(network.parameters()).device
        self.notice = ""
        """Why training is slower than it could be, if a user can change that."""
        self.recorder: Callable[[], Record] | None = None
        """If it is set, training steps are recorded and replayed."""
        self.capture_failed = False
        self.with_a_loss: list[Any] = [module for module in network.modules() if hasattr(module, "extra_loss")]
        """A user's modules that add a term to the training loss, from their last forward pass."""

    def differentiator(self, parameters: list[Tensor]) -> Differentiate:
        """`parameters` are all that require a gradient. Ask again when those change."""
        return partial(self._loss_and_gradients, parameters)

    @torch.no_grad()
    def logits(self, inputs: Examples, unrolls: int, every_unroll: bool = False) -> Tensor:
        """[1 or unrolls, examples, answers, outputs]."""
        return self.forward(inputs, Run.of(unrolls, every_unroll))

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """A user's network may have a `decoding` method, which is given each token only once."""
        network: Any = self.network
        if not hasattr(network, "decoding"):
            return lambda answer: self.logits(inputs, unrolls)[0, :, answer]
        advance = network.decoding(unrolls)

        def decode(answer: int) -> Tensor:
            new = new_positions(inputs, answer)
            return advance(inputs.tokens[:, new.start : new.stop])

        return decode

    def _loss_and_gradients(
        self, parameters: list[Tensor], inputs: Examples, run: Run, aim: Targets | HaltingLoss
    ) -> Differentiated:
        if isinstance(aim, HaltingLoss):
            with self._autocast():
                logits = self._until_it_has_halted(inputs, run, aim)
            loss = aim(logits)
            run = run.ended_after(len(logits))
        elif self._has_too_many_logits(inputs, aim):
            loss = self._loss_in_blocks(inputs, run, aim)
        else:
            with self._autocast():
                logits = self.forward(inputs, run)
            loss = weighted_loss(logits, *aim.spelled_out())
            keep_last_readout(inputs, logits)
        for module in self.with_a_loss:
            loss = loss + module.extra_loss()
        return Differentiated(loss.detach(), gradients_of(loss, parameters), run)

    def _has_too_many_logits(self, inputs: Inputs, aim: Targets) -> bool:
        network: Any = self.network
        carry = carry_of(inputs)
        if not ends_in_a_plain_head(network) or (carry and carry.logits is not None):
            return False
        return bool(aim.by_readout.numel() * network.head.out_features > logits_at_once(self.device))

    def _loss_in_blocks(self, inputs: Examples, run: Run, aim: Targets) -> Tensor:
        network: Any = self.network

        def head(states: Tensor) -> Tensor:
            with self._autocast():
                return network.head(states)

        with self._autocast():
            begun = resumed(network.begin(inputs), inputs)
            states = list(map(network.before_the_head, network.states_to_read(begun, run)))
        return loss_in_blocks(head, network.head.out_features, torch.stack(states), aim)

    def _until_it_has_halted(self, inputs: Examples, run: Run, aim: HaltingLoss) -> Tensor:
        """The logits of the unrolls that bear on the loss."""
        network: Any = self.network
        if aim.count_into is not None or not is_its_seams(network):
            return aim.needed(self.forward(inputs, run))
        logits = []
        for readout in network.readouts(network.begin(inputs), run):
            logits.append(readout)
            if aim.is_settled_by(logits):
                break
        return torch.stack(logits)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.precision == torch.float32:
            return nullcontext()
        # With the cache, all unrolls would share one cast of a weight, and sum its gradients in that precision.
        return torch.autocast(self.device.type, self.precision, cache_enabled=False)


def forward_of(network: nn.Module) -> Callable[[Inputs, Run], Tensor]:
    """The one way in which any network is called. A user's own gives one readout or all of them."""
    if isinstance(network, Transformer | EncoderDecoder):
        return network
    return lambda inputs, run: network(inputs, run.unrolls, run.readouts > 1)[-run.readouts :]


def keep_last_readout(inputs: Inputs, logits: Tensor) -> None:
    carry = carry_of(inputs)
    if carry and carry.logits is not None:
        carry.logits.copy_(logits[-1].detach())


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
