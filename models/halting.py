"""Adaptive halting: the unroll at which each answer halts, and the losses that train the halting gate.

A halting network's last output is its gate, the logit of halting after that unroll. Each answer halts on its own.
All positions go on being computed until every answer of the example has halted.

    act          Graves, arXiv 1603.08983; Dehghani et al., arXiv 1807.03819
    ponder       Banino et al., arXiv 2107.05407
    entropy      Zhu et al., arXiv 2510.25741
    supervised   the gate's target is the unroll that equals the example's difficulty
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from models.loop import Loop
from models.loss import NO_LOSS, Objective


class Exit(NamedTuple):
    """An early exit that needs no gate. An answer stops once its confidence or its KL change passes `level`."""

    kind: Literal["confidence", "kl"]
    level: float
    per_token: bool = False
    """Whether a position that has stopped is computed no further, as `token_exit.py` defines it."""


class Stopped(NamedTuple):
    """Each answer's logits and unroll count at the point where it stopped."""

    logits: Tensor  # [examples, answers, outputs]
    unrolls: Tensor  # [examples, answers]
    halted: Tensor  # [examples, answers]: false if the answer ran until the cap on unrolls


def stop(logits: Tensor, classes: int, by: Loop | Exit) -> Stopped:
    """Stops each answer by a halting rule or an early exit. `logits` are [unrolls, examples, answers, outputs]."""
    signals = exit_signals(logits[..., :classes], by) if isinstance(by, Exit) else _gate_signals(logits[..., -1], by)
    unrolls = _unrolls_to_first_signal(signals)
    if isinstance(by, Loop) and by.rule == "act":
        shares, _ = _act_weights(logits[..., -1], by)
        chosen = torch.where(shares[..., None] > 0, shares[..., None] * logits, 0).sum(0)
    else:
        chosen = logits.take_along_dim(unrolls[None, :, :, None] - 1, dim=0)[0]
    return Stopped(chosen, unrolls, signals.any(0))


def _unrolls_to_first_signal(signals: Tensor) -> Tensor:
    """The number of the first unroll with a signal, or of the last unroll if there is none: [examples, answers]."""
    return 1 + (signals[:-1].cumsum(0) == 0).sum(0)


def exit_signals(logits: Tensor, by: Exit) -> Tensor:
    """Whether each answer would stop after each unroll: [unrolls, examples, answers]."""
    log_probs = logits.log_softmax(-1)
    if by.kind == "confidence":
        return log_probs.amax(-1).exp() >= by.level
    previous, current = log_probs[:-1], log_probs[1:]
    divergence = (previous.exp() * (previous - current)).sum(-1)  # [unrolls - 1, examples, answers]
    return F.pad(divergence < by.level, (0, 0, 0, 0, 1, 0))  # the first unroll has no predecessor, so it never stops


def _gate_signals(gates: Tensor, loop: Loop) -> Tensor:
    """Whether the loop's rule would halt each answer after each unroll: [unrolls, examples, answers]."""
    threshold = loop.by_rule("threshold")
    if loop.rule == "supervised":
        return gates.sigmoid() > threshold
    if loop.rule == "act":
        return gates.sigmoid().cumsum(0) > threshold
    cumulative_probability = 1 - F.logsigmoid(-gates).cumsum(0).exp()
    return cumulative_probability >= threshold


def _exclusive_cumsum(values: Tensor) -> Tensor:
    return F.pad(values[:-1].cumsum(0), (0, 0, 0, 0, 1, 0))


def _unroll_numbers(gates: Tensor) -> Tensor:
    """The numbers 1, 2, ... of the unrolls, as [unrolls, 1, 1]."""
    return torch.arange(1, len(gates) + 1, device=gates.device)[:, None, None]


def _act_weights(gates: Tensor, loop: Loop) -> tuple[Tensor, Tensor]:
    """ACT's weight for each unroll's output [unrolls, examples, answers], and its ponder cost [examples, answers].

    The last unroll gets the remainder that makes the weights sum to 1. The ponder cost is the number of unrolls plus
    that remainder.
    """
    unrolls = _unrolls_to_first_signal(_gate_signals(gates, loop))  # [examples, answers]
    before_the_last = gates.sigmoid() * (_unroll_numbers(gates) < unrolls)
    remainder = 1 - before_the_last.sum(0)
    weights = before_the_last + remainder * (_unroll_numbers(gates) == unrolls)
    return weights, unrolls + remainder


def _halting_log_probs(gates: Tensor) -> Tensor:
    """The log probability of halting at each unroll. An answer that reaches the last unroll halts there."""
    halts_here = F.pad(F.logsigmoid(gates[:-1]), (0, 0, 0, 0, 0, 1))
    return halts_here + _exclusive_cumsum(F.logsigmoid(-gates))


@dataclass(frozen=True)
class HaltingLoss(Objective):
    """The training loss of a halting loop.

    The learned rules use one set of targets for all unrolls. The supervised rule has a set for each unroll.
    """

    loop: Loop
    shares: Tensor
    """Each answer's share of a mean over the whole batch: [1, examples, answers]. It is 0 for one without a loss."""
    difficulty: Tensor | None  # [1, examples, answers]: the unrolls that each needs, if the loss supervises them
    difficulty_in_the_batch: Tensor | None
    count_digits: int
    """The number of outputs, just before the gate, that predict the binary digits of the remaining unrolls."""
    count_into: Tensor | None
    """If it is given, ACT runs to its cap and writes here how many unrolls it needed, which avoids a GPU sync."""

    @classmethod
    def around(
        cls, loop: Loop, difficulty: Tensor | None, count_digits: int, count_into: Tensor | None, plain: Objective
    ) -> Self:
        """The halting loss that wraps the `plain` objective. `difficulty` is [examples]."""
        counted = (plain.targets[..., 0] != NO_LOSS).any(0, keepdim=True)
        by_answer = None if difficulty is None else difficulty[None, :, None].expand_as(counted)
        weights = plain.weights.nan_to_num()  # NaN if no example of the batch reaches its answer within the run
        if count_into is not None:
            count_into.zero_()
        return cls(
            plain.loss,
            plain.targets,
            weights,
            loop,
            shares=counted / counted.sum(),
            difficulty=by_answer,
            difficulty_in_the_batch=by_answer,
            count_digits=count_digits,
            count_into=count_into,
        )

    def part(self, take: Callable[[Tensor], Tensor]) -> Self:
        difficulty = None if self.difficulty is None else take(self.difficulty)
        return replace(super().part(take), shares=take(self.shares), difficulty=difficulty)

    @property
    def may_end_early(self) -> bool:
        return self.loop.may_end_early

    def needed(self, outputs: Tensor) -> Tensor:
        if not self.may_end_early:
            return outputs
        if self.count_into is None:
            return outputs[: int(self._unrolls_needed(outputs))]
        torch.maximum(self.count_into, self._unrolls_needed(outputs), out=self.count_into)
        return outputs  # unrolls after the halt have zero weight in the loss

    def is_settled_by(self, readouts: list[Tensor]) -> bool:
        if not self.may_end_early or self.count_into is not None:
            return False
        # The last unroll always counts as a halt, so a dummy unroll is appended to see whether an earlier one is.
        with_a_dummy = torch.stack([*readouts, readouts[-1]])
        return int(self._unrolls_needed(with_a_dummy)) <= len(readouts)

    def _unrolls_needed(self, logits: Tensor) -> Tensor:
        unrolls = _unrolls_to_first_signal(_gate_signals(logits[..., -1].float(), self.loop))
        return (unrolls * (self.shares > 0)).max().clamp(min=1)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.type(torch.promote_types(logits.dtype, torch.float32))
        classes = logits.shape[-1] - self.count_digits - 1
        answers, digits, gates = logits.split([classes, self.count_digits, 1], dim=-1)
        gates = gates.squeeze(-1)  # [unrolls, examples, answers]
        penalty = self.loop.by_rule("penalty")
        if self.loop.rule == "supervised":
            is_done = self._unrolls_left(gates) == 0
            loss = self._losses(answers).sum() + penalty * self._count_loss(gates[..., None], is_done)
        elif self.loop.rule == "act":
            mixture, ponder_cost = _act_weights(gates, self.loop)
            mixed = (mixture[..., None] * answers).sum(0, keepdim=True)  # [1, examples, answers, classes]
            loss = self._losses(mixed).sum() + penalty * (self.shares * ponder_cost).sum()
        else:
            log_probs = _halting_log_probs(gates)  # [unrolls, examples, answers]
            log_ratio = log_probs - self._log_prior(gates)
            # The expectation of the log ratio over the halting distribution is its KL divergence from the prior.
            cost_of_halting = torch.addcmul(self._losses(answers), self.shares, log_ratio, value=penalty)
            loss = (log_probs.exp() * cost_of_halting).sum()
        if self.count_digits:
            bit_positions = torch.arange(self.count_digits, device=logits.device)
            target_digits = (self._unrolls_left(gates) >> bit_positions) & 1
            loss = loss + self._count_loss(digits, target_digits)
        return loss

    def _losses(self, answers: Tensor) -> Tensor:
        """Each answer's weighted loss after each unroll: [unrolls, examples, answers]."""
        return self.weighted_losses(answers).sum(-1)

    def _log_prior(self, gates: Tensor) -> Tensor | float:
        """PonderNet's geometric log prior. The rule entropy has 0, which turns the KL term into negative entropy."""
        if self.loop.rule == "entropy":
            return 0.0
        at_the_first = math.log(self.loop.prior)
        at_the_last = at_the_first + (len(gates) - 1) * math.log1p(-self.loop.prior)
        return torch.linspace(at_the_first, at_the_last, len(gates), device=gates.device).view(-1, 1, 1)

    def _unrolls_left(self, gates: Tensor) -> Tensor:
        """The unrolls that each answer still needs: [unrolls, examples, answers, 1]. Negative once it is done."""
        assert self.difficulty is not None
        return (self.difficulty - _unroll_numbers(gates))[..., None]

    def _count_loss(self, logits: Tensor, bits: Tensor) -> Tensor:
        """Binary cross-entropy of logits [unrolls, examples, answers, bits].

        It is summed over the bits, and averaged over the batch's answers and their unrolls up to the halt.
        """
        assert self.difficulty_in_the_batch is not None
        losses = F.binary_cross_entropy_with_logits(logits, bits.expand_as(logits).type_as(logits), reduction="none")
        running_in_the_batch = self.difficulty_in_the_batch.clamp(max=len(logits)).sum()
        return (losses * (self._unrolls_left(logits) >= 0)).sum() / running_in_the_batch
