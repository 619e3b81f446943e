"""A study's results as data frames, which are exported as Parquet and CSV files."""

import io
import json
from statistics import geometric_mean
from typing import Any

import polars as pl

from study.analysis.caveats import codes
from study.analysis.comparisons import Comparisons
from study.analysis.laws.fitting import Fit
from study.analysis.laws.of_a_study import Sizes, fitted_metric, fitted_trials
from study.analysis.results import Results
from study.analysis.scaling import Multiplier, outside_the_ladder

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
    "family": pl.String,
    "budget_share": pl.Float64,
    "search": pl.Int64,
    "removed": pl.Boolean,
    "behind_the_answer": pl.Boolean,
    "parameters_once": pl.Int64,
    "parameters_looped": pl.Int64,
    "unrolls": pl.Float64,
    "tokens": pl.Int64,
    "loss": pl.Float64,
}
_LAW_COLUMNS: dict[str, Any] = {
    "law": pl.String,
    "name": pl.String,
    "family": pl.String,
    "value": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "at_bound": pl.Boolean,
    "forecast_error": pl.Float64,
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
    "family": pl.String,
    "budget_share": pl.Float64,
    "trained_on": pl.Boolean,
}
_VERDICT_COLUMNS: dict[str, Any] = {
    "arm": pl.String,
    "reference": pl.String,
    "budget_share": pl.Float64,
    "metric": pl.String,
    "difference": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "p": pl.Float64,
    "finding": pl.String,
    "scope": pl.String,
    "caveats": pl.String,
}
_SCALING_COLUMNS: dict[str, Any] = {
    "family": pl.String,
    "reference": pl.String,
    "target": pl.Float64,
    "flops": pl.Float64,
    "multiplier": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "bound": pl.String,
    "p": pl.Float64,
    "finding": pl.String,
    "repeats": pl.Int64,
    "caveats": pl.String,
}


def trials_table(results: Results) -> pl.DataFrame:
    """A row for each trial, with the fixed columns and then a column for each setting."""
    contenders = results.study.every_contender
    behind = {trial.id for runs in results.behind.values() for trial in runs.trials}
    sizes = Sizes(results)
    losses = {trial.id: trial.scores[fitted_metric(results)].value for trial in fitted_trials(results)}
    rows = [
        {
            **dict(trial),
            **sizes.of(trial)._asdict(),
            "tokens": sizes.tokens(trial),
            "loss": losses.get(trial.id),
            "trial": trial.id,
            "mlflow_run_id": results.run_ids.get(trial.id),
            "config": json.dumps(trial.config),
            "error": trial.cause or None,
            "backend": trial.backend or None,
            "precision": trial.precision or None,
            "family": contenders[trial.arm].family,
            "budget_share": contenders[trial.arm].share,
            "removed": trial.arm not in results.contenders,
            "behind_the_answer": trial.id in behind,
        }
        for trial in results.trials
    ]
    columns = {name: [row[name] for row in rows] for name in _TRIAL_COLUMNS}
    table = pl.DataFrame(columns, schema=_TRIAL_COLUMNS)
    paths = sorted({path for trial in results.trials for path in trial.settings})
    return table.with_columns(_setting_column(results, path) for path in paths)


def _setting_column(results: Results, path: str) -> pl.Series:
    """Every trial's value of one setting. Lists and mappings become JSON text."""
    values = [trial.settings.get(path) for trial in results.trials]
    cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in values]
    return pl.Series(path, cells, strict=False)


def metrics_table(results: Results) -> pl.DataFrame:
    """A row for each metric at each evaluation of each trial."""
    rows = []
    for trial in results.trials:
        for point in results.curves[trial.id]:
            for metric, value in point.metrics.items():
                rows.append((point.trial, point.stage, point.step, point.flops, metric, value))
    return pl.DataFrame(rows, schema=_METRIC_COLUMNS, orient="row")


def summary_table(results: Results) -> pl.DataFrame:
    """A row for each arm and test metric, with the mean and its interval."""
    rows = []
    for arm, contender in results.contenders.items():
        for row in results.summaries_of(arm):
            low, high = row.estimate.interval or (None, None)
            scores = (row.estimate.mean, low, high, row.seeds, row.shortcut, row.shortcut_name)
            rows.append((arm, row.metric, *scores, contender.family, contender.share, row.trained_on))
    return pl.DataFrame(rows, schema=_SUMMARY_COLUMNS, orient="row")


def verdicts_table(results: Results) -> pl.DataFrame:
    """A row for each comparison of two arms at one budget."""
    rows = [
        {
            **vars(comparison.verdict),
            "budget_share": comparison.share,
            "metric": results.metric,
            "finding": comparison.verdict.finding,
            "scope": comparison.scope,
            "caveats": ";".join(codes(comparison.caveats)),
        }
        for comparison in Comparisons(results).all
    ]
    return pl.DataFrame(rows, schema=_VERDICT_COLUMNS)


def scaling_table(results: Results) -> pl.DataFrame:
    """A row for each multiplier. A family that is only a reference gets a row against itself, to show its FLOPs."""
    compared = Comparisons(results)
    rows = [vars(row) | {"caveats": ";".join(codes(compared.caveats_of(row)))} for row in compared.multipliers]
    with_a_multiplier = {row.family for row in compared.multipliers}
    for family, costs in compared.costs.items():
        if family in with_a_multiplier:
            continue
        outside = outside_the_ladder(costs)
        against_itself = Multiplier(
            family=family,
            reference=family,
            target=results.space.confirm.target or 0,
            flops=geometric_mean(cost.flops for cost in costs),
            multiplier=None if outside else 1.0,
            bound="unknown" if outside else None,
        )
        rows.append(vars(against_itself) | {"caveats": ""})
    rows = [row | {"repeats": len(compared.costs[row["family"]])} for row in rows]
    return pl.DataFrame(rows, schema=_SCALING_COLUMNS)


def laws_table(fit: Fit | None) -> pl.DataFrame:
    """A row for each parameter of a fitted law. Without a fit, the table has its columns and no rows."""
    rows = [(fit.law, *parameter, fit.forecast_error) for parameter in fit.parameters] if fit else []
    return pl.DataFrame(rows, schema=_LAW_COLUMNS, orient="row")


def as_parquet(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.write_parquet(buffer)
    return buffer.getvalue()


def as_csv(table: pl.DataFrame) -> bytes:
    """The table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    escaped = pl.col(pl.String).str.replace(r"^(\s*[=+\-@])", "'${1}")
    return table.with_columns(escaped).write_csv().encode()
