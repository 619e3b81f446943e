"""Writes the files that a study leaves."""

import tempfile
from pathlib import Path

from study.analysis import tables
from study.analysis.results import Results
from study.record.storage import write_whole
from study.report.page import render


def export(results: Results) -> Path:
    """Returns the report's path. The files of a read-only study go to a new temporary folder."""
    folder = results.folder
    path = folder.path if folder.writable else Path(tempfile.mkdtemp(prefix="study-report-"))
    # The tables come first, so that they are there even if a figure fails.
    write_whole(path / "trials.parquet", tables.as_parquet(tables.trials_table(results)))
    write_whole(path / "metrics.parquet", tables.as_parquet(tables.metrics_table(results)))
    write_whole(path / "summary.csv", tables.as_csv(tables.summary_table(results)))
    write_whole(path / "verdicts.csv", tables.as_csv(tables.verdicts_table(results)))
    write_whole(path / "scaling.csv", tables.as_csv(tables.scaling_table(results)))
    for name, data in render(results).items():
        write_whole(path / name, data)
    return path / "report.html"
