"""A part of the report."""

from dataclasses import dataclass, field

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    folded: bool = False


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
