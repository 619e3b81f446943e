"""Suggests the next launch of a study: picks a rule of `remedies.py`, and gives its command and its cost."""

import json
import os
import shlex
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from search_spaces.spec.ladder import beyond_the_ladder, search_name
from search_spaces.spec.paths import nest, value_at
from search_spaces.spec.schema import Space
from study.analysis.finding import Part
from study.analysis.findings import Findings, is_clear
from study.analysis.forecast import Forecast
from study.analysis.formats import duration, flops
from study.analysis.results import Results
from study.analysis.widths import asked_of, widths
from study.record.entries import Study
from study.record.storage import SPACE
from study.report.remedies import RULES, Remedy, finish

_LAUNCH_OVERHEAD_SECONDS = 20  # the time that a launch takes apart from training


class NextStep(NamedTuple):
    advice: str
    arguments: tuple[str, ...] = ()
    """The command-line arguments for `study.launch`. Empty if no launch is suggested."""
    flops: float = 0
    """The FLOPs that the launch is expected to train, estimated from the trials so far."""
    reason: str = ""
    """The kind of finding that the launch remedies."""
    seconds: float = 0
    """The workers' time that its trials are expected to take. A frozen model's trials take time, and train no FLOPs."""

    def command(self, python: str = "python") -> str:
        return f"{python} -m study.launch {shlex.join(self.arguments)}" if self.arguments else ""


def next_step(findings: Findings) -> NextStep:
    """The remedy of the first rule that applies, or advice without a command if no rule does."""
    results = findings.results
    if results.snapshot.state == "running":
        return NextStep("Wait for the study, which is still running.")
    for kinds, rule in RULES:
        reasons = [finding for finding in findings.of_kind(*kinds) if finding.part != Part.FURTHER]
        if reasons and (remedy := rule(findings, reasons)):
            step = _as_next_step(results, remedy, reasons[0].kind)
            if step.seconds or rule is finish:
                return step
    if results.space.asks_only_for_a_law:
        return NextStep("For a narrower interval, add sizes or budgets. More seeds do not lessen the law's misfit.")
    if len(results.space.arms) == 1:
        return NextStep("One arm gives no verdict. For one, add another arm to the space, and launch it again.")
    if findings.of(Part.CAVEAT) or not all(map(is_clear, findings.of(Part.ANSWER))):
        return NextStep("No further run is suggested.")
    return NextStep("None is needed: every comparison has a finding, and none has a caveat.")


def as_typed_here(path: Path) -> str:
    """The path for a command line: relative if it is inside the working directory and cannot pass for a flag."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative


def _launch_arguments(results: Results, remedy: Remedy) -> tuple[str, ...]:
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


def _as_next_step(results: Results, remedy: Remedy, reason: str) -> NextStep:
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
    effort = f"trains {about} {flops(rounded)} FLOPs, in" if amount else "takes"
    cost = f" That {effort} {about} {time}." if seconds else ""
    return NextStep(f"{remedy.advice}.{cost}", _launch_arguments(results, remedy), amount, reason, seconds)


def _study_after(study: Study, remedy: Remedy) -> Study:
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
    reopened = {  # A search with a wider range has untried configurations again.
        search_name(arm, search)
        for arm, contender in study.every_contender.items()
        if contender.family in remedy.ranges
        for search in study.confirm_plan
    }
    exhausted = [name for name in study.exhausted if name not in reopened]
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
