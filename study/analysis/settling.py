"""Whether each family's loop converges to a fixed state, judged on the test slices that set several unroll counts."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import STATE_CHANGE, STATE_NORM
from study.analysis.finding import Finding, Part
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.slices import is_a_loop, summaries_by_unrolls

# A loop has settled if its last unroll changes the state by less than this share of the state's norm.
SETTLED_CHANGE = 0.01
# The relative change of a steadily growing state shrinks too. So doubling the unrolls, at the last unroll's rate, must
# also change the state by less than this share.
_SETTLED_DRIFT = 0.1


class Trajectory(NamedTuple):
    """The norm of a loop's state, and its relative change in one unroll, by unroll count."""

    norms: dict[int, Summary]
    changes: dict[int, Summary]
    trained: float
    """The unroll count that the runs were trained with, as the mean over the runs."""

    @property
    def settles(self) -> bool:
        most_unrolls = max(self.changes)
        change = self.changes[most_unrolls].estimate.mean
        return change < SETTLED_CHANGE and change * most_unrolls < _SETTLED_DRIFT


def trajectories(results: Results) -> dict[str, Trajectory]:
    """Each looped family's trajectory, on its first test slice that has several unroll counts and no exit rule."""
    by_family = {}
    for family in (row.arm for row in results.headline if is_a_loop(results.winner(row.arm))):
        part = next((part for part in results.test_slices(family) if len(part.unrolls) > 1 and not part.exit), None)
        if part is None:
            continue
        norms = summaries_by_unrolls(results, family, part, STATE_NORM)
        changes = summaries_by_unrolls(results, family, part, STATE_CHANGE)
        if norms and changes:
            configs = map(results.config, results.standings[family].scored)
            trained = fmean(config.train.segments * config.model.most_unrolls(config.trained) for config in configs)
            by_family[family] = Trajectory(norms, changes, trained)
    return by_family


def whether_loops_settle(results: Results) -> Iterator[Finding]:
    for family, trajectory in trajectories(results).items():
        most_unrolls = max(trajectory.changes)
        first, last = min(trajectory.norms), max(trajectory.norms)
        yield Finding(
            Part.FURTHER,
            "settles" if trajectory.settles else "does_not_settle",
            family=family,
            unrolls=most_unrolls,
            change=trajectory.changes[most_unrolls].estimate.mean,
            counts=(first, last),
            first_norm=trajectory.norms[first].estimate.mean,
            last_norm=trajectory.norms[last].estimate.mean,
        )
