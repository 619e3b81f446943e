"""The examples that a slice is scored on. They depend on no weights and no device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from search_spaces.spec.slices import Slice
from search_spaces.spec.splits import Splits
from tasks.answers import Answers, Scored
from tasks.batch import Batch, Layout, rows_of
from tasks.draws import Draws, Split

_MOST_ROWS = 1024
_MOST_TRACE_STEPS = 2**17


class Level(NamedTuple):
    """A slice's examples of one difficulty."""

    level: int
    numbers: Tensor
    """The examples' numbers in the split's stream, or their rows in the file."""
    trained_on: bool
    excluded_from_total: bool
    """Whether the examples count only in their own difficulty's metrics, and not in the slice's overall ones.

    That is the case for a difficulty that is trained on, in a slice that also has held-out difficulties.
    """


class EvalBatch(NamedTuple):
    """Problems of one difficulty, so that an aligned loop can answer them together."""

    levels: range
    problems: Any
    batch: Batch
    numbers: Tensor
    trained_on: bool
    excluded_from_total: bool

    def score(self, part: Slice, answers: Answers) -> Scored:
        return part.task.score(self.problems, self.batch.targets, answers, self.levels)

    def counted(self, part: Slice, by_measure: Scored) -> Scored:
        """The measures that these examples count in: all, or only their difficulty's if `excluded_from_total`."""
        prefix = f"{part.task.level_name(self.levels.start)}/" if self.excluded_from_total else ""
        return {measure: values for measure, values in by_measure.items() if measure.startswith(prefix)}


def levels_of(part: Slice, splits: Splits, split: Split) -> list[Level]:
    """A slice's examples by difficulty. They come from its file, or are generated evenly over its difficulties."""
    task = part.task
    levels = list(splits.scored_examples(task, part.data).rows_by_level if part.data else task.levels())
    held_out = [level for level in levels if not splits.trained_on(task, level)]
    file_rows = {level: splits.scored_rows(task, part.data, level) for level in levels} if part.data else {}
    if file_rows and (most := splits.evaluation.most_examples.get("val" if split == "val" else "test")):
        chosen = _evenly_spaced(torch.cat(list(file_rows.values())), most)  # so the difficulties keep their shares
        file_rows = {level: rows[torch.isin(rows, chosen)] for level, rows in file_rows.items()}
    found = []
    for level in levels:
        # The held-out difficulties share all of the slice's examples, as they alone make up its overall metrics.
        sharing = held_out if level in held_out else levels
        count = len(range(sharing.index(level), part.examples, len(sharing)))
        if part.data:
            numbers = file_rows[level]
        elif count:
            numbers = splits.scored_numbers(task, split, level, count)
        else:
            continue
        if len(numbers):
            trained_on = level not in held_out and not (part.data and splits.is_unseen(task, part.data, level))
            excluded_from_total = level not in held_out and bool(held_out)
            found.append(Level(level, numbers, trained_on, excluded_from_total))
    return found


def _evenly_spaced(numbers: Tensor, most: int) -> Tensor:
    return numbers if len(numbers) <= most else numbers[torch.arange(most) * len(numbers) // most]


def eval_batches(part: Slice, splits: Splits, split: Split) -> Iterator[EvalBatch]:
    for level, all_numbers, trained_on, excluded_from_total in levels_of(part, splits, split):
        one_level = range(level, level + 1)
        for numbers in all_numbers.split(_MOST_ROWS):
            if part.data:
                problems = splits.scored_examples(part.task, part.data).at(numbers)
            else:
                problems = part.task.draw(Draws(splits.evaluation.seed, split, numbers), one_level)
            batch = _encoded(part, problems, splits.config.layout, one_level)
            yield EvalBatch(one_level, problems, batch, numbers, trained_on, excluded_from_total)


def _encoded(part: Slice, problems: Any, layout: Layout, levels: range) -> Batch:
    """Encodes problems as a batch without a trace, which scoring does not read.

    A trace has a target for each step of work and can be large, so the problems are encoded in pieces. Each piece is
    joined to the batch at once: small tensors left between the freed traces would fragment the heap.
    """
    rows = max(1, _MOST_TRACE_STEPS // (max(1, levels.start) * part.task.layout().answers))

    def piece(first: int) -> Batch:
        batch = part.task.encode(rows_of(problems, slice(first, first + rows)), layout, levels)
        return replace(batch, trace=None, targets=batch.targets.clone())  # they may be a view of the trace

    pieces = map(piece, range(0, len(problems[0]), rows))
    return reduce(lambda so_far, more: Batch.join([so_far, more]), pieces)
