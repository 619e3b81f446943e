"""Path-star graphs in the report: the Clever Hans pattern, sampling, and one graph with the models' paths."""

import itertools
import math
import re
from contextlib import suppress

from matplotlib.axes import Axes

from models.backend import Backend
from search_spaces.errors import BadInput
from search_spaces.spec.slices import Slice
from study.analysis import style
from study.analysis.answer import listed
from study.analysis.results import Results
from study.analysis.section import Section, Table
from study.record.entries import Trial
from study.training.checkpoint import Checkpoint
from study.training.decoding import answer
from study.training.eval_batches import eval_batches
from tasks.path_star import NONE

_MEASURES = {
    "whole path": "test/accuracy",
    "first step": "test/first_step/accuracy",
    "later steps": "test/later_steps/accuracy",
}
_MOST_GRAPHS, _MOST_EDGES, _CANDIDATES = 6, 60, 32

Graph = tuple[list[list[int]], list[int], list[int]]
"""The edges, the right path and the model's."""


def is_clever_hans(first_step: float, later_steps: float, degree: int) -> bool:
    return later_steps >= 0.9 and abs(first_step - 1 / degree) <= 0.1 * (1 - 1 / degree)


def by_position(results: Results) -> Section | None:
    if not (arms := dict(list(results.winners("path_star").items())[: style.MOST_ARMS])):
        return None
    figure, [axes] = style.panels(1, 3.0 + 0.08 * len(arms))
    shortcuts: dict[int, float] = {}
    cells, caught = [], []
    for index, (arm, trial) in enumerate(arms.items()):
        task = trial.config["task"]
        named = {place: results.summaries.get(f"test/position_{place}/accuracy", {}) for place in range(task["length"])}
        rows = {place: by_arm[arm] for place, by_arm in named.items() if arm in by_arm}
        style.dodged(axes, rows, index, len(arms), style.look(results, arm))
        shortcuts |= {place: row.shortcut or 0 for place, row in rows.items()}
        whole, first, later = (results.summaries[metric][arm] for metric in _MEASURES.values())
        caught += [arm] * is_clever_hans(first.estimate.mean, later.estimate.mean, task["degree"])
        cells.append([arm, str(whole), str(first), str(later), "⚠ Clever Hans" * (arm in caught)])
    axes.plot(list(shortcuts), list(shortcuts.values()), "--_", color=style.GREY)
    axes.set_xticks(list(shortcuts), ["root", "first step", *map(str, range(2, len(shortcuts)))])
    axes.set(xlabel="position on the path", ylabel="test accuracy, given the true prefix", ylim=(-0.03, 1.03))
    style.legend(figure, results, list(arms), style.SHORTCUT)
    note = (
        "The whole path and the first step off the root are scored as the model writes freely. The later steps, and "
        "each position in the figure, are scored given the true nodes before it in the order of writing."
    )
    finding = (
        f"The Clever Hans pattern shows in {listed(caught)}: the model follows an edge from the node that it is given, "
        "and picks the first step at chance."
    )
    table = Table(["arm", *_MEASURES, "pattern"], cells)
    return Section("positions", "Accuracy by position", [note], figure, [table], findings=[finding] * bool(caught))


def by_temperature(results: Results) -> Section | None:
    cells = []
    for arm, (metric, rows) in itertools.product(results.winners("path_star"), results.summaries.items()):
        if arm in rows and (match := re.fullmatch(r"(test/temperature_([^/]+))\.within_(\d+)/accuracy", metric)):
            one, repeats = (
                results.summaries.get(f"{match[1]}/{m}", {}).get(arm, "-") for m in ("accuracy", "repeat_rate")
            )
            cells.append(
                [arm, match[2], str(one), f"{rows[arm]} in {match[3]}", f"{rows[arm].shortcut:.3f}", str(repeats)]
            )
    header = ["arm", "temperature", "one sample", "any sample", "guessing arms", "wrong path repeated"]
    note = (
        "Picking an arm at random also finds the path within a few samples, so a score shows more than luck only above "
        "that. The last column is the share of an example's wrong paths, after the first, that it had written before."
    )
    return (
        Section("temperatures", "Sampling at a temperature", [note], tables=[Table(header, cells)]) if cells else None
    )


def _graphs(results: Results, trial: Trial) -> list[Graph]:
    model, config = Checkpoint.from_bytes(results.folder.checkpoint(results.study, trial)).load_model(
        results.snapshot.files
    )
    exam = results.space.eval
    *_, sheet = eval_batches(Slice("", config.task.changed(exam.task), _CANDIDATES), config.layout, exam.seed, "test")
    [(answers, _)] = answer(Backend(model), config.layout, sheet.batch, (config.model.loop.scored(sheet.levels.start),))
    right, written = (config.task.decode(sheet.problems, tokens) for tokens in (sheet.batch.targets, answers.tokens))
    return list(zip(sheet.problems.edges.tolist(), right, written, strict=True))


def _draw(axes: Axes, graph: Graph, color: str) -> None:
    edges, right, written = [edge for edge in graph[0] if edge[0] != NONE], graph[1], graph[2]
    following = {edge[0]: edge[1] for edge in edges}
    firsts = sorted(end for source, end in edges if source == right[0])
    places = {right[0]: (0.0, 0.0)}
    for arm, node in enumerate(firsts):
        angle = 2 * math.pi * arm / len(firsts)
        for distance in range(1, len(right)):
            places[node], node = (distance * math.cos(angle), distance * math.sin(angle)), following.get(node, node)
    for edge in edges:
        axes.plot(*zip(*(places[node] for node in edge), strict=True), color="#bbbbbb", zorder=1)
    for start, end in (pair for pair in itertools.pairwise(written) if set(pair) <= places.keys()):
        arrow = {"arrowstyle": "-|>", "color": color, "shrinkA": 9, "shrinkB": 9, "connectionstyle": "arc3,rad=-0.4"}
        axes.annotate("", places[end], places[start], arrowprops=arrow)
    for node, place in places.items():
        fill = {right[0]: "#dddddd", right[-1]: "#F0E442"}.get(node, "white")
        axes.text(
            *place,
            str(node),
            ha="center",
            va="center",
            fontsize=8,
            bbox={"boxstyle": "circle", "fc": fill, "ec": style.GREY},
        )
    axes.set(xlim=(-len(right) + 0.5, len(right) - 0.5), ylim=(-len(right) + 0.5, len(right) - 0.5))
    axes.axis("off")


def example(results: Results) -> Section | None:
    small = results.winners("path_star")
    found: dict[str, list[Graph]] = {}
    ranked = [row.arm for row in results.headline if row.arm in small]
    for arm in dict.fromkeys([*ranked[: _MOST_GRAPHS - 1], *ranked[-1:]]):
        task = small[arm].config["task"]
        with suppress(BadInput, OSError):  # its checkpoint is not kept
            found |= {arm: _graphs(results, small[arm])} if task["degree"] * task["length"] <= _MOST_EDGES else {}
    if not found:
        return None
    number = next((n for n, (_, right, written) in enumerate([*found.values()][-1]) if right != written), 0)
    flat = all(small[arm].config["task"]["degree"] == 2 for arm in found)
    figure, plots = style.panels(len(found), 1.3 if flat else 3.0)
    for axes, (arm, graphs) in zip(plots, found.items(), strict=True):
        graph = graphs[number % len(graphs)]
        _draw(axes, graph, style.look(results, arm)["color"])
        axes.set_title(
            f"{style.label(arm)}\n{' '.join(map(str, graph[2]))} ({'right' if graph[1] == graph[2] else 'wrong'})"
        )
    note = (
        "The first test graph that the last of these arms gets wrong, if there is one among the first few, with the "
        "path that each arm's first seed writes. The root is grey and the goal yellow."
    )
    return Section("graph", "One graph", [note], figure)
