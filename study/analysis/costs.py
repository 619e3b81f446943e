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
    """The mean size and compute of some runs."""

    parameters: float
    steps: float
    flops: float
    optimizer_share: float
    """The optimizer's FLOPs divided by `flops`. They are a part of `flops` if the optimizer is charged."""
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
    """What a cost of inference is given for: a token or an example."""

    name: str
    tokens: int
    """The number of these units in one example."""


def unit_of_inference(results: Results, trial: Trial, part: Slice | None = None) -> Unit:
    """A token for a text, and else an example. The context is that of `part`, or of the default test slice."""
    default_context = results.space.eval.task.get("context", trial.settings.get("task.context", 0))
    context = getattr(part.task, "context", 0) if part else default_context
    is_a_text = context and results.study.metric(on_test(LOSS)).measure.per_token
    return Unit("token", context) if is_a_text else Unit("example", 1)


def best_trial(results: Results, runs: Runs) -> Trial:
    """The first trial of the search that was best on validation, at the budget that most of the runs have."""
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
