"""One Collatz step: read the digits of n, and write those of n / 2 if it is even, else of 3n + 1.

    question   3 3 END        27 in base 8
    target     1 2 2 END      82

After Gomezjurado, arXiv 2604.13082. The disjoint splits and the two sister rules are our own.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws

_LARGEST = (2**63 - 2) // 3
# Of each run of this many integers, some are for the test, one for validation, and the rest for training.
_RUN = 10
_SPLITS, _TABLE = 1, 2  # the seeds of what is the same in every study


class Integers(NamedTuple):
    n: Tensor  # [examples]


class Collatz(Task):
    kind: Literal["collatz"] = "collatz"
    rule: Literal["collatz", "thirds", "lookup"] = Field(
        "collatz", description="Or a sister: n / 3 where that is whole, else 2n + 1; or a fixed random table."
    )
    largest: int = Field(10_000, ge=20, description="n is from 1 to this.")
    base: int = Field(8, ge=2, le=64, description="The base of the digits.")
    order: Literal["most_first", "least_first"] = Field("most_first", description="Which digit comes first.")
    padded: bool = Field(False, description="Leading zeros give every number one width; else an end token follows it.")
    test_tenths: int = Field(2, ge=1, le=8, description="Tenths of the integers for the test. Validation has one.")

    presentation = frozenset({"base", "order", "padded"})

    @model_validator(mode="after")
    def _no_overflow(self) -> Self:
        if self.largest > _LARGEST:
            raise ValueError(f"3n + 1 would overflow 64 bits: largest can be at most {_LARGEST}")
        return self

    def width(self, largest: int) -> int:
        """The positions that numbers up to this one take."""
        return next(count for count in range(1, 65) if self.base**count > largest) + (not self.padded)

    def layout(self) -> Layout:
        question, answers = self.width(self.largest), self.width(3 * self.largest + 1)
        shared = [(name, getattr(self, name)) for name in ("base", "order", "padded", "test_tenths")]
        return Layout(
            vocabulary=self.base + 3,  # the digits, the end, a filler after it, and the start of the answer
            length=question + answers,
            classes=self.base + 1,
            answers=answers,
            causal=True,
            feeds_back=True,
            fixed=(*shared, ("the digits of n", question), ("the digits of the answer", answers)),
        )

    def draw(self, draws: Draws, levels: range) -> Integers:
        split = "train" if self.rule == "lookup" else draws.split  # a table says nothing of what it leaves out
        slots = {"test": range(self.test_tenths), "val": range(9, 10), "train": range(self.test_tenths, 9)}[split]
        runs = -(-self.largest // _RUN)
        if draws.split == "train" or runs > 10**9:
            run, slot = draws.integers(runs, 1)[:, 0], draws.integers(len(slots), 1)
        else:  # an exam asks each of its integers once before it asks any again
            stride = next(step for step in range(int(0.618 * runs), 2 * runs) if math.gcd(step, runs) == 1)
            run, slot = draws.examples * stride % runs, (draws.examples // runs % len(slots))[:, None]

        def member(run: Tensor) -> Tensor:
            return 1 + _RUN * run + Draws(_SPLITS, "train", run).permutation(_RUN).gather(1, slots.start + slot)[:, 0]

        n = member(run)
        return Integers(torch.where(n <= self.largest, n, member(run - 1)) if self.largest % _RUN else n)

    def apply(self, n: Tensor) -> Tensor:
        if self.rule == "lookup":
            return 1 + Draws(_TABLE, "train", n).integers(3 * self.largest + 1, 1)[:, 0]
        if self.rule == "thirds":
            return torch.where(n % 3 == 0, n // 3, 2 * n + 1)
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1)

    def digits(self, n: Tensor, width: int, filler: int) -> Tensor:
        """[examples, width]."""
        most = width - (not self.padded)
        places = torch.arange(width, device=n.device)
        powers = self.base ** places[:most]
        count = 0 * n[:, None] + most if self.padded else (n[:, None] >= powers).sum(1, keepdim=True).clamp(min=1)
        exponents = count - 1 - places if self.order == "most_first" else places.expand(len(n), -1)
        digits = n[:, None] // powers[exponents.clamp(0, most - 1)] % self.base
        return digits.masked_fill(places == count, self.base).masked_fill(places > count, filler)

    def encode(self, problems: Integers, layout: Layout, levels: range) -> Batch:
        filler, n = self.base + 1, problems.n
        targets = self.digits(self.apply(n), layout.answers, IGNORE)
        question, start = self.digits(n, layout.length - layout.answers, filler), 0 * n[:, None] + filler + 1
        so_far = targets.masked_fill(targets == IGNORE, filler)[:, :-1]
        return Batch(torch.cat([question, start, so_far], dim=1), targets)

    def solve(self, problem: Any) -> list[int]:
        n, width = problem.n, self.layout().answers
        if self.rule == "lookup":  # the table is its own definition
            value = int(self.apply(torch.tensor([n])))
        else:
            divisor, factor = (2, 3) if self.rule == "collatz" else (3, 2)
            value = factor * n + 1 if n % divisor else n // divisor
        digits: list[int] = []
        while value or (self.padded and len(digits) < width):
            value, digit = divmod(value, self.base)
            digits.append(digit)
        return [*digits[:: -1 if self.order == "most_first" else 1], self.base, *[IGNORE] * width][:width]

    def shortcuts(self, problems: Integers, levels: range, trained: Layout) -> dict[str, Answers]:
        n = problems.n
        guesses = {"always_halve": n // 2, "always_triple": 3 * n + 1}
        if self.rule == "thirds":
            guesses = {"always_divide": n // 3, "always_double": 2 * n + 1}
        return {name: Answers(self.digits(guess, trained.answers, self.base)) for name, guess in guesses.items()}

    def score(self, problems: Integers, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        for parity, name in enumerate(("even", "odd")):
            scores[f"{name}/accuracy"] = scores["accuracy"].where(problems.n % 2 == parity, torch.nan)
        return scores

    def check_unseen(self, donor: Mapping[str, Any]) -> None:
        if (tenths := donor.get("test_tenths", self.test_tenths)) < self.test_tenths:
            raise ValueError(f"test_tenths is {tenths} there and {self.test_tenths} here")

    def features(self, problems: Integers) -> dict[str, Tensor]:
        return {"parity": problems.n % 2, **{f"mod_{modulus}": problems.n % modulus for modulus in (4, 8, 16)}}

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Integers, range]:
        if type(n := record.get("n")) is not int or not 1 <= n <= self.largest:
            raise ValueError(f"an example has n, a whole number from 1 to {self.largest}")
        return Integers(torch.tensor([n])), self.levels()

    def decode(self, problems: Integers, tokens: Tensor) -> list[Any]:
        """The integers that were written."""
        found = []
        for row in tokens.tolist():
            digits = row[: [*row, self.base].index(self.base)][:: -1 if self.order == "most_first" else 1]
            found.append(sum(digit * self.base**place for place, digit in enumerate(digits)))
        return found
