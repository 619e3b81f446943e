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
"""Accuracy summaries by difficulty, and then by arm."""
Grid = dict[tuple[int, int], float]
"""The mean accuracy by (difficulty, unroll count)."""


class _Level(NamedTuple):
    """One difficulty of one of an arm's test slices."""

    arm: str
    variant: str
    level: int
    name: str
    part: Slice


def _levels(results: Results, kind: str, variant_setting: str) -> Iterator[_Level]:
    """Every difficulty of every test slice, for each scored arm whose task is of this kind."""
    for arm in results.winners(kind):
        for part in results.test_slices(arm):
            variant = getattr(part.task, variant_setting, "")
            yield from (_Level(arm, variant, level, part.task.level_name(level), part) for level in part.task.levels())


def accuracies(results: Results, kind: str, variant_setting: str) -> dict[str, Accuracies]:
    """The accuracies of the runs behind the answer whose task is of this kind, for each variant of the task.

    A variant is a value of the task setting that `variant_setting` names, such as pointer chasing's `mapping`.
    """
    by_variant: dict[str, Accuracies] = defaultdict(lambda: defaultdict(dict))
    for arm, variant, level, name, _ in _levels(results, kind, variant_setting):
        if arm not in results.behind:
            continue
        metric = results.study.metric(on_test(ACCURACY, name))
        if summary := results.behind[arm].summary(metric):
            by_variant[variant][level][arm] = summary
    return by_variant


def grids(results: Results, kind: str, variant_setting: str) -> dict[tuple[str, str], Grid]:
    """A grid of accuracies for each (looped arm, variant). A variant is a value of the task's `variant_setting`."""
    by_arm_and_variant: dict[tuple[str, str], Grid] = defaultdict(dict)
    for arm, variant, level, name, part in _levels(results, kind, variant_setting):
        if not is_a_loop(results.winner(arm)):
            continue
        for unrolls, unroll_name in zip(part.unrolls, part.unroll_names, strict=False):
            if summary := results.summaries.get(on_test(ACCURACY, name, unroll_name), {}).get(arm):
                by_arm_and_variant[arm, variant][level, unrolls] = summary.estimate.mean
    return by_arm_and_variant
