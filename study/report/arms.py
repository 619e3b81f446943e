"""The report's sections on the arms: their scores at the full budget, their winners, and the published figures."""

from collections import defaultdict
from typing import NamedTuple

from matplotlib.axes import Axes

from search_spaces.spec.schema import Published
from study.analysis.comparisons import Comparisons
from study.analysis.formats import listed
from study.analysis.results import Results
from study.record.entries import Trial
from study.report import evidence, style
from study.report.section import Section
from study.report.table import Table, basis, marked, shortcut_cell

_SAME_SIZE = 0.05  # A size within this share of the published one counts as the same.


def draw_scores(axes: Axes, results: Results) -> None:
    """Draws a row for each arm: its mean and interval, a tick for each independent run, and its best shortcut."""
    rows = results.headline[: style.MOST_ARMS]
    for y, row in enumerate(rows):
        look = style.look(results, row.arm)
        values = row.estimate.values
        axes.errorbar(row.estimate.mean, y, xerr=style.error_bars([row]), capsize=3, **look)
        axes.plot(values, [y + 0.26] * len(values), "|", color=look["color"], markersize=7)
        if row.shortcut is not None:
            axes.plot([row.shortcut, row.shortcut], [y - 0.5, y + 0.5], "--", color=style.GREY)
    axes.set_yticks(range(len(rows)), [style.label(row.arm) for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=results.metric)
    if rows[0].estimate.limits == (0, 1):
        axes.set_xlim(-0.02, 1.02)


def scores(results: Results) -> Section | None:
    """The section with the arms' scores and comparisons at the full budget."""
    if not results.headline:
        return None
    shown = results.headline[: style.MOST_ARMS]
    figure, [axes] = style.panels(1, 0.4 + 0.36 * len(shown))
    draw_scores(axes, results)
    style.legend(figure, results, [], *style.SCORE_KEYS, *style.shortcut_key(results))
    compared = Comparisons(results)
    tables = [evidence.scores_table(results, results.headline)]
    if not results.space.asks_only_for_a_law:
        tables.append(evidence.verdicts_table(results, compared.at_the_full_budget))
    title = "The arms at the full budget" if results.space.ladder else "The arms"
    note = basis((row.runs for row in shown), shown)
    is_the_answer = not compared.multipliers and not results.space.asks_only_for_a_law
    return Section("arms", title, [note], figure, tables, leads=is_the_answer)


def winners(results: Results) -> Section | None:
    """The section with each family's size and best configuration."""
    if not results.behind:
        return None
    return Section(
        "cost", "The winners", tables=[evidence.sizes_table(results), evidence.configurations_table(results)]
    )


class _Published(NamedTuple):
    """One of our trials, and what was published for its arm."""

    trial: Trial
    source: Published

    def sizes_differ(self) -> bool:
        pairs = [(self.trial.parameters, self.source.parameters), (self.trial.budget_flops, self.source.flops)]
        return any(abs(ours / theirs - 1) > _SAME_SIZE for ours, theirs in pairs if theirs)


def published(results: Results) -> Section | None:
    """The section that sets the arms' scores and sizes beside the published ones that the space gives."""
    comparisons = {}
    for arm, settings in results.space.arms.items():
        trial = results.standings[arm].example
        if settings.published is not None and trial is not None:
            comparisons[arm] = _Published(trial, settings.published)
    if not comparisons:
        return None
    tables = [*_published_scores(results, comparisons), _published_sizes(comparisons)]
    return Section("published", "Beside the published figures", [_note_on_sizes(comparisons)], tables=tables)


def _published_scores(results: Results, comparisons: dict[str, _Published]) -> list[Table]:
    rows_by_metric = defaultdict(list)
    for arm, (_, source) in comparisons.items():
        for metric, value in source.scores.items():
            ours = results.summaries.get(metric, {}).get(arm)
            rows_by_metric[metric].append([arm, f"{value:.3f}", marked(ours), shortcut_cell(ours) if ours else "-"])
    header = ["arm", "published", "ours [95%]", "best shortcut here"]
    return [Table(header, rows, f"The published {metric} and ours") for metric, rows in rows_by_metric.items()]


def _published_sizes(comparisons: dict[str, _Published]) -> Table:
    def cell(value: float | None, form: str) -> str:
        return format(value, form) if value else "-"

    rows = []
    for arm, (trial, source) in comparisons.items():
        parameters = [cell(trial.parameters, ","), cell(source.parameters, ",")]
        flops = [cell(trial.budget_flops, ".2e"), cell(source.flops, ".2e")]
        rows.append([arm, *parameters, *flops])
    header = ["arm", "parameters", "published parameters", "FLOPs", "published FLOPs"]
    return Table(header, rows, "The published sizes and those of our winners")


def _note_on_sizes(comparisons: dict[str, _Published]) -> str:
    if any(not source.parameters and not source.flops for _, source in comparisons.values()):
        return "The space gives no published sizes. Unless this is its paper scale, the models and tasks differ."
    differing = [arm for arm, comparison in comparisons.items() if comparison.sizes_differ()]
    if not differing:
        return "The parameters and FLOPs are within 5% of the published ones."
    which = "every arm" if len(differing) == len(comparisons) else listed(differing)
    return (
        f"The sizes differ: the parameters or FLOPs of {which} are not the published ones. "
        "A score that differs here neither confirms nor refutes the source."
    )
