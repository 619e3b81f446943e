"""A study's three tables."""

import io
import json
from typing import Any

import polars as pl

from study.analysis.results import Results

_TRIAL_COLUMNS: dict[str, Any] = {
    "trial": pl.String,
    "arm": pl.String,
    "phase": pl.String,
    "seed": pl.Int64,
    "outcome": pl.String,
    "steps": pl.Int64,
    "flops": pl.Float64,
    "seconds": pl.Float64,
    "parameters": pl.Int64,
    "objective": pl.Float64,
    "mlflow_run_id": pl.String,
    "config_id": pl.String,
    "config": pl.String,
    "superseded": pl.Boolean,
    "origin": pl.String,
    "optimizer_flops": pl.Float64,
    "error": pl.String,
    "spared": pl.Boolean,
    "backend": pl.String,
    "precision": pl.String,
}
_METRIC_COLUMNS: dict[str, Any] = {
    "trial": pl.String,
    "stage": pl.Int64,
    "step": pl.Int64,
    "flops": pl.Float64,
    "metric": pl.String,
    "value": pl.Float64,
}
_SUMMARY_COLUMNS: dict[str, Any] = {
    "arm": pl.String,
    "metric": pl.String,
    "mean": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "seeds": pl.Int64,
    "shortcut": pl.Float64,
    "shortcut_name": pl.String,
}


def trials_table(results: Results) -> pl.DataFrame:
    rows = [
        {
            **dict(trial),
            "trial": trial.id,
            "mlflow_run_id": results.run_ids.get(trial.id),
            "config": json.dumps(trial.config),
            "error": trial.error.partition("\n")[0] or None,
            "backend": trial.backend or None,
            "precision": trial.precision or None,
        }
        for trial in results.trials
    ]
    columns = {name: [row[name] for row in rows] for name in _TRIAL_COLUMNS}
    table = pl.DataFrame(columns, schema=_TRIAL_COLUMNS)
    paths = sorted({path for trial in results.trials for path in trial.settings})
    return table.with_columns(_setting_column(results, path) for path in paths)


def _setting_column(results: Results, path: str) -> pl.Series:
    values = [trial.settings.get(path) for trial in results.trials]
    cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in values]
    return pl.Series(path, cells, strict=False)


def metrics_table(results: Results) -> pl.DataFrame:
    rows = []
    for trial in results.trials:
        for point in results.curves[trial.id]:
            for metric, value in point.metrics.items():
                rows.append((point.trial, point.stage, point.step, point.flops, metric, value))
    return pl.DataFrame(rows, schema=_METRIC_COLUMNS, orient="row")


def summary_table(results: Results) -> pl.DataFrame:
    rows = []
    for arm in results.space.arms:
        for metric, by_arm in results.summaries.items():
            if row := by_arm.get(arm):
                low, high = row.estimate.interval or (None, None)
                seeds = len(row.estimate.values)
                rows.append((arm, metric, row.estimate.mean, low, high, seeds, row.shortcut, row.shortcut_name))
    return pl.DataFrame(rows, schema=_SUMMARY_COLUMNS, orient="row")


def as_parquet(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.write_parquet(buffer)
    return buffer.getvalue()


def as_csv(table: pl.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    escaped = pl.col(pl.String).str.replace(r"^(\s*[=+\-@])", "'${1}")
    return table.with_columns(escaped).write_csv().encode()
