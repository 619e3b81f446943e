"""What a trial of several stages learned, kept and forgot, from its test scores over time.

The definitions are our reconstruction of those of Redman, Johnson and Robinson, arXiv 2605.05495.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from study.training.report import Score

Row = Mapping[str, Sequence[Score]]
"""One evaluation: for each continual measure, the score on each stage's task."""


def _mean(scores: Sequence[Score]) -> Score:
    shortcuts = [score.shortcut for score in scores if score.shortcut is not None]
    best = max(scores, key=lambda score: score.shortcut or 0)
    value, deviation = fmean(score.value for score in scores), fmean(score.deviation for score in scores)
    return Score(
        value, min(s.examples for s in scores), deviation, fmean(shortcuts) if shortcuts else None, best.shortcut_name
    )


def _change(before: Score, after: Score) -> Score:
    return Score(
        after.value - before.value, min(before.examples, after.examples), math.hypot(before.deviation, after.deviation)
    )


def continual_scores(history: Sequence[tuple[int, Row]], diverged: bool = False) -> dict[str, Score]:
    """`history` has each evaluation with the stage that it was made in. Each stage's last is at its end."""
    last = history[-1][1]
    stages = range(len(last["task_accuracy"]))
    # A stage that was never reached, as after a divergence, is taken to leave the model as it was.
    rows = [[row for at, row in history if at == stage] or [_latest_before(history, stage)] for stage in stages]
    scores = {f"test/{name}": _mean([rows[stage][-1][name][stage] for stage in stages]) for name in last}

    areas = [_mean([row["task_accuracy"][stage] for row in rows[stage]]) for stage in stages]
    scores["test/forward_transfer"] = _mean([_change(areas[0], area) for area in areas[1:]])
    changes = [_change(rows[stage][-1]["task_accuracy"][stage], last["task_accuracy"][stage]) for stage in stages[:-1]]
    # A trial that diverged was spared the training that makes one forget, so it gets the worst score.
    scores["test/performance_maintenance"] = replace(_mean(changes), value=-1.0) if diverged else _mean(changes)

    for name in last:
        for time in stages:
            scores |= {f"test/stage_{stage}.after_{time}/{name}": rows[time][-1][name][stage] for stage in stages}
    return scores


def _latest_before(history: Sequence[tuple[int, Row]], stage: int) -> Row:
    return next((row for at, row in reversed(history) if at < stage), history[0][1])
