"""Two tasks that read files: one whose setting names a file, and one that has only the rows of `train.data`."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from study.plugin import Answers, Batch, DataFile, Draws, Layout, Task


class Words(NamedTuple):
    tokens: Tensor  # [examples, length]
    label: Tensor  # [examples]


class FirstInOrder(Task):
    """Asks which of three words comes first in a file's list."""

    kind: Literal["first_in_order"] = "first_in_order"
    words: DataFile

    def layout(self) -> Layout:
        count = self.once(self.words, lambda: len(self.words.read_text().split()))
        return Layout(vocabulary=count, length=3, classes=count)

    def draw(self, draws: Draws, levels: range) -> Words:
        tokens = draws.integers(self.layout().vocabulary, 3)
        return Words(tokens, tokens.amin(1))

    def encode(self, problems: Words, layout: Layout, levels: range) -> Batch:
        return Batch(problems.tokens, problems.label[:, None])

    def solve(self, problem: Any) -> list[int]:
        return [min(problem.tokens)]

    def shortcuts(self, problems: Words, levels: range, trained: Layout) -> dict[str, Answers]:
        return {"first_word": Answers(problems.tokens[:, :1])}

    def parse(self, record: Any, layout: Layout) -> tuple[Words, range]:
        tokens = torch.tensor([list(map(self.words.read_text().split().index, record["input"].split()))])
        return Words(tokens, tokens.amin(1)), self.levels()


class Labelled(Task):
    """Lines such as `GATTACA 1`: letters, all equally many, and a class of 0 or 1."""

    kind: Literal["labelled"] = "labelled"

    def layout(self) -> Layout:
        file = self.training_file
        length = self.once(file, lambda: len(next(file.lines()).split()[0]))
        return Layout(vocabulary=128, length=length, classes=2)

    def read_line(self, line: str) -> tuple[Any, int]:
        letters, _, label = line.partition(" ")
        if len(letters) != self.layout().length or not letters.isascii() or label not in ("0", "1"):
            raise ValueError(f"it should be {self.layout().length} letters, a space, and 0 or 1")
        return Words(list(letters.encode()), int(label)), 1

    def encode(self, problems: Words, layout: Layout, levels: range) -> Batch:
        return Batch(problems.tokens, problems.label[:, None])
