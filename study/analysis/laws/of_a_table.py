"""The runs of anyone's table."""

import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from search_spaces.spec.laws import LawName
from study.analysis.formats import listed
from study.analysis.laws.runs import Runs, numbered
from tasks.errors import BadInput, first_line, suggest
from tasks.reading.data_file import DataFile
from tasks.reading.files import Files
from tasks.reading.rows import BadRow, Rows
from tasks.reading.tables import Table

COLUMNS: dict[LawName, list[tuple[str, ...]]] = {
    "compute": [("family", "flops", "loss")],
    "size": [("parameters", "tokens", "loss"), ("parameters", "flops", "loss")],
    "depth": [("parameters_once", "parameters_looped", "unrolls", "tokens", "loss")],
}
"""The sets of columns that each law can be fitted from."""

_MAY_BE_ZERO = ("parameters_once", "parameters_looped")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_SPACES_IN_NUMBERS = re.compile(r"(?<=\d)[\s_'](?=\d{3})")

Read = Callable[[Callable[[Rows], None]], None]
"""Hands all rows of a table to a function, which may refuse one with BadRow."""


class TableRuns(NamedTuple):
    runs: Runs
    without_a_loss: int
    """The rows that were left out, as their loss is empty."""


def runs_of_a_table(path: Path, law: LawName, renamed: Mapping[str, str]) -> TableRuns:
    """`renamed` has the table's own name for some of the law's columns."""
    known = list(dict.fromkeys(name for names in COLUMNS[law] for name in names))
    for name in renamed:
        if name not in known:
            raise BadInput(f"--column names {name}, which the law {law} does not use. {suggest(name, known)}")
    files = Files()
    file = DataFile.among(files, files.add(path))
    read = _first_that_opens(
        file, [names for names in COLUMNS[law] if renamed.keys() <= set(names)] or COLUMNS[law], renamed
    )

    losses: list[str] = []
    read(lambda rows: losses.extend(rows.columns.get("loss", ())))
    has_decimal_commas = any("," in loss for loss in losses)  # a loss is too small to have a separator of thousands
    found: list[dict[str, str | float]] = []
    read(lambda rows: found.extend(_parsed(rows, has_decimal_commas)))
    if not found:
        raise BadInput(f"{file.name} has no run with a loss.")
    return TableRuns(_as_runs(found), len(losses) - len(found))


def _first_that_opens(file: DataFile, choices: Sequence[tuple[str, ...]], renamed: Mapping[str, str]) -> Read:
    """The table with the first of these sets of columns that it has."""
    needed = ", or ".join(listed(names) for names in choices)
    remedy = f"The law needs {needed}. Give the table's own name for each as --column NAME=COLUMN"
    errors = []
    for names in choices:
        columns = {name: renamed.get(name, name) for name in names}
        try:
            is_parquet = file.name.lower().endswith(".parquet")
            return _parquet(file, columns, remedy) if is_parquet else Table.with_columns(file, columns, remedy).read
        except BadInput as error:
            errors.append(error)
    raise errors[0]


def _parquet(file: DataFile, columns: Mapping[str, str], remedy: str) -> Read:
    try:
        frame = pl.read_parquet(io.BytesIO(file.read_bytes()))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise BadInput(f"{file.name} is no Parquet file: {first_line(error)}.") from None
    for own in columns.values():
        if own not in frame.columns:
            raise BadInput(f"{file.name} has no column {own}. {remedy}.")
    cells = {name: ["" if value is None else str(value) for value in frame[own]] for name, own in columns.items()}

    def read(take: Callable[[Rows], None]) -> None:
        try:
            take(Rows(cells))
        except BadRow as error:
            raise BadInput(f"{file.name}, row {error.row + 1}: {error}.") from None

    return read


def _parsed(rows: Rows, has_decimal_commas: bool) -> list[dict[str, str | float]]:
    found = []
    for row, loss in enumerate(rows.columns.get("loss", ())):
        if not loss.strip():
            continue
        run: dict[str, str | float] = {}
        for name, cells in rows.columns.items():
            cell = cells[row].strip()
            if name == "family" and not cell:
                raise BadRow(row, "its family is empty")
            run[name] = cell if name == "family" else _amount(row, name, cell, has_decimal_commas)
        if not any(run.get(name, 1) for name in _MAY_BE_ZERO):
            raise BadRow(row, "it has no parameters")
        found.append(run)
    return found


def _amount(row: int, name: str, cell: str, has_decimal_commas: bool) -> float:
    text = _SPACES_IN_NUMBERS.sub("", cell)
    with_a_point = text.translate(_SWAPPED_MARKS) if has_decimal_commas else text
    is_in_thousands = name != "loss" and _IN_THOUSANDS.fullmatch(with_a_point)
    try:
        value = float(with_a_point.replace(",", "") if is_in_thousands else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)):
        raise BadRow(row, f"its {name} is {cell[:40]!r}, and should be a positive number")
    return value


def _as_runs(rows: list[dict[str, str | float]]) -> Runs:
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    ones = np.ones(len(rows))
    once = columns.get("parameters_once", columns.get("parameters", ones))
    looped = columns.get("parameters_looped", 0 * ones)
    unrolls = columns.get("unrolls", ones)
    flops_a_token = 6 * (once + unrolls * looped)
    flops = columns["flops"] if "flops" in columns else flops_a_token * columns["tokens"]
    return Runs(
        family=columns.get("family", np.full(len(rows), "")),
        loss=columns["loss"],
        flops=flops,
        tokens=columns.get("tokens", flops / flops_a_token),
        parameters_once=once,
        parameters_looped=looped,
        unrolls=unrolls,
        cell=numbered([tuple(value for name, value in row.items() if name != "loss") for row in rows]),
        budget=0 * ones,
    )
