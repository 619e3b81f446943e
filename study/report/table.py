"""A table of the report. The note on which runs it rests on is derived from its cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from study.analysis.formats import plural
from study.analysis.results import Results
from study.analysis.runs import Budgets, Runs, Summary
from study.report.wording import range_text

_EMPTY = ("", "-")
_TICK = "\N{NO-BREAK SPACE}✓"


@dataclass(frozen=True)
class Score:
    """A cell that shows a mean with its interval."""

    summary: Summary
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.summary}{self.suffix}"


Cell = str | Score


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    caption: str
    note: str = ""
    """Text that says how to read the table."""
    runs: Sequence[Runs] = ()
    """The runs that the table rests on, besides the runs of its `Score` cells."""
    folded: bool = False
    """Whether the page shows the table collapsed. A collapsed table is not exported to LaTeX."""

    def for_a_reader(self) -> "Table":
        """A copy for display, whose cells are all text and whose note says which runs it rests on.

        A column with the same value in every row is dropped, and that value is stated in the note.
        """
        scores = [cell.summary for row in self.rows for cell in row if isinstance(cell, Score)]
        rows = [list(map(str, row)) for row in self.rows]
        has_a_tick = any(cell.endswith(_TICK) for row in rows for cell in row)
        tick = "A tick marks a score whose whole interval is better than the best shortcut." if has_a_tick else ""
        notes = [basis([*self.runs, *(score.runs for score in scores)], scores), self.note, tick]
        shown_columns = []
        for column, cells in enumerate(zip(*rows, strict=True)):
            varies = len(set(cells)) > 1
            has_scores = any(isinstance(row[column], Score) for row in self.rows)
            is_in_the_only_row = len(rows) == 1 and cells[0] not in _EMPTY
            if column == 0 or varies or has_scores or is_in_the_only_row or not self.header:
                shown_columns.append(column)
            elif cells[0] not in _EMPTY:
                notes.append(f"In every row, {self.header[column]}: {cells[0]}.")
        header = [self.header[column] for column in shown_columns if self.header]
        rows = [[row[column] for column in shown_columns] for row in rows]
        return replace(self, header=header, rows=rows, note=" ".join(filter(None, notes)), runs=())


def basis(runs: Iterable[Runs], scores: Iterable[Summary] = ()) -> str:
    """The sentence that says which runs a table or figure rests on. `scores` supply the number of test examples.

    For example: `From 4 runs of each arm at 500 steps, on 256 to 1,024 test examples.`
    """
    groups = list({group.arm: group for group in runs if group.units}.values())
    if not groups:
        return ""
    counts = [len(group.trials) for group in groups]
    how_many = plural(counts[0], "run") if len(set(counts)) == 1 else f"{range_text((min(counts), max(counts)))} runs"
    spans_budgets = any(len({trial.arm for trial in group.trials}) > 1 for group in groups)
    if len(groups) == 1:
        whose = groups[0].family
    elif spans_budgets:
        whose = "each family"
    else:
        whose = "each arm"
    budgets = Budgets.of(trial for group in groups for trial in group.trials)
    text = f"From {how_many} of {whose} at {budgets}"
    examples = [score.examples for score in scores if score.measure.sampled and score.metric.startswith("test/")]
    return f"{text}, on {range_text((min(examples), max(examples)))} test examples." if examples else f"{text}."


def summary_cell(results: Results, metric: str, arm: str) -> Cell:
    """The arm's mean and interval at the full budget, or a dash if it has no such metric."""
    summary = results.summaries.get(metric, {}).get(arm)
    return Score(summary) if summary else "-"


def shortcut_cell(row: Summary) -> str:
    """The best shortcut's score and name, or a dash if there is no shortcut."""
    if row.shortcut is None:
        return "-"
    text = f"{row.shortcut:.3f} ({row.shortcut_name})"
    return text if row.can_be_judged else f"{text}, so it cannot be judged"


def marked(row: Summary | None) -> Cell:
    """A cell with the score, and with a tick if that is clearly better than the best shortcut. None gives a dash."""
    if row is None:
        return "-"
    return Score(row, _TICK if row.shortcut is not None and row.clears_shortcut else "")
