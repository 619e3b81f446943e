"""What to do about a study's answer. Each rule is the fixed remedy of one kind of finding."""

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
_MOST_DOUBLINGS = 3  # of the budget, within which the scores must be heading for the target
_WORTH_NARROWING = 0.85  # of an interval's width
_MOST_LOOKS = 2  # after which more runs are not suggested, as each look makes a finding harder
_SECONDS_OF_A_LAUNCH = 20  # beside its training


class NextStep(NamedTuple):
    advice: str
    arguments: tuple[str, ...] = ()
    """Those of a launch."""
    flops: float = 0
    """What that will train, by the trials so far."""
    reason: str = ""
    """The kind of finding that it remedies."""

    def command(self, python: str = "python") -> str:
        return f"{python} -m study.launch {shlex.join(self.arguments)}" if self.arguments else ""


class _Remedy(NamedTuple):
    advice: str
    settings: Mapping[str, Any]
    """Those of the whole space, by path."""
    ranges: Mapping[str, Mapping[str, Any]] = {}
    """By family, and then by path."""


def next_step(findings: Findings) -> NextStep:
    """The remedy of the first finding that has one."""
    results = findings.results
    if results.snapshot.state == "running":
        return NextStep("Wait for the study, which is still running.")
    for kinds, rule in _RULES:
        reasons = [each for each in findings.of_kind(*kinds) if each.part != Part.FURTHER]
        if reasons and (remedy := rule(findings, reasons)):
            step = _launch(results, remedy, reasons[0].kind)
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
    """At the look that a further launch will be."""
    space = findings.results.space
    return units_needed(max(1, len(planned_pairs(list(space.arms), space.confirm))), findings.compared.looks + 1)


def _repeat_the_searches(findings: Findings, reasons: list[Finding]) -> _Remedy:
    repeats = max(_FEWEST_SEARCHES, _runs_for_a_finding(findings))
    advice = f"Search each family {repeats} times, so that the answer is about the designs"
    return _Remedy(advice, {"search.repeats": repeats})


def _enough_runs(findings: Findings, reasons: list[Finding]) -> _Remedy:
    runs = _runs_for_a_finding(findings)
    return _Remedy(f"Give each family {runs} runs, as fewer allow no finding", {reasons[0]["key"]: runs})


def _hampered(findings: Findings, reasons: list[Finding]) -> list[str]:
    """Those of the findings' families whose bounds keep a comparison from a finding."""
    unclear = [each for each in findings.of(Part.ANSWER) if not is_clear(each)]
    compared = {each.facts.get(role) for each in unclear for role in ("family", "reference")}
    return [each["family"] for each in reasons if each["family"] in compared]


def _higher_budget(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    results = findings.results
    families = [family for family in _hampered(findings, reasons) if _is_heading_for_the_target(results, family)]
    return _one_more_rung(results, families, factor=2) if families else None


def _is_heading_for_the_target(results: Results, family: str) -> bool:
    """Whether the repeats that fall short would get there, on the straight line through their last two budgets."""
    cost = results.study.verdict_metric.cost
    target = cost(results.space.confirm.target or 0)
    curves = (
        sorted(curve, key=attrgetter("flops")) for curve in curves_by_family(results.study, results.trials)[family]
    )
    ends = [curve[-2:] for curve in curves if len(curve) > 1 and min(cost(point.score) for point in curve) > target]
    gains = [
        (cost(before.score) - cost(last.score)) / math.log2(last.flops / before.flops)
        for before, last in ends
        if last.flops > before.flops
    ]
    return bool(gains) and _MOST_DOUBLINGS * fmean(gains) >= fmean(cost(last.score) - target for _, last in ends)


def _lower_budget(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    results = findings.results
    families = _hampered(findings, reasons)
    has_room = all(trial.steps >= 4 * max(1, len(trial.config["stages"])) for trial in results.trials if trial.scores)
    return _one_more_rung(results, families, factor=0.5) if families and has_room else None


def _one_more_rung(results: Results, families: list[str], factor: float) -> _Remedy | None:
    """Repeats that climb go three doublings beyond the ladder, so the share that is added is not the new end."""
    space = results.space
    outermost = max if factor > 1 else min
    end = factor * outermost(1.0, *space.ladder, *results.study.further_shares)
    share = end / factor ** len(next(iter(beyond_the_ladder(space)), []))
    if len(space.ladder) == MAX_LADDER or share == 1:
        return None
    target = space.confirm.target
    why = f"do not reach {target:g} within the ladder" if factor > 1 else f"reach {target:g} at its lowest budget"
    advice = f"Let every family go to {end:g} times the full budget, as repeats of {listed(families)} {why}"
    return _Remedy(advice, {"ladder": sorted({*space.ladder, share})})


def _wider_range(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    """Widens one setting. A finished search needs more trials to try the new part, and every family gets as many."""
    results = findings.results
    for path, end in dict.fromkeys((each["path"], each["end"]) for each in reasons):
        families = [each["family"] for each in reasons if (each["path"], each["end"]) == (path, end)]
        widened_before = [family for family in families if _has_changed(results, family, path)]
        ranges = {family: _widened(results, family, path, end) for family in families if family not in widened_before}
        wider = {family: own for family, own in ranges.items() if own}
        if not wider:
            continue
        trials = results.space.search.trials_per_arm
        more = trials + max(2, trials // 2)
        advice = f"Widen {path} in {listed(wider)} beyond its {end} value, and give every search {more} trials"
        if widened_before:
            advice += f". In {listed(widened_before)} it stays, as its range has been changed once already"
        if at_its_limit := [family for family in ranges if family not in wider]:
            advice += f". In {listed(at_its_limit)} it stays, as a further value cannot be built, or is another design"
        return _Remedy(advice, {"search.trials_per_arm": more}, {family: {path: own} for family, own in wider.items()})
    return None


def _has_changed(results: Results, family: str, path: str) -> bool:
    first, *later = (
        value_at(space.arms[family].model_dump(), path)
        for space in (results.space, *results.study.versions)
        if family in space.arms
    )
    return any(other != first for other in later)


def _widened(results: Results, family: str, path: str, end: str) -> dict[str, Any] | None:
    """The range with room beyond that end, if a winner can be built there and is still of the family's design."""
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
        now, there = (TrialConfig.of(nest(each), results.snapshot.files) for each in (settings, settings | {path: new}))
    except (ValueError, Untrusted):
        return None
    switched_on = {path for path, value in now.settings().items() if value is True and path not in region.ranges}
    return None if switched_on & there.idle_settings().keys() else written  # as `tied` is idle at one unroll


def _more_repeats(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    results = findings.results
    study = results.study
    aim = reasons[0]["aim"]
    most = max(runs_needed(study, results.trials, aim, asked_of(study)[aim], MAX_SEEDS).values(), default=MAX_SEEDS)
    if most == MAX_SEEDS or findings.compared.looks > _MOST_LOOKS:  # the test set's error is what remains
        return None
    return _Remedy(f"Allow each family {most} repeats, which should meet confirm.{aim}", {"search.max_repeats": most})


def _twice_the_runs(findings: Findings, reasons: list[Finding]) -> _Remedy | None:
    """A study that says itself how narrow its intervals are to be gets none."""
    results = findings.results
    key, runs = runs_setting(results.study)
    if results.space.confirm.settles or findings.compared.looks >= _MOST_LOOKS or 2 * runs > MAX_SEEDS:
        return None
    answers = [each for each in reasons if each.part == Part.ANSWER]
    at_a_shortcut = findings.of_kind("not_learned", "not_learned_on_validation", "not_carried_over")
    failing = {each["family"] for each in at_a_shortcut}  # to tell two such families apart is of no use
    pairs = (frozenset((each["family"], each["reference"])) for each in answers if not each.facts.get("bound"))
    unclear = {pair for pair in pairs if not pair <= failing}
    every = widths(results.study, results.trials, "span" if findings.compared.multipliers else "width")
    narrowed = [
        each.with_units(dict.fromkeys(each.pair, 2 * runs)) / each.now
        for each in every
        if frozenset(each.pair) in unclear and each.units
    ]
    if not narrowed or min(narrowed) > _WORTH_NARROWING:
        return None
    advice = f"Give each family {2 * runs} runs, which should narrow the unclear intervals by {1 - fmean(narrowed):.0%}"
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
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _launch(results: Results, remedy: _Remedy, reason: str) -> NextStep:
    folder = results.folder.path
    arguments = ["--space", as_typed_here(folder / SPACE)]
    if as_typed_here(folder.parent) != "runs":
        arguments += ["--out", as_typed_here(folder.parent)]
    if folder.name != results.space.name:
        arguments += ["--name", folder.name]
    ranges = {f"arms.{family}.{path}": wider for family, own in remedy.ranges.items() for path, wider in own.items()}
    for path, value in {**ranges, **remedy.settings}.items():
        arguments += ["--set", f"{path}={json.dumps(value).replace(chr(34), '')}"]

    study = _grown(results.study, remedy)
    forecasts = (Forecast(study, results.trials, attrgetter(unit)) for unit in ("flops", "seconds"))
    amount, seconds = (forecast.planned() + forecast.unplanned() for forecast in forecasts)
    time = duration(_SECONDS_OF_A_LAUNCH + seconds * _clock_a_worker_second(results))
    rounded = float(f"{amount:.2g}")
    is_open = bool(asked_of(study)) and not widths(study, results.trials, next(iter(asked_of(study))))
    about = "at least" if is_open else "about"  # without an interval, nothing tells how many repeats will follow
    cost = f" That trains {about} {flops(rounded)} FLOPs, in {about} {time}." if amount else ""
    return NextStep(f"{remedy.advice}.{cost}", tuple(arguments), amount, reason)


def _grown(study: Study, remedy: _Remedy) -> Study:
    """The study as far as the remedy changes how much it trains."""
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


def _clock_a_worker_second(results: Results) -> float:
    """As it has been in this study, with all that a launch does beside training."""
    clock = sum(each.ended - each.first_step for each in results.snapshot.launches if each.ended and each.first_step)
    is_known = clock and all(launch.ended for launch in results.snapshot.launches)
    return clock / sum(trial.seconds for trial in results.trials) if is_known else 1.0
