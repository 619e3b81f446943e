"""The report: one page that needs nothing else, and its figures as files."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import date

import jinja2
import matplotlib
from matplotlib.figure import Figure

from study.analysis import arms, probes, search, stages, style, thresholds
from study.analysis.answer import answer, caveats
from study.analysis.by_task import SECTIONS
from study.analysis.results import Results
from study.analysis.section import Section


def _saved(figure: Figure, form: str) -> bytes:
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
    figure.savefig(buffer := io.BytesIO(), format=form, metadata=undated[form])
    figure.set_layout_engine("none")  # laying it out is most of the work, and once is enough
    return buffer.getvalue()


def render(results: Results) -> dict[str, bytes]:
    """The files by their paths in the study's folder."""
    kinds = dict.fromkeys(arm.task["kind"] for arm in results.space.arms.values())
    makers = [
        arms.scores,
        arms.published,
        stages.metrics,
        stages.curves,
        thresholds.section,
        probes.sections,
        *(maker for kind in kinds for maker in SECTIONS.get(kind, [])),
        search.curves,
        search.spared,
        arms.cost,
        search.settings,
        arms.every_metric,
        search.failures,
        search.rerun,
    ]
    return compose(
        lambda: (maker(results) for maker in makers),
        results.study.name,
        results.space.question,
        [results],
        answer(results),
        list(caveats(results)),
    )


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
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the page's text with its own fonts
        made = filter(None, make())
        sections = [section for found in made for section in (found if isinstance(found, list) else [found])]
        files = {
            f"figures/{section.name}.{form}": _saved(section.figure, form)
            for section in sections
            for form in ("svg", "pdf")
            if section.figure
        }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("study.analysis", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    latest = max(time for each in studies for time in [each.study.created, *(t.ended or 0 for t in each.trials)])
    page = templates.get_template("report.html.jinja").render(
        name=name,
        question=title,
        date=date.fromtimestamp(latest).isoformat(),
        answer=[*opening, *(finding for section in sections for finding in section.findings)],
        caveats=notes,
        sections=sections,
        image=lambda name: base64.b64encode(files[f"figures/{name}.svg"]).decode(),
    )
    return {**files, "report.html": page.encode()}
