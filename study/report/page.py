"""The report: one page that needs nothing else, and its figures and tables as files for a paper."""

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
    inference,
    ladder,
    latex,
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

_MOST_ANSWERS = 8  # on the first screen
_SCRIPT = files(__package__).joinpath("report.js").read_text(encoding="utf-8")

Make = Callable[[], Section | list[Section] | None]
"""Draws some sections, in the style that is in force."""


class _Drawn(NamedTuple):
    section: Section
    wide: bytes
    """Its figure for a screen, as SVG. It is empty if there is none."""
    sheets: dict[str, dict[str, bytes]]
    """The same for a column, by the name of each file and then by its format."""


def render(findings: Findings) -> dict[str, bytes]:
    """The files by their paths in the study's folder."""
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
        search.curves,
        search.spared,
        search.failures,
        search.rerun,
    ]
    drawn = [each for maker in makers for each in _draw(partial(_unless_untrusted, maker, results))]
    sentences = (setting.task_sentence(results), setting.score_sentence(results), setting.arms_sentence(results))
    background = " ".join(filter(None, sentences))
    for_a_paper = _for_a_paper(drawn, background)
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
        clear=[statement(each) for each in findings.of(Part.ANSWER) if is_clear(each)],
        beside=paragraphs(findings.of(Part.BESIDE)),
        next_step=next_step(findings),
        caveats=paragraphs(findings.of(Part.CAVEAT)),
        further=paragraphs(findings.of(Part.FURTHER)),
        notes=paragraphs(findings.of(Part.NOTE)),
        files={name: list(files) for name, files in for_a_paper.items()},
    )
    return {**{path: data for files in for_a_paper.values() for path, data in files.items()}, "report.html": page}


def compose(makers: Sequence[Make], studies: Sequence[Results], **content: Any) -> bytes:
    """A page that has no files beside it. `content` is what the template needs."""
    return _page([each for make in makers for each in _draw(make)], studies, files={}, **content)


def _unless_untrusted(maker: Callable[[Results], Any], results: Results) -> Section | list[Section] | None:
    """A finding says that sections are missing."""
    with suppress(Untrusted):
        return maker(results)
    return None


def _made(make: Make, inches: float, sheet: int = 0) -> list[Section]:
    with style.drawing(inches, sheet):
        made = make()
    sections = made if isinstance(made, list) else [made] if made else []
    sections = [
        replace(each, tables=[table.for_a_reader() for table in each.tables if table.rows]) for each in sections
    ]
    return [each for each in sections if each.paragraphs or each.figure or each.tables]


def _saved(figure: Figure, inches: float, *forms: str) -> dict[str, bytes]:
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
    saved = {}
    with style.drawing(inches):
        style.fit_text(figure)
        for form in forms:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=form, metadata=undated[form])
            figure.set_layout_engine("none")  # Laying it out is most of the work, and once is enough.
            saved[form] = buffer.getvalue()
    return saved


def _draw(make: Make) -> Iterator[_Drawn]:
    in_a_column = cache(partial(_made, make, style.COLUMN_INCHES))
    for place, section in enumerate(_made(make, style.PAGE_INCHES)):
        if section.figure is None:
            yield _Drawn(section, b"", {})
            continue
        sheets = {}
        for sheet in range(getattr(in_a_column(0)[place].figure, "sheets", 1)):
            figure: Any = in_a_column(sheet)[place].figure
            sheets[f"{section.name}-{sheet + 1}" if sheet else section.name] = _saved(
                figure, style.COLUMN_INCHES, "svg", "pdf"
            )
        yield _Drawn(section, _saved(section.figure, style.PAGE_INCHES, "svg")["svg"], sheets)


def _for_a_paper(drawn: list[_Drawn], background: str) -> dict[str, dict[str, bytes]]:
    """Each section's files by path. `background` is what every caption ends with."""
    found = {}
    for section, _, sheets in drawn:
        files = {f"figures/{name}.{form}": data for name, forms in sheets.items() for form, data in forms.items()}
        if sheets:
            caption = " ".join([f"{section.title}.", *section.paragraphs, background])
            files[f"figures/{section.name}.tex"] = latex.figure(section.name, caption, list(sheets)).encode()
        shown = [table for table in section.tables if table.header and not table.folded]
        for number, table in enumerate(shown, start=1):
            name = section.name if number == 1 else f"{section.name}_{number}"
            files[f"tables/{name}.tex"] = latex.table(
                name, " ".join(filter(None, [f"{table.caption}.", table.note, background])), table
            ).encode()
        found[section.name] = files
    return found


def _last_activity(studies: Sequence[Results]) -> date:
    times = [results.study.created for results in studies]
    for results in studies:
        times += [trial.ended for trial in results.trials if trial.ended]
    return date.fromtimestamp(max(times))


def _page(drawn: list[_Drawn], studies: Sequence[Results], **content: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("study.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write = partial(
        templates.get_template("report.html.jinja").render,
        date=_last_activity(studies).isoformat(),
        sections=[each.section for each in drawn],
        wide={each.section.name: _data_uri(each.wide) for each in drawn},
        narrow={each.section.name: [_data_uri(forms["svg"]) for forms in each.sheets.values()] for each in drawn},
        script=_SCRIPT,
        script_digest=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
        **content,
    )
    text = write(terms=[]).partition("<body>")[2].partition("<script>")[0]
    return write(terms=setting.terms_in(Markup(text).striptags())).encode()


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
