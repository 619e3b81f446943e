"""The report's sections on how the study was run: what failed, and how to run it again."""

from datetime import date

from study.analysis.formats import duration, plural
from study.analysis.results import Results
from study.record.entries import Hardware
from study.report.section import Section
from study.report.table import Table

_MOST_FAILURES = 50


def failures(results: Results) -> Section | None:
    """The section with the last launch's error message, and the trials that failed or diverged."""
    launches = results.snapshot.launches
    notes = [launches[-1].message.partition("\n")[0]] if launches and launches[-1].message else []
    rows = [
        [trial.id, trial.outcome, f"{trial.steps:,}", trial.cause or "the loss blew up"]
        for trial in results.troubled[:_MOST_FAILURES]
    ]
    caption = f"{len(results.troubled):,} of the {len(results.trials):,} trials failed or diverged"
    return Section(
        "failures", "What failed", notes, tables=[Table(["trial", "outcome", "step", "cause"], rows, caption)]
    )


def _hardware_text(hardware: Hardware) -> str:
    return f"{hardware.device} (torch {hardware.torch}, {plural(hardware.threads, 'thread')} a trial)"


def rerun(results: Results) -> Section:
    """The section with the command, code version, hardware and time of the study, and the changes to its space."""
    launches = results.snapshot.launches
    hardware = {_hardware_text(trial.hardware) for trial in results.trials if trial.hardware}
    wall_seconds = sum(launch.ended - launch.started for launch in launches if launch.ended)
    worker_seconds = sum(trial.seconds for trial in results.trials)
    facts = [
        ["command", launches[-1].command if launches else "-"],
        ["code", ", ".join(dict.fromkeys(trial.code for trial in results.trials))],
        ["hardware", "; ".join(sorted(hardware))],
        ["time", f"{duration(wall_seconds)} on the clock, {duration(worker_seconds)} in workers"],
        *([f"on {date.fromtimestamp(version.until)}", "; ".join(version.changes)] for version in results.study.earlier),
    ]
    note = (
        "Every setting is in space.yaml in the study's folder: python -m study.launch --space "
        "FOLDER/space.yaml --name again. "
        "A trial repeats exactly on the same kind of CPU, and a whole search does with --max-concurrent 1."
    )
    return Section("rerun", "How to run it again", [note], tables=[Table([], facts, "")])
