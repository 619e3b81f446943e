"""What a trial of several stages learned, kept and forgot, from its test scores over time.

The definitions are our reconstruction of those of Redman, Johnson and Robinson, arXiv 2605.05495.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import (
    FORWARD_TRANSFER,
    PERFORMANCE_MAINTENANCE,
    TASK_ACCURACY,
    TRANSFER_LOG_RATIO,
    on_test,
    stage_metric,
)
from study.training.interface import Score

Row = Mapping[str, Sequence[Score]]
"""One evaluation: for each continual measure, the score on each stage's task."""


class Entry(NamedTuple):
    """One evaluation of a trial with several stages."""

    stage: int
    """The stage in which the evaluation was made."""
    row: Row
    points: int
    """How many of the evenly spaced points of that stage's learning curve the evaluation counts for."""


def _mean(scores: Sequence[Score]) -> Score:
    shortcuts = [score.shortcut for score in scores if score.shortcut is not None]
    return Score(
        value=fmean(score.value for score in scores),
        examples=min(score.examples for score in scores),
        deviation=fmean(score.deviation for score in scores),
        shortcut=fmean(shortcuts) if shortcuts else None,
        shortcut_name=max(scores, key=lambda score: score.shortcut or 0).shortcut_name,
    )


def _change(before: Score, after: Score) -> Score:
    return Score(
        value=after.value - before.value,
        examples=min(before.examples, after.examples),
        deviation=math.hypot(before.deviation, after.deviation),
    )


def _entries_of(history: Sequence[Entry], stage: int) -> list[Entry]:
    """The evaluations of one stage.

    A stage that was never reached, as after a divergence, is taken to leave the model as it was.
    """
    own = [entry for entry in history if entry.stage == stage]
    earlier = [entry for entry in history if entry.stage < stage]
    return own or earlier[-1:] or [history[0]]


def _learning_curve(entries: Sequence[Entry], stage: int) -> list[Score]:
    """A stage's accuracy on its own task, at evenly spaced points.

    Other evaluations, such as at a rung, are left out, as they would give one stage more early points than another.
    """
    curve = [entry.row[TASK_ACCURACY][stage] for entry in entries for _ in range(entry.points)]
    return curve or [entries[-1].row[TASK_ACCURACY][stage]]


def _log_errors(curve: Sequence[Score]) -> Score:
    """log₂ of the area above a learning curve that starts at 0, by trapezoids."""
    accuracy = _mean(curve)
    errors = 1 - accuracy.value + curve[-1].value / (2 * len(curve))
    return Score(math.log2(errors), accuracy.examples, accuracy.deviation / (errors * math.log(2)))


def continual_scores(history: Sequence[Entry], diverged: bool = False) -> dict[str, Score]:
    """The continual-learning metrics of a finished trial. Each stage's last entry must be from that stage's end."""
    last = history[-1].row
    stages = range(len(last[TASK_ACCURACY]))
    entries = [_entries_of(history, stage) for stage in stages]
    at_end = [of_a_stage[-1].row for of_a_stage in entries]
    scores = {on_test(name): _mean([at_end[stage][name][stage] for stage in stages]) for name in last}

    curves = [_learning_curve(entries[stage], stage) for stage in stages]
    areas = list(map(_mean, curves))
    scores[on_test(FORWARD_TRANSFER)] = _mean([_change(areas[0], area) for area in areas[1:]])
    first_errors, *later_errors = map(_log_errors, curves)
    scores[on_test(TRANSFER_LOG_RATIO)] = _mean([_change(errors, first_errors) for errors in later_errors])

    changes = [_change(at_end[stage][TASK_ACCURACY][stage], last[TASK_ACCURACY][stage]) for stage in stages[:-1]]
    maintenance = _mean(changes)
    if diverged:  # the trial skipped the training that causes forgetting, and must not gain from that
        maintenance = replace(maintenance, value=-1.0)
    scores[on_test(PERFORMANCE_MAINTENANCE)] = maintenance

    for name, after, stage in itertools.product(last, stages, stages):
        scores[stage_metric(name, stage, after)] = at_end[after][name][stage]
    return scores
