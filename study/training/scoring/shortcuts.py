"""Scores a task's shortcuts on the examples that a model is scored on."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from search_spaces.spec.metrics import ACCURACY, Metric
from search_spaces.spec.slices import Slice, within_samples
from search_spaces.spec.splits import Splits
from study.training.scoring.eval_batches import EvalBatch
from tasks.answers import Ratio
from tasks.base import Task
from tasks.batch import Layout
from tasks.draws import Split
from tasks.splits import TRAIN


class Shortcut(NamedTuple):
    value: float
    name: str


def best_shortcuts(
    part: Slice, split: Split, batches: Iterable[EvalBatch], splits: Splits, trained: Layout
) -> dict[str, Shortcut]:
    """The best shortcut for each measure.

    `batches` are the slice's, and `trained` is the layout of the problems that the model has trained on.
    """
    cache_key = ("shortcuts", replace(part, name="", unrolls=()), split, repr(trained), splits.evaluation.seed)
    rivals = splits.once(cache_key, partial(_every_shortcut, part, batches, splits, trained))
    best = {}
    for measure in filter(part.rates_answers, rivals):
        costs = [Metric.of(measure, part.task.measures()).cost(shortcut.value) for shortcut in rivals[measure]]
        best[measure] = rivals[measure][costs.index(min(costs))]

    if part.temperature is not None and ACCURACY in best:  # as if the shortcut guessed afresh each time
        once = best[ACCURACY]
        best[within_samples(part.samples)] = Shortcut(1 - (1 - once.value) ** part.samples, f"{once.name}_each_time")
    return best


def _every_shortcut(
    part: Slice, batches: Iterable[EvalBatch], splits: Splits, trained: Layout
) -> dict[str, list[Shortcut]]:
    """The score of every shortcut, by measure."""
    learned = None
    if splits.data[TRAIN] and type(part.task).learned_shortcuts is not Task.learned_shortcuts:
        training = splits.training_examples(splits.config.stage_tasks()[0])
        learned = part.task.learned_shortcuts(training) if len(training) else None  # a frozen model needs none
    # There can be a shortcut for each trained difficulty, so only running sums are held, by measure and shortcut.
    sums: dict[tuple[str, str], float] = defaultdict(float)
    counts: dict[tuple[str, str], float] = defaultdict(float)

    def add(examples: EvalBatch) -> None:
        """Adds a batch to the sums. As a function, it frees the batch's answers before the next is made."""
        by_name = part.task.shortcuts(examples.problems, part.task.levels(), trained)
        if learned:
            by_name = by_name | learned(examples.problems)
        for name, answers in by_name.items():
            for measure, values in examples.counted(part, examples.score(part, answers)).items():
                amounts, own_counts = values if isinstance(values, Ratio) else (values, torch.ones(len(values)))
                sums[measure, name] += float(amounts.double().nansum())
                counts[measure, name] += float(own_counts[~amounts.isnan()].double().sum())

    for examples in batches:
        add(examples)
    rivals = defaultdict(list)
    for (measure, name), total in sums.items():
        if counts[measure, name] and math.isfinite(total):
            rivals[measure].append(Shortcut(total / counts[measure, name], name))
    return dict(rivals)
