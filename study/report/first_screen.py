"""The answer as a newcomer reads it: a line for each family, and how certain those are."""

from statistics import geometric_mean
from typing import NamedTuple

from study.analysis.findings import Findings
from study.analysis.formats import flops, form_for, listed
from study.analysis.scaling import Bound, Multiplier
from study.analysis.verdicts import Verdict
from study.report.answer import answer, beside_the_answer
from study.report.sentences import bound_text, p_text, ratio_text
from study.report.setting import full_budget, span_of

_MOST_LINES = 6


class Line(NamedTuple):
    family: str
    about: str
    text: str
    is_a_finding: bool = False


class FirstScreen(NamedTuple):
    lead: str
    lines: list[Line]
    certainty: str
    further: list[str]
    """What else was found."""


def first_screen(findings: Findings) -> FirstScreen:
    """Many families are summed up in sentences, which group those that have the same verdict."""
    results = findings.results
    paragraphs = answer(results)
    if not findings.verdicts or len(results.space.arms) > _MOST_LINES:
        return FirstScreen(paragraphs[0], [], _certainty(findings), paragraphs[1:])
    if findings.multipliers:
        lead = f"The training FLOPs that it takes to first reach a score of {results.space.confirm.target:g}:"
        own = {family: _cost(findings, family) for family, costs in findings.costs.items() if costs}
        claims = [
            (row.family, _of_a_multiplier(row), row.finding in ("better", "worse")) for row in findings.multipliers
        ]
    else:
        lead = f"The scores after {full_budget(results)}:"
        own = {
            row.arm: format(row.estimate.mean, form_for(row.estimate.mean, row.measure.bounds))
            for row in results.headline
        }
        claims = [
            (row.arm, _of_a_verdict(findings, row), row.finding not in ("none", "unclear")) for row in findings.verdicts
        ]
    lines = []
    for family, arm in results.space.arms.items():
        texts = [own.get(family, "no score"), *(text for name, text, _ in claims if name == family)]
        lines.append(
            Line(family, arm.about or "", ", ".join(texts), any(clear for name, _, clear in claims if name == family))
        )
    further = beside_the_answer(findings)
    certainty = _certainty(findings)
    if (
        findings.multipliers
        and any(row.clear for row in findings.verdicts)
        and not any(line.is_a_finding for line in lines)
    ):
        certainty += f" {further.pop(0)}"  # the only finding there is
    return FirstScreen(lead, lines, certainty, further)


def _cost(findings: Findings, family: str) -> str:
    costs = findings.costs[family]
    bounds = {cost.bound for cost in costs if cost.bound}
    bound: Bound = "unknown" if len(bounds) > 1 else next(iter(bounds), None)
    return f"{bound_text(bound)}{flops(geometric_mean(cost.flops for cost in costs))}"


def _of_a_multiplier(row: Multiplier) -> str:
    if row.multiplier is None or row.low is None or row.high is None or row.p is None:
        return f"with no verdict against {row.reference}: {row.obstacle}"
    bound = "at least " if row.bound else ""
    inverse = ratio_text(1 / row.multiplier, 1 / row.high, 1 / row.low)
    if row.finding == "better":
        return (
            f"{bound}{ratio_text(row.multiplier, row.low, row.high)} times fewer than {row.reference} ({p_text(row.p)})"
        )
    if row.finding == "worse":
        return f"{bound}{inverse} times as many as {row.reference} ({p_text(row.p)})"
    if row.bound:
        return f"not clearly different from {row.reference}, and the ladder is too short to tell"
    return f"not clearly different from {row.reference}: {inverse} times as many"


def _of_a_verdict(findings: Findings, verdict: Verdict) -> str:
    if verdict.p is None or verdict.difference is None:
        return f"with no verdict against {verdict.reference}: {verdict.obstacle}"
    if verdict.finding == "equivalent":
        return f"equivalent to {verdict.reference} within {verdict.equivalent_within:g}"
    form = form_for(verdict.difference, findings.results.study.verdict_metric.measure.bounds).replace("z", "+z")
    difference = f"{verdict.difference:{form}} [{verdict.low:{form}}, {verdict.high:{form}}]"
    if not verdict.clear:
        return f"not clearly different from {verdict.reference}: {difference}"
    return f"{verdict.finding} than {verdict.reference}: {difference} ({p_text(verdict.p)})"


def _certainty(findings: Findings) -> str:
    standings = findings.results.standings
    counts = {family: len(costs) for family, costs in findings.costs.items() if costs and findings.multipliers}
    counts = counts or {arm: len(row.units) for arm, row in standings.items() if row.scored}
    if not counts:
        return ""
    if any(standings[family].repeated for family in counts):
        units = span_of(counts.values(), "independent search", "independent searches")
    else:
        units = span_of(counts.values(), "seed")
    text = f"Brackets are 95% intervals, from {units} of each design."
    if once := [family for family in counts if standings[family].search and not standings[family].repeated]:
        which = "Each" if len(once) == len(counts) else f"Each of {listed(once)}" if len(once) > 1 else once[0]
        text += f" {which} was searched once, so this is about the configuration that was found."
    return text
