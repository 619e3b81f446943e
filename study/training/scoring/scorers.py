"""The scorers of a confirm trial on the test split. Each is called at every test, and returns the metrics then due."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import torch

from search_spaces.spec import metrics
from search_spaces.spec.metrics import on_test
from search_spaces.spec.schema import Threshold
from search_spaces.spec.slices import Slice, slices, slices_by_metric, stage_slices
from search_spaces.spec.splits import Splits
from study.training.backends import backend_for
from study.training.checkpoint import Checkpoint, TrialState
from study.training.interface import Assignment, Result, Score
from study.training.scoring.by_example import telling_rise
from study.training.scoring.continual import Entry, continual_scores
from study.training.scoring.evaluation import Evaluator, Scores
from study.training.scoring.probes import Prober
from tasks.reading.files import Files


class Moment(NamedTuple):
    """The point of a trial at which the scorers are called."""

    evaluation: int
    """The number of this evaluation on the test split, counted from 1."""
    ended: bool
    diverged: bool = False
    stage_points: int = 1
    """How many points of its stage's learning curve the evaluation counts for."""


Scorer = Callable[[Moment], Scores]


def scorers_for(assignment: Assignment, evaluator: Evaluator, state: TrialState) -> list[Scorer]:
    if assignment.objective:  # a search trial never sees the test split
        return []
    evaluation = assignment.evaluation
    parts = slices(evaluator.config.task, evaluation, "test")
    scorers: list[Scorer] = [partial(_every_slice, evaluator, parts)]
    if evaluation.threshold:
        scorers.append(partial(_time_to_threshold, evaluator, parts[0], evaluation.threshold, state))
    if by_stage := stage_slices(evaluator.config, evaluation, assignment.seed):
        scorers.append(partial(_continual, evaluator, by_stage, state))
    if assignment.probed:
        scorers.append(partial(_probes, Prober(evaluator, parts[0], assignment.seed)))
    return [*scorers, partial(_donor_costs, state)]


def score_checkpoint(
    checkpoint: Checkpoint, assignment: Assignment, wanted: list[str], files: Files, device: torch.device
) -> Result:
    """Scores a finished trial on the `wanted` metrics, whose test slices were added or changed after it ended."""
    model, config = checkpoint.load_model(files, device)
    backend = backend_for(model, config, assignment.backend or "auto")
    evaluation = assignment.evaluation
    by_metric = slices_by_metric(config, evaluation, "test")
    needed = {replace(by_metric[name], unrolls=()) for name in wanted}
    parts = [part for part in slices(config.task, evaluation, "test") if replace(part, unrolls=()) in needed]
    state = checkpoint.state
    scores = Evaluator(backend, Splits(config, evaluation, files), state, assignment.compared).scores(parts, "test")
    # The other metrics keep their stored values, as another back end may round differently.
    standing = by_metric.keys() - set(wanted)
    added = {name: score for name, score in scores.items() if name not in standing}
    return Result(state.step, state.flops, progress=1, scores=added)


def _every_slice(evaluator: Evaluator, parts: list[Slice], moment: Moment) -> Scores:
    return evaluator.scores(parts, "test") if moment.ended else {}


class _Point(NamedTuple):
    step: float
    flops: float
    value: float


def _crossing(threshold: float, curve: Sequence[Sequence[float]]) -> tuple[_Point, _Point] | None:
    """The point before a curve first reaches the threshold, and the point at which it does. The curve starts at 0."""
    points = [_Point(0.0, 0.0, 0.0), *map(_Point._make, curve)]
    return next(((before, after) for before, after in itertools.pairwise(points) if after.value >= threshold), None)


def time_to(threshold: float, curve: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The step and the FLOPs at which a curve of (step, FLOPs, value) first reaches the threshold, if it does.

    Between two evaluations, the curve is taken to be a straight line.
    """
    crossing = _crossing(threshold, curve)
    if crossing is None:
        return None
    before, after = crossing
    share = (threshold - before.value) / (after.value - before.value)
    return before.step + share * (after.step - before.step), before.flops + share * (after.flops - before.flops)


def _deviations_of_the_time(threshold: float, curve: Sequence[Sequence[float]], examples: int) -> tuple[float, float]:
    """The standard deviations of the steps and of the FLOPs to the threshold, over the test examples.

    Other examples would shift the whole curve up or down. So each is the standard deviation of a proportion that equals
    the threshold, divided by the curve's slope where it crosses.
    """
    crossing = _crossing(threshold, curve)
    assert crossing
    before, after = crossing
    deviation = math.sqrt(max(threshold * (1 - threshold), 1 / examples))
    rise = telling_rise(after.value - before.value, deviation / math.sqrt(examples))
    return deviation * (after.step - before.step) / rise, deviation * (after.flops - before.flops) / rise


def _time_to_threshold(
    evaluator: Evaluator, part: Slice, threshold: Threshold, state: TrialState, moment: Moment
) -> Scores:
    """Adds a point to the trial's test curve. At the trial's end, it reports the time to the threshold."""
    scores = evaluator.scores([part], "test")
    value = scores[threshold.metric].value if threshold.metric in scores else 0
    state.curve.append([state.step, state.flops, value])
    if not moment.ended:
        return scores
    # A run that never gets there counts as its whole budget. That is less than the truth, as threshold_reached says.
    whole = (evaluator.config.steps, evaluator.config.flops) if moment.diverged else (state.step, state.flops)
    reached = time_to(threshold.value, state.curve)
    examples = scores[threshold.metric].examples if threshold.metric in scores else 1
    deviations = _deviations_of_the_time(threshold.value, state.curve, examples) if reached else (0, 0)
    steps, flops = (Score(time, examples, own) for time, own in zip(reached or whole, deviations, strict=True))
    return {
        on_test(metrics.STEPS_TO_THRESHOLD): steps,
        on_test(metrics.FLOPS_TO_THRESHOLD): flops,
        on_test(metrics.THRESHOLD_REACHED): Score.exact(float(reached is not None)),
    }


def _continual(evaluator: Evaluator, by_stage: list[Slice], state: TrialState, moment: Moment) -> Scores:
    """Scores every stage's task, and adds that to the history. At the trial's end, it adds the continual metrics."""
    scores = evaluator.scores(by_stage, "test")
    row = {}
    for name, usual in evaluator.config.task.continual_measures().items():
        own_metrics = [part.metric("test", part.task.continual_measures().get(name, usual)) for part in by_stage]
        row[name] = [asdict(scores[metric]) for metric in own_metrics]
    state.history.append([state.stage, row, moment.stage_points])
    if not moment.ended:
        return scores
    history = [
        Entry(stage, {name: [Score(**score) for score in own] for name, own in row.items()}, points)
        for stage, row, points in state.history
    ]
    return scores | continual_scores(history, moment.diverged)


def _probes(prober: Prober, moment: Moment) -> Scores:
    """Runs the probes at the end, and at the evaluations 1, 2, 4, 8 and so on, as early training matters most."""
    return prober.scores() if moment.ended or moment.evaluation.bit_count() == 1 else {}


def _donor_costs(state: TrialState, moment: Moment) -> Scores:
    if not moment.ended or not state.donors:
        return {}
    return {
        on_test(metrics.DONOR_STEPS): Score.exact(sum(steps for steps, _ in state.donors.values())),
        on_test(metrics.DONOR_FLOPS): Score.exact(sum(flops for _, flops in state.donors.values())),
    }
