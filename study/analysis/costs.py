"""What each arm costs, and what its budget buys."""

from collections import defaultdict
from statistics import fmean

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import VALIDATION_LOSS
from study.analysis.results import Results, Summary
from study.record.upgrade import inference_flops


def mean_costs(results: Results, arm: str) -> dict[str, float]:
    trials = results.standings[arm].scored
    return {
        "parameters": fmean(trial.parameters for trial in trials),
        "training FLOPs": fmean(trial.budget_flops for trial in trials),
        "inference FLOPs": fmean(inference_flops(trial, results.config, results.space.eval) for trial in trials),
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
