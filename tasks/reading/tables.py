"""A data file's lines as rows, a few thousand at a time: a table under one of a task's headings, or just lines."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tasks.reading.rows import LINE, BadRow, Rows

_DELIMITERS = ("\t", ";", ",")  # a file with one of the first two may have commas in its cells
_LINES_ABOVE_A_HEADING = 20
_CHARACTERS_AT_ONCE = 2**20

Record = tuple[str, ...]  # lists in their millions would keep the garbage collector busy


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Form(NamedTuple):
    """How a file is laid out."""

    delimiter: str | None
    """None if each line is one cell."""
    places: dict[str, int]
    """Of the columns that are read."""
    width: int
    """How many cells a row can fill."""
    heading: Record | None = None
    titles: int = 0
    """The lines above the heading."""


class Table:
    def __init__(self, lines: Callable[[], Iterable[str]], headings: Sequence[str], needs_columns: bool) -> None:
        """`lines` reads the file from its start. One without a heading is split only if columns are needed."""
        self._lines = lines
        top = list(itertools.islice(lines(), _LINES_ABOVE_A_HEADING))
        columns = [heading.split(",") for heading in headings]
        form = _by_heading(top, columns)
        if form is None and needs_columns:
            form = _by_first_row(lines(), columns)
        self._form = form or _Form(None, {LINE: 0}, 1)
        self._rows_at_once = max(1, min(8192, _CHARACTERS_AT_ONCE // max(map(len, top), default=1)))

    def read(self, reader: Callable[[Rows], object]) -> None:
        """Hands all rows to the reader. Raises BadLine for the first that it refuses with BadRow."""
        records = self._records()
        done = 0
        try:
            while chunk := list(map(tuple, itertools.islice(records, self._rows_at_once))):
                filled = self._filled(chunk)
                if filled:
                    self._read_up_to_the_first_fault(reader, filled)
                done += len(filled)
        except BadRow as error:
            raise BadLine(self._line_of(done + error.row), str(error)) from None
        except csv.Error as error:
            raise BadLine(self._line_of(None), f"its quotes do not pair up, or it is no table ({error})") from None

    def _records(self) -> Iterator[list[str]]:
        lines = itertools.islice(self._lines(), self._form.titles, None)
        if self._form.delimiter is None:
            return ([line.strip()] for line in lines)
        return _split(lines, self._form.delimiter)

    def _filled(self, records: list[Record]) -> list[Record]:
        """Files that were joined have their heading more than once."""
        heading = self._form.heading
        return [cells for cells in records if any(cells) and cells != heading]

    def _read_up_to_the_first_fault(self, reader: Callable[[Rows], object], records: list[Record]) -> None:
        """A reader checks one column after another, so the row that it refuses may not be the first bad one."""
        try:
            reader(self._columns(records))
        except BadRow as error:
            if error.row:
                self._read_up_to_the_first_fault(reader, records[: error.row])
            raise

    def _columns(self, records: list[Record]) -> Rows:
        width = self._form.width
        if set(map(len, records)) != {width}:
            for row, cells in enumerate(records):
                if any(cell.strip() for cell in cells[width:]):
                    raise BadRow(row, f"it has {len(cells)} cells, and the file has {width} columns")
            records = [(*cells, *[""] * width) for cells in records]
        return Rows({name: [cells[place] for cells in records] for name, place in self._form.places.items()})

    def _line_of(self, row: int | None) -> int:
        """Where a row starts, or else the one that cannot be split. It reads the file again."""
        records = self._records()
        line = self._form.titles + 1
        rows = 0
        try:
            for count, cells in enumerate(records, 1):
                rows += len(self._filled([tuple(cells)]))
                if rows - 1 == row:
                    break
                line = self._form.titles + 1 + getattr(records, "line_num", count)
        except csv.Error:
            pass
        return line


def _split(lines: Iterable[str], delimiter: str, strict: bool = True) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(_split([line], delimiter, strict=False), [])
    except csv.Error:
        return []


def _by_heading(top: list[str], headings: list[list[str]]) -> _Form | None:
    """Lines above the heading are titles, unless one could be an example."""
    for number, line in enumerate(top):
        forms = []
        for delimiter, heading in itertools.product(_DELIMITERS, headings):
            cells = _cells(line, delimiter)
            names = [cell.strip().lower() for cell in cells]
            if set(heading) <= set(names):
                places = {name: names.index(name) for name in heading}
                forms.append(_Form(delimiter, places, len(cells), tuple(cells), number))
        if forms:
            return max(forms, key=lambda form: (len(form.places), form.width))
        if any(map(str.isdigit, line)) and not any(map(str.isalpha, line)):
            break
    return None


def _by_first_row(lines: Iterable[str], headings: list[list[str]]) -> _Form | None:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip('\n \t;,"'))
    number, line = next(filled, (0, ""))
    if not number:
        return None
    delimiter = next((each for each in _DELIMITERS if each in line.strip()), ",")
    cells = _cells(line, delimiter)
    while cells and not cells[-1].strip():  # a spreadsheet fills rows up
        cells.pop()
    columns = next((heading for heading in headings if len(heading) == len(cells)), None)
    if columns is None or any(map(str.isalpha, line)):
        forms = " or ".join(",".join(heading) for heading in headings)
        raise BadLine(number, f"{line.strip()[:60]!r} should be {forms}, in whole numbers with spaces between them")
    columns = max((heading for heading in headings if heading[: len(columns)] == columns), key=len)
    return _Form(delimiter, {name: place for place, name in enumerate(columns)}, len(columns))
