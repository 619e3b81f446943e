"""LEGO in the report: accuracy along the chain and by operation, layers against heads, and attention."""

import itertools
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from search_spaces.spec.metrics import (
    ACCURACY,
    FORWARD_TRANSFER,
    PERFORMANCE_MAINTENANCE,
    TRANSFER_LOG_RATIO,
    on_test,
)
from study.analysis.by_task.lego import TARGETS, Attention, Shape, attention_by_seed, largest_arms, shape_grids
from study.analysis.results import Results
from study.report import style
from study.report.section import Section
from study.report.stages import continual
from study.report.table import Table, basis, summary_cell

_SUPERVISED = Patch(color=style.TRAINED_COLOR, label="supervised")
_MOST_LAYERS = 12
_MOST_NUMBERED_CELLS = 36
# These are changes in accuracy, so the color scale of an accuracy does not suit them.
_COLOR_LIMITS = {FORWARD_TRANSFER: (-0.5, 0.5), TRANSFER_LOG_RATIO: (-3, 3), PERFORMANCE_MAINTENANCE: (-1, 0)}


def by_variable(results: Results) -> Section | None:
    """The section with each arm's accuracy on each variable of the chain."""
    arms = dict(list(results.winners("lego").items())[: style.MOST_ARMS])
    if not arms:
        return None
    figure, [axes] = style.panels(1, 3.2 + 0.08 * len(arms))
    shortcuts: dict[int, float] = defaultdict(float)
    for index, (arm, trial) in enumerate(arms.items()):
        variables = results.space.eval.task.get("variables", trial.settings["task.variables"])
        rows = {
            position: results.summaries[on_test(ACCURACY, f"a{position}")][arm] for position in range(1, variables + 1)
        }
        style.dodged(axes, rows, index, len(arms), style.look(results, arm))
        for position, row in rows.items():
            shortcuts[position] = max(shortcuts[position], row.shortcut or 0)
    axes.plot(list(shortcuts), list(shortcuts.values()), "--_", color=style.GREY)
    supervised = min(trial.settings["task.supervised"] for trial in arms.values())
    axes.axvspan(0.5, supervised + 0.5, color=style.TRAINED_COLOR, zorder=0)
    axes.set_xticks(list(shortcuts), [f"a{position}" for position in shortcuts])
    axes.set(xlabel="variable", ylabel="test accuracy", xlim=(0.5, len(shortcuts) + 0.5), ylim=(-0.03, 1.03))
    style.legend(figure, results, list(arms), style.INTERVAL, style.SHORTCUT, _SUPERVISED)
    note = (
        "At the end of training, on chains from all experiences, so a model that has forgotten some scores low. "
        "The parity of all the operations gives a flip-flop's last variable without following the chain."
    )
    return Section(
        "variables", "Accuracy along the chain", [f"{note} {basis(map(results.runs, results.winners('lego')))}"], figure
    )


def by_operation(results: Results) -> Section | None:
    """The section with each arm's accuracy by the operation in a variable's clause."""
    winners = results.winners("lego")
    tasks: list[Any] = [results.test_slices(arm)[0].task for arm in winners]
    reflections = sorted({f"reflection_{experience}" for task in tasks for experience in task.pool})
    metrics = {on_test(ACCURACY, name): name.replace("_", " ") for name in ["identity", *reflections]}
    operations = {metric: words for metric, words in metrics.items() if metric in results.summaries}
    if not operations:
        return None
    rows = []
    for arm in winners:
        cells = [summary_cell(results, metric, arm) for metric in operations]
        rows.append([arm, *cells])
    note = (
        "Accuracy on the supervised variables at the end of training, by the operation in their clause. A clause "
        "counts only if the model had the variable before it right. So an experience that is forgotten outright "
        "has no clause that counts, and its reflection is scored only in the seeds that learned it last."
    )
    header = ["arm", *operations.values()]
    return Section(
        "operations", "Failures by operation", tables=[Table(header, rows, "Test accuracy [95%] by operation", note)]
    )


def _draw_shape_grid(axes: Axes, results: Results, arms: dict[Shape, str], measure: str) -> None:
    summaries = results.summaries.get(on_test(measure), {})
    layer_counts = sorted({shape.layers for shape in arms})
    head_counts = sorted({shape.heads for shape in arms})
    grid = np.full((len(layer_counts), len(head_counts)), np.nan)
    for shape, arm in arms.items():
        if arm in summaries:
            grid[layer_counts.index(shape.layers), head_counts.index(shape.heads)] = summaries[arm].estimate.mean
    style.heat_map(axes, grid, layer_counts, head_counts, _COLOR_LIMITS.get(measure, (0, 1)), numbers=True)


def layers_by_heads(results: Results) -> Section | None:
    """The section with a heat map of each continual metric by layers and heads, for tied and for untied models."""
    grids = shape_grids(results)
    if not grids:
        return None
    measures = continual(results)
    figure, plots = style.panels(len(measures) * len(grids), 2.3, columns=len(measures))
    for axes, (kind, measure) in zip(plots, itertools.product(grids, measures), strict=True):
        _draw_shape_grid(axes, results, grids[kind], measure)
        words = textwrap.fill(measure.replace("_", " "), width=14)
        axes.set(title=f"{kind}\n{words}", xlabel="heads", ylabel="layers")
    note = (
        "Each cell has its mean over seeds, and brighter is better. "
        "A tied model's layers are the unrolls of its block. Of several arms with one shape, the first is shown."
    )
    return Section(
        "shapes", "Layers against heads", [f"{note} {basis(map(results.runs, results.winners('lego')))}"], figure
    )


def attention(results: Results) -> list[Section]:
    """Two sections on the largest tied and untied arms: attention on one example, and by layer and head."""
    if not results.winners("lego"):
        return []
    by_arm = {}
    for arm in largest_arms(results):
        if seeds := attention_by_seed(results, arm):
            by_arm[arm] = seeds
    if not by_arm:  # The analysis needs the built-in transformer, three variables, and the stages' last checkpoints.
        return []

    first_seeds = {arm: seeds[0] for arm, seeds in by_arm.items()}
    example_note = (
        "One test chain at the end of the first stage, as the mean over heads. Clauses "
        "are in the chain's order, and a row attends to the columns. Following the chain shows under the diagonal."
    )
    weights_note = (
        "The mean attention weight on three targets, at the end of the first stage. The figure is of one seed, as "
        "heads do not line up between seeds. Similarity is the cosine between the maps before and after the second "
        "stage, on the same chains."
    )
    tables = [_weights_table(arm, seeds) for arm, seeds in by_arm.items()]
    return [
        Section("attention_example", "Attention on one chain", [example_note], _example_figure(first_seeds)),
        Section("attention", "Attention by layer and head", [weights_note], _weights_figure(first_seeds), tables),
    ]


def _example_figure(by_arm: dict[str, Attention]) -> Figure:
    """Heat maps of the attention between clauses, with a row for each arm and a column for each layer."""
    deepest = max(len(seed.example) for seed in by_arm.values())
    layers = min(_MOST_LAYERS, deepest)
    figure, plots = style.panels(layers * len(by_arm), 0.6 + style.PAGE_INCHES / max(5, layers), columns=layers)
    for axes, (arm, layer) in zip(plots, itertools.product(by_arm, range(layers)), strict=True):
        maps = by_arm[arm].example  # [layers, clauses, clauses]
        if layer >= len(maps):
            axes.set_visible(False)
            continue
        clauses = range(1, maps.shape[1] + 1)
        image = style.heat_map(axes, maps[layer].numpy(), clauses, clauses, (0, 1))
        axes.set(title=f"{style.label(arm)}\nlayer {layer + 1}", aspect="equal")
    figure.supxlabel("clause attended to", fontsize="medium")
    figure.supylabel("clause that attends", fontsize="medium")
    style.color_bar(figure, image, "attention weight")
    return figure


def _weights_figure(by_arm: dict[str, Attention]) -> Figure:
    """Heat maps of the attention weight by layer and head, with a row for each arm and a column for each target."""
    figure, plots = style.panels(len(TARGETS) * len(by_arm), 2.4, columns=len(TARGETS))
    for axes, (arm, target) in zip(plots, itertools.product(by_arm, TARGETS), strict=True):
        grid = by_arm[arm].weights[TARGETS.index(target)]  # [layers, heads]
        layers = range(1, grid.shape[0] + 1)
        heads = range(1, grid.shape[1] + 1)
        image = style.heat_map(axes, grid.numpy(), layers, heads, (0, 1), numbers=grid.numel() <= _MOST_NUMBERED_CELLS)
        axes.set(title=f"{style.label(arm)}\n{target}", xlabel="head", ylabel="layer")
    style.color_bar(figure, image, "attention weight")
    return figure


def _weights_table(arm: str, seeds: list[Attention]) -> Table:
    weights = torch.stack([seed.weights for seed in seeds])  # [seeds, targets, layers, heads]
    strongest = weights.amax(-1).mean(0)  # [targets, layers]
    columns = dict(zip(TARGETS, strongest, strict=True))
    similarities = [seed.similarity for seed in seeds if seed.similarity is not None]
    if similarities:
        columns["similarity after the next experience"] = torch.stack(similarities).mean(0)
    rows = []
    for layer in range(strongest.shape[1]):
        cells = [f"{column[layer]:.2f}" for column in columns.values()]
        rows.append([str(layer + 1), *cells])
    return Table(["layer", *columns], rows, f"{arm}: the strongest head's weight, as the mean of {len(seeds)} seeds")
