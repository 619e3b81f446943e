"""A data file's lines as rows, a few thousand at a time: CSV, TSV, JSON, marked pairs, or just lines."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tasks.errors import BadInput, suggest
from tasks.reading.data_file import DataFile
from tasks.reading.json_rows import rows_of_an_array, rows_of_lines, starts_an_array
from tasks.reading.rows import LINE, BadLine, BadRow, Rows

MAX_TABLE_BYTES = 10**9

_DELIMITERS = ("\t", ";", ",")  # a file with one of the first two may have commas in its cells
_LINES_ABOVE_A_HEADING = 20
_CHARACTERS_AT_ONCE = 2**20
_MARKED_PAIR = re.compile(r"\s*IN:(.*?)(?<!\S)OUT:(.*)", re.DOTALL)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Record = tuple[str, ...]  # lists in their millions would keep the garbage collector busy
Split = Callable[[Iterable[str]], Iterator[list[str]]]
"""From lines to the cells of each row."""


class _Numbered:
    """Rows that know the line at which they start, as several may share one."""

    def __init__(self, rows: Iterator[tuple[int, list[str]]]) -> None:
        self._rows = rows
        self.line = 0

    def __iter__(self) -> "_Numbered":
        return self

    def __next__(self) -> list[str]:
        self.line, cells = next(self._rows)
        return cells


class _Form(NamedTuple):
    """How a file is laid out."""

    split: Split
    places: dict[str, int]
    """Of the columns that are read."""
    width: int | None
    """How many cells a row can fill, if there is a limit."""
    heading: Record | None = None
    titles: int = 0
    """The lines above the heading."""
    row_length: int = 0
    """Of a usual row in characters, where the lines do not show it."""


_IN_TASK_COLUMNS = "Name the columns in task.columns, or give their places where there is no heading, as in [1, 2]"


class Table:
    def __init__(self, file: DataFile, find_form: Callable[[list[str]], _Form]) -> None:
        """`find_form` is given the first lines."""
        if len(file.content()) > MAX_TABLE_BYTES:
            raise BadInput(f"{file.name} is larger than the limit of {MAX_TABLE_BYTES:,} bytes.")
        self.file = file
        top = list(itertools.islice(file.lines(), _LINES_ABOVE_A_HEADING))
        try:
            self._form = find_form(top)
        except BadLine as error:
            raise BadInput(f"{file.name}, {error}.") from None
        longest = self._form.row_length or max(map(len, top), default=1)
        self._rows_at_once = max(1, min(8192, _CHARACTERS_AT_ONCE // longest))

    @classmethod
    def under(cls, file: DataFile, headings: Sequence[str], needs_columns: bool) -> "Table":
        """One of these headings, each as `a,b,c`. A file that has none is split only if columns are needed."""
        columns = [heading.split(",") for heading in headings]

        def find_form(top: list[str]) -> _Form:
            form = _of_json(top, [{name: name for name in each} for each in columns]) or _by_heading(top, columns)
            if form is None and needs_columns:
                form = _by_first_row(file.lines(), columns)
            return form or _AS_LINES

        return cls(file, find_form)

    @classmethod
    def with_columns(cls, file: DataFile, columns: Mapping[str, str | int], remedy: str = _IN_TASK_COLUMNS) -> "Table":
        """For each name that the reader knows, the file's own name of that column, or its place from 1.

        `remedy` tells the user what to do about a column that is missing.
        """
        return cls(
            file, lambda top: _of_json(top, [columns]) or _of_pairs(top, columns) or _by_columns(top, columns, remedy)
        )

    @property
    def has_columns(self) -> bool:
        return self._form is not _AS_LINES

    def read(self, reader: Callable[[Rows], object]) -> None:
        """Hands all rows to the reader. The first that it refuses with BadRow is told with its line."""
        records = self._records()
        done = 0
        try:
            while chunk := list(map(tuple, itertools.islice(records, self._rows_at_once))):
                filled = self._filled(chunk)
                if filled:
                    self._read_up_to_the_first_fault(reader, filled)
                done += len(filled)
        except BadRow as error:
            raise BadInput(f"{self.file.name}, line {self._line_of(done + error.row)}: {error}.") from None
        except csv.Error as error:
            cause = f"its quotes do not pair up, or it is no table ({error})"
            raise BadInput(f"{self.file.name}, line {self._line_of(None)}: {cause}.") from None
        except BadLine as error:
            raise BadInput(f"{self.file.name}, {error}.") from None

    def _records(self) -> Iterator[list[str]]:
        return self._form.split(itertools.islice(self.file.lines(), self._form.titles, None))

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
        width = self._form.width or max(self._form.places.values()) + 1
        if set(map(len, records)) != {width}:
            for row, cells in enumerate(records):
                if self._form.width and any(cell.strip() for cell in cells[width:]):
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
                    return getattr(records, "line", line)
                line = self._form.titles + 1 + getattr(records, "line_num", count)
        except (csv.Error, BadLine):
            pass
        return line


_AS_LINES = _Form(lambda lines: ([line.strip()] for line in lines), {LINE: 0}, 1)


def _split(delimiter: str, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
    if delimiter == "\t":
        return map(_between_tabs, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _between_tabs(line: str) -> list[str]:
    """In published files a quote is a character like any other. A spreadsheet puts a whole cell in quotes."""
    cells = [cell.strip() for cell in line.split("\t")]
    if '"' not in line:
        return cells
    return [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell for cell in cells]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(_split(delimiter, [line], strict=False), [])
    except csv.Error:
        return []


def _first_filled(lines: Iterable[str]) -> tuple[int, str]:
    """With its number, which is 0 if there is none."""
    return next(((number, line) for number, line in enumerate(lines, 1) if line.strip('\n \t;,"')), (0, ""))


def _of_json(top: list[str], choices: Sequence[Mapping[str, str | int]]) -> _Form | None:
    """With the fullest of these choices of columns that the first row has."""
    number, line = _first_filled(top)
    if not choices or not re.match(r'\s*(\{\s*"|[\[{]\s*$|\[\s*[{\["])', line):
        return None
    is_an_array = starts_an_array(top[number - 1 :])

    def rows(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
        return rows_of_an_array(lines) if is_an_array else rows_of_lines(lines)

    try:
        keys = next((_json_row(*each) for each in rows(top)), {})
    except BadLine:
        if not is_an_array:
            raise
        keys = {}  # the first row is longer than these lines
    fitting = [columns for columns in choices if all(_key(column) in keys for column in columns.values())]
    columns = max(fitting, key=len, default=choices[0])

    def split(lines: Iterable[str]) -> Iterator[list[str]]:
        return _Numbered(
            (number, _json_cells(number, _json_row(number, row), columns.values())) for number, row in rows(lines)
        )

    places = {name: place for place, name in enumerate(columns)}
    return _Form(split, places, len(columns), row_length=len(str(keys)) if is_an_array else 0)


def _of_pairs(top: list[str], columns: Mapping[str, str | int]) -> _Form | None:
    """Lines such as `IN: jump twice OUT: JUMP JUMP`, as SCAN has them."""
    if len(columns) != 2 or not _MARKED_PAIR.match(_first_filled(top)[1]):
        return None

    def split(lines: Iterable[str]) -> Iterator[list[str]]:
        for number, line in enumerate(lines, 1):
            pair = _MARKED_PAIR.match(line)
            if line.strip() and not pair:
                raise BadLine(number, f"{line.strip()[:60]!r} should be IN: … OUT: …, as the first line is")
            yield list(pair.groups()) if pair else []

    return _Form(split, {name: place for place, name in enumerate(columns)}, len(columns))


def _key(column: str | int) -> str | int:
    return column.strip().lower() if isinstance(column, str) else column


def _json_row(number: int, row: Any) -> dict[str | int, Any]:
    """By key, or by place from 1."""
    if isinstance(row, dict):
        return {_key(key): value for key, value in row.items()}
    if isinstance(row, list) and not any(isinstance(value, dict) for value in row):
        return dict(enumerate(row, 1))
    raise BadLine(number, f"{json.dumps(row)[:60]} is no row, which is one object, or a list of cells")


def _json_cells(number: int, row: dict[str | int, Any], columns: Iterable[str | int]) -> list[str]:
    cells = []
    for column in columns:
        if _key(column) not in row:
            raise BadLine(number, f"it has no {column}. {suggest(str(column), map(str, row)).rstrip('.')}")
        value = row[_key(column)]
        parts = value if isinstance(value, list) else [] if value is None else [value]
        if any(isinstance(part, dict | list) for part in parts):
            raise BadLine(number, f"{column} should be a text, or a list of words or numbers")
        cells.append(" ".join(part if isinstance(part, str) else json.dumps(part) for part in parts))
    return cells


def _by_columns(top: list[str], columns: Mapping[str, str | int], remedy: str) -> _Form:
    number, line = _first_filled(top)
    if not number:
        return _AS_LINES
    if all(isinstance(column, int) for column in columns.values()):
        return _by_places(top[number - 1 :], number, {name: int(place) - 1 for name, place in columns.items()})
    keys = [str(_key(column)) for column in columns.values()]
    if form := _by_heading(top, [keys]):
        return form._replace(places={name: form.places[key] for name, key in zip(columns, keys, strict=True)})
    cells = max((_cells(line, delimiter) for delimiter in _DELIMITERS), key=len)
    missing = next(key for key in keys if key not in map(_key, cells))
    raise BadLine(number, f"it has no column {missing}, but {' | '.join(cells)[:120]}. {remedy}")


def _by_places(lines: list[str], number: int, places: dict[str, int]) -> _Form:
    """`lines` are the first that is filled, which has this number, and some after it."""
    needed = max(places.values()) + 1
    filled = [line for line in lines if line.strip()]
    counts = {delimiter: [len(_cells(line, delimiter)) for line in filled] for delimiter in "\t,;"}
    enough = [delimiter for delimiter, own in counts.items() if own[0] >= needed]
    if not enough:
        raise BadLine(number, f"{lines[0].strip()[:60]!r} has no column {needed}. Tabs, commas or semicolons part them")
    delimiter = next((each for each in enough if each == "\t" or len(set(counts[each])) == 1), enough[0])
    cells = _cells(lines[0], delimiter)
    is_a_heading = all(_key(cells[place]) == name for name, place in places.items())
    width = None if delimiter == "\t" else len(cells)  # a comma too many would shift the columns
    return _Form(partial(_split, delimiter), places, width, tuple(cells) if is_a_heading else None)


def _by_heading(top: list[str], headings: list[list[str]]) -> _Form | None:
    """Lines above the heading are titles, unless one could be an example."""
    for number, line in enumerate(top):
        forms = []
        for delimiter, heading in itertools.product(_DELIMITERS, headings):
            cells = _cells(line, delimiter)
            names = [cell.strip().lower() for cell in cells]
            if set(heading) <= set(names):
                places = {name: names.index(name) for name in heading}
                forms.append(_Form(partial(_split, delimiter), places, len(cells), tuple(cells), number))
        if forms:
            return max(forms, key=lambda form: (len(form.places), form.width or 0))
        if any(map(str.isdigit, line)) and not any(map(str.isalpha, line)):
            break
    return None


def _by_first_row(lines: Iterable[str], headings: list[list[str]]) -> _Form | None:
    number, line = _first_filled(lines)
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
    return _Form(partial(_split, delimiter), {name: place for place, name in enumerate(columns)}, len(columns))
