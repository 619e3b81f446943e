"""Sudoku's files: a table, a puzzle a line, or grids of rows under title lines."""

import re
from collections.abc import Callable

from tasks.errors import BadInput
from tasks.reading.data_file import DataFile
from tasks.reading.rows import BadRow, Rows
from tasks.reading.tables import Table

HEADINGS = ("question,answer", "puzzle,solution", "quizzes,solutions", "question", "puzzle")

_DECORATION = re.compile(r"[\s|+,;=-]")
_CELLS = re.compile(r"[0-9.]+")
_CELLS_OF_A_PUZZLE = 14  # the 16 of the smallest puzzle, less two typing errors

Take = Callable[[str, str], None]
"""A callback that is given a puzzle and its answer, which may be empty. It raises ValueError to refuse them."""


def digits_of(written: str, size: int, name: str = "puzzle") -> list[int]:
    """Parses a grid into its digits, with 0 for a blank. Raises ValueError, in which `name` names the grid."""
    cells = _DECORATION.sub("", written)
    highest_digit = size if len(cells) == size**2 else 9  # a grid of another size is refused for its size, below
    if strange := re.search(f"[^0-{highest_digit}.]", cells):
        raise ValueError(f"its {name} has {strange[0]!r}. A cell is 1 to {size}, or . or 0 for a blank")
    if len(cells) != size**2:
        remedy = "Set task.size" if len(cells) in (16, 36, 81) else "A spreadsheet may have dropped leading zeros"
        raise ValueError(f"its {name} has {len(cells)} cells, and one of size {size} has {size**2}. {remedy}")
    return list(map(int, cells.replace(".", "0")))


def read_puzzles(file: DataFile, size: int, take: Take) -> None:
    """Hands each puzzle of a file to `take`. Raises BadInput with the line of a bad one."""
    table = Table.with_headings(file, HEADINGS, needs_columns=False)

    def take_rows(rows: Rows) -> None:
        for row, (puzzle, *answer) in enumerate(zip(*rows.columns.values(), strict=True)):
            try:
                take(puzzle, "".join(answer))
            except ValueError as error:
                raise BadRow(row, str(error)) from None

    if table.has_columns:
        table.read(take_rows)
    else:
        _read_lines(file, size, take)


def _read_lines(file: DataFile, size: int, take: Take) -> None:
    """Reads a file that is no table: each puzzle is one line, or `size` lines of one row each."""
    rows: list[str] = []  # the rows so far of a grid that spans several lines
    start = 0
    for number, line in enumerate(file.lines(), 1):
        start = start if rows else number
        cells = _DECORATION.sub("", line)
        first, *others = _CELLS.findall(_without_an_id(line, size)) or [""]
        try:
            if _CELLS.fullmatch(cells) and len(cells) == size:
                rows.append(cells)
            elif rows and cells:
                raise ValueError(f"its grid has {len(rows)} rows, and then {line.strip()[:40]!r} in line {number}")
            elif len(first) == size**2:  # a count or a rating may follow, beside the answer
                take(first, next((each for each in others if len(each) == size**2), ""))
            elif cells and not _is_a_title(line):
                take(cells, "")
            if len(rows) == size:
                take("".join(rows), "")
                rows = []
        except ValueError as error:
            raise BadInput(f"{file.name}, line {start}: {error}.") from None
    if rows:
        raise BadInput(f"{file.name}, line {start}: its grid ends after {len(rows)} of {size} rows.")


def _without_an_id(line: str, size: int) -> str:
    """Removes a first word that a whole puzzle follows.

    A word of about a puzzle's length is kept, because it is more likely a mistyped puzzle than an id.
    """
    named = re.match(rf"\s*([\w-]+)[\s,;:|]+(?=[0-9.]{{{size**2}}}(?![0-9.]))", line)
    return line[named.end() :] if named and abs(len(named[1]) - size**2) > size // 2 else line


def _is_a_title(line: str) -> bool:
    """Whether a line is a comment or a title, and not a mistyped puzzle."""
    has_a_word = bool(re.search(r"[^\W\d_]{2}", line))
    return line.lstrip().startswith("#") or (has_a_word and sum(map(len, _CELLS.findall(line))) < _CELLS_OF_A_PUZZLE)
