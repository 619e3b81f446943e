"""The rules for a study's next step. Each is the remedy for some kinds of finding.

A rule takes the study's findings and its `reasons`, which are the findings of those kinds. It returns a remedy, or None
if it cannot help. `RULES` lists the rules in order of priority.
"""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

from search_spaces.spec.ladder import beyond_the_ladder
from search_spaces.spec.paths import flatten, nest, value_at
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from search_spaces.spec.schema import MAX_LADDER, MAX_SEEDS
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.trust import Untrusted
from study.analysis.caveats import runs_setting
from study.analysis.finding import Finding, Part
from study.analysis.findings import Findings, is_clear
from study.analysis.formats import listed
from study.analysis.results import Results
from study.analysis.scaling import curves_by_family
from study.analysis.statistics import units_needed
from study.analysis.verdicts import planned_pairs
from study.analysis.widths import asked_of, runs_needed, widths

_FEWEST_SEARCHES = 5
_MOST_DOUBLINGS = 3  # A higher budget is suggested only if this many doublings should reach the target.
_WORTH_NARROWING = 0.85  # More runs are suggested only if they should shrink an interval to this share of its width.
_MOST_LOOKS = 2  # After this many looks, more runs are not suggested, because each look makes a finding harder.


class Remedy(NamedTuple):
    """A change to the study's space, and the advice that explains it."""

    advice: str
    settings: Mapping[str, Any]
    """New values of settings that apply to the whole space, by path."""
    ranges: Mapping[str, Mapping[str, Any]] = {}
    """New search ranges, by family and then by path."""


def finish(findings: Findings, reasons: list[Finding]) -> Remedy:
    return Remedy("Finish the study" if reasons[0].kind == "interrupted" else "Mend what failed, and go on", {})


def _runs_for_a_finding(findings: Findings) -> int:
    """The fewest runs of each family that allow a finding, given that the next launch is one more look."""
    space = findings.results.space
    comparisons = max(1, len(planned_pairs(list(space.arms), space.confirm)))
    return units_needed(comparisons, findings.compared.looks + 1)


def _repeat_the_searches(findings: Findings, reasons: list[Finding]) -> Remedy:
    repeats = max(_FEWEST_SEARCHES, _runs_for_a_finding(findings))
    advice = f"Search each family {repeats} times, so that the answer is about the designs"
    return Remedy(advice, {"search.repeats": repeats})


def _enough_runs(findings: Findings, reasons: list[Finding]) -> Remedy:
    runs = _runs_for_a_finding(findings)
    return Remedy(f"Give each family {runs} runs, as fewer allow no finding", {reasons[0]["key"]: runs})


def _families_without_a_finding(findings: Findings, reasons: list[Finding]) -> list[str]:
    """The families that the reasons name, and that take part in a comparison without a clear finding."""
    unclear = [answer for answer in findings.of(Part.ANSWER) if not is_clear(answer)]
    compared = {answer.facts.get(role) for answer in unclear for role in ("family", "reference")}
    return [reason["family"] for reason in reasons if reason["family"] in compared]


def _higher_budget(findings: Findings, reasons: list[Finding]) -> Remedy | None:
    results = findings.results
    families = [
        family
        for family in _families_without_a_finding(findings, reasons)
        if _is_heading_for_the_target(results, family)
    ]
    return _one_more_rung(results, families, factor=2) if families else None


def _is_heading_for_the_target(results: Results, family: str) -> bool:
    """Whether the repeats that miss the target should, on average, reach it within a few doublings of the budget.

    Each repeat's score is extrapolated linearly in log FLOPs from its two highest budgets.
    """
    badness = results.study.verdict_metric.cost  # the score with the sign that makes lower better
    target = badness(results.space.confirm.target or 0)
    shortfalls = []
    gains_per_doubling = []
    for curve in curves_by_family(results.study, results.trials)[family]:
        if len(curve) < 2 or any(badness(point.score) <= target for point in curve):
            continue
        *_, before, last = sorted(curve, key=attrgetter("flops"))
        shortfalls.append(badness(last.score) - target)
        if last.flops > before.flops:
            gain = badness(before.score) - badness(last.score)
            gains_per_doubling.append(gain / math.log2(last.flops / before.flops))
    return bool(gains_per_doubling) and _MOST_DOUBLINGS * fmean(gains_per_doubling) >= fmean(shortfalls)


def _lower_budget(findings: Findings, reasons: list[Finding]) -> Remedy | None:
    """Adds a lower budget, unless some trial already has too few steps for its budget to be halved."""
    results = findings.results
    families = _families_without_a_finding(findings, reasons)
    has_room = all(trial.steps >= 4 * max(1, len(trial.config["stages"])) for trial in results.trials if trial.scores)
    return _one_more_rung(results, families, factor=0.5) if families and has_room else None


def _one_more_rung(results: Results, families: list[str], factor: float) -> Remedy | None:
    """Adds a budget to the ladder, so that the highest budget doubles (`factor` 2) or the lowest halves (0.5).

    With `confirm.span`, repeats may go three doublings beyond the ladder. The share that is added then lies that far
    inside the new end.
    """
    space = results.space
    outermost = max if factor > 1 else min
    end = factor * outermost(1.0, *space.ladder, *results.study.further_shares)
    sides = beyond_the_ladder(space)
    rungs_beyond = len(sides[0]) if sides else 0
    share = end / factor**rungs_beyond
    if len(space.ladder) == MAX_LADDER or share == 1:
        return None
    target = space.confirm.target
    why = f"do not reach {target:g} within the ladder" if factor > 1 else f"reach {target:g} at its lowest budget"
    advice = f"Let every family go to {end:g} times the full budget, as repeats of {listed(families)} {why}"
    return Remedy(advice, {"ladder": sorted({*space.ladder, share})})


def _wider_range(findings: Findings, reasons: list[Finding]) -> Remedy | None:
    """Widens the range of one setting whose winners lie at its end.

    A finished search needs more trials to try the new values. Every family gets them, so that all are still tuned
    alike.
    """
    results = findings.results
    for path, end in dict.fromkeys((reason["path"], reason["end"]) for reason in reasons):
        families = [reason["family"] for reason in reasons if (reason["path"], reason["end"]) == (path, end)]
        widened_before = [family for family in families if _range_has_changed(results, family, path)]
        ranges = {family: _widened(results, family, path, end) for family in families if family not in widened_before}
        wider = {family: new_range for family, new_range in ranges.items() if new_range}
        if not wider:
            continue
        trials = results.space.search.trials_per_arm
        more = trials + max(2, trials // 2)
        advice = f"Widen {path} in {listed(wider)} beyond its {end} value, and give every search {more} trials"
        if widened_before:
            advice += f". In {listed(widened_before)} it stays, as its range has been changed once already"
        if at_its_limit := [family for family in ranges if family not in wider]:
            advice += f". In {listed(at_its_limit)} it stays, as a further value cannot be built, or is another design"
        return Remedy(advice, {"search.trials_per_arm": more}, {family: {path: wider[family]} for family in wider})
    return None


def _range_has_changed(results: Results, family: str, path: str) -> bool:
    """Whether the family's range for this setting differs between versions of the study's space."""
    first, *later = (
        value_at(space.arms[family].model_dump(), path)
        for space in (results.space, *results.study.versions)
        if family in space.arms
    )
    return any(other != first for other in later)


def _widened(results: Results, family: str, path: str, end: str) -> dict[str, Any] | None:
    """The setting's range, as it is written in a space, extended beyond its "lowest" or "highest" end.

    Returns None if a winner's configuration is invalid with the new value, or if the value would make it another
    design.
    """
    arm = results.space.arms[family]
    written = dict(value_at(arm.model_dump(), path))
    region = Region(arm, results.snapshot.files)
    axis = region.ranges[path]
    low, high = axis.ends
    old = high if end == "highest" else low
    if axis.step and axis.kind != "choice" and not axis.logarithmic:
        new = old + (axis.step if end == "highest" else -axis.step)
    else:
        new = old * 2 if end == "highest" else old / 2
    new = float(f"{new:.6g}") if isinstance(old, float) else int(new)
    written[axis.kind] = sorted({*axis.choices, new}) if axis.kind == "choice" else [min(low, new), max(high, new)]
    settings = flatten(region.settings(results.behind[family].trials[0].point))
    try:
        Range.parse(written)
        current = TrialConfig.of(nest(settings), results.snapshot.files)
        extended = TrialConfig.of(nest(settings | {path: new}), results.snapshot.files)
    except (ValueError, Untrusted):
        return None
    # The design changes if an option that the family switches on loses its effect, as `tied` does at one unroll.
    switched_on = {name for name, value in current.settings().items() if value is True and name not in region.ranges}
    return None if switched_on & extended.idle_settings().keys() else written


def _more_repeats(findings: Findings, reasons: list[Finding]) -> Remedy | None:
    """Raises `search.max_repeats` to the number that the requested interval width should take."""
    results = findings.results
    study = results.study
    aim = reasons[0]["aim"]
    needed = runs_needed(study, results.trials, aim, asked_of(study)[aim], MAX_SEEDS)
    most = max(needed.values(), default=MAX_SEEDS)
    is_out_of_reach = most == MAX_SEEDS  # The test set's error remains, however many runs there are.
    if is_out_of_reach or findings.compared.looks > _MOST_LOOKS:
        return None
    return Remedy(f"Allow each family {most} repeats, which should meet confirm.{aim}", {"search.max_repeats": most})


def _twice_the_runs(findings: Findings, reasons: list[Finding]) -> Remedy | None:
    """Doubles the runs, if that should narrow the interval of an unclear comparison enough.

    It is not suggested for a study with `confirm.span` or `confirm.width`, which sets its own goal for the intervals.
    """
    results = findings.results
    key, runs = runs_setting(results.study)
    if results.space.confirm.settles or findings.compared.looks >= _MOST_LOOKS or 2 * runs > MAX_SEEDS:
        return None
    answers = [reason for reason in reasons if reason.part == Part.ANSWER and not reason.facts.get("bound")]
    pairs = {frozenset((answer["family"], answer["reference"])) for answer in answers}
    # There is no use in telling two families apart if neither beats the best shortcut.
    at_a_shortcut = findings.of_kind("not_learned", "not_learned_on_validation", "not_carried_over")
    failing = {finding["family"] for finding in at_a_shortcut}
    unclear = {pair for pair in pairs if not pair <= failing}
    ratios = [  # of each interval's expected width to its present one
        width.with_units(dict.fromkeys(width.pair, 2 * runs)) / width.now
        for width in widths(results.study, results.trials, "span" if findings.compared.multipliers else "width")
        if frozenset(width.pair) in unclear and width.units
    ]
    if not ratios or min(ratios) > _WORTH_NARROWING:
        return None
    advice = f"Give each family {2 * runs} runs, which should narrow the unclear intervals by {1 - fmean(ratios):.0%}"
    return Remedy(advice, {key: 2 * runs})


RULES: list[tuple[tuple[str, ...], Callable[[Findings, list[Finding]], Remedy | None]]] = [
    (("interrupted", "failed", "fewer_seeds"), finish),
    (("one_search",), _repeat_the_searches),
    (("too_few_runs",), _enough_runs),
    (("above_the_ladder",), _higher_budget),
    (("below_the_ladder",), _lower_budget),
    (("at_range_edge",), _wider_range),
    (("unsettled",), _more_repeats),
    (("unclear", "cost_unclear"), _twice_the_runs),
]
