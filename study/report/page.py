"""The report: one page that needs nothing else, and its figures as files."""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from search_spaces.spec.trust import Untrusted
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.report import arms, ladder, latex, probes, search, stages, stopping, style, thresholds
from study.report.answer import answer
from study.report.by_task import SECTIONS
from study.report.fine_print import caveats
from study.report.next_step import next_step
from study.report.section import Section

_SCRIPT = files(__package__).joinpath("report.js").read_text(encoding="utf-8")

Make = Callable[[], Iterable[Section | list[Section] | None]]
"""Draws the sections, in the style that is in force."""


def _saved(figure: Figure, form: str) -> bytes:
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, metadata=undated[form])
    figure.set_layout_engine("none")  # Laying it out is most of the work, and once is enough.
    return buffer.getvalue()


def render(results: Results) -> dict[str, bytes]:
    """The files by their paths in the study's folder."""
    task_kinds = dict.fromkeys(arm.task["kind"] for arm in results.space.arms.values())
    task_makers = [maker for kind in task_kinds for maker in SECTIONS.get(kind, [])]
    makers = [
        ladder.scores_by_budget,
        arms.scores,
        ladder.profiles,
        arms.published,
        stages.metrics,
        stages.curves,
        thresholds.section,
        probes.sections,
        *task_makers,
        stopping.sections,
        search.curves,
        search.spared,
        arms.cost,
        search.settings,
        arms.every_metric,
        search.failures,
        search.rerun,
    ]
    return compose(
        make=lambda: (_unless_untrusted(maker, results) for maker in makers),
        name=results.study.name,
        title=results.space.question,
        studies=[results],
        opening=[*answer(results), *filter(None, [next_step(Findings(results))])],
        notes=list(caveats(results)),
    )


def _unless_untrusted(maker: Callable[[Results], Any], results: Results) -> Section | list[Section] | None:
    """The fine print says that sections are missing."""
    with suppress(Untrusted):
        return maker(results)
    return None


def _flattened(made: Iterable[Section | list[Section] | None]) -> list[Section]:
    sections = []
    for item in made:
        if isinstance(item, list):
            sections.extend(item)
        elif item is not None:
            sections.append(item)
    return sections


def _drawn(make: Make, inches: float, forms: Sequence[str]) -> tuple[list[Section], dict[str, bytes]]:
    """The sections, and their figures by file name."""
    with matplotlib.style.context(["default", style.settings_for(inches)]), warnings.catch_warnings():
        # The browser draws the page's text with its own fonts, so a glyph that matplotlib lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections = _flattened(make())
        figures = {section.name: section.figure for section in sections if section.figure}
        return sections, {f"{name}.{form}": _saved(figures[name], form) for name in figures for form in forms}


def _last_activity(studies: Sequence[Results]) -> date:
    times = [results.study.created for results in studies]
    for results in studies:
        times += [trial.ended for trial in results.trials if trial.ended]
    return date.fromtimestamp(max(times))


def compose(
    make: Make,
    name: str,
    title: str,
    studies: Sequence[Results],
    opening: list[str],
    notes: list[str],
) -> dict[str, bytes]:
    """A page, its figures and its tables. The first paragraph of `opening` stands above the first figure."""
    sections, figures = _drawn(make, style.PAGE_INCHES, ("svg", "pdf"))
    _, phone_figures = _drawn(make, style.PHONE_INCHES, ("svg",))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("study.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    findings = [finding for section in sections for finding in section.findings]
    page = templates.get_template("report.html.jinja").render(
        name=name,
        question=title,
        date=_last_activity(studies).isoformat(),
        answer=[*opening, *findings],
        caveats=notes,
        sections=sections,
        image=lambda name: _data_uri(figures[f"{name}.svg"]),
        phone_image=lambda name: _data_uri(phone_figures[f"{name}.svg"]),
        script=_SCRIPT,
        script_digest=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )
    return {
        **{f"figures/{name}": data for name, data in figures.items()},
        **{f"tables/{name}": text.encode() for name, text in latex.files(sections).items()},
        "report.html": page.encode(),
    }


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
