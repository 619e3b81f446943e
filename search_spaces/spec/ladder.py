"""A space's arms at every budget. An arm of the file is a family, with one arm for each share of the ladder."""

from collections.abc import Iterable
from typing import NamedTuple

from search_spaces.spec.schema import Arm, Budget, Space, Stage

_FURTHER_RUNGS = 3


class Contender(NamedTuple):
    """A family at one share of its budget."""

    family: str
    share: float
    at_full_budget: Arm

    @property
    def arm(self) -> Arm:
        """The family's settings, with the budget and the donors of this share."""
        return _at_share(self.at_full_budget, self.share)

    @property
    def donors(self) -> list[str]:
        """The names of the arms that it borrows weights from, which have the same share."""
        return [arm_name(source.arm or "", self.share) for source in self.at_full_budget.donors()]


def arm_name(family: str, share: float) -> str:
    return family if share == 1 else f"{family}-budget_{share:.12g}"


def search_name(arm: str, search: int) -> str:
    """The name of one of an arm's searches, with which the ids of its trials start."""
    return f"{arm}-r{search}" if search else arm


def beyond_the_ladder(space: Space, earlier: Iterable[float] = ()) -> list[list[float]]:
    """The shares outside the ladder that a climbing repeat may go on to, in chains.

    A share is usable only if those before it in its chain are. The first chain leads down from the ladder and the
    second up. Each `earlier` share, which the study could already climb to, is a chain of its own.
    """
    if space.confirm.span is None:
        return []
    shares = [1.0, *space.ladder]
    factors = [2**steps for steps in range(1, _FURTHER_RUNGS + 1)]
    sides = [[min(shares) / factor for factor in factors], [max(shares) * factor for factor in factors]]
    only_earlier = sorted(set(earlier).difference(shares, *sides))
    return [*sides, *([share] for share in only_earlier)]


def contenders(space: Space, further_shares: Iterable[float] = ()) -> dict[str, Contender]:
    """Every arm by its name: those at the full budget, then those at each share of the ladder and beyond it."""
    return at_shares(space, [1.0, *space.ladder, *further_shares])


def at_shares(space: Space, shares: Iterable[float]) -> dict[str, Contender]:
    """The arms of every family at these shares of its budget, by name."""
    return {
        arm_name(family, share): Contender(family, share, arm) for share in shares for family, arm in space.arms.items()
    }


def _at_share(arm: Arm, share: float) -> Arm:
    if share == 1:
        return arm
    budget = arm.budget
    if budget.steps:
        budget = Budget(steps=max(1, round(budget.steps * share)))
    elif budget.flops:
        budget = Budget(flops=budget.flops * share)
    changes = {
        "budget": budget,
        "stages": [_with_donors_at(stage, share) for stage in arm.stages],
        "constraints": {
            name: bounds for name, bounds in arm.constraints.items() if name in ("parameters", "inference_flops")
        },
        "published": None,
    }
    return arm.model_copy(update=changes)


def _with_donors_at(stage: Stage, share: float) -> Stage:
    borrow = {
        part: source.model_copy(update={"arm": arm_name(source.arm, share)}) if source.arm else source
        for part, source in stage.borrow.items()
    }
    return stage.model_copy(update={"borrow": borrow})
