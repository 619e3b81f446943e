"""Writes the files that a study leaves."""

import re
import tempfile
from pathlib import Path

import polars as pl

from study.analysis import tables
from study.analysis.findings import Findings
from study.record.storage import write_whole
from study.report.page import render
from study.report.wording import statement
from study.training.device import threads_for


def export(findings: Findings) -> Path:
    """Returns the report's path. The files of a read-only study go to a new temporary folder."""
    results = findings.results
    folder = results.folder
    path = folder.path if folder.writable else Path(tempfile.mkdtemp(prefix="study-report-"))
    # The tables come first, so that they are there even if a figure fails.
    write_whole(path / "trials.parquet", tables.as_parquet(tables.trials_table(results)))
    write_whole(path / "metrics.parquet", tables.as_parquet(tables.metrics_table(results)))
    write_whole(path / "summary.csv", tables.as_csv(tables.summary_table(results)))
    write_whole(path / "verdicts.csv", tables.as_csv(tables.verdicts_table(results)))
    write_whole(path / "scaling.csv", tables.as_csv(tables.scaling_table(results)))
    write_whole(path / "laws.csv", tables.as_csv(tables.laws_table(findings.law)))
    with threads_for(max((trial.parameters for trial in results.snapshot.trials), default=0)):
        write_whole(path / "findings.csv", tables.as_csv(findings_table(findings)))
        earlier = _files_of_the_report(path)
        rendered = render(findings)
        for name, data in rendered.items():
            write_whole(path / name, data)
    for name in earlier - rendered.keys():
        (path / name).unlink(missing_ok=True)
    return path / "report.html"


def _files_of_the_report(folder: Path) -> set[str]:
    """The figures and tables that the report in this folder links to. Any other file there is a user's own."""
    report = folder / "report.html"
    page = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    return set(re.findall(r'<a href="((?:figures|tables)/[\w-]+\.(?:svg|pdf|tex))">', page))


def findings_table(findings: Findings) -> pl.DataFrame:
    columns = ("part", "kind", "family", "reference", "statement")
    rows = [(each.part, each.kind, *map(each.facts.get, columns[2:4]), statement(each)) for each in findings.all]
    return pl.DataFrame(rows, schema=dict.fromkeys(columns, pl.String), orient="row")
