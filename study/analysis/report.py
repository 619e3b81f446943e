"""The report: one page that needs nothing else, and its figures as files."""

import base64
import io
import time
import warnings

import jinja2
import matplotlib
from matplotlib.figure import Figure

from study.analysis import arms, search, stages, style
from study.analysis.answer import answer, caveats
from study.analysis.by_task import SECTIONS
from study.analysis.results import Results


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
        *(maker for kind in kinds for maker in SECTIONS.get(kind, [])),
        search.curves,
        arms.cost,
        search.settings,
        arms.every_metric,
        search.failures,
        search.rerun,
    ]
    with matplotlib.rc_context(style.SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the page's text with its own fonts
        made = filter(None, (maker(results) for maker in makers))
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
    page = templates.get_template("report.html.jinja").render(
        name=results.study.name,
        question=results.space.question,
        date=time.strftime(
            "%Y-%m-%d", time.localtime(max([results.study.created, *(t.ended or 0 for t in results.trials)]))
        ),
        answer=answer(results),
        caveats=list(caveats(results)),
        sections=sections,
        image=lambda name: base64.b64encode(files[f"figures/{name}.svg"]).decode(),
    )
    return {**files, "report.html": page.encode()}
