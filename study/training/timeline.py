"""When a trial evaluates, reaches a rung and changes stage. A time is an amount of budget, in steps or FLOPs."""

import itertools
import math
from bisect import bisect_right
from fractions import Fraction

from search_spaces.spec.schema import share
from search_spaces.spec.trial import TrialConfig
from study.training.interface import Assignment


class Timeline:
    def __init__(self, config: TrialConfig, assignment: Assignment) -> None:
        units = config.budget.units
        self.end = config.budget.amount
        self._stage_ends = [units(end) for end in config.stage_ends]
        self._rungs = [units(rung) for rung in assignment.asha.rungs()] if assignment.asha else []
        self._borrowings = {at: units(share(at)) for at in assignment.borrowed_at}
        self._rewind_points = sorted({units(share(at)) for stage in config.stages for at in stage.rewind.values()})

        times = assignment.evaluation.times
        evenly_spaced = [units(Fraction(number, times)) for number in range(1, times + 1)]
        # The learning curves of a confirm trial's stages are compared, so each stage is tested at the same shares of
        # its length.
        self._stage_points = []
        if len(config.stages) > 1 and not assignment.objective:
            count = math.ceil(times / len(config.stages))
            for start, end in itertools.pairwise([Fraction(0), *config.stage_ends]):
                self._stage_points += [units(start + (end - start) * Fraction(n, count)) for n in range(1, count + 1)]
        # Test scores must not depend on who borrows from the trial, so a borrowing adds an evaluation but no test.
        self._tests = sorted({*evenly_spaced, *self._rungs, *self._stage_ends, *self._stage_points})
        self._evaluations = sorted({*self._tests, *self._borrowings.values()})

    def pauses_after(self, spent: int) -> list[int]:
        """The times at which training must pause next: any rewind points, and then the next evaluation."""
        if not self.end:
            return []
        evaluation = self._evaluations[bisect_right(self._evaluations, spent)]
        return [*(point for point in self._rewind_points if spent < point < evaluation), evaluation]

    def tests_by(self, spent: int) -> int:
        """How many evaluations up to this time also score the test split, if the trial is a confirm trial."""
        return bisect_right(self._tests, spent)

    def stage_at(self, spent: int) -> int:
        """The stage that the next step belongs to."""
        return min(bisect_right(self._stage_ends, spent), len(self._stage_ends) - 1)

    def stage_progress(self, stage: int, spent: int) -> float:
        """The share of a stage's budget that is spent. The learning rate and the curriculum follow it."""
        start = self._stage_ends[stage - 1] if stage else 0
        return min(1.0, (spent - start) / max(1, self._stage_ends[stage] - start))

    def rungs_between(self, before: int, after: int) -> tuple[int, ...]:
        """The numbers of the ASHA rungs in the interval (before, after]."""
        return tuple(number for number, time in enumerate(self._rungs) if before < time <= after)

    def stage_points_between(self, before: int, after: int) -> int:
        """How many points of the stages' learning curves lie in the interval (before, after]."""
        return bisect_right(self._stage_points, after) - bisect_right(self._stage_points, before)

    def borrowings_between(self, before: int, after: int) -> tuple[float, ...]:
        """The points in (before, after] at which other arms borrow the weights, as shares of the budget."""
        return tuple(at for at, time in self._borrowings.items() if before < time <= after)
