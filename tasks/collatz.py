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

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws, Split
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records
from tasks.reading.rows import Rows
from tasks.splits import TEST, TRAIN, VAL

_LARGEST = (2**63 - 2) // 3
# The integers are cut into runs of this many, and each run is shuffled into slots. The first slots are for the test,
# the last is for validation, and the rest are for training.
_RUN = 10
# The splits and the lookup table are the same in every study, so they have seeds of their own.
_SPLITS_SEED = 1
_TABLE_SEED = 2


class Integers(NamedTuple):
    n: Tensor  # [examples]


def _shuffled(run: Tensor) -> Tensor:
    """The fixed shuffle of each run, [examples, _RUN]: for each slot, the offset in the run of its integer."""
    return Draws(_SPLITS_SEED, "train", run).permutation(_RUN)


def _member(run: Tensor, slot: Tensor) -> Tensor:
    """The integer that has this slot of this run, [examples]."""
    return 1 + _RUN * run + _shuffled(run).gather(1, slot[:, None])[:, 0]


class Collatz(Task):
    kind: Literal["collatz"] = "collatz"
    rule: Literal["collatz", "thirds", "lookup"] = Field(
        "collatz", description="The rule. thirds is n / 3 if that is whole, else 2n + 1. lookup is a random table."
    )
    largest: int = Field(10_000, ge=20, description="The largest n. The smallest is 1.")
    base: int = Field(8, ge=2, le=64, description="The base of the digits.")
    order: Literal["most_first", "least_first"] = Field("most_first", description="Which digit comes first.")
    padded: bool = Field(False, description="Leading zeros give every number one width; else an end token follows it.")
    test_tenths: int = Field(2, ge=1, le=8, description="Tenths of the integers in the test. Validation has one.")

    presentation = frozenset({"base", "order", "padded"})
    headings = ("n", "n,target")

    @model_validator(mode="after")
    def _no_overflow(self) -> Self:
        if self.largest > _LARGEST:
            raise ValueError(f"3n + 1 would overflow 64 bits: largest can be at most {_LARGEST}")
        return self

    def width(self, largest: int) -> int:
        """How many positions a number up to `largest` takes, with its end token if it has one."""
        digits = next(count for count in range(1, 65) if self.base**count > largest)
        return digits if self.padded else digits + 1

    def layout(self) -> Layout:
        question = self.width(self.largest)
        answers = self.width(3 * self.largest + 1)
        shared = [(name, getattr(self, name)) for name in ("base", "order", "padded", "test_tenths")]
        return Layout(
            vocabulary=self.base + 3,  # the digits, the end, a filler after it, and the start of the answer
            length=question + answers,
            classes=self.base + 1,
            answers=answers,
            causal=True,
            feeds_back=True,
            fixed=tuple(shared),
            sizing=(("the digits of n", question), ("the digits of the answer", answers)),
        )

    def draw(self, draws: Draws, levels: range) -> Integers:
        slots = self._slots(draws.split)
        runs = (self.largest + _RUN - 1) // _RUN
        if draws.split == "train" or runs > 10**9:
            run = draws.integers(runs, 1)[:, 0]  # [examples]
            slot = slots.start + draws.integers(len(slots), 1)[:, 0]  # [examples]
        else:
            # An evaluation uses each of its integers once before it repeats any: a coprime stride visits every run.
            stride = next(step for step in range(int(0.618 * runs), 2 * runs) if math.gcd(step, runs) == 1)
            run = draws.examples * stride % runs
            slot = slots.start + draws.examples // runs % len(slots)
        n = _member(run, slot)
        if self.largest % _RUN:  # the last run is incomplete
            n = torch.where(n <= self.largest, n, _member(run - 1, slot))
        return Integers(n)

    def _slots(self, split: Split) -> range:
        """The slots of each run that belong to the split."""
        # A table says nothing about the entries that it leaves out, so it is evaluated on its training integers.
        if split == "train" or self.rule == "lookup":
            return range(self.test_tenths, _RUN - 1)
        if split == "val":
            return range(_RUN - 1, _RUN)
        return range(self.test_tenths)

    def identity(self, problems: Integers, layout: Layout) -> Tensor:
        return problems.n

    def split_of(self, problems: Integers, layout: Layout) -> Tensor:
        run = (problems.n - 1) // _RUN  # [examples]
        offset = (problems.n - 1) % _RUN  # [examples]
        slot = (_shuffled(run) == offset[:, None]).int().argmax(dim=1)
        val_or_train = torch.where(slot == _RUN - 1, VAL, TRAIN)
        return torch.where(slot < self.test_tenths, TEST, val_or_train)

    def trained_on(self, level: int, trained: Layout) -> bool:
        return self.rule == "lookup"

    def apply(self, n: Tensor) -> Tensor:
        """The result of the rule for each integer, [examples]."""
        if self.rule == "lookup":
            return 1 + Draws(_TABLE_SEED, "train", n).integers(3 * self.largest + 1, 1)[:, 0]
        if self.rule == "thirds":
            return torch.where(n % 3 == 0, n // 3, 2 * n + 1)
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1)

    def digits(self, n: Tensor, width: int, filler: int) -> Tensor:
        """Each number as tokens, [examples, width]: its digits, then the end token and fillers if there is room."""
        most_digits = width if self.padded else width - 1
        n = n[:, None]  # [examples, 1]
        places = torch.arange(width, device=n.device)
        powers = self.base ** places[:most_digits]
        if self.padded:
            count = torch.full_like(n, most_digits)  # [examples, 1]
        else:
            reached = n >= powers  # [examples, most_digits]
            count = reached.sum(1, keepdim=True).clamp(min=1)
        exponents = count - 1 - places if self.order == "most_first" else places.expand(len(n), -1)
        digits = n // powers[exponents.clamp(0, most_digits - 1)] % self.base  # [examples, width]
        digits = digits.masked_fill(places == count, self.base)
        return digits.masked_fill(places > count, filler)

    def encode(self, problems: Integers, layout: Layout, levels: range) -> Batch:
        n = problems.n
        filler = self.base + 1
        question = self.digits(n, self.width(self.largest), filler)  # [examples, length - answers]
        start = torch.full_like(n[:, None], self.base + 2)  # [examples, 1]
        targets = self.digits(self.apply(n), self.layout().answers, IGNORE)  # [examples, answers]
        so_far = targets.masked_fill(targets == IGNORE, filler)[:, :-1]
        return Batch(torch.cat([question, start, so_far], dim=1), targets)

    def solve(self, problem: Any) -> list[int]:
        n = problem.n
        if self.rule == "lookup":  # the table is its own definition
            value = int(self.apply(torch.tensor([n])))
        elif self.rule == "thirds":
            value = n // 3 if n % 3 == 0 else 2 * n + 1
        else:
            value = n // 2 if n % 2 == 0 else 3 * n + 1

        width = self.layout().answers
        digits: list[int] = []
        while value or (self.padded and len(digits) < width):
            value, digit = divmod(value, self.base)
            digits.append(digit)
        if self.order == "most_first":
            digits.reverse()
        if not self.padded:
            digits.append(self.base)
        return digits + [IGNORE] * (width - len(digits))

    def shortcuts(self, problems: Integers, levels: range, trained: Layout) -> dict[str, Answers]:
        n = problems.n
        guesses = {"always_halve": n // 2, "always_triple": 3 * n + 1}
        if self.rule == "thirds":
            guesses = {"always_divide": n // 3, "always_double": 2 * n + 1}
        width = self.layout().answers
        return {name: Answers(self.digits(guess, width, self.base)) for name, guess in guesses.items()}

    def score(self, problems: Integers, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        for parity, name in enumerate(("even", "odd")):
            scores[accuracy_of(name)] = scores[ACCURACY].where(problems.n % 2 == parity, torch.nan)
        return scores

    def check_unseen(self, donor: Mapping[str, Any]) -> None:
        tenths = donor.get("test_tenths", self.test_tenths)
        if tenths < self.test_tenths:
            raise ValueError(f"test_tenths is {tenths} there and {self.test_tenths} here")

    def features(self, problems: Integers) -> dict[str, Tensor]:
        return {"parity": problems.n % 2, **{f"mod_{modulus}": problems.n % modulus for modulus in (4, 8, 16)}}

    def read_rows(self, rows: Rows) -> tuple[Integers, Tensor]:
        n = rows.single("n", range(1, self.largest + 1))
        rows.check_target(self.apply(n))
        return Integers(n), torch.full_like(n, self.levels().start)

    def agrees_with(self, problems: Integers) -> bool:
        return True  # reading has checked them

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        numbers = [record.get("n") for record in records]
        if not all(type(n) is int and 1 <= n <= self.largest for n in numbers):
            raise ValueError(f"an example has n, a whole number from 1 to {self.largest}")
        return [Parsed(list(range(len(records))), Integers(torch.tensor(numbers)), self.levels())]

    def about(self) -> str:
        return f"write the next Collatz number of an integer, digit by digit in base {self.base}"

    def decode(self, problems: Integers, tokens: Tensor) -> list[Any]:
        """The integer that each row of digits stands for."""
        found = []
        for row in tokens.tolist():
            end = row.index(self.base) if self.base in row else len(row)
            digits = row[:end]
            if self.order == "most_first":
                digits.reverse()
            found.append(sum(digit * self.base**place for place, digit in enumerate(digits)))
        return found
