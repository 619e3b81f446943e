"""CSV and TSV files. The `csv` module splits them, once the delimiter and the heading are known.

`csv.Sniffer` is not used: it goes by the frequency of characters, so it can take a token for the delimiter.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tasks.reading.formats import BadLine, Columns, Format, Record, first_nonblank, normalized

_DELIMITERS = "\t;,"  # in order of preference: a file with tabs or semicolons may have commas in its cells
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def format_with_columns(top: list[str], columns: Columns, remedy: str) -> Format | None:
    """The format of a file that must have these columns, from its first lines. None if those are blank."""
    number, line = first_nonblank(top)
    if not number:
        return None
    if all(isinstance(column, int) for column in columns.values()):
        return _format_by_places(top, {name: int(place) - 1 for name, place in columns.items()})
    if found := format_by_heading(top, [columns]):
        return found
    cells = max((_cells(line, delimiter) for delimiter in _DELIMITERS), key=len)
    missing = next(name for name in map(normalized, columns.values()) if name not in map(normalized, cells))
    raise BadLine(number, f"it has no column {missing}, but {' | '.join(cells)[:120]}. {remedy}")


def format_by_heading(top: list[str], choices: Sequence[Columns]) -> Format | None:
    """Looks for a line that names all columns of one of the choices, and takes the choice with the most columns.

    The lines above that heading are titles. A line of numbers is an example and no title, so it ends the search.
    """
    for titles, line in enumerate(top):
        formats = []
        for delimiter, columns in itertools.product(_DELIMITERS, choices):
            heading = _cells(line, delimiter)
            names = list(map(normalized, heading))
            if all(normalized(column) in names for column in columns.values()):
                indices = {name: names.index(normalized(column)) for name, column in columns.items()}
                formats.append(Format(partial(_records, delimiter, heading, titles), indices, len(heading)))
        if formats:
            return max(formats, key=lambda each: (len(each.indices), each.width or 0))
        if any(map(str.isdigit, line)) and not any(map(str.isalpha, line)):
            break
    return None


def format_of_numbers(lines: Iterable[str], choices: Sequence[Columns]) -> Format | None:
    """The format of a file of numbers without a heading. The count of cells in its first row picks the columns."""
    number, line = first_nonblank(lines)
    if not number:
        return None
    delimiter = next((each for each in _DELIMITERS if each in line.strip()), ",")
    cells = _cells(line, delimiter)
    while cells and not cells[-1].strip():  # a spreadsheet pads rows with empty cells
        cells.pop()
    headings = [list(columns) for columns in choices]
    names = next((heading for heading in headings if len(heading) == len(cells)), None)
    if names is None or any(map(str.isalpha, line)):
        forms = " or ".join(",".join(heading) for heading in headings)
        raise BadLine(number, f"{line.strip()[:60]!r} should be {forms}, in whole numbers with spaces between them")
    # Later rows may have an optional column that the first one lacks, such as the target.
    names = max((heading for heading in headings if heading[: len(names)] == names), key=len)
    return Format.in_order(partial(_records, delimiter, None, 0), names)


def _format_by_places(top: list[str], indices: dict[str, int]) -> Format:
    """The format of a file whose columns are given by their places.

    The delimiter must give the first row enough cells. Tabs are preferred, and then one that splits all rows alike.
    """
    number, first = first_nonblank(top)
    needed = max(indices.values()) + 1
    candidates = [delimiter for delimiter in "\t,;" if len(_cells(first, delimiter)) >= needed]
    if not candidates:
        raise BadLine(number, f"{first.strip()[:60]!r} has no column {needed}. Tabs, commas or semicolons part them")

    def splits_rows_alike(delimiter: str) -> bool:
        return len({len(_cells(line, delimiter)) for line in top[number - 1 :] if line.strip()}) == 1

    delimiter = next((each for each in candidates if each == "\t" or splits_rows_alike(each)), candidates[0])
    cells = _cells(first, delimiter)
    is_a_heading = all(normalized(cells[index]) == name for name, index in indices.items())
    width = None if delimiter == "\t" else len(cells)  # a comma too many would shift the columns
    return Format(partial(_records, delimiter, cells if is_a_heading else None, 0), indices, width)


def _records(delimiter: str, heading: list[str] | None, titles: int, lines: Iterable[str]) -> Iterator[Record]:
    """Splits the lines below the titles. The heading is skipped wherever it is, as joined files repeat it."""
    lines = itertools.islice(lines, titles, None)
    first_line = titles + 1
    if delimiter == "\t":
        for number, cells in enumerate(map(_tab_separated, lines), first_line):
            if any(cells) and cells != heading:
                yield number, tuple(cells)
        return
    reader = _csv_reader(lines, delimiter, strict=True)
    number = first_line
    try:
        for cells in reader:
            if any(cells) and cells != heading:
                yield number, tuple(cells)
            number = first_line + reader.line_num  # a quoted cell can span several lines
    except csv.Error as error:
        raise BadLine(number, f"its quotes do not pair up, or it is no table ({error})") from None


def _cells(line: str, delimiter: str) -> list[str]:
    """Splits one line, leniently, to try a delimiter."""
    if delimiter == "\t":
        return _tab_separated(line)
    try:
        return next(_csv_reader([line], delimiter, strict=False), [])
    except csv.Error:
        return []


def _csv_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _tab_separated(line: str) -> list[str]:
    """Splits a line of TSV. No dialect of `csv` reads both kinds that exist.

    In published files a quote is a character like any other, while a spreadsheet puts a whole cell in quotes.
    """
    cells = [cell.strip() for cell in line.split("\t")]
    if '"' not in line:
        return cells
    return [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell for cell in cells]
