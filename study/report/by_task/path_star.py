"""Path-star graphs in the report: the Clever Hans pattern, sampling, and one graph with the models' paths."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from search_spaces.spec.metrics import ACCURACY, REPEAT_RATE, on_test
from search_spaces.spec.slices import within_samples
from study.analysis.by_task.path_star import FIRST_STEP, LATER_STEPS, Graph, shows_clever_hans, written_paths
from study.analysis.results import Results
from study.analysis.slices import main_measure
from study.record.entries import Trial
from study.report import style
from study.report.section import Section
from study.report.table import Table, basis, summary_cell
from tasks.errors import BadInput
from tasks.path_star import NONE

_WHOLE_PATH = on_test(ACCURACY)
_MOST_GRAPHS = 6
_MOST_EDGES = 60
_FILLS = {"root": "#dddddd", "goal": "#F0E442"}


def _position_figure(results: Results, winners: dict[str, Trial]) -> Figure:
    figure, [axes] = style.panels(1, 3.0 + 0.08 * len(winners))
    shortcuts: dict[int, float] = {}
    for index, (arm, trial) in enumerate(winners.items()):
        rows = {}
        for position in range(trial.config["task"]["length"]):
            by_arm = results.summaries.get(on_test(ACCURACY, f"position_{position}"), {})
            if arm in by_arm:
                rows[position] = by_arm[arm]
                shortcuts[position] = by_arm[arm].shortcut or 0
        style.dodged(axes, rows, index, len(winners), style.look(results, arm))
    axes.plot(list(shortcuts), list(shortcuts.values()), "--_", color=style.GREY)
    axes.set_xticks(list(shortcuts), ["root", "first step", *map(str, range(2, len(shortcuts)))])
    axes.set(xlabel="position on the path", ylabel="test accuracy,\ngiven the true prefix", ylim=(-0.03, 1.03))
    style.legend(figure, results, list(winners), style.INTERVAL, style.SHORTCUT)
    return figure


def by_position(results: Results) -> Section | None:
    """The section with each arm's accuracy at each position on the path, which shows the Clever Hans pattern."""
    winners = dict(list(results.winners("path_star").items())[: style.MOST_ARMS])
    if not winners or main_measure(results) != ACCURACY:
        return None
    clever_hans = [arm for arm, trial in winners.items() if shows_clever_hans(results, trial)]
    rows = []
    for arm in winners:
        cells = [summary_cell(results, metric, arm) for metric in (_WHOLE_PATH, FIRST_STEP, LATER_STEPS)]
        pattern = "⚠ Clever Hans" if arm in clever_hans else ""
        rows.append([arm, *cells, pattern])
    table = Table(
        ["arm", "whole path", "first step", "later steps", "pattern"], rows, "Test accuracy [95%] by part of the path"
    )
    note = (
        "The whole path and the first step off the root are scored as the model writes freely. The later steps, and "
        "each position in the figure, are scored given the true nodes before it in the order of writing."
    )
    figure = _position_figure(results, winners)
    return Section(
        "positions",
        "Accuracy by position",
        [f"{note} {basis(map(results.runs, winners))}"],
        figure,
        [replace(table, note=note)],
    )


def by_temperature(results: Results) -> Section | None:
    """The section with the accuracy of sampled paths, at each temperature that a test slice sets."""
    rows = []
    for arm in results.winners("path_star"):
        for part in results.test_slices(arm):
            within = results.summaries.get(part.metric("test", within_samples(part.samples)), {}).get(arm)
            if part.temperature is None or within is None:
                continue
            one_sample = summary_cell(results, part.metric("test", ACCURACY), arm)
            repeats = summary_cell(results, part.metric("test", REPEAT_RATE), arm)
            any_sample = f"{within} in {part.samples}"
            has_the_derived_name = part.name == f"temperature_{part.temperature:g}"
            temperature = f"{part.temperature:g}" if has_the_derived_name else f"{part.temperature:g} ({part.name})"
            rows.append([arm, temperature, one_sample, any_sample, f"{within.shortcut:.3f}", repeats])
    if not rows:
        return None
    header = ["arm", "temperature", "one sample", "any sample", "guessing arms", "wrong path repeated"]
    note = (
        "Picking an arm at random also finds the path within a few samples, so a score shows more than luck only above "
        "that. The last column is the share of an example's wrong paths, after the first, that it had written before."
    )
    return Section(
        "temperatures",
        "Sampling at a temperature",
        tables=[Table(header, rows, "Test accuracy [95%] of sampled paths", note)],
    )


def _star_layout(edges: list[list[int]], root: int, length: int) -> dict[int, tuple[float, float]]:
    """Each node's (x, y), with the root in the middle and the branches evenly spread around it."""
    following = {edge[0]: edge[1] for edge in edges}
    first_steps = sorted(end for start, end in edges if start == root)
    positions = {root: (0.0, 0.0)}
    for branch, node in enumerate(first_steps):
        angle = 2 * math.pi * branch / len(first_steps)
        for distance in range(1, length):
            positions[node] = (distance * math.cos(angle), distance * math.sin(angle))
            node = following.get(node, node)
    return positions


def _draw(axes: Axes, graph: Graph, color: str) -> None:
    """Draws the graph, with the model's path as arrows in this color."""
    edges = [edge for edge in graph.edges if edge[0] != NONE]
    root = graph.right_path[0]
    goal = graph.right_path[-1]
    positions = _star_layout(edges, root, len(graph.right_path))
    for start, end in edges:
        xs, ys = zip(positions[start], positions[end], strict=True)
        axes.plot(xs, ys, color="#bbbbbb", zorder=1)

    arrow = {"arrowstyle": "-|>", "color": color, "shrinkA": 9, "shrinkB": 9, "connectionstyle": "arc3,rad=-0.4"}
    for start, end in itertools.pairwise(graph.model_path):
        if start in positions and end in positions:  # The model may write a node that the graph lacks.
            axes.annotate("", positions[end], positions[start], arrowprops=arrow)

    fills = {root: _FILLS["root"], goal: _FILLS["goal"]}
    for node, (x, y) in positions.items():
        circle = {"boxstyle": "circle", "fc": fills.get(node, "white"), "ec": style.GREY}
        axes.text(x, y, str(node), ha="center", va="center", fontsize=style.small(), bbox=circle)
    radius = len(graph.right_path) - 0.5
    axes.set(xlim=(-radius, radius), ylim=(-radius, radius))
    axes.axis("off")


def _graphs_by_arm(results: Results, winners: dict[str, Trial]) -> dict[str, list[Graph]]:
    """The test graphs and written paths of the best few arms and the worst arm, if small enough to draw."""
    ranked = [row.arm for row in results.headline if row.arm in winners]
    found = {}
    for arm in dict.fromkeys([*ranked[: _MOST_GRAPHS - 1], *ranked[-1:]]):
        task = winners[arm].config["task"]
        if task["degree"] * task["length"] <= _MOST_EDGES:
            with suppress(BadInput, OSError):  # Its checkpoint may not have been kept.
                found[arm] = written_paths(results, winners[arm])
    return found


def example(results: Results) -> Section | None:
    """The section that draws one test graph for each of a few arms, with the path that the arm's winner writes."""
    winners = results.winners("path_star")
    by_arm = _graphs_by_arm(results, winners)
    if not by_arm:
        return None
    *_, last_arms_graphs = by_arm.values()
    first_unsolved = next((index for index, graph in enumerate(last_arms_graphs) if not graph.solved), 0)
    has_two_branches = all(winners[arm].config["task"]["degree"] == 2 for arm in by_arm)
    figure, plots = style.panels(len(by_arm), 1.3 if has_two_branches else 3.0, share_a_column=False)
    for axes, (arm, graphs) in zip(plots, by_arm.items(), strict=True):
        graph = graphs[first_unsolved % len(graphs)]
        _draw(axes, graph, style.look(results, arm)["color"])
        path = " ".join(map(str, graph.model_path))
        outcome = "right" if graph.solved else "wrong"
        axes.set_title(f"{style.label(arm)}\n{path} ({outcome})")
    keys = [Patch(facecolor=fill, edgecolor=style.GREY, label=name) for name, fill in _FILLS.items()]
    style.legend(figure, results, [], *keys, Line2D([], [], color="black", marker=">", label="the model's path"))
    note = (
        "The first test graph that the last of these arms gets wrong, if there is one among the first few, with the "
        "path that each arm's winner writes."
    )
    return Section("graph", "One graph", [note], figure)
