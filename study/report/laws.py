"""The figure of a scaling law, and the report's section on it."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from study.analysis.formats import listed
from study.analysis.laws.findings import estimate_of, label_of
from study.analysis.laws.fitting import Fit
from study.report import style
from study.report.section import Section
from study.report.table import Table

FORMULAS = {
    "compute": "E + A C^-γ, with C the training FLOPs, and A and γ for each family",
    "size": "E + A N^-α + B D^-β, with N the parameters and D the tokens",
    "depth": "E + A (N_once + r^φ N_looped)^-α + B D^-β, with N the parameters, r the unrolls and D the tokens",
}
_FIT = Line2D([], [], color="black", linewidth=1, label="the fit")
_FORECAST = Line2D([], [], color="black", marker="x", linestyle="", label="forecast, from a fit without these runs")
_MOST_UNROLL_COUNTS = 8


def _groups(fit: Fit) -> dict[str, np.ndarray]:
    """For each legend label, a mask of the runs that are drawn in its color: by family, or by unroll count."""
    runs = fit.runs
    if fit.law == "compute":
        return {style.label(family): runs.family == family for family in runs.families[: style.MOST_ARMS]}
    counts = np.unique(runs.unrolls)
    if fit.law == "size" or len(counts) > _MOST_UNROLL_COUNTS:
        return {"a run": np.ones(len(runs), dtype=bool)}
    return {f"{count:g} unroll{'' if count == 1 else 's'}": runs.unrolls == count for count in counts}


def _draw_losses(axes: Axes, fit: Fit, rows: np.ndarray, look: dict[str, str]) -> None:
    """Draws the observed, fitted and forecast losses of the runs that the mask `rows` selects."""
    runs = fit.runs
    x = runs.flops if fit.law == "compute" else runs.parameters
    color = look["color"]
    axes.plot(x[rows], runs.loss[rows], linestyle="", markersize=3.5, alpha=0.8, **look)  # type: ignore[arg-type]
    axes.plot(x[rows], fit.forecast[rows], "x", color=color, markersize=5, markeredgewidth=0.8)
    if fit.law == "compute":
        curves = [rows]
    elif runs.budget.any():
        curves = [rows & (runs.budget == budget) for budget in np.unique(runs.budget)]
    else:  # a table's runs need not lie on common budgets
        axes.plot(x[rows], fit.fitted[rows], "_", color="black", markersize=4, markeredgewidth=0.7)
        return
    for curve in curves:
        order = np.argsort(x[curve])
        axes.plot(x[curve][order], fit.fitted[curve][order], color=color, linewidth=0.9)


def _draw_errors(axes: Axes, fit: Fit, rows: np.ndarray, look: dict[str, str]) -> None:
    """Draws the errors of the fit and of the forecast against FLOPs, for the runs that the mask `rows` selects."""
    flops = fit.runs.flops[rows]
    errors, forecast_errors = ((losses - fit.runs.loss)[rows] for losses in (fit.fitted, fit.forecast))
    axes.plot(flops, errors, linestyle="", markersize=3, alpha=0.8, **look)  # type: ignore[arg-type]
    axes.plot(flops, forecast_errors, "x", color=look["color"], markersize=5, markeredgewidth=0.8)


def figure_of(fit: Fit, metric: str) -> Figure:
    """A figure with two plots: the runs' losses with the fitted law, and the law's error on each run."""
    figure, [losses, errors] = style.panels(2, 3.3)
    keys = []
    for index, (label, rows) in enumerate(_groups(fit).items()):
        look = style.nth_look(index)
        _draw_losses(losses, fit, rows, look)
        _draw_errors(errors, fit, rows, look)
        keys.append(Line2D([], [], linestyle="", label=label, **look))
    sizes = "parameters, without embeddings and head" if fit.law == "depth" else "parameters"
    losses.set(xlabel="training FLOPs" if fit.law == "compute" else sizes, ylabel=metric)
    errors.set(xlabel="training FLOPs", ylabel="fitted − observed")
    errors.axhline(0, color="black", linewidth=1)
    for axes in (losses, errors):
        style.log_scale(axes, "x")
    keys.append(_FIT)
    if fit.left_out.any():
        keys.append(_FORECAST)
    style.legend_of(figure, keys)
    return figure


def parameters_table(fit: Fit) -> Table:
    rows = []
    for parameter in fit.parameters:
        unknown = "unknown: on its bound" if parameter.at_bound else "unknown: the runs cannot tell"
        rows.append([label_of(parameter), str(estimate_of(parameter) or unknown)])
    note = "Intervals come from resampling cells of design, size and budget, so they hold the law's misfit too."
    if all(parameter.value is not None for parameter in fit.parameters):
        note += f" With these values, {listed(f'{name} is {value:.4g}' for name, value in fit.factors.items())}."
    return Table(["parameter", "value [95%]"], rows, f"The parameters of the law {fit.law}", note)


def section(fit: Fit | None, metric: str, leads: bool) -> Section | None:
    if fit is None:
        return None
    lines = "Each line is the fit at one budget. " if fit.law != "compute" and fit.runs.budget.any() else ""
    note = (
        f"The law is: {metric} = {FORMULAS[fit.law]}. It is fitted to {len(fit.runs)} confirm trials. {lines}"
        "The second plot has the law's error on each run."
    )
    return Section("law", "The scaling law", [note], figure_of(fit, metric), [parameters_table(fit)], leads=leads)
