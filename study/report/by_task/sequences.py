"""A table of sequences in the report: some of the winners' wrong answers."""

from contextlib import suppress

from study.analysis.by_task.sequences import wrong_answers
from study.analysis.costs import best_trial
from study.analysis.results import Results
from study.report.section import Section
from study.report.table import Table
from tasks.errors import BadInput

_MOST_ARMS = 4


def mistakes(results: Results) -> Section | None:
    """The section with a table of wrong answers for each of the first few families."""
    tables = []
    for family, runs in list(results.behind.items())[:_MOST_ARMS]:
        trial = best_trial(results, runs)
        if trial.settings["task.kind"] != "sequences":
            continue
        with suppress(BadInput, OSError):  # Its checkpoint may not have been kept.
            note = f"They are the first that the trial {trial.id} gets wrong, on the slice that the verdict is of."
            tables.append(
                Table(["input", "target", "answer"], wrong_answers(results, trial), f"Wrong answers of {family}", note)
            )
    return Section("mistakes", "Some wrong answers", tables=tables)
