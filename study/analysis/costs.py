"""What each arm costs, and what its budget buys."""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import INFERENCE_FLOPS, LOSS, on_test
from search_spaces.spec.slices import Slice
from study.analysis.results import Results
from study.analysis.runs import Runs, Summary
from study.record.entries import Trial
from study.record.standings import winner


class Size(NamedTuple):
    """Means over some runs."""

    parameters: float
    steps: float
    flops: float
    optimizer_share: float
    """The optimizer's FLOPs over `flops`, of which they are a part unless they are not charged."""
    inference_flops: float | None
    """FLOPs for one `unit_of_inference`. None while no run has that score."""


def size_of(results: Results, runs: Runs) -> Size:
    trials = runs.trials
    inference_flops = [
        score.value / unit_of_inference(results, trial).tokens
        for trial in trials
        if (score := trial.scores.get(on_test(INFERENCE_FLOPS)))
    ]
    return Size(
        fmean(trial.parameters for trial in trials),
        fmean(trial.steps for trial in trials),
        fmean(trial.flops for trial in trials),
        sum(trial.optimizer_flops for trial in trials) / (sum(trial.flops for trial in trials) or 1),
        fmean(inference_flops) if inference_flops else None,
    )


class Unit(NamedTuple):
    """What a cost of inference is given for."""

    name: str
    tokens: int
    """How many of them an example has."""


def unit_of_inference(results: Results, trial: Trial, part: Slice | None = None) -> Unit:
    """A token of a text, and else an example. It is that of the default test slice, unless another is given."""
    of_the_default = results.space.eval.task.get("context", trial.settings.get("task.context", 0))
    context = getattr(part.task, "context", 0) if part else of_the_default
    is_a_text = context and results.study.metric(on_test(LOSS)).measure.per_token
    return Unit("token", context) if is_a_text else Unit("example", 1)


def best_trial(results: Results, runs: Runs) -> Trial:
    """At the budget that most of the runs have, the first of the search that was best on validation."""
    [(arm, _)] = Counter(unit[0].arm for unit in runs.units).most_common(1)
    trials = [trial for trial in runs.trials if trial.arm == arm]
    best = winner([trial for trial in runs.search if trial.arm == arm], results.study.objective)
    return next((trial for trial in trials if best and trial.search == best.search), trials[0])


def along_the_ladder(results: Results, family: str) -> list[tuple[float, Summary]]:
    """The family's FLOPs and score at each budget that has a score."""
    rungs = []
    for share in results.shares:
        arm = arm_name(family, share)
        summary = results.summary(arm, results.metric)
        if summary:
            rungs.append((fmean(trial.budget_flops for trial in results.all_standings[arm].scored), summary))
    return rungs
