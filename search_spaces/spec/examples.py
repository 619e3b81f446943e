"""A file of examples, one a line, in the format of its task."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tasks.base import Task, rows_of
from tasks.errors import BadInput
from tasks.reading.files import Files, base_name
from tasks.reading.rows import Rows
from tasks.reading.tables import BadLine, Table
from tasks.reading.text import line_reader

MAX_DATA_BYTES = 10**9
_NUMBERS_AT_ONCE = 2**17


class Examples:
    """A file's problems, the easiest first. Each number is kept in as few bytes as will hold it."""

    def __init__(self, pieces_by_level: dict[int, list[Any]]) -> None:
        self.rows_by_level: dict[int, range] = {}
        pieces = []
        count = 0
        for level, own in sorted(pieces_by_level.items()):
            self.rows_by_level[level] = range(count, count + sum(len(piece[0]) for piece in own))
            count = self.rows_by_level[level].stop
            pieces += own
        self._kind = type(pieces[0])
        self._fields = [torch.cat(parts) for parts in zip(*pieces, strict=True)]

    def __len__(self) -> int:
        return len(self._fields[0])

    def at(self, rows: slice | Tensor) -> Any:
        return self._kind(*(_widened(field[rows]) for field in self._fields))

    def pieces(self, level: int) -> Iterator[Any]:
        """All the problems of one difficulty, some thousands at a time."""
        rows = self.rows_by_level[level]
        size = max(1, _NUMBERS_AT_ONCE // sum(field[0].numel() for field in self._fields))
        for start in rows[::size]:
            yield self.at(slice(start, min(start + size, rows.stop)))


def _narrowed(field: Tensor) -> Tensor:
    if field.dtype != torch.int64 or not field.numel():
        return field
    least, most = map(int, field.aminmax())
    kinds = (torch.int8, torch.int16, torch.int32, torch.int64)
    return field.to(next(kind for kind in kinds if torch.iinfo(kind).min <= least and most <= torch.iinfo(kind).max))


def _widened(field: Tensor) -> Tensor:
    return field if field.is_floating_point() or field.dtype == torch.bool else field.long()


def parse_examples(task: Task, data: bytes, source: str) -> Examples:
    """`source` names the file in messages."""
    if len(data) > MAX_DATA_BYTES:
        raise BadInput(f"{source} is larger than the limit of {MAX_DATA_BYTES:,} bytes.")
    pieces = defaultdict(list)

    def take(rows: Rows) -> None:
        if read := task.read_rows(rows):
            problems, levels = read
            problems = tree_map(_narrowed, problems)
            for level in levels.unique().tolist():
                pieces[level].append(rows_of(problems, levels == level))

    reads_columns = bool(task.headings) and type(task).read_rows is not Task.read_rows
    try:
        Table(line_reader(data, source), task.headings, reads_columns).read(take)
    except BadLine as error:
        raise BadInput(f"{source}, {error}.") from None
    if not pieces:
        raise BadInput(f"{source} has no examples.")
    return Examples(pieces)


def examples_of(task: Task, name: str, files: Files) -> Examples:
    """The same for a study's file. It is parsed once for all tasks that read it alike."""
    reader = task.plain()
    unread = {setting for convention in task.conventions for setting in convention}
    key = ("examples", name, type(reader), reader.model_dump_json(exclude=unread))
    return files.once(key, lambda: parse_examples(reader, files.read(name), base_name(name)))


def training_set(task: Task, name: str, files: Files) -> Examples:
    examples = examples_of(task, name, files)
    for level in task.levels():
        if level not in examples.rows_by_level:
            raise BadInput(f"{base_name(name)} has no example of difficulty {level}, which the task trains on.")
    return examples


def agrees_with_the_solver(task: Task, name: str, files: Files) -> bool:
    """Whether every example of a study's file has the targets that the task would give it."""
    examples = examples_of(task, name, files)
    pieces = (piece for level in examples.rows_by_level for piece in examples.pieces(level))
    return files.once(("agrees", name, task.plain()), lambda: all(map(task.plain().agrees_with, pieces)))
