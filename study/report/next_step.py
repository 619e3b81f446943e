"""What to do about a study's answer: a command with its cost, or that none is needed."""

import json
import math
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.paths import flatten, nest, value_at
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from search_spaces.spec.schema import MAX_SEEDS
from search_spaces.spec.trial import TrialConfig
from study.analysis.caveats import RangeEdge, too_few_units
from study.analysis.findings import Findings
from study.analysis.formats import duration, plural
from study.analysis.results import Results
from study.analysis.widths import as_asked, asked_of, forecast, widths
from study.record.entries import Aim
from study.record.standings import seconds_left
from study.record.storage import SPACE

_NARROWER = 0.75
_WIDEST_SPAN = 3  # that is worth suggesting
_REPEATS = 5
_FURTHER = 4  # times the largest budget so far


class NextStep(NamedTuple):
    advice: str
    arguments: tuple[str, ...] = ()
    """Those of a launch."""

    def command(self, python: str = "python") -> str:
        return f"{python} -m study.launch {shlex.join(self.arguments)}" if self.arguments else ""


def next_step(findings: Findings) -> NextStep:
    """The first thing that stands between the study and a settled answer."""
    steps: list[Callable[[Findings], NextStep | None]] = [
        _finish,
        _more_runs,
        _other_budgets,
        _more_searches,
        _wider_range,
        _narrower,
        _longer_training,
    ]
    return next(filter(None, (step(findings) for step in steps)), NextStep("None is needed: the answer is settled."))


def as_typed_here(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _launch(
    results: Results, advice: str, seconds: float | None, settings: Mapping[str, Any] | None = None
) -> NextStep:
    """`seconds` are the workers'."""
    folder = results.folder.path
    arguments = ["--space", as_typed_here(folder / SPACE)]
    if as_typed_here(folder.parent) != "runs":
        arguments += ["--out", as_typed_here(folder.parent)]
    if folder.name != results.space.name:
        arguments += ["--name", folder.name]
    for path, value in (settings or {}).items():
        arguments += ["--set", f"{path}={_as_a_flag(value)}"]
    cost = "" if seconds is None else f" That takes about {duration(seconds * _clock_a_worker_second(results))}."
    return NextStep(f"{advice}.{cost}", tuple(arguments))


def _as_a_flag(value: Any) -> str:
    return json.dumps(value).replace('"', "")


def _clock_a_worker_second(results: Results) -> float:
    """As it has been in this study, with all that a launch does beside training."""
    clock = sum(each.ended - each.first_step for each in results.snapshot.launches if each.ended and each.first_step)
    is_known = clock and all(launch.ended for launch in results.snapshot.launches)
    return clock / sum(trial.seconds for trial in results.trials) if is_known else 1.0


def _seconds_of(results: Results, arms: list[str]) -> float:
    return sum(trial.seconds for trial in results.trials if trial.arm in arms and not trial.superseded)


def _finish(findings: Findings) -> NextStep | None:
    results = findings.results
    if results.snapshot.state == "running":
        return NextStep("Wait for the study, which is still running.")
    if results.snapshot.state == "finished":
        return None
    advice = "Mend what failed, and go on" if results.snapshot.state == "failed" else "Finish the study"
    return _launch(results, advice, seconds_left(list(results.all_standings.values()), workers=1))


def _more_runs(findings: Findings) -> NextStep | None:
    results = findings.results
    return _with_more_runs(results) if len(results.space.arms) > 1 and too_few_units(results.study) else None


def _with_more_runs(results: Results) -> NextStep:
    planned = len(results.study.confirm_plan)
    seeds = max(_REPEATS + 1, 2 * planned)
    is_repeated = any(row.repeated for row in results.standings.values())
    so_far = sum(trial.seconds for trial in results.trials if trial.phase == "confirm" or is_repeated)
    settings = {"search.repeats" if is_repeated else "confirm.seeds": seeds}
    return _launch(results, "Add runs, as these are too few for any finding", so_far * (seeds / planned - 1), settings)


def _other_budgets(findings: Findings) -> NextStep | None:
    results = findings.results
    target = results.space.confirm.target
    bounds = [cost.bound for costs in findings.costs.values() for cost in costs]
    hampered = any(row.bound and row.finding not in ("better", "worse") for row in findings.multipliers)
    if hampered and bounds.count("at_most") > bounds.count("at_least"):
        advice = f"Add a lower budget, as runs reach {target:g} at the lowest one"
        return _with_a_share(results, advice, results.shares[0] / _FURTHER)
    if hampered:
        advice = f"Raise the budget, as runs do not reach {target:g}"
        return _with_a_share(results, advice, results.shares[-1] * _FURTHER)
    judged = [
        row for arm in results.space.arms if (row := results.summary(arm_name(arm, results.shares[-1]), results.metric))
    ]
    if judged and not any(row.clears_shortcut or not row.can_be_judged for row in judged):
        advice = "Raise the budget, as no arm is clearly better than a shortcut"
        return _with_a_share(results, advice, results.shares[-1] * _FURTHER)
    return None


def _with_a_share(results: Results, advice: str, share: float) -> NextStep:
    """A climb goes there only with the repeats that need it, so the time is a limit."""
    space = results.space
    seconds = 0.0
    for row in results.standings.values():
        repeats = max(1, len({trial.search for trial in row.confirm}))
        seconds += (
            share * _seconds_of(results, [row.arm]) * max(1, space.first_repeats / repeats if row.repeated else 1)
        )
    return _launch(results, advice, seconds, {"ladder": sorted({*space.ladder, share})})


def _longer_training(findings: Findings) -> NextStep | None:
    results = findings.results
    is_rising = any(caveat.code == "still_rising" for caveat in findings.own_caveats)
    if not is_rising or results.shares[-1] > 1:
        return None
    return _with_a_share(results, "Raise the budget, as arms were still improving", _FURTHER)


def _more_searches(findings: Findings) -> NextStep | None:
    results = findings.results
    if not any(caveat.code == "one_search" for caveat in findings.own_caveats):
        return None
    advice = "Repeat the searches, so that the answer is about the designs"
    seconds = (_REPEATS - 1) * _seconds_of(results, list(results.all_standings))
    return _launch(results, advice, seconds, {"search.repeats": _REPEATS})


def _wider_range(findings: Findings) -> NextStep | None:
    """A search that has had its trials needs more to try the new part, and every arm gets as many."""
    results = findings.results
    widened: dict[RangeEdge, dict[str, Any]] = {}
    for edge in filter(None, (caveat.edge for caveat in findings.own_caveats)):
        if wider := _widened(results, edge):
            widened.setdefault(edge, wider)
    if not widened:
        return None
    first = next(iter(widened))
    trials = results.space.search.trials_per_arm
    settings: dict[str, Any] = {
        f"arms.{edge.family}.{edge.path}": wider for edge, wider in widened.items() if edge[1:] == first[1:]
    }
    settings["search.trials_per_arm"] = trials + max(2, trials // 2)
    seconds = (settings["search.trials_per_arm"] / trials - 1) * _seconds_of(results, list(results.all_standings))
    return _launch(results, f"Widen {first.path}, as winners have its {first.end} value", seconds, settings)


def _widened(results: Results, edge: RangeEdge) -> dict[str, Any] | None:
    """The range with room beyond that end, if a winner can be built there and is still of the arm's design."""
    arm = results.space.arms[edge.family]
    region = Region(arm, results.snapshot.files)
    axis = region.ranges[edge.path]
    written = dict(value_at(arm.model_dump(), edge.path))
    low, high = axis.ends
    end = high if edge.end == "highest" else low
    if axis.step and axis.kind != "choice" and not axis.logarithmic:
        new = end + (axis.step if edge.end == "highest" else -axis.step)
    else:
        new = end * 2 if edge.end == "highest" else end / 2
    new = type(end)(f"{new:.6g}") if isinstance(end, float) else int(new)
    written[axis.kind] = sorted({*axis.choices, new}) if axis.kind == "choice" else [min(low, new), max(high, new)]
    winner = results.standings[edge.family].example
    try:
        Range.parse(written)
        if winner is None:
            return written
        settings = flatten(region.settings(winner.point))
        now, there = (
            TrialConfig.of(nest(each), results.snapshot.files) for each in (settings, settings | {edge.path: new})
        )
    except ValueError:
        return None
    switched_on = {path for path, value in now.settings().items() if value is True and path not in region.ranges}
    return None if switched_on & there.idle_settings().keys() else written  # as `tied` is idle at one unroll


def _narrower(findings: Findings) -> NextStep | None:
    results = findings.results
    study = results.study
    aim: Aim = "width" if study.space.confirm.target is None else "span"
    rows = findings.multipliers if aim == "span" else findings.verdicts
    current = widths(study, results.trials, aim)
    if len(study.space.arms) == 1:
        return NextStep("None is needed for one arm. To get a verdict, add another to the space, and launch it again.")
    if not current:
        return _with_more_runs(results)
    if all(row.p is None for row in rows):
        return NextStep("No further run would give a verdict. The answer says what stands in its way.")
    widest = max(width.now for width in current)
    asked = asked_of(study).get(aim)
    if (widest <= asked) if asked else all(row.finding != "unclear" for row in rows):
        return NextStep(f"None is needed: every interval is as narrow as confirm.{aim} asks.") if asked else None
    narrower = asked or (min(_NARROWER * widest, math.log(_WIDEST_SPAN)) if aim == "span" else _NARROWER * widest)
    setting = float(f"{as_asked(aim, narrower):.3g}")
    cost = forecast(study, results.trials, aim, math.log(setting) if aim == "span" else setting)
    if cost is None:
        return NextStep(
            f"No number of repeats gives a {aim} of {setting:g}: that takes a new study with more test examples."
        )
    settings: dict[str, Any] = {f"confirm.{aim}": setting}
    if 2 * cost.most_repeats > study.space.search.max_repeats:
        settings["search.max_repeats"] = min(MAX_SEEDS, 2 * cost.most_repeats)
    advice = f"Narrow the intervals to a {aim} of {setting:g}, with about {plural(cost.repeats, 'more repeat')}"
    return _launch(results, advice, cost.seconds, settings)
