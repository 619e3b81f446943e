"""What a fit allows one to say."""

from collections.abc import Iterator
from contextlib import suppress

from scipy.special import ndtri

from search_spaces.spec.trust import Untrusted
from study.analysis.finding import Estimated, Finding, Part
from study.analysis.laws.fitting import Fit, Parameter
from study.analysis.laws.of_a_study import best_sizes_at_an_edge, passes_through_the_data
from study.analysis.results import Results
from study.analysis.statistics import ALPHA

_OF_THE_ANSWER = {"compute": ("gamma_gain",), "size": ("size_exponent",), "depth": ("phi",)}
_SYMBOLS = {
    "alpha": "α",
    "beta": "β",
    "gamma": "γ",
    "gamma_gain": "the gain in γ",
    "phi": "φ",
    "size_exponent": "the exponent of the best size",
}


def label_of(parameter: Parameter) -> str:
    symbol = _SYMBOLS.get(parameter.name, parameter.name)
    return f"{symbol} of {parameter.family}" if parameter.family else symbol


def estimate_of(parameter: Parameter) -> Estimated | None:
    if parameter.value is None or parameter.low is None or parameter.high is None:
        return None
    form = {"gamma": "z.4f", "gamma_gain": "+z.4f", "phi": "z.2f"}.get(parameter.name, "z.3f")
    return Estimated(parameter.value, parameter.low, parameter.high, form)


def of_a_fit(fit: Fit) -> Iterator[Finding]:
    gains = {each.family for each in fit.parameters if each.name == "gamma_gain"}
    baseline = next(family for family in fit.runs.families if family not in gains)
    asked = [each for each in fit.parameters if each.name in _OF_THE_ANSWER[fit.law]]
    for parameter in asked or [each for each in fit.parameters if each.name == "gamma"]:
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
    if on_a_bound := [label_of(each) for each in fit.parameters if each.at_bound]:
        yield Finding(Part.CAVEAT, "law_on_a_bound", names=on_a_bound)


def _answer(parameter: Parameter, baseline: str, comparisons: int) -> Finding:
    estimate = estimate_of(parameter)
    if estimate is None:
        return Finding(Part.ANSWER, "law_unknown", name=label_of(parameter), family=parameter.family)
    kind = parameter.name
    if kind == "phi":
        is_something, is_less_than_new = estimate.low > 0, estimate.high < 1
        kind = {
            (True, True): "unroll_worth_a_part",
            (True, False): "unroll_worth_something",
            (False, True): "unroll_worth_less",
            (False, False): "unroll_worth_unclear",
        }[is_something, is_less_than_new]
        return Finding(
            Part.ANSWER,
            kind,
            phi=estimate,
            layers=Estimated(4**estimate.value, 4**estimate.low, 4**estimate.high, ".1f"),
        )
    if kind == "gamma_gain":
        widening = ndtri(ALPHA / 2 / comparisons) / ndtri(ALPHA / 2)  # Bonferroni's correction
        low, high = (estimate.value + widening * (end - estimate.value) for end in (estimate.low, estimate.high))
        kind = "scales_better" if low > 0 else "scales_worse" if high < 0 else "scaling_unclear"
        return Finding(Part.ANSWER, kind, family=parameter.family, reference=baseline, gain=estimate)
    return Finding(Part.ANSWER, kind, family=parameter.family, exponent=estimate)


def of_a_studys_fit(results: Results, fit: Fit) -> Iterator[Finding]:
    yield from of_a_fit(fit)
    for edge in best_sizes_at_an_edge(results, fit.law, fit.runs):
        yield Finding(Part.CAVEAT, "best_size_at_an_edge", **edge._asdict())
    with suppress(Untrusted):
        passes = passes_through_the_data(results)
        if repeating := sum(count > 1 for count in passes):
            yield Finding(Part.CAVEAT, "data_repeated", count=repeating, runs=len(passes), most=max(passes))
    if diverged := [
        each.id for row in results.all_standings.values() for each in row.confirm if each.outcome == "diverged"
    ]:
        yield Finding(Part.CAVEAT, "diverged_not_fitted", trials=diverged)
