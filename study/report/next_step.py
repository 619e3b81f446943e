"""Suggests the next launch of a study, as a command with its cost. Each rule is the remedy for some kinds of finding.

A rule takes the study's findings and its `reasons`, which are the findings of those kinds. It returns a remedy, or None
if it cannot help. `_RULES` lists the rules in order of priority.
"""

import json
import math
import os
import shlex
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from search_spaces.spec.ladder import beyond_the_ladder
from search_spaces.spec.paths import flatten, nest, value_at
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from search_spaces.spec.schema import MAX_LADDER, MAX_SEEDS, Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.trust import Untrusted
from study.analysis.caveats import runs_setting
from study.analysis.finding import Finding, Part
from study.analysis.findings import Findings, is_clear
from study.analysis.forecast import Forecast
from study.analysis.formats import duration, flops, listed
from study.analysis.results import Results
from study.analysis.scaling import curves_by_family
from study.analysis.statistics import units_needed
from study.analysis.verdicts import planned_pairs
from study.analysis.widths import asked_of, runs_needed, widths
from study.record.entries import Study
from study.record.storage import SPACE

_FEWEST_SEARCHES = 5
_MOST_DOUBLINGS = 3  # A higher budget is suggested only if this many doublings should reach the target.
_WORTH_NARROWING = 0.85  # More runs are suggested only if they should shrink an interval to this share of its width.
_MOST_LOOKS = 2  # After this many looks, more runs are not suggested, because each look makes a finding harder.
_LAUNCH_OVERHEAD_SECONDS = 20  # the time that a launch takes apart from training


class NextStep(NamedTuple):
    advice: str
    arguments: tuple[str, ...] = ()
    """The command-line arguments for `study.launch`. Empty if no launch is suggested."""
    flops: float = 0
    """The FLOPs that the launch is expected to train, estimated from the trials so far."""
    reason: str = ""
    """The kind of finding that the launch remedies."""

    def command(self, python: str = "python") -> str:
        return f"{python} -m study.launch {shlex.join(self.arguments)}" if self.arguments else ""


class _Remedy(NamedTuple):
    """A change to the study's space, and the advice that explains it."""

    advice: str
    settings: Mapping[str, Any]
    """New values of settings that apply to the whole space, by path."""
    ranges: Mapping[str, Mapping[str, Any]] = {}
    """New search ranges, by family and then by path."""


def next_step(findings: Findings) -> NextStep:
    """The remedy of the first rule that applies, or advice without a command if no rule does."""
    results = findings.results
    if results.snapshot.state == "running":
        return NextStep("Wait for the study, which is still running.")
    for kinds, rule in _RULES:
        reasons = [finding for finding in findings.of_kind(*kinds) if finding.part != Part.FURTHER]
        if reasons and (remedy := rule(findings, reasons)):
            step = _as_next_step(results, remedy, reasons[0].kind)
            if step.flops or rule is _finish:
                return step
    if results.space.asks_only_for_a_law:
        return NextStep("For a narrower interval, add sizes or budgets. More seeds do not lessen the law's misfit.")
    if len(results.space.arms) == 1:
        return NextStep("One arm gives no verdict. For one, add another arm to the space, and launch it again.")
    if findings.of(Part.CAVEAT) or not all(map(is_clear, findings.of(Part.ANSWER))):
        return NextStep("No further run is suggested.")
    return NextStep("None is needed: every comparison has a finding, and none has a caveat.")


def _finish(findings: Findings, reasons: list[Finding]) -> _Remedy:
    return _Remedy("Finish the study" if reasons[0].kind == "interrupted" else "Mend what failed, and go on", {})


def _runs_for_a_finding(findings: Findings) -> int:
    """The fewest runs of each family that allow a finding, given that the next launch is one more look."""
    space = findings.results.space
    comparisons = max(1, len(planned_pairs(list(space.arms), space.confirm)))
    return units_needed(comparisons, findings.compared.looks + 1)


def _repeat_the_searches(findings: Findings, reasons: list[Finding]) -> _Remedy:
    repeats = max(_FEWEST_SEARCHES, _runs_for_a_finding(findings))
    advice = f"Search each family {repeats} times, so that the answer is about the designs"
    return _Remedy(advice, {"search.repeats": repeats})


def _enough_runs(findings: Findings, reasons: list[Finding]) -> _Remedy:
    runs = _runs_for_a_finding(findings)
    return _Remedy(f"Give each family {runs} runs, as fewer allow no finding", {reasons[0]["key"]: runs})


def _families_without_a_finding(findings: Findings, reasons: list[Finding]) -> list[str]:
    """The families that the reasons name, and that take part in a comparison without a clear finding."""
    unclear = [answer for answer in findings.of(Part.ANSWER) if not is_clear(answer)]
    compared = {answer.facts.get(role) for answer in unclear for role in ("family", "reference")}
    return [reason["family"] for reason in reasons if reason["family"] in compared]


def _higher_budget(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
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


def _lower_budget(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    """Adds a lower budget, unless some trial already has too few steps for its budget to be halved."""
    results = findings.results
    families = _families_without_a_finding(findings, reasons)
    has_room = all(trial.steps >= 4 * max(1, len(trial.config["stages"])) for trial in results.trials if trial.scores)
    return _one_more_rung(results, families, factor=0.5) if families and has_room else None


def _one_more_rung(results: Results, families: list[str], factor: float) -> _Remedy | None:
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
    return _Remedy(advice, {"ladder": sorted({*space.ladder, share})})


def _wider_range(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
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
        return _Remedy(advice, {"search.trials_per_arm": more}, {family: {path: wider[family]} for family in wider})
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


def _more_repeats(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    """Raises `search.max_repeats` to the number that the requested interval width should take."""
    results = findings.results
    study = results.study
    aim = reasons[0]["aim"]
    needed = runs_needed(study, results.trials, aim, asked_of(study)[aim], MAX_SEEDS)
    most = max(needed.values(), default=MAX_SEEDS)
    is_out_of_reach = most == MAX_SEEDS  # The test set's error remains, however many runs there are.
    if is_out_of_reach or findings.compared.looks > _MOST_LOOKS:
        return None
    return _Remedy(f"Allow each family {most} repeats, which should meet confirm.{aim}", {"search.max_repeats": most})


def _twice_the_runs(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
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
    return _Remedy(advice, {key: 2 * runs})


_RULES: list[tuple[tuple[str, ...], Callable[[Findings, list[Finding]], _Remedy | None]]] = [
    (("interrupted", "failed", "fewer_seeds"), _finish),
    (("one_search",), _repeat_the_searches),
    (("too_few_runs",), _enough_runs),
    (("above_the_ladder",), _higher_budget),
    (("below_the_ladder",), _lower_budget),
    (("at_range_edge",), _wider_range),
    (("unsettled",), _more_repeats),
    (("unclear", "cost_unclear"), _twice_the_runs),
]


def as_typed_here(path: Path) -> str:
    """The path for a command line: relative if it is inside the working directory and cannot pass for a flag."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _launch_arguments(results: Results, remedy: _Remedy) -> tuple[str, ...]:
    """The arguments of `study.launch` that continue this study with the remedy's changes."""
    folder = results.folder.path
    arguments = ["--space", as_typed_here(folder / SPACE)]
    if as_typed_here(folder.parent) != "runs":
        arguments += ["--out", as_typed_here(folder.parent)]
    if folder.name != results.space.name:
        arguments += ["--name", folder.name]
    ranges = {
        f"arms.{family}.{path}": wider for family, by_path in remedy.ranges.items() for path, wider in by_path.items()
    }
    for path, value in {**ranges, **remedy.settings}.items():
        as_yaml = json.dumps(value).replace('"', "")
        arguments += ["--set", f"{path}={as_yaml}"]
    return tuple(arguments)


def _as_next_step(results: Results, remedy: _Remedy, reason: str) -> NextStep:
    """The remedy with its command, and with an estimate of its FLOPs and its time."""
    study = _study_after(results.study, remedy)
    forecasts = (Forecast(study, results.trials, attrgetter(unit)) for unit in ("flops", "seconds"))
    amount, seconds = (forecast.planned() + forecast.unplanned() for forecast in forecasts)
    time = duration(_LAUNCH_OVERHEAD_SECONDS + seconds * _wall_seconds_per_worker_second(results))
    rounded = float(f"{amount:.2g}")
    # Until a study that stops by itself has an interval, nothing tells how many repeats it will add.
    aims = list(asked_of(study))
    is_open_ended = bool(aims) and not widths(study, results.trials, aims[0])
    about = "at least" if is_open_ended else "about"
    cost = f" That trains {about} {flops(rounded)} FLOPs, in {about} {time}." if amount else ""
    return NextStep(f"{remedy.advice}.{cost}", _launch_arguments(results, remedy), amount, reason)


def _study_after(study: Study, remedy: _Remedy) -> Study:
    """The study as it would be after the remedy, in all that decides how much it trains."""
    written = study.space.model_dump()
    for key, value in nest(remedy.settings).items():
        written[key] = written[key] | value if isinstance(value, dict) else value
    for family, ranges in remedy.ranges.items():
        for path, wider in ranges.items():
            section, _, name = path.rpartition(".")
            value_at(written["arms"][family], section)[name] = wider
    space = Space.model_validate(written)
    further = study.further_shares
    if "ladder" in remedy.settings:
        further = [share for side in beyond_the_ladder(space, further) for share in side]
    exhausted = [name for name in study.exhausted if not name.startswith(tuple(remedy.ranges))]
    changes = {
        "space": space,
        "further_shares": further,
        "exhausted": exhausted,
        "confirm_searches": study.confirm_plan,
    }
    return study.model_copy(update=changes)


def _wall_seconds_per_worker_second(results: Results) -> float:
    """The study's wall-clock time so far, including overhead, divided by its workers' time. 1 if that is unknown."""
    launches = results.snapshot.launches
    wall_seconds = sum(launch.ended - launch.first_step for launch in launches if launch.ended and launch.first_step)
    is_known = wall_seconds and all(launch.ended for launch in launches)
    return wall_seconds / sum(trial.seconds for trial in results.trials) if is_known else 1.0
