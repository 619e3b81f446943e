"""What a confirm trial is asked on the test split. Each scorer is called at every evaluation, and adds its metrics."""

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
    evaluation: int
    """Counted from 1."""
    ended: bool
    diverged: bool = False
    stage_points: int = 1
    """How many points of its stage's learning curve it stands for."""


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
    """On the metrics of test slices that were added or changed after its trial had ended."""
    model, config = checkpoint.load_model(files, device)
    backend = backend_for(model, config, assignment.backend or "auto")
    evaluation = assignment.evaluation
    by_metric = slices_by_metric(config, evaluation, "test")
    needed = {replace(by_metric[name], unrolls=()) for name in wanted}
    parts = [part for part in slices(config.task, evaluation, "test") if replace(part, unrolls=()) in needed]
    state = checkpoint.state
    scores = Evaluator(backend, Splits(config, evaluation, files), state, assignment.compared).scores(parts, "test")
    standing = by_metric.keys() - set(wanted)  # they stay as they are, though another back end rounds otherwise
    added = {name: score for name, score in scores.items() if name not in standing}
    return Result(state.step, state.flops, progress=1, scores=added)


def _every_slice(evaluator: Evaluator, parts: list[Slice], moment: Moment) -> Scores:
    return evaluator.scores(parts, "test") if moment.ended else {}


def time_to(threshold: float, curve: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """The step and the FLOPs at which a curve of (step, FLOPs, value) first reaches the threshold, if it does.

    Between two evaluations, the curve is taken to be a straight line.
    """
    for before, after in itertools.pairwise([(0.0, 0.0, 0.0), *curve]):
        if after[2] >= threshold:
            part = (threshold - before[2]) / (after[2] - before[2])
            return before[0] + part * (after[0] - before[0]), before[1] + part * (after[1] - before[1])
    return None


def _deviations_of_the_time(threshold: float, curve: Sequence[Sequence[float]], examples: int) -> tuple[float, float]:
    """What the test set's luck does to the steps and the FLOPs: other examples would shift the whole curve.

    So they are those of a share at the threshold, over the slope at which the curve crosses it.
    """
    before, after = next(pair for pair in itertools.pairwise([(0.0, 0.0, 0.0), *curve]) if pair[1][2] >= threshold)
    of_the_score = math.sqrt(max(threshold * (1 - threshold), 1 / examples))
    rise = telling_rise(after[2] - before[2], of_the_score / math.sqrt(examples))
    return of_the_score * (after[0] - before[0]) / rise, of_the_score * (after[1] - before[1]) / rise


def _time_to_threshold(
    evaluator: Evaluator, part: Slice, threshold: Threshold, state: TrialState, moment: Moment
) -> Scores:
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
    """At the evaluations 1, 2, 4, ..., as early times matter most, and at the end."""
    return prober.scores() if moment.ended or moment.evaluation.bit_count() == 1 else {}


def _donor_costs(state: TrialState, moment: Moment) -> Scores:
    if not moment.ended or not state.donors:
        return {}
    return {
        on_test(metrics.DONOR_STEPS): Score.exact(sum(steps for steps, _ in state.donors.values())),
        on_test(metrics.DONOR_FLOPS): Score.exact(sum(flops for _, flops in state.donors.values())),
    }
