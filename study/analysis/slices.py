"""The arms' scores on each test slice, and on each at several unroll counts."""

from collections import defaultdict
from typing import NamedTuple

from search_spaces.spec.metrics import ACCURACY, LOSS, measure_name
from search_spaces.spec.slices import Slice, slices
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.record.entries import Trial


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
    return own if has_slices or own in (LOSS, *results.study.measures) else ACCURACY


def is_beyond_training(results: Results, trial: Trial, part: Slice) -> bool:
    """Whether a slice's problems are harder, longer or from another file than those that the trial trained on."""
    is_longer = part.task.layout().length > results.task_of(trial).layout().length
    has_its_own_file = part.data is not None and not part.data.cut_off
    return part.task.levels()[-1] > (trial.hardest or 0) or is_longer or has_its_own_file


def is_a_loop(trial: Trial) -> bool:
    """And no plain stack, which has nothing that it was trained to repeat."""
    settings = trial.settings
    repeats = settings.get("model.loop.unrolls", 2) > 1 or settings.get("train.segments", 1) > 1
    return bool(repeats and settings.get("model.tied", True))


def scores_by_slice(results: Results) -> dict[str, SliceScores]:
    """Of the runs behind the answer, at their own unroll counts, by the slice's name. The default slice's is empty."""
    measure = main_measure(results)
    found: dict[str, SliceScores] = defaultdict(lambda: SliceScores({}, []))
    for family, runs in results.behind.items():
        first = runs.trials[0]
        for part in slices(results.task_of(first), results.space.eval, "test"):
            if not part.unrolls and (summary := runs.summary(results.study.metric(part.metric("test", measure)))):
                found[part.name].by_arm[family] = summary
                if is_beyond_training(results, first, part):
                    found[part.name].untrained_in.append(family)
    return dict(found)


class ByUnrolls(NamedTuple):
    """One arm on one slice."""

    scores: dict[int, Summary]
    collapsed: int | None
    """The runs that at the most unrolls have under half of their best score, if that is a share of successes."""
    runs: int


def scores_by_unrolls(results: Results) -> dict[str, dict[str, ByUnrolls]]:
    """By the name of each slice that has several counts and the trained difficulties, and then by looped arm."""
    measure = main_measure(results)
    found: dict[str, dict[str, ByUnrolls]] = defaultdict(dict)
    for arm in (row.arm for row in results.headline if is_a_loop(results.winner(row.arm))):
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
