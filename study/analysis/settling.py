"""Whether each family's loop settles, from its slices with set unroll counts."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import STATE_CHANGE, STATE_NORM
from study.analysis.finding import Finding, Part
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.slices import is_a_loop

SETTLED_CHANGE = 0.01
_SETTLED_DRIFT = 0.1  # of the norm, in as many unrolls again. A state that grows steadily also changes ever less


class Course(NamedTuple):
    """A loop's state by unroll count."""

    norms: dict[int, Summary]
    changes: dict[int, Summary]
    trained: float
    """The mean count at which its runs are scored by default."""

    @property
    def settles(self) -> bool:
        most = max(self.changes)
        change = self.changes[most].estimate.mean
        return change < SETTLED_CHANGE and change * most < _SETTLED_DRIFT


def courses(results: Results) -> dict[str, Course]:
    """Of each looped family, on the first task that has several counts."""
    found = {}
    for family in (row.arm for row in results.headline if is_a_loop(results.winner(row.arm))):
        parts = [part for part in results.test_slices(family) if len(part.unrolls) > 1 and not part.exit]
        for part in parts[:1]:
            by_measure = [
                {
                    count: summary
                    for count, name in zip(part.unrolls, part.unroll_names, strict=True)
                    if (summary := results.summary(family, part.metric("test", measure, name)))
                }
                for measure in (STATE_NORM, STATE_CHANGE)
            ]
            if all(by_measure):
                configs = map(results.config, results.standings[family].scored)
                trained = fmean(config.train.segments * config.model.most_unrolls(config.trained) for config in configs)
                found[family] = Course(by_measure[0], by_measure[1], trained)
    return found


def whether_loops_settle(results: Results) -> Iterator[Finding]:
    for family, course in courses(results).items():
        most = max(course.changes)
        first, last = min(course.norms), max(course.norms)
        yield Finding(
            Part.FURTHER,
            "settles" if course.settles else "does_not_settle",
            family=family,
            unrolls=most,
            change=course.changes[most].estimate.mean,
            counts=(first, last),
            first_norm=course.norms[first].estimate.mean,
            last_norm=course.norms[last].estimate.mean,
        )
