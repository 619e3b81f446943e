"""A table of the report. What it rests on is worked out from its own cells."""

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
    """How to read it."""
    runs: Sequence[Runs] = ()
    """Those that it is of, if its cells do not show that."""
    folded: bool = False

    def for_a_reader(self) -> "Table":
        """As text, with its basis in the note. A column that is the same in every row moves there too."""
        scores = [cell.summary for row in self.rows for cell in row if isinstance(cell, Score)]
        rows = [list(map(str, row)) for row in self.rows]
        has_a_tick = any(cell.endswith(_TICK) for row in rows for cell in row)
        tick = "A tick marks a score whose whole interval is better than the best shortcut." if has_a_tick else ""
        notes = [basis([*self.runs, *(score.runs for score in scores)], scores), self.note, tick]
        kept = []
        for place, cells in enumerate(zip(*rows, strict=True)):
            has_scores = any(isinstance(row[place], Score) for row in self.rows)
            stands_alone = len(rows) == 1 and cells[0] not in _EMPTY
            if place == 0 or len(set(cells)) > 1 or has_scores or stands_alone or not self.header:
                kept.append(place)
            elif cells[0] not in _EMPTY:
                notes.append(f"In every row, {self.header[place]}: {cells[0]}.")
        header = [self.header[place] for place in kept if self.header]
        rows = [[row[place] for place in kept] for row in rows]
        return replace(self, header=header, rows=rows, note=" ".join(filter(None, notes)), runs=())


def basis(runs: Iterable[Runs], scores: Iterable[Summary] = ()) -> str:
    """Such as `From 4 runs of each arm at 500 steps, on 256 to 1,024 test examples.`"""
    distinct = list({own.arm: own for own in runs if own.units}.values())
    if not distinct:
        return ""
    counts = [len(own.trials) for own in distinct]
    how_many = plural(counts[0], "run") if len(set(counts)) == 1 else f"{range_text((min(counts), max(counts)))} runs"
    spans_budgets = any(len({trial.arm for trial in own.trials}) > 1 for own in distinct)
    of_whom = distinct[0].family if len(distinct) == 1 else "each family" if spans_budgets else "each arm"
    text = f"From {how_many} of {of_whom} at {Budgets.of(trial for own in distinct for trial in own.trials)}"
    examples = [score.examples for score in scores if score.measure.sampled and score.metric.startswith("test/")]
    return f"{text}, on {range_text((min(examples), max(examples)))} test examples." if examples else f"{text}."


def summary_cell(results: Results, metric: str, arm: str) -> Cell:
    """The arm's mean and interval at the full budget, or a dash if it has no such metric."""
    summary = results.summaries.get(metric, {}).get(arm)
    return Score(summary) if summary else "-"


def shortcut_cell(row: Summary) -> str:
    if row.shortcut is None:
        return "-"
    text = f"{row.shortcut:.3f} ({row.shortcut_name})"
    return text if row.can_be_judged else f"{text}, so it cannot be judged"


def marked(row: Summary | None) -> Cell:
    """With a tick if it is clearly better than the best shortcut."""
    if row is None:
        return "-"
    return Score(row, _TICK if row.shortcut is not None and row.clears_shortcut else "")
