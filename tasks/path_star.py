"""Path-star graphs: write the path from the root to a goal at the end of one arm.

    edges                     root, goal    path
    4,9|7,2|7,4|2,5     /     7,9      =    7,4,9

Every step but the first follows from the node before it. After Bachmann and Nagarajan, arXiv 2403.06963; the
masked target, future tokens and mixed lengths are after Frydenlund, arXiv 2503.10542.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout, first_field, rows_of
from tasks.draws import Draws
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records, rows_by_key
from tasks.path_star_lines import parse_clean_lines, parse_line, path_to
from tasks.reading.rows import Rows

NONE = -1
"""Stands for the node of an edge or a step that a shorter graph lacks."""


class Stars(NamedTuple):
    edges: Tensor  # [examples, edges, 2], pointing away from the root
    root: Tensor  # [examples]
    goal: Tensor  # [examples]
    path: Tensor  # [examples, length]


class PathStar(Task):
    kind: Literal["path_star"] = "path_star"
    degree: int = Field(2, ge=2, le=256, description="How many arms the graph has.")
    length: int = Field(4, ge=3, le=256, description="How many nodes an arm has, with the root.")
    min_length: int | None = Field(None, ge=3, description="Mix graphs of every length from this one up.")
    labels: int = Field(50, ge=5, le=65_536, description="How many labels there are for nodes, from 0 up.")
    encoding: Literal["published", "compact"] = Field("published", description="Three tokens an edge, or one.")
    teacherless: bool = Field(False, description="The model gets blanks in place of the path so far.")
    reverse: bool = Field(False, description="The path is written from the goal to the root.")
    mask: float = Field(0, ge=0, lt=1, description="The share of the path so far that is blanked in training.")
    future_tokens: int = Field(1, ge=1, le=256, description="How many nodes each position is trained to predict.")
    hard_weight: float = Field(1, gt=0, le=1e6, description="The loss weight of the first step off the root.")

    presentation = frozenset({"encoding", "teacherless", "reverse", "mask", "future_tokens", "hard_weight"})

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.edges >= self.labels:
            raise ValueError(f"G({self.degree},{self.length}) needs {self.edges + 1} labels, and has {self.labels}")
        if max(self.min_length or 0, self.future_tokens) > self.length:
            raise ValueError(f"min_length and future_tokens must be at most the length, {self.length}")
        return self

    @property
    def edges(self) -> int:
        """How many edges the largest graph has."""
        return self.degree * (self.length - 1)

    def levels(self) -> range:
        """A graph's difficulty is the number of edges in an arm."""
        return range((self.min_length or self.length) - 1, self.length)

    def level_name(self, level: int) -> str:
        return f"length_{level + 1}"

    def layout(self) -> Layout:
        compact = self.encoding == "compact"
        shared = ("labels", "encoding", "teacherless", "future_tokens")
        return Layout(
            vocabulary=5 * (self.labels + 1) if compact else self.labels + 4,
            length=(self.edges if compact else 3 * self.edges + 2) + self.length,
            classes=self.labels,
            answers=self.length,
            hardest=self.length - 1,
            causal=True,
            feeds_back=not self.teacherless,
            ahead=self.future_tokens,
            fixed=tuple((name, getattr(self, name)) for name in shared),
            sizing=(("degree", self.degree), ("length", self.length)),
        )

    def draw(self, draws: Draws, levels: range) -> Stars:
        nodes = draws.permutation(self.labels)[:, : self.edges + 1]
        root = nodes[:, :1]  # [examples, 1]
        arms = nodes[:, 1:].unflatten(1, (self.degree, -1))  # [examples, degree, length - 1]
        steps = levels.start + draws.integers(len(levels), 1)  # [examples, 1]: the edges of an arm
        absent = torch.arange(self.length - 1, device=draws.device) >= steps
        absent = absent[:, None].expand_as(arms)

        sources = torch.cat([root[:, None].expand(-1, self.degree, 1), arms[:, :, :-1]], dim=2)
        edges = torch.stack([sources, arms], dim=3)  # [examples, degree, length - 1, 2]
        edges = edges.masked_fill(absent[..., None], NONE).flatten(1, 2)  # [examples, edges, 2]
        # The edges are shuffled, and the absent ones come first.
        ranks = draws.permutation(self.edges) - self.edges * absent.flatten(1)
        order = ranks.argsort(dim=1)
        edges = edges.gather(1, order[:, :, None].expand_as(edges))

        goal_arm = arms[:, 0].masked_fill(absent[:, 0], NONE)
        path = torch.cat([root, goal_arm], dim=1)  # [examples, length]
        goal = path.gather(1, steps)
        return Stars(edges, root[:, 0], goal[:, 0], path)

    def turned(self, problems: Stars, nodes: Tensor) -> Tensor:
        """Reorders nodes [examples, length] from the path's order to the order of writing, or back."""
        if not self.reverse:
            return nodes
        places = torch.arange(self.length, device=nodes.device)
        count = (problems.path != NONE).sum(1, keepdim=True)  # [examples, 1]
        return nodes.gather(1, torch.where(places < count, count - 1 - places, places))

    def encode(self, problems: Stars, layout: Layout, levels: range) -> Batch:
        written = self.turned(problems, problems.path)  # [examples, length]
        edges = problems.edges.masked_fill(problems.edges == NONE, self._blank)  # [examples, edges, 2]
        question = torch.stack([problems.root, problems.goal], dim=1)[:, None]  # [examples, 1, 2]
        so_far = written[:, :-1]  # [examples, length - 1]
        if self.teacherless:
            so_far = torch.full_like(so_far, self._blank)
        else:
            so_far = so_far.masked_fill(so_far == NONE, self._blank)
        tokenize = self._compact_tokens if self.encoding == "compact" else self._published_tokens
        tokens = tokenize(edges, question, so_far)

        targets = written.masked_fill(written == NONE, IGNORE)
        trace = None if self.reverse else self._walk_back(targets, levels[-1])
        edges_of_an_arm = (problems.path != NONE).sum(1) - 1
        return Batch(tokens, targets, trace, weights=self._loss_weights(problems), difficulty=edges_of_an_arm)

    @property
    def _blank(self) -> int:
        """The token in place of a node that is absent or hidden."""
        return self.labels

    def _compact_tokens(self, edges: Tensor, question: Tensor, so_far: Tensor) -> Tensor:
        """The compact encoding, [examples, positions, 2].

        A position's two embeddings are summed, so each role has its own tokens.
        """
        roles = (self.labels + 1) * torch.arange(1, 5, device=edges.device)  # source, end, root and goal
        answer = torch.stack([so_far, torch.full_like(so_far, self._blank)], dim=2)
        return torch.cat([edges + roles[:2], question + roles[2:], answer], dim=1)

    def _published_tokens(self, edges: Tensor, question: Tensor, so_far: Tensor) -> Tensor:
        """The published encoding, [examples, positions].

        An edge ends with "|", the last edge with "/", and the question with "=".
        """
        pairs = torch.cat([edges, question], dim=1)  # [examples, edges + 1, 2]
        kinds = (torch.arange(self.edges + 1, device=edges.device) - self.edges + 2).clamp(min=0)  # 0, ..., 0, 1, 2
        separators = (self._blank + 1 + kinds).expand(len(edges), -1)  # [examples, edges + 1]
        triples = torch.cat([pairs, separators[..., None]], dim=2)
        return torch.cat([triples.flatten(1), so_far], dim=1)

    def _loss_weights(self, problems: Stars) -> Tensor | None:
        """Each target's weight, [examples, length], in the order of writing. None if all are 1."""
        if self.hard_weight == 1:
            return None
        return 1 + (self.hard_weight - 1) * self._first_step(problems)

    def _first_step(self, problems: Stars) -> Tensor:
        """A mask of the position at which the first step off the root is written, [examples, length]."""
        from_the_root = torch.arange(self.length, device=problems.path.device) == 1
        return self.turned(problems, from_the_root.expand_as(problems.path))

    def loss_parts(self, problems: Stars) -> dict[str, Tensor]:
        return {"first_step": self._first_step(problems)}

    def _walk_back(self, path: Tensor, steps: int) -> Tensor:
        """The trace for dense supervision, [examples, length, steps].

        Each step of work goes one edge back from the goal, until it reaches the position's own node.
        """
        places = torch.arange(self.length, device=path.device)[:, None]  # [length, 1]
        goal_place = (path != IGNORE).sum(1) - 1  # [examples]
        reached = goal_place[:, None, None] - torch.arange(1, steps + 1, device=path.device)  # [examples, 1, steps]
        target_places = torch.maximum(places, reached)  # [examples, length, steps]
        target_places = target_places.masked_fill(places == 0, 0)  # the root is given, so it takes no work
        return path[:, :, None].expand(-1, -1, steps).gather(1, target_places)

    def disturb(self, batch: Batch, draws: Draws) -> Batch:
        if not self.mask:
            return batch
        tokens = batch.tokens.clone()
        so_far = first_field(tokens)[:, 1 - self.length :]  # [examples, length - 1], a view of the tokens
        so_far.masked_fill_(draws.uniform(self.length - 1) < self.mask, self._blank)
        return replace(batch, tokens=tokens)

    def identity(self, problems: Stars, layout: Layout) -> Tensor:
        """Identifies a graph and its goal, whatever the order in which the edges are shown."""
        sources, ends = (problems.edges - NONE).unbind(2)
        edges = (sources * 2**20 + ends).sort(dim=1, descending=True).values
        return torch.cat([problems.goal[:, None], edges], dim=1)

    def solve(self, problem: Any) -> list[int]:
        path = path_to(problem.edges, problem.root, problem.goal)
        if self.reverse:
            path.reverse()
        return path + [IGNORE] * (self.length - len(path))

    def shortcuts(self, problems: Stars, levels: range, trained: Layout) -> dict[str, Answers]:
        """Clever Hans follows the first edge that leaves the previous node.

        Edges are shuffled, so it picks a random arm.
        """
        sources, ends = problems.edges.unbind(2)

        def follow(node: Tensor) -> Tensor:
            return ends.gather(1, (sources == node).int().argmax(dim=1, keepdim=True))

        free = [problems.root[:, None]]
        for _ in range(self.length - 1):
            free.append(follow(free[-1]))
        forced = [free[0], *map(follow, problems.path[:, :-1].split(1, dim=1))]
        answers = Answers(
            tokens=self.turned(problems, torch.cat(free, dim=1)),
            forced=self.turned(problems, torch.cat(forced, dim=1)),
        )
        return {"clever_hans": answers}

    def score(self, problems: Stars, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        free = self.turned(problems, answers.tokens)  # [examples, length], from the root
        forced = free if answers.forced is None else self.turned(problems, answers.forced)
        right = (forced == problems.path).float().where(problems.path != NONE, torch.nan)
        scores[accuracy_of("first_step")] = (free == problems.path)[:, 1].float()
        scores[accuracy_of("later_steps")] = right[:, 2:].nanmean(dim=1)
        for place in range(self.length):
            scores[accuracy_of(f"position_{place}")] = right[:, place]
        if len(self.levels()) > 1:
            scores[accuracy_of(self.level_name(levels.start))] = scores[ACCURACY]
        return scores

    def read_line(self, line: str, answered: bool = True) -> tuple[Any, int]:
        edges, root, goal, path = parse_line(line, answered)
        largest = max(map(max, edges))
        if largest >= self.labels:
            raise ValueError(f"it has the label {largest}, and the model is sized for labels below {self.labels}")
        steps = len(path) - 1
        degree = len(edges) // steps
        if degree != self.degree or steps not in self.levels():
            shortest = self.levels().start + 1
            lengths = str(shortest) if shortest == self.length else f"{shortest} to {self.length}"
            raise ValueError(
                f"it has degree {degree} and length {len(path)}, "
                f"and the model is sized for degree {self.degree} and length {lengths}"
            )
        edges = [(NONE, NONE)] * (self.edges - len(edges)) + edges
        path += [NONE] * (self.length - len(path))
        return Stars._make([edges, root, goal, path]), steps

    def read_rows(self, rows: Rows) -> tuple[Any, Tensor] | None:
        """Reads clean and correct lines all at once. Any others are read one by one, which says what is wrong."""
        return self._read_clean_lines(rows.lines(), answered=True) or super().read_rows(rows)

    def _read_clean_lines(self, lines: Sequence[str], answered: bool) -> tuple[Stars, Tensor] | None:
        """The problems of these lines and their difficulties, or None unless all lines are clean and correct."""
        edges = torch.full((len(lines), self.edges, 2), NONE)
        paths = torch.full((len(lines), self.length), NONE)
        for rows, own_edges, own_paths in parse_clean_lines(lines, self.degree, self.levels(), answered):
            edges[rows, -own_edges.shape[1] :] = own_edges
            paths[rows, : own_paths.shape[1]] = own_paths
        steps = (paths != NONE).sum(1) - 1  # [examples]: -1 for a line that was not read
        if steps.min() < 0 or edges.max() >= self.labels:
            return None
        return Stars(edges, paths[:, 0], paths.gather(1, steps[:, None])[:, 0], paths), steps

    def agrees_with(self, problems: Stars) -> bool:
        return True  # reading has checked them

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        lines: list[Any] = [record.get("line") for record in records]
        if not all(isinstance(line, str) for line in lines):
            raise ValueError("an example has a line, such as 4,9|7,2|7,4|2,5/7,9")
        if clean := self._read_clean_lines(lines, answered=False):
            stars, levels = clean[0], clean[1].tolist()
        else:
            problems, levels = map(list, zip(*(self.read_line(line, answered=False) for line in lines), strict=True))
            stars = Stars(*map(torch.tensor, zip(*problems, strict=True)))
        groups = []
        for rows in rows_by_key(levels):
            level = levels[rows[0]]
            groups.append(Parsed(rows, rows_of(stars, torch.tensor(rows)), range(level, level + 1)))
        return groups

    def about(self) -> str:
        return f"write the path to a goal, in a star of {self.degree} arms of {self.length} nodes"

    def decode(self, problems: Stars, tokens: Tensor) -> list[Any]:
        """Each path from the root to the goal, whichever way it was written."""
        rows = zip(self.turned(problems, tokens), problems.path, strict=True)
        return [nodes[path != NONE].tolist() for nodes, path in rows]

    def idle_settings(self) -> dict[str, str]:
        return {"mask": "a teacherless model sees none of the path"} if self.teacherless else {}
