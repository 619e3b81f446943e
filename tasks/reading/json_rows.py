"""JSON Lines, and JSON arrays of rows. Numbers stay text, exactly as they are written."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tasks.errors import suggest
from tasks.reading.formats import BadLine, Columns, Format, Record, first_nonblank, normalized

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_START_OF_JSON = re.compile(r'\s*(\{\s*"|[\[{]\s*$|\[\s*[{\["])')
_START_OF_AN_ARRAY = re.compile(r"\s*\[\s*[\[{]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def is_json(top: list[str]) -> bool:
    """Whether a file with these first lines is JSON. A row of CSV can start with a bracket too."""
    return bool(_START_OF_JSON.match(first_nonblank(top)[1]))


def format_of(lines: Iterable[str], top: list[str], choices: Sequence[Columns]) -> Format:
    """The format of a JSON file, with the largest choice of columns that its first row has."""
    decode = _values_of_an_array if _is_one_array(top) else _values_of_lines
    first_row = next((_by_key(number, value) for number, value in decode(lines)), {})
    present = [columns for columns in choices if all(normalized(key) in first_row for key in columns.values())]
    columns = max(present, key=len, default=choices[0])

    def records(lines: Iterable[str]) -> Iterator[Record]:
        for number, value in decode(lines):
            row = _by_key(number, value)
            cells = tuple([_cell(number, row, key) for key in columns.values()])
            if any(cells):
                yield number, cells

    return Format.in_order(records, columns)


def _is_one_array(top: list[str]) -> bool:
    """Whether a file with these first lines is one array of rows. A row of JSON Lines can be a list of lists too."""
    first, second, *_ = [*filter(None, map(str.strip, top)), ""]
    is_one_of_several = first.endswith("]") and second.startswith("[")
    return bool(_START_OF_AN_ARRAY.match(first[:100] + second[:100])) and not is_one_of_several


def _values_of_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yields the number and the JSON value of each line."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError):
                cause = f"{line.strip()[:60]!r} is no row of JSON Lines, which has one whole object on each line"
                raise BadLine(number, cause) from None


def _values_of_an_array(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yields the line and the value of each element. `json.loads` would need many times the file's size in memory."""
    text = "".join(lines)
    start = 0
    stop = text.index("[") + 1
    number = 1
    while True:
        gap: Any = _BETWEEN_ROWS.match(text, stop)
        number += text.count("\n", start, gap.end())
        start = gap.end()
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        try:
            value, stop = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            found = repr(text[start : start + 60].partition("\n")[0]) if start < len(text) else "the file's end"
            raise BadLine(number, f"a JSON array should go on with a whole row, and not with {found}") from None
        yield number, value


def _by_key(number: int, value: Any) -> dict[str | int, Any]:
    """A row's values: an object's by their keys, and a list's by their places from 1."""
    if isinstance(value, dict):
        return {normalized(key): each for key, each in value.items()}
    if isinstance(value, list) and not any(isinstance(each, dict) for each in value):
        return dict(enumerate(value, 1))
    raise BadLine(number, f"{json.dumps(value)[:60]} is no row, which is one object, or a list of cells")


def _cell(number: int, row: dict[str | int, Any], key: str | int) -> str:
    """One value of a row as text. A list is joined with spaces, and null is empty."""
    try:
        value = row[normalized(key)]
    except KeyError:
        raise BadLine(number, f"it has no {key}. {suggest(str(key), map(str, row)).rstrip('.')}") from None
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    parts = value if isinstance(value, list) else [value]
    if any(isinstance(part, dict | list) for part in parts):
        raise BadLine(number, f"{key} should be a text, or a list of words or numbers")
    return " ".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
