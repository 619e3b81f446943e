"""A part of the report."""

from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.figure import Figure

from study.report.table import Table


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
    """How to read its figure, and what that rests on. Each table has a note of its own."""
    figure: Figure | None = None
    tables: list[Table] = field(default_factory=list)
    leads: bool = False
    """Whether it is the evidence for the answer, and so stands before the notes."""
    samples: list[Sample] = field(default_factory=list)
