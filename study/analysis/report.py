"""The report: one page that needs nothing else, and its figures as files."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import date

import jinja2
import matplotlib
from matplotlib.figure import Figure

from study.analysis import arms, ladder, probes, search, stages, stopping, style, thresholds
from study.analysis.answer import answer, caveats
from study.analysis.by_task import SECTIONS
from study.analysis.results import Results
from study.analysis.section import Section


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
        make=lambda: (maker(results) for maker in makers),
        name=results.study.name,
        title=results.space.question,
        studies=[results],
        opening=answer(results),
        notes=list(caveats(results)),
    )


def _flattened(made: Iterable[Section | list[Section] | None]) -> list[Section]:
    sections = []
    for item in made:
        if isinstance(item, list):
            sections.extend(item)
        elif item is not None:
            sections.append(item)
    return sections


def _figure_files(sections: list[Section]) -> dict[str, bytes]:
    files = {}
    for section in sections:
        if section.figure:
            for form in ("svg", "pdf"):
                files[f"figures/{section.name}.{form}"] = _saved(section.figure, form)
    return files


def _last_activity(studies: Sequence[Results]) -> date:
    times = [results.study.created for results in studies]
    for results in studies:
        times += [trial.ended for trial in results.trials if trial.ended]
    return date.fromtimestamp(max(times))


def compose(
    make: Callable[[], Iterable[Section | list[Section] | None]],
    name: str,
    title: str,
    studies: Sequence[Results],
    opening: list[str],
    notes: list[str],
) -> dict[str, bytes]:
    """A page and its figures. `make` draws them, once the style is in force."""
    with matplotlib.rc_context(style.SETTINGS), warnings.catch_warnings():
        # The browser draws the page's text with its own fonts, so a glyph that matplotlib lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections = _flattened(make())
        files = _figure_files(sections)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("study.analysis", "."),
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
        image=lambda name: base64.b64encode(files[f"figures/{name}.svg"]).decode(),
    )
    return {**files, "report.html": page.encode()}
