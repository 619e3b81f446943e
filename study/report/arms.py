"""The report's sections on the confirm phase: the arms' scores, their cost, and the published figures."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from search_spaces.spec.metrics import is_in_a_series
from search_spaces.spec.schema import Published
from study.analysis.caveats import in_brief, learned
from study.analysis.costs import mean_costs
from study.analysis.findings import Comparison, Findings
from study.analysis.formats import form_for, listed
from study.analysis.results import Results, Summary
from study.record.entries import Trial
from study.record.standings import brief, chosen
from study.report import style
from study.report.section import Section, Table, shortcut_cell, summary_cell
from study.report.sentences import verdict_sentence
from tasks.measures import Measure

_SAME_SIZE = 0.05


def shortcut_text(row: Summary) -> str:
    falls_short = row.can_be_judged and not row.clears_shortcut
    return f"{shortcut_cell(row)} ⚠ not cleared" if falls_short else shortcut_cell(row)


def draw_scores(axes: Axes, results: Results) -> None:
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
    if not results.headline:
        return None
    figure, [axes] = style.panels(1, 0.7 + 0.42 * len(results.headline[: style.MOST_ARMS]))
    draw_scores(axes, results)
    style.legend(figure, results, [], *style.SCORE_KEYS, *style.shortcut_key(results))

    table = [
        [row.arm, str(row), str(row.seeds), str(learned(results, row.arm) or "-"), shortcut_text(row)]
        for row in results.headline
    ]
    header = ["arm", f"{results.metric} [95%]", "seeds", "runs that learned [95%]", "best shortcut"]
    tables = [Table(header, table, "The scores")]
    comparisons = [each for each in Findings(results).comparisons if each.share == 1]
    if comparisons:
        rows = [_comparison_row(each, results.study.verdict_metric.measure) for each in comparisons]
        tables.append(Table(["verdict", "difference [95%]", "is about", "caveats"], rows, "The verdicts"))
    title = "The arms at the full budget" if results.space.ladder else "The arms"
    return Section("arms", title, [_method(results)], figure, tables, leads=not results.space.ladder)


def _comparison_row(comparison: Comparison, measure: Measure) -> list[str]:
    verdict = comparison.verdict
    difference = "-"
    if verdict.difference is not None:
        form = form_for(verdict.difference, measure.bounds)
        difference = f"{verdict.difference:{form}} [{verdict.low:{form}}, {verdict.high:{form}}]"
    return [verdict_sentence(verdict), difference, comparison.scope, in_brief(comparison.caveats)]


def _method(results: Results) -> str:
    confirm = results.space.confirm
    against = f"the baseline, {confirm.baseline}" if confirm.baseline else "the leader"
    compared = "The named pairs are compared" if confirm.pairs else f"Each arm is compared with {against}"
    unit = "search" if any(row.repeated for row in results.standings.values()) else "seed"
    trained = "Each arm was trained on the same seeds"
    if any(row.search for row in results.standings.values()):
        trained = "Each search's winner was picked on the validation split, trained again on fresh seeds"
    return (
        f"{trained}, and scored on the test split. "
        f"{compared}, by Welch's test at the 5% level, corrected for the number of comparisons and of looks. "
        f"An interval adds the spread from {unit} to {unit} and the test set's own sampling error. "
        "A run has learned if it is clearly above the best shortcut."
    )


def cost(results: Results) -> Section | None:
    if not results.headline:
        return None
    note = (
        "Each point is the mean over an arm's confirm trials. Inference is the forward pass of one example. FLOPs are "
        "those of the model as defined, without the optimizer's own products; seconds are what a worker really took."
    )
    tables = [table for table in (_cost_table(results), _winners_table(results)) if table.rows]
    return Section("cost", "Score against size and compute", [note], _cost_figure(results), tables)


def _cost_figure(results: Results) -> Figure:
    rows = results.headline[: style.MOST_ARMS]
    by_arm = [mean_costs(results, row.arm) for row in rows]
    costs = {name: [max(own[name], 1e-3) for own in by_arm] for name in by_arm[0]}
    shortcuts = {row.shortcut for row in rows if row.shortcut is not None}
    figure, plots = style.panels(len(costs), 2.2, columns=2, sharey=True)
    for axes, (name, values) in zip(plots, costs.items(), strict=True):
        for row, value in zip(rows, values, strict=True):
            axes.errorbar(value, row.estimate.mean, style.error_bars([row]), capsize=3, **style.look(results, row.arm))
        for shortcut in shortcuts:
            axes.axhline(shortcut, color=style.GREY, linestyle="--")
        axes.set(xlim=(min(values) / 2.6, max(values) * 2.6), xlabel=name)
        style.log_scale(axes, "x")
    figure.supylabel(results.metric, fontsize="medium")
    style.legend(figure, results, [row.arm for row in rows], style.INTERVAL, *style.shortcut_key(results))
    return figure


def _cost_table(results: Results) -> Table:
    rows = []
    for summary in results.headline:
        trials = results.standings[summary.arm].scored
        costs = mean_costs(results, summary.arm)
        rows.append(
            [
                summary.arm,
                f"{costs['parameters']:,.0f}",
                f"{fmean(trial.steps for trial in trials):,.0f}",
                f"{fmean(trial.flops for trial in trials):.2e}",
                _optimizer_share(trials),
                f"{costs['inference FLOPs']:.1e}",
                f"{costs['worker seconds']:.1f}",
            ]
        )
    header = ["arm", "parameters", "steps", "FLOPs", "optimizer's share", "inference FLOPs", "seconds"]
    return Table(header, rows, "Size and compute")


def _optimizer_share(trials: list[Trial]) -> str:
    share = sum(trial.optimizer_flops for trial in trials) / sum(trial.flops for trial in trials)
    return f"{share:.0%}" if not share or trials[0].pays_for_its_optimizer else f"{share:.0%} on top"


def _winners_table(results: Results) -> Table:
    rows = []
    for summary in results.headline:
        trial = results.winner(summary.arm)
        rows.append([summary.arm, trial.id, brief(chosen(trial, results.space.arms[summary.arm])) or "-"])
    caption = "Each arm's winner: the first confirm trial of the search that was best on validation"
    return Table(["arm", "trial", "searched settings"], rows, caption)


class _Published(NamedTuple):
    """One of our trials, and what was published for its arm."""

    trial: Trial
    source: Published

    def sizes_differ(self) -> bool:
        pairs = [(self.trial.parameters, self.source.parameters), (self.trial.budget_flops, self.source.flops)]
        return any(abs(ours / theirs - 1) > _SAME_SIZE for ours, theirs in pairs if theirs)


def published(results: Results) -> Section | None:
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
            shortcut = shortcut_text(ours) if ours else "-"
            rows_by_metric[metric].append([arm, f"{value:.3f}", summary_cell(results, metric, arm), shortcut])
    header = ["arm", "published", "ours [95%]", "best shortcut here"]
    return [Table(header, rows, metric) for metric, rows in rows_by_metric.items()]


def _published_sizes(comparisons: dict[str, _Published]) -> Table:
    def cell(value: float | None, form: str) -> str:
        return format(value, form) if value else "-"

    rows = []
    for arm, (trial, source) in comparisons.items():
        parameters = [cell(trial.parameters, ","), cell(source.parameters, ",")]
        flops = [cell(trial.budget_flops, ".2e"), cell(source.flops, ".2e")]
        rows.append([arm, *parameters, *flops])
    return Table(["arm", "parameters", "published", "FLOPs", "published"], rows, "Sizes")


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


def every_metric(results: Results) -> Section | None:
    if not results.headline:
        return None
    tables = [_metrics_table(results, row.arm) for row in results.headline]
    note = f"These have intervals but no verdict: that rests on {results.metric} alone. summary.csv has them all."
    return Section("metrics", "Every test metric", [note], tables=tables)


def _metrics_table(results: Results, arm: str) -> Table:
    rows = []
    for metric, by_arm in results.summaries.items():
        if arm in by_arm and not is_in_a_series(metric):  # those are too many, and have sections of their own
            rows.append([metric, str(by_arm[arm]), shortcut_text(by_arm[arm])])
    return Table(["metric", "mean [95%]", "best shortcut"], rows, arm, folded=True)
