"""Writes the files that a study leaves."""

from study.analysis import tables
from study.analysis.report import render
from study.analysis.results import Results
from study.record.storage import write_whole


def export(results: Results) -> None:
    files = {
        "trials.parquet": tables.as_parquet(tables.trials_table(results)),
        "metrics.parquet": tables.as_parquet(tables.metrics_table(results)),
        "summary.csv": tables.as_csv(tables.summary_table(results)),
        **render(results),
    }
    for name, data in files.items():
        write_whole(results.folder.path / name, data)
