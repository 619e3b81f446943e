"""Pointer chasing: apply a fresh mapping f to a start x, k times.

    position   0    1    2    3    hops  start
    token      2    0    3    1    k=2   x=0       position i holds f(i)
    target                               3         f(f(0)) = f(2) = 3

After the study eac123/ptr-recurrent-depth, which does not give its tokens: this encoding is ours.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor

from tasks.base import Answers, Batch, Layout, Task
from tasks.draws import Draws
from tasks.measures import ACCURACY, accuracy_of

# Hop counts up to here have a token each, trained or not. Longer ones share the last, an untrained one.
_HOP_TOKENS = 64


class Chases(NamedTuple):
    table: Tensor  # [examples, states]
    start: Tensor  # [examples]
    hops: Tensor  # [examples]


def walk(chases: Chases, steps: int) -> Tensor:
    """[examples, steps + 1]: the state after 0, 1, ... hops, which stays put once the chase is over."""
    states = [chases.start[:, None]]
    for _ in range(steps):
        states.append(chases.table.gather(1, states[-1]))
    done = torch.minimum(torch.arange(steps + 1, device=chases.hops.device), chases.hops[:, None])
    return torch.cat(states, dim=1).gather(1, done)


class Pointer(Task):
    kind: Literal["pointer"] = "pointer"
    states: int = Field(16, ge=2, le=4096, description="How many states the mapping is on.")
    max_hops: int = Field(4, ge=1, le=4096, description="The hop count is uniform on 1 to this.")
    hops: int | None = Field(None, ge=1, le=100_000, description="One hop count for every example instead.")
    mapping: Literal["function", "permutation", "cycle"] = Field(
        "function", description="Any function, a permutation, or one cycle through all states."
    )
    hop_token: bool = Field(True, description="Whether the input tells the hop count.")

    presentation = frozenset({"hop_token"})

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """A new max_hops asks for a range of hop counts, even of a task that had one."""
        if "max_hops" in settings:
            settings = {"hops": None, **settings}
        return super().changed(settings)

    @property
    def _question_length(self) -> int:
        """The tokens after the table: the hop count if it is told, and the start."""
        return 2 if self.hop_token else 1

    def levels(self) -> range:
        return range(self.hops, self.hops + 1) if self.hops else range(1, self.max_hops + 1)

    def layout(self) -> Layout:
        hardest = self.levels()[-1]
        hop_tokens = max(_HOP_TOKENS, hardest + 1) if self.hop_token else 0
        return Layout(
            vocabulary=self.states + hop_tokens,
            length=self.states + self._question_length,
            classes=self.states,
            hardest=hardest,
        )

    def draw(self, draws: Draws, levels: range) -> Chases:
        if self.mapping == "function":
            table = draws.integers(self.states, self.states)
        else:
            table = draws.permutation(self.states)
        if self.mapping == "cycle":  # each state of a shuffled order points to the next
            table = table.scatter(1, table, table.roll(-1, dims=1))
        start = draws.integers(self.states, 1)[:, 0]
        hops = levels.start + draws.integers(len(levels), 1)[:, 0]
        return Chases(table, start, hops)

    def encode(self, problems: Chases, layout: Layout, levels: range) -> Batch:
        table, start, hops = problems
        question = [start[:, None]]
        if self.hop_token:
            hop_token = (layout.classes - 1 + hops[:, None]).clamp(max=layout.vocabulary - 1)
            question.insert(0, hop_token)
        tokens = torch.cat([table, *question], dim=1)  # [examples, length]
        positions = None
        if table.shape[1] < layout.classes:  # the question keeps the positions that it was trained at
            positions = torch.arange(tokens.shape[1], device=table.device)
            positions[table.shape[1] :] += layout.classes - table.shape[1]
            positions = positions.expand_as(tokens)
        trace = walk(problems, levels[-1])[:, None, 1:]  # [examples, 1, steps]
        return Batch(tokens, trace[:, :, -1], trace, positions)

    def solve(self, problem: Any) -> list[int]:
        state = problem.start
        for _ in range(problem.hops):
            state = problem.table[state]
        return [state]

    def shortcuts(self, problems: Chases, levels: range, trained: Layout) -> dict[str, Answers]:
        # Stopping after as many hops as training had solves the trained range, so it is a shortcut only beyond.
        longest = trained.hardest if levels[-1] > trained.hardest else 1
        states = walk(problems, longest)
        guesses = {
            "answer_start": states[:, 0],
            "most_common_target": problems.table.mode(dim=1).values,
            **{f"stop_after_{hops}": states[:, hops] for hops in range(1, longest + 1)},
        }
        return {name: Answers(guess[:, None]) for name, guess in guesses.items()}

    def score(self, problems: Chases, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        if self.hops is None:
            scores[accuracy_of(f"{self.mapping}_hops_{levels.start}")] = scores[ACCURACY]
        return scores

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Chases, range]:
        if missing := [name for name in Chases._fields if name not in record]:
            raise ValueError(f"an example has a table, a start and hops; this one lacks {', '.join(missing)}")
        table, start, hops = (torch.tensor([record[name]]) for name in Chases._fields)
        whole = all(part.dtype == torch.int64 for part in (table, start, hops))
        if not whole or table.dim() != 2 or start.dim() != 1 or hops.dim() != 1:
            raise ValueError("table is a list of whole numbers, and start and hops are whole numbers")
        states = table.shape[1]
        Pointer(states=states, hops=int(hops), hop_token=self.hop_token).check_fits(layout)
        if not all(0 <= state < states for state in [*table[0].tolist(), int(start)]):
            raise ValueError(f"a table of {states} entries and its start hold states from 0 to {states - 1}")
        return Chases(table, start, hops), range(int(hops), int(hops) + 1)

    def check_fits(self, layout: Layout) -> None:
        if self.states > layout.classes:
            raise ValueError(f"the model is built for at most {layout.classes} states, not {self.states}")
        if layout.length != layout.classes + self._question_length:
            raise ValueError("hop_token must be as it was in training")

    def slice_name(self, changes: Mapping[str, Any]) -> str:
        rest = {name: value for name, value in changes.items() if name not in ("mapping", "hops")}
        first = f"{self.mapping}_hops_{self.hops}" if "hops" in changes else changes.get("mapping", "")
        return ".".join(filter(None, [first, super().slice_name(rest)]))

    def idle_settings(self) -> dict[str, str]:
        return {"max_hops": "hops gives every example the same count"} if self.hops else {}
