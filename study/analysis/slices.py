"""The arms' scores on each test slice, and on each at several unroll counts."""

from collections import defaultdict
from typing import NamedTuple

from search_spaces.spec.metrics import ACCURACY, measure_name
from search_spaces.spec.slices import Slice
from study.analysis.results import Results, Summary


class SliceScores(NamedTuple):
    by_arm: dict[str, Summary]
    untrained_in: list[str]
    """The arms for which its problems are harder, longer or from another file than those of training."""

    @property
    def can_be_judged(self) -> bool:
        return all(row.can_be_judged for row in self.by_arm.values())


def main_measure(results: Results) -> str:
    """That of the verdicts, unless it is a fact about a whole trial, which no slice has."""
    own = measure_name(results.metric)
    has_slices = any(
        metric != results.metric and metric.count("/") == 2 and measure_name(metric) == own
        for metric in results.summaries
    )
    return own if has_slices else ACCURACY


def _is_untrained(results: Results, arm: str, part: Slice, default: Slice) -> bool:
    is_longer = part.task.layout().length > default.task.layout().length
    return part.task.levels()[-1] > results.hardest_trained(arm) or is_longer or part.data != default.data


def scores_by_slice(results: Results) -> dict[str, SliceScores]:
    """At the models' own unroll counts, by the slice's name. The default slice's is empty."""
    measure = main_measure(results)
    found: dict[str, SliceScores] = defaultdict(lambda: SliceScores({}, []))
    for arm in (row.arm for row in results.headline):
        parts = results.test_slices(arm)
        for part in parts:
            if not part.unrolls and (summary := results.summaries.get(part.metric("test", measure), {}).get(arm)):
                found[part.name].by_arm[arm] = summary
                if _is_untrained(results, arm, part, parts[0]):
                    found[part.name].untrained_in.append(arm)
    return dict(found)


class ByUnrolls(NamedTuple):
    """One arm on one slice."""

    scores: dict[int, Summary]
    collapsed: int | None
    """The runs that at the most unrolls have under half of their best score, if that is a share of successes."""
    runs: int


def scores_by_unrolls(results: Results) -> dict[str, dict[str, ByUnrolls]]:
    """By the name of each slice that has several counts and the trained difficulties, and then by arm."""
    measure = main_measure(results)
    found: dict[str, dict[str, ByUnrolls]] = defaultdict(dict)
    for arm in (row.arm for row in results.headline):
        default, *others = results.test_slices(arm)
        for part in others:
            if len(part.unrolls) < 2 or part.exit or part.task.levels() != default.task.levels():
                continue
            metrics = {
                count: part.metric("test", measure, name)
                for count, name in zip(part.unrolls, part.unroll_names, strict=True)
            }
            scores = {count: row for count, metric in metrics.items() if (row := results.summary(arm, metric))}
            if not scores:
                continue
            trials = results.standings[arm].scored
            curves = [
                [trial.scores[name].value if name in trial.scores else 0 for name in metrics.values()]
                for trial in trials
            ]
            collapsed = sum(curve[-1] < max(curve) / 2 for curve in curves) if measure == ACCURACY else None
            found[part.name][arm] = ByUnrolls(scores, collapsed, len(trials))
    return dict(found)
