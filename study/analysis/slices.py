"""The arms' scores on each test slice, at their own unroll counts and at the counts that a slice sets."""

from collections import defaultdict
from typing import NamedTuple

from search_spaces.spec.metrics import ACCURACY, LOSS, measure_name
from search_spaces.spec.slices import Slice, slices
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.record.entries import Trial


class SliceScores(NamedTuple):
    """The arms' scores on one test slice."""

    by_arm: dict[str, Summary]
    untrained_in: list[str]
    """The arms for which the slice's problems are harder, longer or from another file than those of training."""

    @property
    def can_be_judged(self) -> bool:
        return all(row.can_be_judged for row in self.by_arm.values())


def main_measure(results: Results) -> str:
    """The name of the measure to show for each slice.

    This is the verdict's measure, unless that describes a whole trial (like the steps to a threshold) and so has no
    value on a slice. Accuracy is shown then.
    """
    measure = measure_name(results.metric)
    slice_metrics = (metric for metric in results.summaries if metric.count("/") == 2)  # split/slice/measure
    has_slices = any(metric != results.metric and measure_name(metric) == measure for metric in slice_metrics)
    return measure if has_slices or measure in (LOSS, *results.study.measures) else ACCURACY


def is_beyond_training(results: Results, trial: Trial, part: Slice) -> bool:
    """Whether a slice's problems are harder, longer or from another file than those that the trial trained on."""
    is_longer = part.task.layout().length > results.task_of(trial).layout().length
    has_its_own_file = part.data is not None and not part.data.cut_off
    return part.task.levels()[-1] > (trial.hardest or 0) or is_longer or has_its_own_file


def is_a_loop(trial: Trial) -> bool:
    """Whether the trial's model was trained to apply the same weights more than once, unlike a plain stack."""
    settings = trial.settings
    repeats = settings.get("model.loop.unrolls", 2) > 1 or settings.get("train.segments", 1) > 1
    return bool(repeats and settings.get("model.tied", True))


def scores_by_slice(results: Results) -> dict[str, SliceScores]:
    """The scores of the runs behind the answer at their own unroll counts, by slice name.

    The default slice has the empty name.
    """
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
    """One arm's scores on one slice, by unroll count."""

    scores: dict[int, Summary]
    collapsed: int | None
    """How many runs have under half of their best accuracy at the most unrolls. None for other measures."""
    runs: int


def summaries_by_unrolls(results: Results, arm: str, part: Slice, measure: str) -> dict[int, Summary]:
    """The arm's summary of a measure on a test slice, at each of the slice's unroll counts that has a value."""
    summaries = {}
    for count, name in zip(part.unrolls, part.unroll_names, strict=True):
        if summary := results.summary(arm, part.metric("test", measure, name)):
            summaries[count] = summary
    return summaries


def scores_by_unrolls(results: Results) -> dict[str, dict[str, ByUnrolls]]:
    """The looped arms' scores at several unroll counts, by slice name and then by arm.

    A slice is included if it sets several counts, has no exit rule, and has the default slice's difficulties.
    """
    measure = main_measure(results)
    found: dict[str, dict[str, ByUnrolls]] = defaultdict(dict)
    for arm in (row.arm for row in results.headline if is_a_loop(results.winner(row.arm))):
        default, *others = results.test_slices(arm)
        trials = results.standings[arm].scored
        for part in others:
            if len(part.unrolls) < 2 or part.exit or part.task.levels() != default.task.levels():
                continue
            if scores := summaries_by_unrolls(results, arm, part, measure):
                collapsed = sum(_collapses(trial, part) for trial in trials) if measure == ACCURACY else None
                found[part.name][arm] = ByUnrolls(scores, collapsed, len(trials))
    return dict(found)


def _collapses(trial: Trial, part: Slice) -> bool:
    """Whether the trial's accuracy at the slice's last unroll count is under half of its best on that slice."""
    metrics = [part.metric("test", ACCURACY, name) for name in part.unroll_names]
    accuracies = [trial.scores[metric].value if metric in trial.scores else 0 for metric in metrics]
    return accuracies[-1] < max(accuracies) / 2
