"""What each arm costs, and what its budget buys."""

from collections import defaultdict
from statistics import fmean

from models.loop import Run
from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import INFERENCE_FLOPS, VALIDATION_LOSS, on_test
from study.analysis.results import Results, Summary
from study.record.entries import Trial


def _inference_flops(results: Results, trial: Trial) -> float:
    """Of the default test slice. Version 0.1.0 did not record it, but its loops all had set counts."""
    if score := trial.scores.get(on_test(INFERENCE_FLOPS)):
        return score.value
    config = results.config(trial)
    levels = config.task.changed(results.space.eval.task).levels()
    ends = [config.model.loop.scored(level) for level in (levels[0], levels[-1])]  # the cost is linear in between
    return fmean(config.inference_flops(config.example(), Run(unrolls)) for unrolls in ends)


def mean_costs(results: Results, arm: str) -> dict[str, float]:
    trials = results.standings[arm].scored
    return {
        "parameters": fmean(trial.parameters for trial in trials),
        "training FLOPs": fmean(trial.budget_flops for trial in trials),
        "inference FLOPs": fmean(_inference_flops(results, trial) for trial in trials),
        "worker seconds": fmean(trial.seconds for trial in trials),
    }


def along_the_ladder(results: Results, family: str) -> list[tuple[float, Summary]]:
    """The family's FLOPs and score at each budget that has a score."""
    rungs = []
    for share in results.shares:
        arm = arm_name(family, share)
        summary = results.summary(arm, results.metric)
        if summary:
            rungs.append((fmean(trial.budget_flops for trial in results.all_standings[arm].scored), summary))
    return rungs


def loss_by_size(results: Results, arm: str) -> dict[int, float]:
    """The lowest final validation loss at each size, among the trials that trained to the end."""
    standing = results.all_standings[arm]
    losses = defaultdict(list)
    for trial in standing.search or standing.confirm:
        if trial.outcome == "completed":
            losses[trial.parameters].append(results.curve(trial, VALIDATION_LOSS)[-1][1])
    return {size: min(losses[size]) for size in sorted(losses)}
