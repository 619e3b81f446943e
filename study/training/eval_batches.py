"""The examples that a slice is scored on. They depend on no model and no device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from search_spaces.spec.examples import examples_of
from search_spaces.spec.files import Files
from search_spaces.spec.slices import Slice
from tasks.base import Answers, Batch, Layout
from tasks.draws import Draws, Split

_MOST_ROWS = 1024
_MOST_TRACE_STEPS = 2**20


class EvalBatch(NamedTuple):
    """Problems of one difficulty, so that an aligned loop can answer them together."""

    levels: range
    problems: Any
    batch: Batch
    numbers: Tensor

    def score(self, part: Slice, answers: Answers) -> dict[str, Tensor]:
        return part.task.score(self.problems, self.batch.targets, answers, self.levels)


def eval_batches(
    part: Slice, layout: Layout, seed: int, split: Split, files: Files | None = None
) -> Iterator[EvalBatch]:
    """A slice's examples: those of its file, or else generated ones, spread evenly over its difficulties."""
    if part.data:
        yield from _of_a_file(part, layout, examples_of(part.task, part.data, files or Files()))
        return
    levels = part.task.levels()
    for offset, level in enumerate(levels[: part.examples]):
        one_level = range(level, level + 1)
        for numbers in torch.arange(offset, part.examples, len(levels)).split(_MOST_ROWS):
            problems = part.task.draw(Draws(seed, split, numbers), one_level)
            yield EvalBatch(one_level, problems, _encoded(part, problems, layout, one_level), numbers)


def _of_a_file(part: Slice, layout: Layout, by_level: dict[int, Any]) -> Iterator[EvalBatch]:
    start = 0
    for level, all_problems in by_level.items():
        one_level = range(level, level + 1)
        for fields in zip(*(field.split(_MOST_ROWS) for field in all_problems), strict=True):
            problems = type(all_problems)(*fields)
            numbers = torch.arange(start, start + len(fields[0]))
            yield EvalBatch(one_level, problems, _encoded(part, problems, layout, one_level), numbers)
            start += len(numbers)


def _encoded(part: Slice, problems: Any, layout: Layout, levels: range) -> Batch:
    """Scoring reads no trace. That has a target for each step of work, so the batch is made in pieces."""
    rows = max(1, _MOST_TRACE_STEPS // (max(1, levels.start) * part.task.layout().answers))
    pieces = []
    for fields in zip(*(field.split(rows) for field in problems), strict=True):
        batch = part.task.encode(type(problems)(*fields), layout, levels)
        pieces.append(replace(batch, trace=None, targets=batch.targets.clone()))  # they may be a view of the trace
    return Batch.join(pieces)
