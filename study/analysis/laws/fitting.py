"""Fits a law to runs, with intervals from resampling, and tries it on runs that it has not seen."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import ndtr, ndtri

from search_spaces.spec.laws import LawName, unknowns
from study.analysis.laws.forms import Form, Quantity, form_of, strata
from study.analysis.laws.runs import Runs
from study.analysis.statistics import ALPHA
from tasks.errors import BadInput

_HUBER_DELTA = 1e-3
_STARTS = 16
_RESAMPLES = 400
_MOST_EVALUATIONS = 300
_TOLERANCE = 1e-6  # of the Huber loss's change in a step
_ON_A_BOUND = 1e-4  # of the range between the bounds
_NO_EFFECT = 1e-7  # of the largest singular value of the derivatives


class Parameter(NamedTuple):
    """One that is unknown has no value and no interval."""

    name: str
    family: str | None
    value: float | None
    low: float | None
    high: float | None
    at_bound: bool


@dataclass(frozen=True)
class Fit:
    law: LawName
    runs: Runs
    parameters: list[Parameter]
    factors: dict[str, float]
    """A and B, which go with the exponents' values. They have no intervals, as they move with those."""
    fitted: np.ndarray
    """The law's loss for each run."""
    forecast: np.ndarray
    """For each of the costliest runs, its loss by a fit without them. It is NaN for the others."""

    @property
    def left_out(self) -> np.ndarray:
        return ~np.isnan(self.forecast)

    @property
    def forecast_error(self) -> float | None:
        """The mean distance of the forecast from the runs that were left out. None if too few others remain."""
        return float(np.nanmean(np.abs(self.forecast - self.runs.loss))) if self.left_out.any() else None


def fit(law: LawName, runs: Runs, baseline: str | None = None, resamples: int = _RESAMPLES) -> Fit:
    """Raises BadInput if there are too few runs. The same runs always give the same fit."""
    needed = 1 + unknowns(law, len(runs.families))
    if runs.cells < needed:
        raise BadInput(
            f"The law {law} needs at least {needed} runs that differ in design, size or budget, "
            f"and there {'is' if runs.cells == 1 else 'are'} {runs.cells}."
        )
    generator = np.random.default_rng(0)
    form = form_of(law, runs, baseline)
    best = _best_fit(form, runs, generator)
    fitted, _ = form.predict(best, form.inputs(runs))
    intervals = _intervals(law, form, runs, best, generator, resamples)
    untold = form.untold | _without_effect(form, runs, best)
    lows, highs = form.bounds.T
    on_a_bound = set(np.flatnonzero(np.minimum(best - lows, highs - best) < _ON_A_BOUND * (highs - lows)).tolist())
    parameters = [
        _parameter(quantity, value, interval, untold, on_a_bound - untold)
        for quantity, value, interval in zip(form.quantities, form.values(best), intervals, strict=True)
    ]
    # What is derived from an unknown parameter is unknown too.
    simple = {
        own.made_of[0]: found for own, found in zip(form.quantities, parameters, strict=True) if len(own.made_of) == 1
    }
    parameters = [
        found
        if all(simple[place].value is not None for place in own.made_of)
        else found._replace(value=None, low=None, high=None)
        for own, found in zip(form.quantities, parameters, strict=True)
    ]
    return Fit(law, runs, parameters, form.factors(best), fitted, _forecast(law, runs, generator))


def _parameter(
    quantity: Quantity, value: float, interval: np.ndarray, untold: set[int], on_a_bound: set[int]
) -> Parameter:
    """An interval that takes up over half of what is possible tells nothing either."""
    low, high = map(float, interval)
    at_bound = bool(on_a_bound.intersection(quantity.made_of))
    if at_bound or untold.intersection(quantity.made_of) or not high - low <= quantity.extent / 2:
        return Parameter(quantity.name, quantity.family, None, None, None, at_bound)
    return Parameter(quantity.name, quantity.family, float(value), low, high, at_bound=False)


def _descend(form: Form, inputs: np.ndarray, log_loss: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """The least Huber loss of the log losses that lies near this start, and the unknowns there.

    The residuals are scaled so that half their square is that loss. Scipy then needs far fewer steps than with its own
    option for it, which gives a residual beyond δ no curvature.
    """

    def scaled(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, slopes = form.predict(point, inputs)
        errors = np.log(losses) - log_loss
        is_beyond = np.abs(errors) > _HUBER_DELTA
        roots = np.sqrt(_HUBER_DELTA * (2 * np.abs(errors).clip(min=_HUBER_DELTA) - _HUBER_DELTA))
        return np.where(is_beyond, np.sign(errors) * roots, errors), slopes * (_HUBER_DELTA / roots / losses)[:, None]

    lows, highs = form.bounds.T
    found = least_squares(
        lambda point: scaled(point)[0],
        start.clip(lows, highs),
        lambda point: scaled(point)[1],
        bounds=(lows, highs),
        ftol=_TOLERANCE,
        gtol=1e-14,  # the residuals are so small that the default would end it early
        max_nfev=_MOST_EVALUATIONS,
    )
    return found.cost, found.x


def _best_fit(form: Form, runs: Runs, generator: np.random.Generator) -> np.ndarray:
    inputs = form.inputs(runs)
    ends = [_descend(form, inputs, np.log(runs.loss), start) for start in form.starts(generator, _STARTS)]
    return min(ends, key=lambda end: end[0])[1]


def _intervals(
    law: LawName, form: Form, runs: Runs, best: np.ndarray, generator: np.random.Generator, resamples: int
) -> np.ndarray:
    """[quantities, 2], at 95%. Whole cells are drawn, so the intervals hold the law's misfit beside the runs' luck."""
    inputs = form.inputs(runs)
    groups = strata(law, runs)
    rows_of_cell = {cell: np.flatnonzero(runs.cell == cell) for group in groups for cell in group}
    values = []
    for _ in range(resamples):
        rows = np.concatenate([rows_of_cell[cell] for group in groups for cell in generator.choice(group, len(group))])
        values.append(form.values(_descend(form, inputs[rows], np.log(runs.loss[rows]), best)[1]))
    # Residuals are smaller than errors by the unknowns that were fitted to them. Wider quantiles make up for that.
    widening = math.sqrt(runs.cells / (runs.cells - len(best)))
    tail = float(ndtr(widening * ndtri(ALPHA / 2)))
    ends = np.quantile(values, [tail, 1 - tail], axis=0)
    return np.column_stack([np.minimum(ends[0], form.values(best)), np.maximum(ends[1], form.values(best))])


def _without_effect(form: Form, runs: Runs, best: np.ndarray) -> set[int]:
    """The places of the unknowns that can change together without changing any run's loss."""
    _, slopes = form.predict(best, form.inputs(runs))
    _, sizes, directions = np.linalg.svd(slopes, full_matrices=False)
    idle = directions[sizes < _NO_EFFECT * sizes[0]]
    return set(np.flatnonzero(np.linalg.norm(idle, axis=0) > 1e-3).tolist())


def _forecast(law: LawName, runs: Runs, generator: np.random.Generator) -> np.ndarray:
    left_out = runs.costliest()
    seen = runs.at(~left_out)
    forecast = np.full(len(runs), np.nan)
    if seen.cells <= unknowns(law, len(seen.families)):
        return forecast
    if law == "compute":
        with_a_curve = [family for family in seen.families if len(np.unique(seen.cell[seen.family == family])) > 1]
        left_out &= np.isin(runs.family, with_a_curve)
    form = form_of(law, seen)
    forecast[left_out], _ = form.predict(_best_fit(form, seen, generator), form.inputs(runs.at(left_out)))
    return forecast
