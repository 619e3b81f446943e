"""LEGO in the report: accuracy along the chain and by operation, layers against heads, and attention."""

import re
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from matplotlib.patches import Patch

from search_spaces.errors import BadInput
from study.analysis import style
from study.analysis.by_task.lego_attention import TARGETS, Attention, analyze
from study.analysis.results import Results
from study.analysis.section import Section, Table
from study.analysis.stages import continual
from study.record.entries import Trial

_SUPERVISED = Patch(color="#e3eef7", label="supervised")
_PARAMETERS_TO_LOAD = 2e7  # bounds how many seeds the attention analysis reads


def _shape(results: Results, trial: Trial) -> tuple[str, int]:
    """Whether the model is tied, and how many times it applies a block."""
    config = results.config(trial)
    unrolls = config.model.most_unrolls(config.layout)
    layers = trial.settings.get("model.stem", 0) + trial.settings.get("model.depth", 1) * unrolls
    return "tied" if unrolls > 1 else "untied", layers


def by_variable(results: Results) -> Section | None:
    arms = dict(list(results.winners("lego").items())[: style.MOST_ARMS])
    if not arms:
        return None
    figure, [axes] = style.panels(1, 3.2 + 0.08 * len(arms))
    shortcuts: dict[int, float] = defaultdict(float)
    for index, (arm, trial) in enumerate(arms.items()):
        places = range(1, results.space.eval.task.get("variables", trial.settings["task.variables"]) + 1)
        rows = [results.summaries[f"test/a{place}/accuracy"][arm] for place in places]
        style.dodged(axes, dict(zip(places, rows, strict=True)), index, len(arms), style.look(results, arm))
        shortcuts |= {place: max(shortcuts[place], row.shortcut or 0) for place, row in zip(places, rows, strict=True)}
    axes.plot(list(shortcuts), list(shortcuts.values()), "--_", color=style.GREY)
    supervised = min(trial.settings["task.supervised"] for trial in arms.values())
    axes.axvspan(0.5, supervised + 0.5, color=_SUPERVISED.get_facecolor(), zorder=0)
    axes.set_xticks(list(shortcuts), [f"a{place}" for place in shortcuts])
    axes.set(xlabel="variable", ylabel="test accuracy", xlim=(0.5, len(shortcuts) + 0.5), ylim=(-0.03, 1.03))
    style.legend(figure, results, list(arms), style.SHORTCUT, _SUPERVISED)
    note = (
        "At the end of training, on chains from all experiences, so a model that has forgotten some scores low. "
        "The parity of all the operations gives a flip-flop's last variable without following the chain."
    )
    return Section("variables", "Accuracy along the chain", [note], figure)


def by_operation(results: Results) -> Section | None:
    metrics = [
        name for name in sorted(results.summaries) if re.fullmatch(r"test/(identity|reflection_\d)/accuracy", name)
    ]
    if not metrics:
        return None
    rows = [
        [arm, *(str(results.summaries[name].get(arm) or "-") for name in metrics)] for arm in results.winners("lego")
    ]
    note = (
        "Accuracy on the supervised variables at the end of training, by the operation in their clause. A clause "
        "counts only if the model had the variable before it right. So an experience that is forgotten outright "
        "has no clause that counts, and its reflection is scored only in the seeds that learned it last."
    )
    header = ["arm", *(name.split("/")[1].replace("_", " ") for name in metrics)]
    return Section("operations", "Failures by operation", [note], tables=[Table(header, rows)])


def layers_by_heads(results: Results) -> Section | None:
    grids: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)  # the arm in each cell, for each kind of model
    for arm, trial in results.winners("lego").items():
        kind, layers = _shape(results, trial)
        if arm in results.summaries.get("test/task_accuracy", {}):
            grids[kind].setdefault((layers, trial.settings.get("model.heads", 0)), arm)
    grids = {kind: cells for kind, cells in grids.items() if len(cells) > 1}
    if not grids:
        return None
    names = continual(results)
    figure, plots = style.panels(len(names) * len(grids), 2.3, columns=len(names))
    for axes, (kind, name) in zip(plots, [(kind, name) for kind in grids for name in names], strict=True):
        rows = results.summaries.get(f"test/{name}", {})
        cells = {cell: rows[arm].estimate.mean for cell, arm in grids[kind].items() if arm in rows}
        depths, heads = (sorted(set(values)) for values in zip(*grids[kind], strict=True))
        grid = np.array([[cells.get((count, each), np.nan) for each in heads] for count in depths])
        limits = {"forward_transfer": (-0.5, 0.5), "performance_maintenance": (-1, 0)}.get(name, (0, 1))
        style.heat_map(axes, grid, depths, heads, limits, numbers=True)
        axes.set(title=f"{kind}\n{name.replace('_', ' ')}", xlabel="heads", ylabel="layers")
    note = (
        "Means over seeds; brighter is better. A tied model's layers are the unrolls of its block. "
        "Of several arms with one shape, the first is shown."
    )
    return Section("shapes", "Layers against heads", [note], figure)


def _attention(results: Results) -> dict[str, list[Attention]]:
    """For the tied and the untied arm with the most layers and heads, by seed."""
    picked: dict[str, tuple[tuple[int, int], str]] = {}
    for arm, trial in results.winners("lego").items():
        kind, layers = _shape(results, trial)
        if (size := (layers, trial.settings.get("model.heads", 0))) > picked.get(kind, ((0, 0), ""))[0]:
            picked[kind] = size, arm
    found = {}
    for _, arm in picked.values():
        trials = results.standings[arm].scored
        with suppress(BadInput, OSError):
            seeds = [analyze(results, trial) for trial in trials[: 1 + int(_PARAMETERS_TO_LOAD / trials[0].parameters)]]
            found[arm] = [seed for seed in seeds if seed]
    return {arm: seeds for arm, seeds in found.items() if seeds}


def attention(results: Results) -> list[Section]:
    if not results.winners("lego"):
        return []
    if not (found := _attention(results)):
        needs = "This needs our transformer, three variables or more, and the checkpoints at the ends of the stages."
        return [Section("attention", "Attention", [needs])]
    layers = min(12, max(len(seeds[0].example) for seeds in found.values()))
    pictures, plots = style.panels(layers * len(found), 0.45 + style.WIDTH / max(5, layers), columns=layers)
    for row, (arm, seeds) in enumerate(found.items()):
        names = [f"{place + 1}" for place in range(seeds[0].example.shape[1])]
        for layer, axes in enumerate(plots[row * layers : (row + 1) * layers]):
            axes.set_visible(layer < len(seeds[0].example))
            if axes.get_visible():
                style.heat_map(axes, seeds[0].example[layer].numpy(), names, names, (0, 1))
                axes.set(title=f"layer {layer + 1}", ylabel=style.label(arm) * (layer == 0), aspect="equal")
    example = (
        "One test chain at the end of the first stage, as the mean over heads, from 0 (dark) to 1 (bright). Clauses "
        "are in the chain's order, and a row attends to the columns. Following the chain shows under the diagonal."
    )

    figure, plots = style.panels(len(TARGETS) * len(found), 2.4, columns=len(TARGETS))
    tables = []
    for row, (arm, seeds) in enumerate(found.items()):
        for axes, target, grid in zip(plots[row * len(TARGETS) :], TARGETS, seeds[0].weights, strict=False):
            depths, heads = (range(1, size + 1) for size in grid.shape)
            style.heat_map(axes, grid.numpy(), depths, heads, (0, 1), grid.numel() <= 36)
            axes.set(title=f"{style.label(arm)}: {target}", xlabel="head", ylabel="layer")
        columns = [*torch.stack([seed.weights for seed in seeds]).amax(-1).mean(0)]
        changes = [seed.similarity for seed in seeds if seed.similarity is not None]
        columns += [torch.stack(changes).mean(0)] if changes else []
        cells = [
            [str(layer + 1), *(f"{value:.2f}" for value in values)]
            for layer, values in enumerate(zip(*columns, strict=True))
        ]
        header = ["layer", *TARGETS, "similarity after the next experience"][: 1 + len(columns)]
        tables.append(Table(header, cells, f"{arm}: the strongest head's weight, as the mean of {len(seeds)} seeds"))
    weights = (
        "The mean attention weight on three targets, at the end of the first stage. The figure is of one seed, as "
        "heads do not line up between seeds. Similarity is the cosine between the maps before and after the second "
        "stage, on the same chains."
    )
    return [
        Section("attention_example", "Attention on one chain", [example], pictures),
        Section("attention", "Attention by layer and head", [weights], figure, tables),
    ]
