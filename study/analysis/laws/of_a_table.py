"""Reads the training runs for a scaling law from a user's table, in a text format or in Parquet."""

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
"""A function that passes a table's rows to a callback. The callback may reject a row by raising BadRow."""


class TableRuns(NamedTuple):
    runs: Runs
    without_a_loss: int
    """The number of rows that were left out because their loss is empty."""


def runs_of_a_table(path: Path, law: LawName, renamed: Mapping[str, str]) -> TableRuns:
    """Reads the runs in a table, or raises BadInput. `renamed` maps some of the law's column names to the table's."""
    known = list(dict.fromkeys(name for names in COLUMNS[law] for name in names))
    for name in renamed:
        if name not in known:
            raise BadInput(f"--column names {name}, which the law {law} does not use. {suggest(name, known)}")
    files = Files()
    file = DataFile.among(files, files.add(path))
    with_all_renamed = [names for names in COLUMNS[law] if renamed.keys() <= set(names)]
    read = _first_that_opens(file, with_all_renamed or COLUMNS[law], renamed)

    losses: list[str] = []
    read(lambda rows: losses.extend(rows.columns.get("loss", ())))
    has_decimal_commas = any("," in loss for loss in losses)  # A loss is too small to have a thousands separator.
    found: list[dict[str, str | float]] = []
    read(lambda rows: found.extend(_parsed(rows, has_decimal_commas)))
    if not found:
        raise BadInput(f"{file.name} has no run with a loss.")
    return TableRuns(_as_runs(found), len(losses) - len(found))


def _first_that_opens(file: DataFile, choices: Sequence[tuple[str, ...]], renamed: Mapping[str, str]) -> Read:
    """Opens the table with the first set of columns in `choices` that it has. Raises BadInput if it has none."""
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
    """Opens a Parquet table. `columns` maps the law's names to the file's, and `remedy` is said if one is missing."""
    try:
        frame = pl.read_parquet(io.BytesIO(file.read_bytes()))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise BadInput(f"{file.name} is no Parquet file: {first_line(error)}.") from None
    for column in columns.values():
        if column not in frame.columns:
            raise BadInput(f"{file.name} has no column {column}. {remedy}.")
    cells = {name: ["" if value is None else str(value) for value in frame[column]] for name, column in columns.items()}

    def read(take: Callable[[Rows], None]) -> None:
        try:
            take(Rows(cells))
        except BadRow as error:
            raise BadInput(f"{file.name}, row {error.row + 1}: {error}.") from None

    return read


def _parsed(rows: Rows, has_decimal_commas: bool) -> list[dict[str, str | float]]:
    """Each row that has a loss, as a mapping from column to value. Raises BadRow for an invalid row."""
    found = []
    for row, loss in enumerate(rows.columns.get("loss", ())):
        if not loss.strip():
            continue
        run: dict[str, str | float] = {}
        for name, cells in rows.columns.items():
            cell = cells[row].strip()
            if name == "family" and not cell:
                raise BadRow(row, "its family is empty")
            run[name] = cell if name == "family" else _parse_number(row, name, cell, has_decimal_commas)
        if all(run.get(name) == 0 for name in _MAY_BE_ZERO):
            raise BadRow(row, "it has no parameters")
        found.append(run)
    return found


def _parse_number(row: int, name: str, cell: str, has_decimal_commas: bool) -> float:
    """The positive number in a cell of the column `name`. It may have a decimal comma and thousands separators."""
    text = _SPACES_IN_NUMBERS.sub("", cell)
    with_a_point = text.translate(_SWAPPED_MARKS) if has_decimal_commas else text
    is_in_thousands = name != "loss" and _IN_THOUSANDS.fullmatch(with_a_point)
    try:
        value = float(with_a_point.replace(",", "") if is_in_thousands else text.replace(",", "."))
    except ValueError:
        value = math.nan
    is_positive = math.isfinite(value) and value > 0
    is_an_allowed_zero = value == 0 and name in _MAY_BE_ZERO
    if not (is_positive or is_an_allowed_zero):
        raise BadRow(row, f"its {name} is {cell[:40]!r}, and should be a positive number")
    return value


def _as_runs(rows: list[dict[str, str | float]]) -> Runs:
    """Turns parsed rows into columns. Missing FLOPs or tokens follow from FLOPs = 6 × parameters × tokens."""
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    ones = np.ones(len(rows))
    once = columns.get("parameters_once", columns.get("parameters", ones))
    looped = columns.get("parameters_looped", 0 * ones)
    unrolls = columns.get("unrolls", ones)
    flops_per_token = 6 * (once + unrolls * looped)
    flops = columns["flops"] if "flops" in columns else flops_per_token * columns["tokens"]
    return Runs(
        family=columns.get("family", np.full(len(rows), "")),
        loss=columns["loss"],
        flops=flops,
        tokens=columns.get("tokens", flops / flops_per_token),
        parameters_once=once,
        parameters_looped=looped,
        unrolls=unrolls,
        cell=numbered([tuple(value for name, value in row.items() if name != "loss") for row in rows]),
        budget=0 * ones,
    )
