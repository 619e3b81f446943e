"""The problems of a file."""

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
"""Some problems, and the difficulty of each."""


class Examples:
    """The easiest come first. Each number is kept in as few bytes as will hold it.

    Rows of different lengths are filled up with zeros.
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
        self._kind: Any = type(ordered[0]) if ordered else None
        self._fields = [_joined(parts, source) for parts in zip(*ordered, strict=True)]

    @classmethod
    def of_table(cls, table: Table, read_rows: Callable[[Rows], Piece | None]) -> "Examples":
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
        return len(self)

    def at(self, rows: slice | Tensor) -> Any:
        return self._kind(*(_widened(field[rows]) for field in self._fields))

    def pieces(self, level: int) -> Iterator[Any]:
        """All the problems of one difficulty, some thousands at a time."""
        rows = self.rows_by_level[level]
        size = max(1, _NUMBERS_AT_ONCE // sum(field.numel() for field in self.at(slice(1))))
        for start in rows[::size]:
            yield self.at(slice(start, min(start + size, rows.stop)))

    def where(self, is_kept: Callable[[Any, int], Tensor]) -> "Examples":
        """`is_kept` is given some problems and their difficulty."""

        def kept() -> Iterator[Piece]:
            for level in self.rows_by_level:
                for problems in self.pieces(level):
                    own = is_kept(problems, level)
                    yield type(problems)(*(field[own] for field in problems)), torch.full([int(own.sum())], level)

        return Examples(kept(), self.source)

    def portion(self, split: Split, cut_off: tuple[Split, ...], split_of: Callable[[Any], Tensor]) -> "Examples":
        """A split's part of the file. Those that are `cut_off` have no file of their own, and training has the rest."""
        if not cut_off:
            return self
        own = [split] if split in cut_off else [each for each in SPLITS if each not in cut_off]
        numbers = torch.tensor(list(map(SPLITS.index, own)))
        return self.where(lambda problems, _: torch.isin(split_of(problems), numbers))


def _joined(parts: tuple[Tensor, ...], source: str) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    rows = sum(map(len, parts))
    if rows * torch.Size(shape).numel() > _MOST_NUMBERS:
        raise BadInput(
            f"{source} has {rows:,} rows, the longest of {torch.Size(shape).numel():,} numbers. "
            f"Their product is above the limit of {_MOST_NUMBERS:,}."
        )
    kind = torch.cat([part[:0].flatten() for part in parts]).dtype
    whole = torch.zeros(rows, *shape, dtype=kind)
    for place, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole


def _narrowed(field: Tensor) -> Tensor:
    if field.dtype != torch.int64 or not field.numel():
        return field
    least, most = map(int, field.aminmax())
    kinds = (torch.int8, torch.int16, torch.int32, torch.int64)
    return field.to(next(kind for kind in kinds if torch.iinfo(kind).min <= least and most <= torch.iinfo(kind).max))


def _widened(field: Tensor) -> Tensor:
    return field if field.is_floating_point() or field.dtype == torch.bool else field.long()
