"""A line of a CSV file of examples, whose cells hold whole numbers with spaces between them."""

import re
from collections.abc import Sequence

_NUMBERS = re.compile(r"\d{1,19}(\.0|( +\d{1,19})*)", re.ASCII)  # pandas writes 27 as 27.0 in a column of floats


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in re.split("[,;\t]", line)]


def by_heading(lines: list[str], headings: Sequence[str]) -> list[str]:
    """The lines with just the columns of one of the headings, in its order, if the first line names them all."""
    names = [name.lower() for name in _cells(next(filter(str.strip, lines), ""))]
    named = [columns for heading in headings if set(columns := heading.split(",")) <= set(names)]
    if not named:
        return lines
    places = [names.index(column) for column in max(named, key=len)]
    filled_up = (_cells(line) + [""] * len(names) for line in lines)
    # Cells beyond the heading's are kept, so that their line is refused.
    return [",".join([*(cells[place] for place in places), *cells[len(names) :]]) for cells in filled_up]


def read_row(line: str, headings: Sequence[str]) -> dict[str, list[int]] | None:
    """The numbers by column, or None for a heading. Each of `headings` is one that a file may have, as `a,b,c`."""
    cells = _cells(line)
    while cells and not cells[-1]:  # a spreadsheet fills rows up, and keeps empty ones
        cells.pop()
    if not cells or ",".join(cells).lower() in headings:
        return None
    columns = next((own for heading in headings if len(own := heading.split(",")) == len(cells)), None)
    if columns is None or not all(map(_NUMBERS.fullmatch, cells)):
        forms = " or ".join(headings)
        raise ValueError(f"{line.strip()[:60]!r} should be {forms}, in whole numbers with spaces between them")
    numbers = (list(map(int, cell.removesuffix(".0").split())) for cell in cells)
    return dict(zip(columns, numbers, strict=True))


def single(row: dict[str, list[int]], column: str, allowed: range) -> int:
    return several(row, column, allowed, count=1)[0]


def several(row: dict[str, list[int]], column: str, allowed: range, count: int | None = None) -> list[int]:
    numbers = row[column]
    if count is not None and len(numbers) != count:
        raise ValueError(f"{column} has {len(numbers)} numbers, and should have {count}")
    for number in numbers:
        if number not in allowed:
            raise ValueError(f"{column} has {number}, and the task's settings allow {allowed[0]} to {allowed[-1]}")
    return numbers


def check_target(row: dict[str, list[int]], solved: Sequence[int]) -> None:
    if row.get("target", solved) != solved:
        raise ValueError(f"the target is wrong: it should be {' '.join(map(str, solved))}")
