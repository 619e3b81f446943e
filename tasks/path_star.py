"""Path-star graphs: write the path from the root to a goal at the end of one arm.

    edges                     root, goal    path
    4,9|7,2|7,4|2,5     /     7,9      =    7,4,9

Every step but the first follows from the node before it. After Bachmann and Nagarajan, arXiv 2403.06963; the
masked target, future tokens and mixed lengths are after Frydenlund, arXiv 2503.10542.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws
from tasks.path_star_lines import parse_line, path_to

NONE = -1
"""The node of an edge or a step that a shorter graph lacks."""


class Stars(NamedTuple):
    edges: Tensor  # [examples, edges, 2], pointing away from the root
    root: Tensor  # [examples]
    goal: Tensor  # [examples]
    path: Tensor  # [examples, length]


class PathStar(Task):
    kind: Literal["path_star"] = "path_star"
    degree: int = Field(2, ge=2, le=256, description="The arms of the graph.")
    length: int = Field(4, ge=3, le=256, description="The nodes of an arm, with the root.")
    min_length: int | None = Field(None, ge=3, description="Mix graphs of every length from this one up.")
    labels: int = Field(50, ge=5, le=65_536, description="Nodes are labelled from 0 to one below this.")
    encoding: Literal["published", "compact"] = Field("published", description="Three tokens an edge, or one.")
    teacherless: bool = Field(False, description="The model gets blanks in place of the path so far.")
    reverse: bool = Field(False, description="The path is written from the goal to the root.")
    mask: float = Field(0, ge=0, lt=1, description="The share of the path so far that is blanked in training.")
    future_tokens: int = Field(1, ge=1, le=256, description="How many nodes each position is trained to predict.")
    hard_weight: float = Field(1, gt=0, le=1e6, description="The loss weight of the first step off the root.")

    presentation = frozenset({"encoding", "teacherless", "reverse", "mask", "future_tokens", "hard_weight"})

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.edges >= self.labels:
            raise ValueError(f"G({self.degree},{self.length}) needs {self.edges + 1} labels, and has {self.labels}")
        if max(self.min_length or 0, self.future_tokens) > self.length:
            raise ValueError(f"min_length and future_tokens must be at most the length, {self.length}")
        return self

    @property
    def edges(self) -> int:
        return self.degree * (self.length - 1)

    def levels(self) -> range:
        """The edges of an arm."""
        return range((self.min_length or self.length) - 1, self.length)

    def layout(self) -> Layout:
        compact = self.encoding == "compact"
        shared = ("degree", "length", "labels", "encoding", "teacherless", "future_tokens")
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
        )

    def draw(self, draws: Draws, levels: range) -> Stars:
        nodes = draws.permutation(self.labels)[:, : self.edges + 1]
        root, arms = nodes[:, :1], nodes[:, 1:].unflatten(1, (self.degree, -1))  # the goal's arm is the first
        steps = levels.start + draws.integers(len(levels), 1)
        absent = (torch.arange(self.length - 1, device=draws.device) >= steps)[:, None].expand_as(arms)
        sources = torch.cat([root[:, None].expand(-1, self.degree, 1), arms[:, :, :-1]], dim=2)
        edges = torch.stack([sources, arms], dim=3).masked_fill(absent[..., None], NONE).flatten(1, 2)
        order = (draws.permutation(self.edges) - self.edges * absent.flatten(1)).argsort(dim=1)  # absent ones first
        path = torch.cat([root, arms[:, 0].masked_fill(absent[:, 0], NONE)], dim=1)
        return Stars(edges.gather(1, order[:, :, None].expand_as(edges)), root[:, 0], path.gather(1, steps)[:, 0], path)

    def turned(self, problems: Stars, nodes: Tensor) -> Tensor:
        """[examples, length] from the path's order to the order of writing, or back."""
        if not self.reverse:
            return nodes
        places, count = torch.arange(self.length, device=nodes.device), (problems.path != NONE).sum(1, keepdim=True)
        return nodes.gather(1, torch.where(places < count, count - 1 - places, places))

    def encode(self, problems: Stars, layout: Layout, levels: range) -> Batch:
        blank, written = self.labels, self.turned(problems, problems.path)
        edges, so_far = (part.masked_fill(part == NONE, blank) for part in (problems.edges, written[:, :-1]))
        so_far = 0 * so_far + blank if self.teacherless else so_far
        question = torch.stack([problems.root, problems.goal], dim=1)[:, None]
        if self.encoding == "compact":  # a position is the sum of two fields, and each role has its own tokens
            roles = (self.labels + 1) * torch.arange(1, 5, device=edges.device)
            pairs = [edges + roles[:2], question + roles[2:], torch.stack([so_far, 0 * so_far + blank], dim=2)]
            tokens = torch.cat(pairs, dim=1)
        else:  # a pair ends with "|", the last edge with "/", and the question with "="
            ends = blank + 1 + (torch.arange(self.edges + 1, device=edges.device) - self.edges + 2).clamp(min=0)
            triples = torch.cat([torch.cat([edges, question], dim=1), ends.expand(len(edges), -1)[..., None]], dim=2)
            tokens = torch.cat([triples.flatten(1), so_far], dim=1)
        targets, places = written.masked_fill(written == NONE, IGNORE), torch.arange(self.length, device=edges.device)
        weights = self.turned(problems, (1 + (self.hard_weight - 1) * (places == 1)).expand_as(written))
        trace = None if self.reverse else self._walk_back(targets, levels[-1])
        return Batch(tokens, targets, trace, weights=None if self.hard_weight == 1 else weights)

    def _walk_back(self, path: Tensor, steps: int) -> Tensor:
        """Dense targets: each step of work goes one edge back from the goal, until it meets the position's node."""
        places, last = torch.arange(self.length, device=path.device)[:, None], (path != IGNORE).sum(1) - 1
        reached = last[:, None, None] - torch.arange(1, steps + 1, device=path.device)
        return path[:, :, None].expand(-1, -1, steps).gather(1, torch.maximum(places, reached) * (places > 0))

    def disturb(self, batch: Batch, draws: Draws) -> Batch:
        if not self.mask:
            return batch
        tokens = batch.tokens.clone()
        so_far = (tokens if tokens.dim() == 2 else tokens[:, :, 0])[:, 1 - self.length :]
        so_far.masked_fill_(draws.uniform(self.length - 1) < self.mask, self.labels)
        return replace(batch, tokens=tokens)

    def solve(self, problem: Any) -> list[int]:
        path = path_to(problem.edges, problem.root, problem.goal)
        return (path[::-1] if self.reverse else path) + [IGNORE] * (self.length - len(path))

    def shortcuts(self, problems: Stars, levels: range, trained: Layout) -> dict[str, Answers]:
        """Clever Hans follows the first edge that leaves the node before. Edges are shuffled, so its arm is random."""
        sources, ends = problems.edges.unbind(2)

        def follow(node: Tensor) -> Tensor:
            return ends.gather(1, (sources == node).int().argmax(dim=1, keepdim=True))

        free = [problems.root[:, None]]
        for _ in range(self.length - 1):
            free.append(follow(free[-1]))
        forced = [free[0], *map(follow, problems.path[:, :-1].split(1, dim=1))]
        return {"clever_hans": Answers(*(self.turned(problems, torch.cat(nodes, dim=1)) for nodes in (free, forced)))}

    def score(self, problems: Stars, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        forced = self.turned(problems, answers.tokens if answers.forced is None else answers.forced)
        right = (forced == problems.path).float().where(problems.path != NONE, torch.nan)
        scores["first_step/accuracy"] = (self.turned(problems, answers.tokens) == problems.path)[:, 1].float()
        scores["later_steps/accuracy"] = right[:, 2:].nanmean(dim=1)
        scores |= {f"position_{place}/accuracy": right[:, place] for place in range(self.length)}
        if len(self.levels()) > 1:
            scores[f"length_{levels.start + 1}/accuracy"] = scores["accuracy"]
        return scores

    def read_line(self, line: str, answered: bool = True) -> tuple[Any, int]:
        edges, root, goal, path = parse_line(line, answered)
        if (largest := max(map(max, edges))) >= self.labels:
            raise ValueError(f"it has the label {largest}, and the model is sized for labels below {self.labels}")
        if (degree := len(edges) // (len(path) - 1)) != self.degree or len(path) - 1 not in self.levels():
            lengths = " to ".join(dict.fromkeys(map(str, (self.levels().start + 1, self.length))))
            raise ValueError(
                f"it has degree {degree} and length {len(path)}, "
                f"and the model is sized for degree {self.degree} and length {lengths}"
            )
        edges = [(NONE, NONE)] * (self.edges - len(edges)) + edges
        fields: Any = edges, root, goal, path + [NONE] * (self.length - len(path))
        return Stars(*fields), len(path) - 1

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Stars, range]:
        if not isinstance(record.get("line"), str):
            raise ValueError("an example has a line, such as 4,9|7,2|7,4|2,5/7,9")
        problem, level = self.read_line(record["line"], answered=False)
        return Stars(*(torch.tensor([field]) for field in problem)), range(level, level + 1)

    def decode(self, problems: Stars, tokens: Tensor) -> list[Any]:
        """Paths from the root, whichever way they were written."""
        rows = zip(self.turned(problems, tokens), problems.path, strict=True)
        return [nodes[path != NONE].tolist() for nodes, path in rows]

    def idle_settings(self) -> dict[str, str]:
        return {"mask": "a teacherless model sees none of the path"} if self.teacherless else {}
