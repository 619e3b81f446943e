"""Collatz in the report: accuracy by base and encoding."""

import re
from collections import defaultdict

from matplotlib.lines import Line2D

from study.analysis import style
from study.analysis.results import Results
from study.analysis.section import Section, Table

_METRICS = ("test/accuracy", "test/even/accuracy", "test/odd/accuracy")


def _series(results: Results) -> dict[str, dict[int, str]]:
    """The arms by encoding and base. If several share both, they are told apart by their names too."""
    places = {}
    for arm, trial in results.winners("collatz").items():
        task = trial.config["task"]
        encoding = f"{'padded' if task['padded'] else 'natural length'}, {task['order'].replace('_', ' significant ')}"
        places[arm] = encoding, task["base"]
    shared, series = len(set(places.values())) < len(places), defaultdict[str, dict[int, str]](dict)
    for arm, (encoding, base) in places.items():
        stem = re.sub(r"-?base_\d+", "", arm)
        series[f"{stem}: {encoding}" if shared else encoding][base] = arm
    return series


def by_base(results: Results) -> Section | None:
    arms = _series(results)
    bases = sorted({base for own in arms.values() for base in own})
    if len(bases) < 2:
        return None
    figure, [axes] = style.panels(1, 3.4)
    for index, own in enumerate(arms.values()):
        rows = [results.summaries["test/accuracy"][arm] for arm in own.values()]
        places = [bases.index(base) + 0.5 * (index + 0.5) / len(arms) - 0.25 for base in own]
        means = [row.estimate.mean for row in rows]
        axes.errorbar(places, means, style.error_bars(rows), linestyle="", elinewidth=0.7, **style.nth_look(index))
    axes.axhline(
        max(row.shortcut or 0 for row in results.summaries["test/accuracy"].values()), color=style.GREY, linestyle="--"
    )
    axes.set_xticks(range(len(bases)), map(str, bases))
    axes.set(xlabel="base", ylabel="test accuracy", ylim=(-0.03, 1.03))
    keys = (Line2D([], [], label=name, linestyle="", **style.nth_look(index)) for index, name in enumerate(arms))
    style.legend(figure, results, [], *keys, style.SHORTCUT)
    cells = [
        [str(base), encoding, *(str(results.summaries.get(metric, {}).get(own[base], "-")) for metric in _METRICS)]
        for base in bases
        for encoding, own in arms.items()
        if base in own
    ]
    note = "A smaller base makes longer numbers. An answer counts only if all its digits are right."
    return Section(
        "bases", "Accuracy by base", [note], figure, [Table(["base", "encoding", "all", "even", "odd"], cells)]
    )
