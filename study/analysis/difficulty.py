"""Accuracy by difficulty, and by difficulty and unroll count."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from search_spaces.spec.metrics import ACCURACY, on_test
from search_spaces.spec.slices import Slice
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.slices import is_a_loop

Accuracies = dict[int, dict[str, Summary]]
"""By difficulty, and then by arm."""
Grid = dict[tuple[int, int], float]
"""The mean accuracy by difficulty and unroll count."""


class _Level(NamedTuple):
    """One difficulty of one of an arm's test slices."""

    arm: str
    variant: str
    level: int
    name: str
    part: Slice


def _levels(results: Results, kind: str, variant_setting: str) -> Iterator[_Level]:
    for arm in results.winners(kind):
        for part in results.test_slices(arm):
            variant = getattr(part.task, variant_setting, "")
            yield from (_Level(arm, variant, level, part.task.level_name(level), part) for level in part.task.levels())


def accuracies(results: Results, kind: str, variant_setting: str) -> dict[str, Accuracies]:
    """Of the runs behind the answer that have this kind of task, by the value of one of its settings."""
    found: dict[str, Accuracies] = defaultdict(lambda: defaultdict(dict))
    for arm, variant, level, name, _ in _levels(results, kind, variant_setting):
        if arm in results.behind and (
            summary := results.behind[arm].summary(results.study.metric(on_test(ACCURACY, name)))
        ):
            found[variant][level][arm] = summary
    return found


def grids(results: Results, kind: str, variant_setting: str) -> dict[tuple[str, str], Grid]:
    """By looped arm, and by the value of that setting."""
    found: dict[tuple[str, str], Grid] = defaultdict(dict)
    for arm, variant, level, name, part in _levels(results, kind, variant_setting):
        for unrolls, unroll_name in (
            zip(part.unrolls, part.unroll_names, strict=False) if is_a_loop(results.winner(arm)) else ()
        ):
            if summary := results.summaries.get(on_test(ACCURACY, name, unroll_name), {}).get(arm):
                found[arm, variant][level, unrolls] = summary.estimate.mean
    return found
