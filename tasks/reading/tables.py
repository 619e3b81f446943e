"""Reads a data file as a table, a few thousand rows at a time, and names the line of any bad row."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tasks.errors import BadInput
from tasks.reading import csv_rows, json_rows
from tasks.reading.data_file import DataFile
from tasks.reading.formats import BadLine, Cells, Columns, Format, Record, first_nonblank
from tasks.reading.rows import LINE, BadRow, Rows

MAX_TABLE_BYTES = 10**9

_FIRST_LINES = 20  # in which a heading is looked for
_ROWS_AT_ONCE = 8192
_CHARACTERS_AT_ONCE = 2**20
_SCAN_LINE = re.compile(r"\s*IN:(.*?)(?<!\S)OUT:(.*)", re.DOTALL)
_IN_TASK_COLUMNS = "Name the columns in task.columns, or give their places where there is no heading, as in [1, 2]"


class Table:
    """A file of CSV, TSV, JSON, SCAN's `IN: … OUT: …` lines, or plain lines."""

    def __init__(self, file: DataFile, find_format: Callable[[list[str]], Format | None]) -> None:
        """`find_format` is given the file's first lines. If it finds no format, each line is a row of one cell."""
        if len(file.content()) > MAX_TABLE_BYTES:
            raise BadInput(f"{file.name} is larger than the limit of {MAX_TABLE_BYTES:,} bytes.")
        self.file = file
        with self._file_name_in_errors():
            found = find_format(list(itertools.islice(file.lines(), _FIRST_LINES)))
        self.has_columns = found is not None
        self._format = found or Format(_whole_lines, {LINE: 0}, width=1)

    @classmethod
    def with_headings(cls, file: DataFile, headings: Sequence[str], needs_columns: bool) -> "Table":
        """Opens a table that may have any of these headings, each written as `a,b,c`.

        A file without a heading is split into columns if `needs_columns`, and is otherwise read as plain lines.
        """
        choices = [{name: name for name in heading.split(",")} for heading in headings]

        def find_format(first_lines: list[str]) -> Format | None:
            if choices and json_rows.is_json(first_lines):
                return json_rows.format_of(file.lines(), first_lines, choices)
            found = csv_rows.format_by_heading(first_lines, choices)
            if found is None and needs_columns:
                return csv_rows.format_of_numbers(file.lines(), choices)
            return found

        return cls(file, find_format)

    @classmethod
    def with_columns(cls, file: DataFile, columns: Columns, remedy: str = _IN_TASK_COLUMNS) -> "Table":
        """Opens a table. `columns` maps each name that the reader uses to the file's name, or its place from 1.

        `remedy` tells the user what to do about a missing column.
        """

        def find_format(first_lines: list[str]) -> Format | None:
            """JSON, the `IN: … OUT: …` lines of the data set SCAN, or else CSV or TSV."""
            if json_rows.is_json(first_lines):
                return json_rows.format_of(file.lines(), first_lines, [columns])
            if len(columns) == 2 and _SCAN_LINE.match(first_nonblank(first_lines)[1]):
                return Format.in_order(_scan_records, columns)
            return csv_rows.format_with_columns(first_lines, columns, remedy)

        return cls(file, find_format)

    def read(self, reader: Callable[[Rows], object]) -> None:
        """Hands all rows to `reader`, in batches. If it raises BadRow, this raises BadInput with the row's line."""
        with self._file_name_in_errors():
            rows = map(operator.itemgetter(1), self._records())
            first = list(itertools.islice(rows, _FIRST_LINES))
            longest = max((len(",".join(cells)) for cells in first), default=1)
            batch_size = max(1, min(_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE // longest))
            all_rows = itertools.chain(first, rows)
            done = 0
            try:
                while batch := list(itertools.islice(all_rows, batch_size)):
                    self._read_batch(reader, batch)
                    done += len(batch)
            except BadRow as error:
                # Reading the file again is cheaper than keeping every row's line.
                line, _ = next(itertools.islice(self._records(), done + error.row, None))
                raise BadLine(line, str(error)) from None

    def _records(self) -> Iterator[Record]:
        return self._format.records(self.file.lines())

    def _read_batch(self, reader: Callable[[Rows], object], batch: list[Cells]) -> None:
        """Raises BadRow for the first bad row. A reader checks column by column, so it may meet a later one first."""
        try:
            reader(self._format.columns_of(batch))
        except BadRow as error:
            if error.row:
                self._read_batch(reader, batch[: error.row])
            raise

    @contextmanager
    def _file_name_in_errors(self) -> Iterator[None]:
        try:
            yield
        except BadLine as error:
            raise BadInput(f"{self.file.name}, {error}.") from None


def _whole_lines(lines: Iterable[str]) -> Iterator[Record]:
    return ((number, (line,)) for number, line in enumerate(map(str.strip, lines), 1) if line)


def _scan_records(lines: Iterable[str]) -> Iterator[Record]:
    """Splits lines such as `IN: jump twice OUT: JUMP JUMP`, the format of the SCAN data set."""
    for number, line in enumerate(lines, 1):
        if pair := _SCAN_LINE.match(line):
            yield number, pair.groups()
        elif line.strip():
            raise BadLine(number, f"{line.strip()[:60]!r} should be IN: … OUT: …, as the first line is")
