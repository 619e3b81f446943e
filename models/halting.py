"""Loops that stop by themselves: where each answer halts, and the loss that teaches it.

A halting network's last output is its gate, the logit of halting after that unroll. Each answer halts on its own.
All positions go on being computed until every answer of the example has halted.

    act          Graves, arXiv 1603.08983; Dehghani et al., arXiv 1807.03819
    ponder       Banino et al., arXiv 2107.05407
    entropy      Zhu et al., arXiv 2510.25741
    supervised   the gate is told when the work is done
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
    """A way to stop any loop, by its logits alone."""

    kind: Literal["confidence", "kl"]
    level: float
    per_token: bool = False
    """Whether a position that has stopped is computed no further, as `token_exit.py` defines it."""


class Stopped(NamedTuple):
    logits: Tensor  # [examples, answers, outputs]
    unrolls: Tensor  # [examples, answers]
    halted: Tensor  # [examples, answers]: false where it was the cap that stopped it


def stop(logits: Tensor, classes: int, by: Loop | Exit) -> Stopped:
    """From the logits after each unroll, [unrolls, examples, answers, outputs]."""
    signals = exit_signals(logits[..., :classes], by) if isinstance(by, Exit) else _gate_signals(logits[..., -1], by)
    unrolls = _unrolls_to_first(signals)
    if isinstance(by, Loop) and by.rule == "act":
        shares, _ = _act_shares(logits[..., -1], by)
        chosen = torch.where(shares[..., None] > 0, shares[..., None] * logits, 0).sum(0)
    else:
        chosen = logits.take_along_dim(unrolls[None, :, :, None] - 1, dim=0)[0]
    return Stopped(chosen, unrolls, signals.any(0))


def _unrolls_to_first(signals: Tensor) -> Tensor:
    return 1 + (signals[:-1].cumsum(0) == 0).sum(0)


def exit_signals(logits: Tensor, by: Exit) -> Tensor:
    """Whether each answer would stop after each unroll: [unrolls, examples, answers]."""
    log_chances = logits.log_softmax(-1)
    if by.kind == "confidence":
        return log_chances.amax(-1).exp() >= by.level
    previous = log_chances[:-1]
    settled = (previous.exp() * (previous - log_chances[1:])).sum(-1) < by.level
    return F.pad(settled, (0, 0, 0, 0, 1, 0))  # the first unroll has none before it


def _gate_signals(gates: Tensor, loop: Loop) -> Tensor:
    threshold = loop.by_rule("threshold")
    if loop.rule == "supervised":
        return gates.sigmoid() > threshold
    if loop.rule == "act":
        return gates.sigmoid().cumsum(0) > threshold
    chance_of_having_halted = 1 - F.logsigmoid(-gates).cumsum(0).exp()
    return chance_of_having_halted >= threshold


def _sum_of_earlier(values: Tensor) -> Tensor:
    return F.pad(values[:-1].cumsum(0), (0, 0, 0, 0, 1, 0))


def _numbers(gates: Tensor) -> Tensor:
    """1, 2, ... as [unrolls, 1, 1]."""
    return torch.arange(1, len(gates) + 1, device=gates.device)[:, None, None]


def _act_shares(gates: Tensor, loop: Loop) -> tuple[Tensor, Tensor]:
    """Each unroll's share of the answer, and each answer's ponder cost: its unrolls plus the last one's share."""
    unrolls = _unrolls_to_first(_gate_signals(gates, loop))  # [examples, answers]
    own = gates.sigmoid() * (_numbers(gates) < unrolls)
    remainder = 1 - own.sum(0)
    return own + remainder * (_numbers(gates) == unrolls), unrolls + remainder


def _log_chances(gates: Tensor) -> Tensor:
    """Of halting at each unroll. Whatever has not halted by the last one halts there."""
    halts_here = F.pad(F.logsigmoid(gates[:-1]), (0, 0, 0, 0, 0, 1))
    return halts_here + _sum_of_earlier(F.logsigmoid(-gates))


@dataclass(frozen=True)
class HaltingLoss(Objective):
    """A learned rule has one set of targets for all unrolls, and the supervised one a set for each."""

    loop: Loop
    counted: Tensor  # [1, examples, answers]: the answers that have a loss
    counted_in_the_batch: Tensor
    difficulty: Tensor | None  # [1, examples, answers]: the unrolls that each needs, where the loss teaches that
    difficulty_in_the_batch: Tensor | None
    count_digits: int
    """How many outputs before the gate are the binary digits of the unrolls that are left."""
    count_into: Tensor | None
    """With it, ACT runs to its cap and notes here how many unrolls it needed, so that nothing is read back."""

    @classmethod
    def around(
        cls, loop: Loop, difficulty: Tensor | None, count_digits: int, count_into: Tensor | None, plain: Objective
    ) -> Self:
        """`difficulty` is [examples]."""
        counted = (plain.targets[..., 0] != NO_LOSS).any(0, keepdim=True)
        by_answer = None if difficulty is None else difficulty[None, :, None].expand_as(counted)
        weights = plain.weights.nan_to_num()  # in a batch of long work, no example may have come to its answer
        if count_into is not None:
            count_into.zero_()
        return cls(
            plain.loss,
            plain.targets,
            weights,
            loop,
            counted=counted,
            counted_in_the_batch=counted.sum(),
            difficulty=by_answer,
            difficulty_in_the_batch=by_answer,
            count_digits=count_digits,
            count_into=count_into,
        )

    def part(self, take: Callable[[Tensor], Tensor]) -> Self:
        difficulty = None if self.difficulty is None else take(self.difficulty)
        return replace(super().part(take), counted=take(self.counted), difficulty=difficulty)

    @property
    def may_end_early(self) -> bool:
        return self.loop.may_end_early

    def needed(self, outputs: Tensor) -> Tensor:
        if not self.may_end_early:
            return outputs
        if self.count_into is None:
            return outputs[: int(self._unrolls_needed(outputs))]
        torch.maximum(self.count_into, self._unrolls_needed(outputs), out=self.count_into)
        return outputs  # those after the halt have no share in an answer

    def is_settled_by(self, readouts: list[Tensor]) -> bool:
        if not self.may_end_early or self.count_into is not None:
            return False
        return int(self._unrolls_needed(torch.stack([*readouts, readouts[-1]]))) <= len(readouts)

    def _unrolls_needed(self, logits: Tensor) -> Tensor:
        unrolls = _unrolls_to_first(_gate_signals(logits[..., -1].float(), self.loop))
        return (unrolls * self.counted).max().clamp(min=1)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.type(torch.promote_types(logits.dtype, torch.float32))
        answers, digits, gates = logits.tensor_split([-1 - self.count_digits, -1], dim=-1)
        gates = gates[..., 0]  # [unrolls, examples, answers]
        penalty = self.loop.by_rule("penalty")
        if self.loop.rule == "supervised":
            loss = self._losses(answers).sum() + penalty * self._count_loss(gates[..., None], self._left(gates) == 0)
        elif self.loop.rule == "act":
            shares, cost = _act_shares(gates, self.loop)
            loss = self._losses((shares[..., None] * answers).sum(0, keepdim=True)).sum() + penalty * self._mean(cost)
        else:
            log_chances = _log_chances(gates)
            surprise = log_chances - self._log_prior(gates)
            expected = (log_chances.exp() * self._losses(answers)).sum()
            loss = expected + penalty * self._mean((log_chances.exp() * surprise).sum(0))
        if self.count_digits:
            places = torch.arange(self.count_digits, device=logits.device)
            loss = loss + self._count_loss(digits, self._left(gates) >> places & 1)
        return loss

    def _losses(self, answers: Tensor) -> Tensor:
        """Each answer's weighted loss after each unroll: [unrolls, examples, answers]."""
        return self.weighted_losses(answers).sum(-1)

    def _log_prior(self, gates: Tensor) -> Tensor | float:
        """Without a prior, the divergence from it is the entropy with its sign turned."""
        if self.loop.rule == "entropy":
            return 0.0
        return math.log(self.loop.prior) + (_numbers(gates) - 1) * math.log1p(-self.loop.prior)

    def _mean(self, by_answer: Tensor) -> Tensor:
        """This part's share of the mean over the batch's answers."""
        return (by_answer * self.counted[0]).sum() / self.counted_in_the_batch

    def _left(self, gates: Tensor) -> Tensor:
        """The unrolls that each answer still needs: [unrolls, examples, answers, 1], negative once it is over."""
        assert self.difficulty is not None
        return (self.difficulty - _numbers(gates))[..., None]

    def _count_loss(self, logits: Tensor, bits: Tensor) -> Tensor:
        """The binary cross-entropy of [unrolls, examples, answers, bits], summed over the bits, up to the halt."""
        assert self.difficulty_in_the_batch is not None
        losses = F.binary_cross_entropy_with_logits(logits, bits.expand_as(logits).type_as(logits), reduction="none")
        running_in_the_batch = self.difficulty_in_the_batch.clamp(max=len(logits)).sum()
        return (losses * (self._left(logits) >= 0)).sum() / running_in_the_batch
