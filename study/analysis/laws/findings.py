"""Turns a fitted scaling law into findings."""

from collections.abc import Iterator
from contextlib import suppress

from scipy.special import ndtri

from search_spaces.spec.trust import Untrusted
from study.analysis.finding import Estimated, Finding, Part
from study.analysis.laws.fitting import Fit, Parameter
from study.analysis.laws.of_a_study import best_sizes_at_an_edge, passes_through_the_data
from study.analysis.results import Results
from study.analysis.statistics import ALPHA

# For each law, the parameters that answer its question.
_ANSWER_PARAMETERS = {"compute": ("gamma_gain",), "size": ("size_exponent",), "depth": ("phi",)}
_SYMBOLS = {
    "alpha": "α",
    "beta": "β",
    "gamma": "γ",
    "gamma_gain": "the gain in γ",
    "phi": "φ",
    "size_exponent": "the exponent of the best size",
}


def label_of(parameter: Parameter) -> str:
    """The parameter's name for a reader, such as `γ of looped`."""
    symbol = _SYMBOLS.get(parameter.name, parameter.name)
    return f"{symbol} of {parameter.family}" if parameter.family else symbol


def estimate_of(parameter: Parameter) -> Estimated | None:
    """The parameter's value and interval, ready to print. None if the parameter is unknown."""
    if parameter.value is None or parameter.low is None or parameter.high is None:
        return None
    form = {"gamma": "z.4f", "gamma_gain": "+z.4f", "phi": "z.2f"}.get(parameter.name, "z.3f")
    return Estimated(parameter.value, parameter.low, parameter.high, form)


def of_a_fit(fit: Fit) -> Iterator[Finding]:
    """The findings that need only the fit: its answer, how well it fits and forecasts, and parameters on a bound."""
    compared = {parameter.family for parameter in fit.parameters if parameter.name == "gamma_gain"}
    baseline = next(family for family in fit.runs.families if family not in compared)
    asked = [parameter for parameter in fit.parameters if parameter.name in _ANSWER_PARAMETERS[fit.law]]
    gammas = [parameter for parameter in fit.parameters if parameter.name == "gamma"]
    for parameter in asked or gammas:  # With a single family there is no gain, so its γ is the answer.
        yield _answer(parameter, baseline, comparisons=len(asked))
    errors = abs(fit.fitted - fit.runs.loss)
    if len(asked) > 1:
        yield Finding(Part.BESIDE, "law_corrected", comparisons=len(asked))
    yield Finding(
        Part.BESIDE,
        "law_basis",
        law=fit.law,
        runs=len(fit.runs),
        cells=fit.runs.cells,
        error=errors.mean(),
        worst=errors.max(),
    )
    if fit.forecast_error is None:
        yield Finding(Part.CAVEAT, "law_not_tried")
    else:
        yield Finding(Part.BESIDE, "law_forecast", runs=int(fit.left_out.sum()), error=fit.forecast_error)
    if on_a_bound := [label_of(parameter) for parameter in fit.parameters if parameter.at_bound]:
        yield Finding(Part.CAVEAT, "law_on_a_bound", names=on_a_bound)


def _answer(parameter: Parameter, baseline: str, comparisons: int) -> Finding:
    """The finding that states one parameter. `comparisons` is the number of families compared with the baseline."""
    estimate = estimate_of(parameter)
    if estimate is None:
        return Finding(Part.ANSWER, "law_unknown", name=label_of(parameter), family=parameter.family)
    if parameter.name == "phi":
        layers = Estimated(4**estimate.value, 4**estimate.low, 4**estimate.high, ".1f")  # what four unrolls are worth
        return Finding(Part.ANSWER, _phi_kind(estimate), phi=estimate, layers=layers)
    if parameter.name == "gamma_gain":
        kind = _gain_kind(estimate, comparisons)
        return Finding(Part.ANSWER, kind, family=parameter.family, reference=baseline, gain=estimate)
    return Finding(Part.ANSWER, parameter.name, family=parameter.family, exponent=estimate)


def _phi_kind(phi: Estimated) -> str:
    """The kind of finding for φ, which is 0 if an unroll is worth nothing and 1 if it is worth new layers."""
    is_less_than_new_layers = phi.high < 1
    if phi.low > 0:
        return "unroll_worth_a_part" if is_less_than_new_layers else "unroll_worth_something"
    return "unroll_worth_less" if is_less_than_new_layers else "unroll_worth_unclear"


def _gain_kind(gain: Estimated, comparisons: int) -> str:
    """The kind of finding for a family's gain in γ, after Bonferroni's correction for this many comparisons."""
    widening = ndtri(ALPHA / 2 / comparisons) / ndtri(ALPHA / 2)
    low, high = (gain.value + widening * (end - gain.value) for end in (gain.low, gain.high))
    if low > 0:
        return "scales_better"
    if high < 0:
        return "scales_worse"
    return "scaling_unclear"


def of_a_studys_fit(results: Results, fit: Fit) -> Iterator[Finding]:
    """The fit's own findings, and the caveats that need the study: sizes at an edge, repeated data, diverged runs."""
    yield from of_a_fit(fit)
    for edge in best_sizes_at_an_edge(results, fit.law, fit.runs):
        yield Finding(Part.CAVEAT, "best_size_at_an_edge", **edge._asdict())
    with suppress(Untrusted):
        passes = passes_through_the_data(results)
        if repeating := sum(count > 1 for count in passes):
            yield Finding(Part.CAVEAT, "data_repeated", count=repeating, runs=len(passes), most=max(passes))
    confirm_trials = (trial for row in results.all_standings.values() for trial in row.confirm)
    if diverged := [trial.id for trial in confirm_trials if trial.outcome == "diverged"]:
        yield Finding(Part.CAVEAT, "diverged_not_fitted", trials=diverged)
