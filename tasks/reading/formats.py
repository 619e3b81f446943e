"""What every file format of a table provides: rows of cells, each with the number of its line."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tasks.reading.rows import BadRow, Rows

Columns = Mapping[str, str | int]
"""For each name that a reader uses, the file's name of that column, or its place from 1."""

Cells = tuple[str, ...]
"""A row. It is a tuple, because millions of lists would keep the garbage collector busy."""

Record = tuple[int, Cells]
"""The line at which a row starts, and the row."""


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Format(NamedTuple):
    """How to get a table's columns from the lines of its file."""

    records: Callable[[Iterable[str]], Iterator[Record]]
    """Splits the file's lines into rows. Titles, headings and blank rows are left out."""
    indices: dict[str, int]
    """The index in a row of each column that is read."""
    width: int | None
    """The most cells that a row may fill, or None if there is no limit."""

    @classmethod
    def in_order(cls, records: Callable[[Iterable[str]], Iterator[Record]], names: Iterable[str]) -> "Format":
        """The format of rows that have exactly these columns, in this order."""
        indices = {name: index for index, name in enumerate(names)}
        return cls(records, indices, len(indices))

    def columns_of(self, rows: list[Cells]) -> Rows:
        """Picks the columns from some rows. Missing cells are empty, and a cell beyond `width` raises BadRow."""
        width = self.width or max(self.indices.values()) + 1
        if set(map(len, rows)) != {width}:
            for row, cells in enumerate(rows):
                if self.width and any(cell.strip() for cell in cells[width:]):
                    raise BadRow(row, f"it has {len(cells)} cells, and the file has {width} columns")
            rows = [cells + ("",) * width for cells in rows]
        return Rows({name: [cells[index] for cells in rows] for name, index in self.indices.items()})


def normalized(column: str | int) -> str | int:
    """A column's name without its case and the spaces around it. A place is returned as it is."""
    return column.strip().lower() if isinstance(column, str) else column


def first_nonblank(lines: Iterable[str]) -> tuple[int, str]:
    """The number and the text of the first line that has more than delimiters, or (0, "") if there is none."""
    return next(((number, line) for number, line in enumerate(lines, 1) if line.strip('\n \t;,"')), (0, ""))
