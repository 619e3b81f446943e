"""`study fit`: fits a scaling law to a study, or to a table of runs."""

import io
import json
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from study.analysis.finding import Finding, Part
from study.analysis.laws.findings import of_a_fit, of_a_studys_fit
from study.analysis.laws.fitting import Fit, fit
from study.analysis.laws.of_a_study import fit_of_a_study, fitted_metric
from study.analysis.laws.of_a_table import runs_of_a_table
from study.analysis.results import Results
from study.cli.outcome import print_table
from study.cli.terminal import console
from study.record.folder import LEDGER, Folder
from study.record.storage import user_path, write_whole
from study.report import laws, style
from study.report.wording import paragraphs
from tasks.errors import BadInput, suggest

_FIGURE_SUFFIXES = (".pdf", ".png", ".svg")


class _Fitted(NamedTuple):
    fit: Fit
    metric: str
    findings: list[Finding]


def _fit_study(arguments: Namespace) -> _Fitted:
    if arguments.column:
        raise BadInput("--column is for a table, and this is a study.")
    results = Results(Folder.existing(arguments.source))
    _check_baseline(arguments, [family for family, arm in results.space.arms.items() if arm.budget.trains])
    found = fit_of_a_study(results, arguments.law, arguments.baseline)
    return _Fitted(found, fitted_metric(results), list(of_a_studys_fit(results, found)))


def _fit_table(arguments: Namespace, path: Path) -> _Fitted:
    if not arguments.law:
        raise BadInput("Name the law with --law: compute, size or depth.")
    renamed = {}
    for flag in arguments.column:
        name, _, column = (part.strip() for part in flag.partition("="))
        if not name or not column:
            raise BadInput(f"--column {flag}: write it as NAME=COLUMN, for example --column loss=val_loss.")
        renamed[name] = column
    runs, without_a_loss = runs_of_a_table(path, arguments.law, renamed)
    _check_baseline(arguments, runs.families)
    found = fit(arguments.law, runs, arguments.baseline)
    left_out = [Finding(Part.NOTE, "rows_without_a_loss", count=without_a_loss)] if without_a_loss else []
    return _Fitted(found, renamed.get("loss", "loss"), [*of_a_fit(found), *left_out])


def _check_baseline(arguments: Namespace, families: list[str]) -> None:
    if arguments.baseline and arguments.law not in ("compute", None):
        raise BadInput("--baseline is for the law compute, which compares families.")
    if arguments.baseline and arguments.baseline not in families:
        raise BadInput(
            f"--baseline names {arguments.baseline}, which is no family. {suggest(arguments.baseline, families)}"
        )


def _write_figure(fitted: _Fitted, path: Path) -> None:
    buffer = io.BytesIO()
    with style.drawing(style.PAGE_INCHES):
        laws.figure_of(fitted.fit, fitted.metric).savefig(buffer, format=path.suffix[1:].lower(), dpi=150)
    write_whole(path, buffer.getvalue())


def run(arguments: Namespace) -> int:
    figure = user_path(arguments.figure) if arguments.figure else None
    if figure and figure.suffix.lower() not in _FIGURE_SUFFIXES:
        raise BadInput(f"--figure needs a file that ends in one of {', '.join(_FIGURE_SUFFIXES)}.")
    path = Path(arguments.source).expanduser()
    fitted = _fit_study(arguments) if path.is_dir() or path.name == LEDGER else _fit_table(arguments, path)
    if figure:
        _write_figure(fitted, figure)
    found = fitted.fit
    if arguments.json:
        document = {
            "law": found.law,
            "metric": fitted.metric,
            "runs": len(found.runs),
            "parameters": [parameter._asdict() for parameter in found.parameters],
            "factors": found.factors,
            "forecast_error": found.forecast_error,
            "findings": paragraphs(fitted.findings),
        }
        print(json.dumps(document))
    else:
        console().print(f"{fitted.metric} = {laws.FORMULAS[found.law]}.", soft_wrap=True)
        print_table(laws.parameters_table(found))
        console().print("\n".join(paragraphs(fitted.findings)), soft_wrap=True)
        if figure:
            console().print(f"Figure: {arguments.figure}", soft_wrap=True)
    return 0
