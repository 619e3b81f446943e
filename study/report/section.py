"""The data of one section of the report."""

from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.figure import Figure

from study.report.table import Table


class Sample(NamedTuple):
    """A text that a model wrote after a prompt. `writer` is the heading, which names the arm and the trial."""

    writer: str
    prompt: str
    written: str


@dataclass(frozen=True)
class Section:
    name: str
    """The section's HTML anchor, and the base name of its exported files."""
    title: str
    paragraphs: list[str] = field(default_factory=list)
    """Text that says how to read the figure and which runs it shows. Each table has its own note."""
    figure: Figure | None = None
    tables: list[Table] = field(default_factory=list)
    leads: bool = False
    """Whether the section is the evidence for the answer, and so is placed before the further findings and notes."""
    samples: list[Sample] = field(default_factory=list)
