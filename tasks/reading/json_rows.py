"""The rows of a JSON file, each with the number of its line. Numbers stay as they are written."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tasks.reading.rows import BadLine

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_START_OF_AN_ARRAY = re.compile(r"\s*\[\s*[\[{]")
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def starts_an_array(lines: Sequence[str]) -> bool:
    """Whether a file with these first lines is one array of rows. A row of JSON Lines can be a list of lists too."""
    filled = [line for line in lines if line.strip()]
    is_one_of_several = len(filled) > 1 and filled[0].rstrip().endswith("]") and filled[1].lstrip().startswith("[")
    return bool(_START_OF_AN_ARRAY.match("".join(line[:100] for line in filled[:2]))) and not is_one_of_several


def rows_of_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError):
                cause = f"{line.strip()[:60]!r} is no row of JSON Lines, which has one whole object on each line"
                raise BadLine(number, cause) from None


def rows_of_an_array(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """One at a time, as all of them together would take many times the file's size."""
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
            row, stop = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            found = repr(text[start : start + 60].partition("\n")[0]) if start < len(text) else "the file's end"
            raise BadLine(number, f"a JSON array should go on with a whole row, and not with {found}") from None
        yield number, row
