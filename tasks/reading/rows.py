"""A batch of a data file's rows, which a task reads a column at a time."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LINE = "line"
"""The name of the only column of a file that is read as plain lines."""

_ALLOWED_BYTES = b"0123456789 \n"


class BadRow(ValueError):
    """A row is refused. `row` is its index in the batch."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class Numbers(NamedTuple):
    """The whole numbers of a column whose cells may hold different counts of them."""

    values: Tensor  # [numbers]: the numbers of all cells, one after another
    counts: Tensor  # [rows]: how many each cell has

    def padded(self, width: int, filler: int) -> Tensor:
        """The numbers as [rows, width], padded with `filler`. No cell may have more than `width`."""
        if len(self.values) == len(self.counts) * width:
            return self.values.view(-1, width)
        present = torch.arange(width) < self.counts[:, None]
        return torch.full(present.shape, filler).masked_scatter(present, self.values)


def numbers_in(lines: bytes) -> Numbers:
    """Parses lines that hold only digits and spaces, and that each end in a line feed.

    A number beyond int64 becomes the largest int64.
    """
    parsed = np.fromstring(lines.replace(b"\n", b" -1 "), np.int64, sep=" ")  # -1 marks the end of a line
    is_an_end = parsed < 0
    counts = np.diff(np.flatnonzero(is_an_end), prepend=-1) - 1
    return Numbers(torch.from_numpy(parsed.compress(~is_an_end)), torch.from_numpy(counts))


def require(holds: Tensor, cause: Callable[[int], str]) -> None:
    """Raises BadRow for the first row in which `holds` is false. `cause` gives the message for a row's index."""
    if not holds.all():
        row = int(holds.int().argmin())
        raise BadRow(row, cause(row))


class Rows:
    """The cells of some rows, by column name."""

    def __init__(self, columns: Mapping[str, Sequence[str]]) -> None:
        self.columns = columns

    def lines(self) -> Sequence[str]:
        """Each row as one line, with commas between its cells."""
        if LINE in self.columns:
            return self.columns[LINE]
        text = io.StringIO()
        rows = zip(*self.columns.values(), strict=True)
        csv.writer(text, lineterminator="\n").writerows([" ".join(cell.split()) for cell in row] for row in rows)
        return text.getvalue().split("\n")[:-1]

    def numbers(self, column: str, allowed: range | None = None) -> Numbers:
        """Parses a column of whole numbers with spaces between them. Raises BadRow, also for one outside `allowed`."""
        cells = self.columns[column]
        lines = _as_lines(cells)
        if lines.translate(None, _ALLOWED_BYTES) or lines.count(b"\n") != len(cells):
            row = next(row for row, cell in enumerate(cells) if _as_lines([cell]).strip(b"0123456789 ") != b"\n")
            raise BadRow(row, f"{column} is {cells[row][:60]!r}, and should be whole numbers with spaces between them")
        numbers = numbers_in(lines)
        if allowed is None:
            return numbers
        outside = (numbers.values < allowed[0]) | (numbers.values > allowed[-1])
        if outside.any():
            place = int(outside.int().argmax())
            row = int((numbers.counts.cumsum(0) <= place).sum())
            written = cells[row].split()[place - int(numbers.counts[:row].sum())]
            cause = f"{column} has {written[:30]}, and the task's settings allow {allowed[0]} to {allowed[-1]}"
            raise BadRow(row, cause)
        return numbers

    def several(self, column: str, allowed: range, count: int) -> Tensor:
        """Parses a column that has exactly `count` numbers in each cell, as [rows, count]."""
        values, counts = self.numbers(column, allowed)
        require(counts == count, lambda row: f"{column} has {counts[row]} numbers, and should have {count}")
        return values.view(-1, count)

    def single(self, column: str, allowed: range) -> Tensor:
        """Parses a column that has one number in each cell, as [rows]."""
        return self.several(column, allowed, count=1)[:, 0]

    def check_target(self, solved: Tensor) -> None:
        """Raises BadRow if a row has a target that differs from `solved`, [rows]. The target is optional."""
        if "target" in self.columns:
            targets = self.numbers("target")
            require(targets.counts <= 1, lambda row: f"target has {targets.counts[row]} numbers, and should have 1")
            right = (targets.padded(1, 0)[:, 0] == solved) | (targets.counts == 0)
            require(right, lambda row: f"the target is wrong: it should be {solved[row]}")


def _as_lines(cells: Sequence[str]) -> bytes:
    """The cells as lines for `numbers_in`, each with a line feed."""
    lines = "\n".join([*cells, ""]).replace("\t", " ")
    if "." in lines:  # pandas writes 27 as 27.0 in a column of floats
        lines = lines.replace(".0\n", "\n")
    return lines.encode()
