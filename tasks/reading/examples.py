"""The examples of a data file, stored compactly and ordered by difficulty."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tasks.draws import Split
from tasks.errors import BadInput
from tasks.reading.rows import Rows
from tasks.reading.tables import Table
from tasks.splits import SPLITS

_NUMBERS_AT_ONCE = 2**17
_MOST_NUMBERS = 2**31

Piece = tuple[Any, Tensor]
"""A batch of problems, and the difficulty of each."""


class Examples:
    """A file's problems, with the easiest first. Integers are stored in the smallest type that holds them.

    Rows of different lengths are padded with zeros.
    """

    unit = "rows"
    """What `size` counts."""

    def __init__(self, pieces: Iterable[Piece], source: str) -> None:
        """`source` names the file in messages."""
        self.source = source
        by_level = defaultdict(list)
        for problems, levels in pieces:
            narrow = tree_map(_narrowed, problems)
            for level in levels.unique().tolist():
                rows = (levels == level).nonzero()[:, 0]
                by_level[level].append(type(narrow)(*(field.index_select(0, rows) for field in narrow)))
        self.rows_by_level: dict[int, range] = {}
        ordered = []
        count = 0
        for level, own in sorted(by_level.items()):
            self.rows_by_level[level] = range(count, count + sum(len(piece[0]) for piece in own))
            count = self.rows_by_level[level].stop
            ordered += own
        self._problem_type: Any = type(ordered[0]) if ordered else None
        self._fields = [_joined(parts, source) for parts in zip(*ordered, strict=True)]

    @classmethod
    def of_table(cls, table: Table, read_rows: Callable[[Rows], Piece | None]) -> "Examples":
        """Reads a table with `read_rows`, which turns a batch of rows into problems and their difficulties."""
        pieces = []

        def take(rows: Rows) -> None:
            if piece := read_rows(rows):
                pieces.append((tree_map(_narrowed, piece[0]), piece[1]))

        table.read(take)
        return cls(pieces, table.file.name)

    def __len__(self) -> int:
        return sum(map(len, self.rows_by_level.values()))

    @property
    def size(self) -> int:
        """The amount of data, in `unit`s."""
        return len(self)

    def at(self, rows: slice | Tensor) -> Any:
        """The problems at these rows, with integers as int64."""
        return self._problem_type(*(_widened(field[rows]) for field in self._fields))

    def pieces(self, level: int) -> Iterator[Any]:
        """Yields all problems of one difficulty, some thousands at a time."""
        rows = self.rows_by_level[level]
        size = max(1, _NUMBERS_AT_ONCE // sum(field.numel() for field in self.at(slice(1))))
        for start in rows[::size]:
            yield self.at(slice(start, min(start + size, rows.stop)))

    def where(self, is_kept: Callable[[Any, int], Tensor]) -> "Examples":
        """The examples that `is_kept` selects.

        It is given a batch of problems and their difficulty, and returns a mask.
        """

        def kept() -> Iterator[Piece]:
            for level in self.rows_by_level:
                for problems in self.pieces(level):
                    own = is_kept(problems, level)
                    yield type(problems)(*(field[own] for field in problems)), torch.full([int(own.sum())], level)

        return Examples(kept(), self.source)

    def portion(self, split: Split, cut_off: tuple[Split, ...], split_of: Callable[[Any], Tensor]) -> "Examples":
        """The part of the training file that belongs to `split`.

        `cut_off` are the splits that have no file of their own and so are taken from this one. Training has the rest.
        """
        if not cut_off:
            return self
        included = [split] if split in cut_off else [each for each in SPLITS if each not in cut_off]
        numbers = torch.tensor(list(map(SPLITS.index, included)))
        return self.where(lambda problems, _: torch.isin(split_of(problems), numbers))


def _joined(parts: tuple[Tensor, ...], source: str) -> Tensor:
    """Concatenates the parts of one field, padded with zeros to the largest shape."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    rows = sum(map(len, parts))
    if rows * torch.Size(shape).numel() > _MOST_NUMBERS:
        raise BadInput(
            f"{source} has {rows:,} rows, the longest of {torch.Size(shape).numel():,} numbers. "
            f"Their product is above the limit of {_MOST_NUMBERS:,}."
        )
    widest_dtype = torch.cat([part[:0].flatten() for part in parts]).dtype
    whole = torch.zeros(rows, *shape, dtype=widest_dtype)
    for place, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole


def _narrowed(field: Tensor) -> Tensor:
    """An int64 tensor in the smallest integer type that holds its values. Other tensors stay as they are."""
    if field.dtype != torch.int64 or not field.numel():
        return field
    least, most = map(int, field.aminmax())
    kinds = (torch.int8, torch.int16, torch.int32, torch.int64)
    return field.to(next(kind for kind in kinds if torch.iinfo(kind).min <= least and most <= torch.iinfo(kind).max))


def _widened(field: Tensor) -> Tensor:
    """Undoes `_narrowed`."""
    return field if field.is_floating_point() or field.dtype == torch.bool else field.long()
