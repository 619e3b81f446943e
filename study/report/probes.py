"""The report's sections on probes and erasure."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from search_spaces.spec.metrics import ACCURACY, PROBE_KINDS, erasure_metric, on_test, probe_metric
from search_spaces.spec.slices import RANDOM_DIRECTION, feature_names
from study.analysis.results import Results
from study.report import style
from study.report.section import Section
from study.report.table import Table, basis

_MOST_ARMS = 4


def sections(results: Results) -> list[Section]:
    """A section for each of the first few arms that have probes."""
    arms = [arm for arm in results.space.arms if arm in results.space.eval.probes and results.standings[arm].scored]
    probed = {arm: _features_and_layers(results, arm) for arm in arms}
    shown = [(arm, features, layer_count) for arm, (features, layer_count) in probed.items() if layer_count][
        :_MOST_ARMS
    ]
    return [
        _section(results, number, arm, features, layer_count - 1)
        for number, (arm, features, layer_count) in enumerate(shown)
    ]


def _features_and_layers(results: Results, arm: str) -> tuple[list[str], int]:
    """The names of the arm's probed features, and the number of probed layers, counting the embeddings as one."""
    features = feature_names(results.test_slices(arm)[0].task)
    layers = 0
    while features and arm in results.summaries.get(probe_metric(features[0], layers, PROBE_KINDS[0]), {}):
        layers += 1
    return features, layers


def _section(results: Results, number: int, arm: str, features: list[str], last_layer: int) -> Section:
    note = (
        "A probe reads the mean of an encoder's layer over positions. It is fitted on training examples and scored on "
        "test examples, and shows something only where it is above the same probe on the untrained encoder. Erasure "
        "removes the linear probe's direction, or a random one, from the encoder's output."
    )
    name = f"probes_{number + 1}" if number else "probes"
    figure = _figure(results, arm, features, last_layer)
    table = _table(results, arm, features, last_layer)
    return Section(name, f"Probes: {arm}", [f"{note} {basis([results.runs(arm)])}"], figure, [table])


def _figure(results: Results, arm: str, features: list[str], layer: int) -> Figure:
    """The learning curves at this layer, with one plot for each kind of probe and one for erasure."""

    def curves(metric: str) -> list[list[tuple[int, float]]]:
        return [results.curve(trial, metric) for trial in results.standings[arm].scored]

    figure, plots = style.panels(3, 2.9, sharey=True)
    *probe_plots, erasure_plot = plots
    for axes, kind in zip(probe_plots, PROBE_KINDS, strict=True):
        for index, feature in enumerate(features):
            look = style.nth_look(index)
            style.band(axes, curves(probe_metric(feature, layer, kind)), **look)
            untrained = results.summaries[probe_metric(feature, layer, kind, untrained=True)][arm]
            axes.axhline(untrained.estimate.mean, color=look["color"], linestyle="--", linewidth=1)
        axes.set_title(f"{kind} probes of the last layer")

    erased = {
        f"{direction} direction erased": erasure_metric(direction) for direction in (features[0], RANDOM_DIRECTION)
    }
    for index, metric in enumerate(erased.values(), start=len(features)):
        style.band(erasure_plot, curves(metric), **style.nth_look(index))
    erasure_plot.set_title("output after erasure")

    for axes in plots:
        style.band(axes, curves(on_test(ACCURACY)), color="black", linewidth=1)
        axes.set(xlabel="step", ylim=(-0.03, 1.03))
        style.log_scale(axes, "x")
    figure.supylabel("test accuracy", fontsize="medium")

    keys = [Line2D([], [], label=name, **style.nth_look(index)) for index, name in enumerate([*features, *erased])]
    keys.append(Line2D([], [], color="black", label="output"))
    keys.append(Line2D([], [], color=style.GREY, linestyle="--", label="untrained encoder"))
    style.legend(figure, results, [], *keys, style.SEEDS_BAND)
    return figure


def _table(results: Results, arm: str, features: list[str], last_layer: int) -> Table:
    """Each probe's final accuracy at each layer, beside the same probe's accuracy on the untrained encoder."""
    layers = range(last_layer + 1)
    rows = []
    for feature in features:
        for kind in PROBE_KINDS:
            by_layer = [results.summaries[probe_metric(feature, layer, kind)][arm] for layer in layers]
            cells = [f"{summary.estimate.mean:.2f} ({summary.shortcut:.2f})" for summary in by_layer]
            rows.append([f"{feature}, {kind}", *cells])
    header = ["probe", "embeddings", *(f"layer {layer}" for layer in layers[1:])]
    return Table(
        header,
        rows,
        f"Probes of {arm} by layer at the end of training, with the untrained encoder in brackets",
        runs=[results.runs(arm)],
    )
