"""The published line format of path-star graphs: `4,9|7,2|7,4|2,5/7,9=7,4,9`."""

import itertools
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tasks.reading.rows import numbers_in

_FORM = "a line is edges/root,goal=path, as in 4,9|7,2|7,4|2,5/7,9=7,4,9"
_SEPARATORS_AS_SPACES = bytes.maketrans(b",|/=", b"    ")
_LABEL = re.compile(r"\s*[0-9]{1,18}\s*")


def path_to(edges: Sequence[Sequence[int]], root: int, goal: int) -> list[int]:
    """Finds the path from the root to the goal by walking back from the goal, which leaves no choice."""
    parents = {end: source for source, end in edges}
    path = [goal]
    while path[-1] != root:
        if path[-1] not in parents or len(path) > len(edges):
            raise ValueError(f"no path leads from the root {root} to {goal}")
        path.append(parents[path[-1]])
    return path[::-1]


def _labels(text: str, what: str, count: int | None = None) -> list[int]:
    """Parses labels with commas between them. `what` names them in the error, and `count` is how many must be there."""
    words = text.split(",")
    wrong_count = count is not None and len(words) != count
    if wrong_count or not all(map(_LABEL.fullmatch, words)):
        raise ValueError(f"{what} is {text.strip()[:40]!r}, and should be {count or 'some'} whole numbers; {_FORM}")
    return [int(word) for word in words]


def parse_line(line: str, answered: bool = True) -> tuple[list[tuple[int, int]], int, int, list[int]]:
    """Returns a line's edges, root, goal and path. Unless `answered`, the line may leave its path out.

    Raises ValueError if the graph is no path-star, or the path is wrong.
    """
    line = line.strip()
    if len(line) > 1 and line.startswith('"') and line.endswith('"'):  # as a spreadsheet saves a cell with commas
        line = line[1:-1]
    graph, slash, rest = line.partition("/")
    question, equals, answer = rest.partition("=")
    if not slash or (answered and not equals):
        raise ValueError(f"it has no {'=' if slash else '/'}; {_FORM}")
    edges = []
    for edge in graph.split("|"):
        source, end = _labels(edge, "an edge", 2)
        edges.append((source, end))
    root, goal = _labels(question, "root,goal", 2)
    path = path_to(edges, root, goal)
    _check_star(edges, root, len(path) - 1)
    if (answered or answer.strip()) and _labels(answer, "the path") != path:
        raise ValueError(f"the path {answer.strip()[:80]} is wrong: the edges give {','.join(map(str, path))}")
    return edges, root, goal, path


def _check_star(edges: list[tuple[int, int]], root: int, steps: int) -> None:
    """Raises ValueError unless the edges form disjoint arms of `steps` edges each, which all leave the root."""
    following = {source: end for source, end in edges if source != root}
    nodes = [end for source, end in edges if source == root]
    arms = len(nodes)
    for _ in range(steps - 1):
        nodes += [following.get(node, root) for node in nodes[-arms:]]
    # An arm that ends early adds the root, and arms that meet add a node twice.
    distinct = set(nodes) - {root}
    if not steps or len(nodes) != len(edges) or len(distinct) != len(nodes):
        raise ValueError("the edges are not arms of one length that leave the root, with the goal at the end of one")


def parse_clean_lines(
    lines: Sequence[str], degree: int, lengths: range, answered: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Parses the lines that have only digits between their separators, and are path-stars with the correct path.

    Unless `answered`, a line may leave its path out. `lengths` are the lengths that an arm may have, in edges.
    It yields groups of lines: their indices [examples], their edges [examples, edges, 2] and paths [examples, nodes].
    """
    separators = "\n".join(lines).encode(errors="replace").translate(None, b"0123456789").split(b"\n")
    if len(separators) != len(lines):  # a text that a user gives to `predict` can hold a line feed
        return
    for steps, has_a_path in itertools.product(lengths, [True] if answered else [True, False]):
        count = degree * steps
        expected = b"|".join([b","] * count) + b"/," + (b"=" + b"," * steps if has_a_path else b"")
        rows = [row for row, own in enumerate(separators) if own == expected]
        text = "\n".join([*(lines[row] for row in rows), ""])
        labels = numbers_in(text.encode().translate(_SEPARATORS_AS_SPACES))
        if not rows or (labels.counts != len(expected) + 1).any():
            continue
        edges, question, path = labels.values.view(len(rows), -1).tensor_split([2 * count, 2 * count + 2], dim=1)
        edges = edges.unflatten(1, (count, 2))
        if not has_a_path:
            path = _walked_back(edges, question[:, 1], steps)
        is_correct = (path[:, [0, -1]] == question).all(1) & _are_stars_with(edges, path, degree)
        yield torch.tensor(rows)[is_correct], edges[is_correct], path[is_correct]


def _walked_back(edges: Tensor, goal: Tensor, steps: int) -> Tensor:
    """The path of this many edges that ends at each goal, [examples, steps + 1]. It is arbitrary if there is none."""
    sources, ends = edges.unbind(2)  # [examples, edges]
    nodes = [goal[:, None]]
    for _ in range(steps):
        nodes.append(sources.gather(1, (ends == nodes[-1]).int().argmax(dim=1, keepdim=True)))
    return torch.cat(nodes[::-1], dim=1)


def _are_stars_with(edges: Tensor, path: Tensor, degree: int) -> Tensor:
    """Whether the edges form `degree` arms from the path's first node, one of which is the path, [examples]."""
    root = path[:, :1]
    nodes, order = torch.cat([root, edges[..., 1]], dim=1).sort(dim=1)  # [examples, edges + 1]
    parents = torch.cat([root, edges[..., 0]], dim=1).gather(1, order)  # the root is its own parent

    def places_of(wanted: Tensor) -> Tensor:
        return torch.searchsorted(nodes, wanted.contiguous()).clamp(max=nodes.shape[1] - 1)

    above = places_of(parents)  # [examples, edges + 1]: the index in `nodes` of each node's parent
    children = torch.zeros_like(above).scatter_add(1, above, torch.ones_like(above))  # [examples, edges + 1]
    has_a_parent = nodes.gather(1, above) == parents
    branches_only_at_the_root = torch.where(nodes == root, children == degree + 1, children <= 1)
    reached = above
    for _ in range(path.shape[1] - 2):
        reached = above.gather(1, reached)
    reaches_the_root = nodes.gather(1, reached) == root
    has_distinct_nodes = nodes.diff().all(1)
    is_a_star = (has_a_parent & branches_only_at_the_root & reaches_the_root).all(1) & has_distinct_nodes

    on_the_path = places_of(path[:, 1:])
    follows = (nodes.gather(1, on_the_path) == path[:, 1:]) & (parents.gather(1, on_the_path) == path[:, :-1])
    return is_a_star & (follows & (path[:, 1:] != root)).all(1)
