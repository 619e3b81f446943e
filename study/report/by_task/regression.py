"""Regression in the report: the error by the number of points that the model has seen."""

from search_spaces.spec.metrics import on_test
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.report import style
from study.report.section import Section
from study.report.table import basis
from tasks.regression import error_at


def by_points(results: Results) -> Section | None:
    winners = results.winners("regression")
    arms = [row.arm for row in results.headline if row.arm in winners][: style.MOST_ARMS]
    if not arms:
        return None
    figure, [axes] = style.panels(1, 2.3)
    shown: list[Summary] = []
    for index, arm in enumerate(arms):
        points = range(1, winners[arm].config["task"]["points"] + 1)
        scores = {point: row for point in points if (row := results.summary(arm, on_test(error_at(point))))}
        style.dodged(axes, scores, index, len(arms), style.look(results, arm))
        axes.plot(list(scores), [row.shortcut or 0 for row in scores.values()], "--", color=style.GREY)
        shown += scores.values()
    axes.set(xlabel="point", ylabel="test error")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    style.legend(figure, results, arms, style.INTERVAL, style.SHORTCUT)
    note = (
        "The error is the squared error over the dimensions. Without noise, least squares has none once the earlier "
        f"points are as many as the dimensions. {basis((row.runs for row in shown), shown)}"
    )
    return Section("by_points", "Error by point", [note], figure)
