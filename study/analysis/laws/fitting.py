"""Fits a scaling law to runs, with bootstrap intervals, and tests its forecast on runs that were held out."""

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
_TOLERANCE = 1e-6  # A descent ends once a step changes the Huber loss by less than this share.
_ON_A_BOUND = 1e-4  # An unknown is on a bound if it is within this share of its range from it.
_NO_EFFECT = 1e-7  # A singular value of the Jacobian counts as zero below this share of the largest.


class Parameter(NamedTuple):
    """A fitted parameter with its 95% interval. If the runs cannot determine it, its value and interval are None."""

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
    """The law's coefficients A and B. They have no intervals, as they vary with the exponents."""
    fitted: np.ndarray
    """The law's loss for each run."""
    forecast: np.ndarray
    """For each of the costliest runs, the loss predicted by a fit without those runs. NaN for all other runs."""

    @property
    def left_out(self) -> np.ndarray:
        """A mask of the runs that have a forecast."""
        return ~np.isnan(self.forecast)

    @property
    def forecast_error(self) -> float | None:
        """The forecast's mean absolute error on the held-out runs. None if too few runs remained for that fit."""
        return float(np.nanmean(np.abs(self.forecast - self.runs.loss))) if self.left_out.any() else None


def fit(law: LawName, runs: Runs, baseline: str | None = None, resamples: int = _RESAMPLES) -> Fit:
    """Fits the law to the runs. The same runs always give the same fit.

    `baseline` is the family that the law `compute` compares the others with, by default the first. Raises BadInput if
    there are too few runs.
    """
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
    unidentifiable = form.unidentifiable | _unidentifiable(form, runs, best)
    lows, highs = form.bounds.T
    distance_to_a_bound = np.minimum(best - lows, highs - best)  # [unknowns]
    on_a_bound = set(np.flatnonzero(distance_to_a_bound < _ON_A_BOUND * (highs - lows)).tolist())
    parameters = [
        _parameter(quantity, value, interval, unidentifiable, on_a_bound - unidentifiable)
        for quantity, value, interval in zip(form.quantities, form.values(best), intervals, strict=True)
    ]
    parameters = _propagate_undetermined(form.quantities, parameters)
    return Fit(law, runs, parameters, form.factors(best), fitted, _forecast(law, runs, generator))


def _propagate_undetermined(quantities: list[Quantity], parameters: list[Parameter]) -> list[Parameter]:
    """Removes the value of each parameter that is derived from a parameter without a value."""
    pairs = list(zip(quantities, parameters, strict=True))
    undetermined = {
        quantity.made_of[0] for quantity, parameter in pairs if len(quantity.made_of) == 1 and parameter.value is None
    }
    return [
        parameter._replace(value=None, low=None, high=None)
        if undetermined.intersection(quantity.made_of)
        else parameter
        for quantity, parameter in pairs
    ]


def _parameter(
    quantity: Quantity, value: float, interval: np.ndarray, unidentifiable: set[int], on_a_bound: set[int]
) -> Parameter:
    """The parameter to report for a quantity. `unidentifiable` and `on_a_bound` hold indices of unknowns.

    The parameter gets no value if it depends on one of those unknowns, or if its interval covers over half of its
    range.
    """
    low, high = map(float, interval)
    at_bound = bool(on_a_bound.intersection(quantity.made_of))
    is_narrow_enough = high - low <= quantity.extent / 2  # False for NaN too
    if at_bound or unidentifiable.intersection(quantity.made_of) or not is_narrow_enough:
        return Parameter(quantity.name, quantity.family, None, None, None, at_bound)
    return Parameter(quantity.name, quantity.family, float(value), low, high, at_bound=False)


def _descend(form: Form, inputs: np.ndarray, log_loss: np.ndarray, start: np.ndarray) -> tuple[float, np.ndarray]:
    """Minimizes the Huber loss of the errors in log loss from one start. Returns the minimum and the unknowns there.

    The residuals are transformed so that half their square is the Huber loss. SciPy then needs far fewer steps than
    with its own `loss="huber"`, which gives a residual beyond δ no curvature.
    """

    def scaled(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The transformed residuals as [runs], and their Jacobian as [runs, unknowns]."""
        losses, jacobian = form.predict(point, inputs)
        errors = np.log(losses) - log_loss
        is_beyond = np.abs(errors) > _HUBER_DELTA
        roots = np.sqrt(_HUBER_DELTA * (2 * np.abs(errors).clip(min=_HUBER_DELTA) - _HUBER_DELTA))
        residuals = np.where(is_beyond, np.sign(errors) * roots, errors)
        return residuals, jacobian * (_HUBER_DELTA / roots / losses)[:, None]

    lows, highs = form.bounds.T
    found = least_squares(
        lambda point: scaled(point)[0],
        start.clip(lows, highs),
        lambda point: scaled(point)[1],
        bounds=(lows, highs),
        ftol=_TOLERANCE,
        gtol=1e-14,  # The residuals are so small that the default would stop the descent early.
        max_nfev=_MOST_EVALUATIONS,
    )
    return found.cost, found.x


def _best_fit(form: Form, runs: Runs, generator: np.random.Generator) -> np.ndarray:
    """The unknowns with the least Huber loss, over descents from several random starts."""
    inputs = form.inputs(runs)
    minima = [_descend(form, inputs, np.log(runs.loss), start) for start in form.starts(generator, _STARTS)]
    _, best = min(minima, key=lambda minimum: minimum[0])
    return best


def _intervals(
    law: LawName, form: Form, runs: Runs, best: np.ndarray, generator: np.random.Generator, resamples: int
) -> np.ndarray:
    """[quantities, 2]: the 95% bootstrap interval of each quantity.

    Cells are resampled, so that the intervals include the law's misfit. Then the runs within each cell are resampled.
    Without that, a refit could stay where it started: the Huber loss is nearly the absolute error, so all curves that
    pass between the two runs of a cell fit them equally well.
    """

    def resampled(members: np.ndarray) -> np.ndarray:
        return generator.choice(members, len(members))

    inputs = form.inputs(runs)
    groups = strata(law, runs)
    rows_of_cell = {cell: np.flatnonzero(runs.cell == cell) for group in groups for cell in group}
    values = []
    for _ in range(resamples):
        cells = [cell for group in groups for cell in resampled(group)]
        rows = np.concatenate([resampled(rows_of_cell[cell]) for cell in cells])
        _, refitted = _descend(form, inputs[rows], np.log(runs.loss[rows]), best)
        values.append(form.values(refitted))
    # Each fitted unknown takes a degree of freedom, so residuals understate errors. Wider quantiles make up for that.
    widening = math.sqrt(runs.cells / (runs.cells - len(best)))
    tail = float(ndtr(widening * ndtri(ALPHA / 2)))
    ends = np.quantile(values, [tail, 1 - tail], axis=0)
    return np.column_stack([np.minimum(ends[0], form.values(best)), np.maximum(ends[1], form.values(best))])


def _unidentifiable(form: Form, runs: Runs, best: np.ndarray) -> set[int]:
    """The indices of the unknowns that can change together without changing any run's predicted loss."""
    _, jacobian = form.predict(best, form.inputs(runs))
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    null_space = directions[singular_values < _NO_EFFECT * singular_values[0]]
    return set(np.flatnonzero(np.linalg.norm(null_space, axis=0) > 1e-3).tolist())


def _forecast(law: LawName, runs: Runs, generator: np.random.Generator) -> np.ndarray:
    """[runs]: the loss of each of the costliest runs, as a fit to the other runs predicts it. NaN elsewhere."""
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
