"""Text in the report: what each arm writes."""

from contextlib import suppress

from study.analysis.by_task.text import continuation, prompt
from study.analysis.results import Results
from study.report.section import Sample, Section
from tasks.errors import BadInput

_MOST_ARMS = 6


def samples(results: Results) -> Section | None:
    """The section with each winner's continuation of the same prompt."""
    written = []
    start = ""
    for trial in list(results.winners("text").values())[:_MOST_ARMS]:
        with suppress(BadInput, OSError):  # Its checkpoint may not have been kept.
            start = start or prompt(results, trial)
            written.append(Sample(f"{trial.arm} (the trial {trial.id})", start, continuation(results, trial, start)))
    note = (
        "Each arm's winner at the full budget goes on from the start of the test text, which is in bold, at a "
        "temperature of 0.8."
    )
    return Section("samples", "What the models write", [note], samples=written) if written else None
