"""Pointer chasing whose hop count is a walk along a second list, and not a number.

    table    2 0 3 1          position i holds f(i)
    list     0 3 0 2          node j holds the next node, and node 0 is the end
    question x=0, node 1      1 -> 3 -> 2 -> 0 is three links, so the answer is f(f(f(0))) = 1

A long count then looks, at each step, like a short one.
"""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from study.plugin import IGNORE, Answers, Batch, Draws, Layout, Task


class Chases(NamedTuple):
    table: Tensor  # [examples, states]
    start: Tensor  # [examples]
    links: Tensor  # [examples, nodes]
    node: Tensor  # [examples]
    hops: Tensor  # [examples]


class ListCounter(Task):
    kind: Literal["list_counter"] = "list_counter"
    states: int = Field(13, ge=2, description="How many states the cycle goes through.")
    nodes: int = Field(33, ge=2, description="The list's length, which is above every hop count.")
    max_hops: int = Field(4, ge=1, description="The hop count is uniform on 1 to this.")
    hops: int | None = Field(None, ge=1, description="One hop count for every example instead.")

    def levels(self) -> range:
        return range(self.hops, self.hops + 1) if self.hops else range(1, self.max_hops + 1)

    def layout(self) -> Layout:
        tokens = self.states + self.nodes
        return Layout(vocabulary=tokens, length=tokens + 1, classes=self.states, hardest=self.levels()[-1])

    def draw(self, draws: Draws, levels: range) -> Chases:
        cycle = draws.permutation(self.states)
        table = cycle.scatter(1, cycle, cycle.roll(-1, dims=1))
        if draws.split == "train":  # a random function is learned sooner, and a cycle has no shortcut to test on
            table = draws.integers(self.states, self.states)
        by_distance = torch.nn.functional.pad(1 + draws.permutation(self.nodes - 1), (1, 0))
        links = torch.zeros_like(by_distance).scatter(1, by_distance[:, 1:], by_distance[:, :-1])
        hops = levels.start + draws.integers(len(levels), 1)
        start = draws.integers(self.states, 1)
        return Chases(table, start[:, 0], links, by_distance.gather(1, hops)[:, 0], hops[:, 0])

    def encode(self, problems: Chases, layout: Layout, levels: range) -> Batch:
        context = torch.cat([problems.table, self.states + problems.links], dim=1)
        context = torch.stack([context, torch.full_like(context, IGNORE)], dim=2)
        question = torch.stack([problems.start, self.states + problems.node], dim=1)
        states = [problems.start[:, None]]
        for hop in range(levels[-1]):
            states.append(torch.where(hop < problems.hops[:, None], problems.table.gather(1, states[-1]), states[-1]))
        tokens = torch.cat([context, question[:, None]], dim=1)
        return Batch(tokens, states[-1], trace=torch.stack(states[1:], dim=2), difficulty=problems.hops)

    def solve(self, problem: Any) -> list[int]:
        state = problem.start
        node = problem.node
        while node:
            state = problem.table[state]
            node = problem.links[node]
        return [state]

    def shortcuts(self, problems: Chases, levels: range, trained: Layout) -> dict[str, Answers]:
        state = problems.start[:, None]
        found = {}
        for hops in range(1, 1 + (trained.hardest if levels[-1] > trained.hardest else 1)):
            state = problems.table.gather(1, state)
            found[f"stop_after_{hops}"] = Answers(state)
        return found
