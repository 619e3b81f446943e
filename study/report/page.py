"""Assembles the report: one self-contained HTML page, and its figures and tables as files for a paper."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from search_spaces.spec.trust import Untrusted
from study.analysis.finding import Part
from study.analysis.findings import Findings, is_clear
from study.analysis.laws.of_a_study import fitted_metric
from study.analysis.results import Results
from study.report import (
    arms,
    curves,
    inference,
    ladder,
    latex,
    launches,
    laws,
    probes,
    search,
    setting,
    slices,
    stages,
    stopping,
    style,
    thresholds,
    windows,
)
from study.report.by_task import SECTIONS
from study.report.next_step import next_step
from study.report.section import Section
from study.report.wording import paragraphs, statement

_MOST_ANSWERS = 8  # Any further answers are collapsed, so that the answer fits on the first screen.
_SCRIPT = files(__package__).joinpath("report.js").read_text(encoding="utf-8")

Make = Callable[[], Section | list[Section] | None]
"""A function that builds some sections, with their figures in the style that `style.drawing` has set."""


class _Drawn(NamedTuple):
    """A section with its figure saved at both widths."""

    section: Section
    wide: bytes
    """The figure at the page's width, as SVG. Empty if the section has no figure."""
    sheets: dict[str, dict[str, bytes]]
    """The figure at a column's width: each sheet's file contents, by base name and then by format."""


def render(findings: Findings) -> dict[str, bytes]:
    """The contents of report.html and of its figures and tables, by their paths in the study's folder."""
    results = findings.results
    task_kinds = dict.fromkeys(arm.task["kind"] for arm in results.space.arms.values())

    def law(results: Results) -> Section | None:
        return laws.section(findings.law, fitted_metric(results), leads=results.space.asks_only_for_a_law)

    makers = [
        law,
        ladder.costs,
        ladder.scores_by_budget,
        arms.scores,
        windows.section,
        slices.by_slice,
        slices.by_unrolls,
        arms.published,
        stages.metrics,
        stages.curves,
        thresholds.section,
        probes.sections,
        *(maker for kind in task_kinds for maker in SECTIONS.get(kind, [])),
        stopping.section,
        inference.cost_of_use,
        inference.settling,
        arms.winners,
        search.settings,
        curves.section,
        search.spared,
        launches.failures,
        launches.rerun,
    ]
    drawn = [section for maker in makers for section in _draw(partial(_unless_untrusted, maker, results))]
    sentences = (setting.task_sentence(results), setting.score_sentence(results), setting.arms_sentence(results))
    background = " ".join(filter(None, sentences))
    paper_files = _paper_files(drawn, background)
    answer = paragraphs(findings.of(Part.ANSWER))
    page = _page(
        drawn,
        [results],
        name=results.study.name,
        question=results.space.question,
        task=background,
        state=paragraphs(findings.of(Part.STATE)),
        answer=answer[:_MOST_ANSWERS],
        more_answers=answer[_MOST_ANSWERS:],
        clear=[statement(finding) for finding in findings.of(Part.ANSWER) if is_clear(finding)],
        beside=paragraphs(findings.of(Part.BESIDE)),
        next_step=next_step(findings),
        caveats=paragraphs(findings.of(Part.CAVEAT)),
        further=paragraphs(findings.of(Part.FURTHER)),
        notes=paragraphs(findings.of(Part.NOTE)),
        files={name: list(files) for name, files in paper_files.items()},
    )
    by_path = {path: data for files in paper_files.values() for path, data in files.items()}
    return by_path | {"report.html": page}


def compose(makers: Sequence[Make], studies: Sequence[Results], **content: Any) -> bytes:
    """An HTML page of these sections, without files for a paper. `content` holds the template's other variables."""
    drawn = [section for make in makers for section in _draw(make)]
    return _page(drawn, studies, files={}, **content)


def _unless_untrusted(maker: Callable[[Results], Any], results: Results) -> Section | list[Section] | None:
    """Calls `maker`, or returns None if it needs a plug-in that is not trusted. A finding tells the reader so."""
    with suppress(Untrusted):
        return maker(results)
    return None


def _build_sections(make: Make, inches: float, sheet: int = 0) -> list[Section]:
    """The sections that `make` builds at this width, with their tables as text. Empty ones are dropped."""
    with style.drawing(inches, sheet):
        made = make() or []
    sections = []
    for section in made if isinstance(made, list) else [made]:
        tables = [table.for_a_reader() for table in section.tables if table.rows]
        if section.paragraphs or section.figure or tables:
            sections.append(replace(section, tables=tables))
    return sections


def _save_figure(figure: Figure, inches: float, *formats: str) -> dict[str, bytes]:
    """The figure's file contents in each format. They hold no date, so the same figure gives the same bytes."""
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
    saved = {}
    with style.drawing(inches):
        style.fit_text(figure)
        for extension in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=extension, metadata=undated[extension])
            figure.set_layout_engine("none")  # Laying it out is most of the work, and once is enough.
            saved[extension] = buffer.getvalue()
    return saved


def _draw(make: Make) -> Iterator[_Drawn]:
    """Builds the sections at the page's width, and again for each sheet at a column's width, and saves the figures."""
    sections_on_sheet = cache(partial(_build_sections, make, style.COLUMN_INCHES))
    for index, section in enumerate(_build_sections(make, style.PAGE_INCHES)):
        if section.figure is None:
            yield _Drawn(section, b"", {})
            continue
        sheets = {}
        sheet_count = getattr(sections_on_sheet(0)[index].figure, "sheets", 1)
        for sheet in range(sheet_count):
            figure: Any = sections_on_sheet(sheet)[index].figure
            name = f"{section.name}-{sheet + 1}" if sheet else section.name
            sheets[name] = _save_figure(figure, style.COLUMN_INCHES, "svg", "pdf")
        yield _Drawn(section, _save_figure(section.figure, style.PAGE_INCHES, "svg")["svg"], sheets)


def _paper_files(drawn: list[_Drawn], background: str) -> dict[str, dict[str, bytes]]:
    """The figure and LaTeX files, by section name and then by path. Every caption ends with `background`."""
    found = {}
    for section, _, sheets in drawn:
        files = {
            f"figures/{name}.{extension}": data
            for name, formats in sheets.items()
            for extension, data in formats.items()
        }
        if sheets:
            caption = " ".join([f"{section.title}.", *section.paragraphs, background])
            files[f"figures/{section.name}.tex"] = latex.figure(section.name, caption, list(sheets)).encode()
        shown = [table for table in section.tables if table.header and not table.folded]
        for number, table in enumerate(shown, start=1):
            name = section.name if number == 1 else f"{section.name}_{number}"
            caption = " ".join(filter(None, [f"{table.caption}.", table.note, background]))
            files[f"tables/{name}.tex"] = latex.table(name, caption, table).encode()
        found[section.name] = files
    return found


def _last_activity(studies: Sequence[Results]) -> date:
    times = [results.study.created for results in studies]
    for results in studies:
        times += [trial.ended for trial in results.trials if trial.ended]
    return date.fromtimestamp(max(times))


def _page(drawn: list[_Drawn], studies: Sequence[Results], **content: Any) -> bytes:
    """Fills the HTML template."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("study.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write = partial(
        templates.get_template("report.html.jinja").render,
        date=_last_activity(studies).isoformat(),
        sections=[section for section, _, _ in drawn],
        wide={section.name: _data_uri(wide) for section, wide, _ in drawn},
        narrow={section.name: [_data_uri(sheet["svg"]) for sheet in sheets.values()] for section, _, sheets in drawn},
        script=_SCRIPT,
        script_digest=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
        **content,
    )
    # The glossary explains only the terms that the page uses, so the page is first rendered without it.
    body = write(terms=[]).partition("<body>")[2].partition("<script>")[0]
    terms = setting.terms_in(Markup(body).striptags())
    return write(terms=terms).encode()


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
