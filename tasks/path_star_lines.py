"""The published line format of path-star graphs: `4,9|7,2|7,4|2,5/7,9=7,4,9`."""

import re
from collections.abc import Sequence

_FORM = "a line is edges/root,goal=path, as in 4,9|7,2|7,4|2,5/7,9=7,4,9"
_LABEL = re.compile(r"\s*[0-9]{1,18}\s*")


def path_to(edges: Sequence[Sequence[int]], root: int, goal: int) -> list[int]:
    """The exact solver: it walks back from the goal, which leaves no choice."""
    parents = {end: source for source, end in edges}
    path = [goal]
    while path[-1] != root:
        if path[-1] not in parents or len(path) > len(edges):
            raise ValueError(f"no path leads from the root {root} to {goal}")
        path.append(parents[path[-1]])
    return path[::-1]


def _labels(text: str, what: str, count: int | None = None) -> list[int]:
    words = text.split(",")
    wrong_count = count is not None and len(words) != count
    if wrong_count or not all(map(_LABEL.fullmatch, words)):
        raise ValueError(f"{what} is {text.strip()[:40]!r}, and should be {count or 'some'} whole numbers; {_FORM}")
    return [int(word) for word in words]


def parse_line(line: str, answered: bool = True) -> tuple[list[tuple[int, int]], int, int, list[int]]:
    """The edges, the root, the goal and the path. Raises ValueError for all but a path-star and its right path."""
    line = line.strip()
    if len(line) > 1 and line[0] == line[-1] == '"':  # as a spreadsheet saves a cell with commas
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
    following = {source: end for source, end in edges if source != root}
    nodes = [end for source, end in edges if source == root]
    arms = len(nodes)
    for _ in range(steps - 1):
        nodes += [following.get(node, root) for node in nodes[-arms:]]
    # An arm that ends early adds the root, and arms that meet add a node twice.
    distinct = set(nodes) - {root}
    if not steps or not len(edges) == len(nodes) == len(distinct):
        raise ValueError("the edges are not arms of one length that leave the root, with the goal at the end of one")
