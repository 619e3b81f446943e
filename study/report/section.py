"""A part of the report."""

from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.figure import Figure

from study.analysis.results import Results, Summary


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    caption: str
    folded: bool = False


class Sample(NamedTuple):
    """A model's text."""

    writer: str
    prompt: str
    written: str


@dataclass(frozen=True)
class Section:
    name: str
    """Its anchor, and the name of its figure's files."""
    title: str
    paragraphs: list[str] = field(default_factory=list)
    figure: Figure | None = None
    tables: list[Table] = field(default_factory=list)
    code: str = ""
    findings: list[str] = field(default_factory=list)
    """What belongs in the answer at the top of the page."""
    leads: bool = False
    """Whether its figure stands at the top too, beside the answer."""
    samples: list[Sample] = field(default_factory=list)
    budget: str = ""
    """What its numbers are of, as a sentence. If it is empty, they are of the confirm trials at the full budget."""


def summary_cell(results: Results, metric: str, arm: str) -> str:
    """The arm's mean and interval, or a dash if it has no such metric."""
    summary = results.summaries.get(metric, {}).get(arm)
    return str(summary) if summary else "-"


def shortcut_cell(row: Summary) -> str:
    if row.shortcut is None:
        return "-"
    text = f"{row.shortcut:.3f} {row.shortcut_name}"
    return text if row.can_be_judged else f"{text}, so it cannot be judged"
