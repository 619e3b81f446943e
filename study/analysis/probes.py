"""The report's sections on probes and erasure."""

import re

from matplotlib.lines import Line2D

from study.analysis import style
from study.analysis.results import Results
from study.analysis.section import Section, Table

_PROBE = re.compile(r"test/probe\.(\w+)\.layer_(\d+)\.linear/accuracy")
_KINDS = ("linear", "nonlinear")
_MOST_ARMS = 4


def sections(results: Results) -> list[Section]:
    found = [
        (match[1], int(match[2]), rows) for name, rows in results.summaries.items() if (match := _PROBE.fullmatch(name))
    ]
    arms = list(dict.fromkeys(arm for _, _, rows in found for arm in rows))[:_MOST_ARMS]
    return [
        _section(results, number, arm, [(feature, layer) for feature, layer, rows in found if arm in rows])
        for number, arm in enumerate(arms)
    ]


def _section(results: Results, number: int, arm: str, probed: list[tuple[str, int]]) -> Section:
    trials, last = results.standings[arm].scored, max(layer for _, layer in probed)
    features = list(dict.fromkeys(feature for feature, _ in probed))
    figure, plots = style.panels(3, 2.9, sharey=True)
    for axes, kind in zip(plots, _KINDS, strict=False):
        for index, feature in enumerate(features):
            name, look = f"probe.{feature}.layer_{last}.{kind}", style.nth_look(index)
            style.band(axes, [results.curve(trial, f"test/{name}/accuracy") for trial in trials], **look)
            untrained = results.summaries[f"test/{name}.untrained/accuracy"][arm].estimate.mean
            axes.axhline(untrained, color=look["color"], linestyle="--", linewidth=1)
        axes.set_title(f"{kind} probes of the last layer")
    erased = {f"{name} direction erased": f"test/erased_{name}/accuracy" for name in (features[0], "random")}
    for index, metric in enumerate(erased.values(), len(features)):
        style.band(plots[2], [results.curve(trial, metric) for trial in trials], **style.nth_look(index))
    plots[2].set_title("output after erasure")
    for axes in plots:
        style.band(axes, [results.curve(trial, "test/accuracy") for trial in trials], color="black", linewidth=1)
        axes.set(xlabel="step", ylim=(-0.03, 1.03))
        style.log_scale(axes, "x")
    plots[0].set_ylabel("test accuracy")
    keys = [Line2D([], [], label=name, **style.nth_look(index)) for index, name in enumerate([*features, *erased])]
    keys += [
        Line2D([], [], color="black", label="output"),
        Line2D([], [], color=style.GREY, linestyle="--", label="untrained encoder"),
    ]
    style.legend(figure, results, [], *keys)

    def cell(name: str) -> str:
        row = results.summaries[f"test/probe.{name}/accuracy"][arm]
        return f"{row.estimate.mean:.2f} ({row.shortcut:.2f})"

    rows = [
        [f"{feature}, {kind}", *(cell(f"{feature}.layer_{layer}.{kind}") for layer in range(last + 1))]
        for feature in features
        for kind in _KINDS
    ]
    header = ["probe", "embeddings", *(f"layer {layer}" for layer in range(1, last + 1))]
    note = (
        "A probe reads the mean of an encoder's layer over positions. It is fitted on training examples and scored on "
        "test examples, and shows something only where it is above the same probe on the untrained encoder. Erasure "
        "removes the linear probe's direction, or a random one, from the encoder's output."
    )
    table = Table(header, rows, "By layer at the end of training, with the untrained encoder in brackets")
    return Section(f"probes_{number + 1}" if number else "probes", f"Probes: {arm}", [note], figure, [table])
