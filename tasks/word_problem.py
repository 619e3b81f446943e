"""The word problem of a group: label each element of a word with the product of the elements up to it.

    word      START   3   58    7   14        in Z60
    target            3    1    8   22

After Merrill, Petty and Sabharwal, arXiv 2404.08819. Parity is the word problem of Z2.
"""

import itertools
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records, rows_by_key
from tasks.reading.rows import Rows, require
from tasks.splits import TRAIN

Group = Literal["z2", "z60", "a4z5", "a5", "s5"]
Permutation = tuple[int, ...]

_PAIR = 2


def _rotations(points: int) -> list[Permutation]:
    return [tuple((point + turn) % points for point in range(points)) for turn in range(points)]


def _even_permutations(points: int) -> list[Permutation]:
    def inversions(permutation: Permutation) -> int:
        return sum(first > second for first, second in itertools.combinations(permutation, 2))

    return [each for each in itertools.permutations(range(points)) if inversions(each) % 2 == 0]


@cache
def elements(group: Group) -> list[Permutation]:
    """The group's elements as permutations, in lexicographic order.

    An element's token is its index here, so 0 is the identity.
    """
    if group == "s5":
        return list(itertools.permutations(range(5)))
    if group == "a5":
        return _even_permutations(5)
    if group == "a4z5":
        return [(*four, *(4 + point for point in five)) for four in _even_permutations(4) for five in _rotations(5)]
    return _rotations(2 if group == "z2" else 60)


@cache
def _products(group: Group) -> np.ndarray:
    """The multiplication table, [order, order]. An entry applies its row's element first, and then its column's."""
    tokens = {element: token for token, element in enumerate(elements(group))}
    return np.array([[tokens[tuple(second[point] for point in first)] for second in tokens] for first in tokens])


class Words(NamedTuple):
    elements: Tensor  # [examples, length]: a shorter word is padded with the identity
    length: Tensor  # [examples]
    products: Tensor  # [examples, length]: a file brings its own, as it may follow another convention


class WordProblem(Task):
    kind: Literal["word_problem"] = "word_problem"
    group: Group = Field("a5", description="Two abelian groups, a solvable one, and two that are not solvable.")
    length: int = Field(8, ge=2, le=4096, description="How many elements a word has.")
    min_length: int | None = Field(None, ge=1, description="Mix words of every length from this one up.")
    applied_first: Literal["left", "right"] = Field("left", description="Which factor of a product acts first.")

    headings = ("seed,input,target", "length,input,target", "input,target")
    conventions = ({"applied_first": "right"},)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if (self.min_length or 0) > self.length:
            raise ValueError(f"min_length ({self.min_length}) is above length ({self.length})")
        return self

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """Setting `length` clears `min_length`, as it asks for words of just that length."""
        if "length" in settings:
            settings = {"min_length": None, **settings}
        return super().changed(settings)

    @property
    def order(self) -> int:
        """How many elements the group has."""
        return len(elements(self.group))

    def levels(self) -> range:
        return range(self.min_length or self.length, self.length + 1)

    def level_name(self, level: int) -> str:
        return f"length_{level}"

    def layout(self) -> Layout:
        return Layout(
            vocabulary=self.order + 1,
            length=self.length + 1,
            classes=self.order,
            answers=self.length,
            hardest=self.length,
            causal=True,
            fixed=(("group", self.group),),
        )

    def draw(self, draws: Draws, levels: range) -> Words:
        length = levels.start + draws.integers(len(levels), 1)[:, 0]
        word = draws.integers(self.order, self.length)
        return self._solved(word * _inside(word, length), length)

    def _solved(self, word: Tensor, length: Tensor) -> Words:
        """The problems for these words [examples, length], with their running products."""
        return Words(word, length, self.products(word, word.shape[1]).masked_fill(~_inside(word, length), IGNORE))

    def products(self, word: Tensor, window: int) -> Tensor:
        """The product of the `window` elements that end at each position, [examples, length]."""
        table = torch.tensor(_products(self.group)).to(word.device)
        table = table if self.applied_first == "left" else table.T
        total = torch.zeros_like(word)
        span = 1  # `word` holds the products of this many elements, and doubles it in each round
        while window:
            if window % 2:
                total = table[_shifted(total, span), word]
            word = table[_shifted(word, span), word]
            span *= 2
            window //= 2
        return total

    def encode(self, problems: Words, layout: Layout, levels: range) -> Batch:
        word, length, targets = problems
        # After t steps of work, the first t products are known.
        places = torch.arange(word.shape[1], device=word.device)
        trace = torch.where(places[:, None] <= places[: levels[-1]], targets[:, :, None], IGNORE)
        # Without a start token, a model with no learned positions could not tell an element from a run of it.
        tokens = torch.nn.functional.pad(word, (1, 0), value=self.order)
        return Batch(tokens, targets, trace, difficulty=length)

    def identity(self, problems: Words, layout: Layout) -> Tensor:
        return torch.cat([problems.length[:, None], problems.elements], dim=1)

    def split_of(self, problems: Words, layout: Layout) -> Tensor:
        return super().split_of(problems, layout).masked_fill(problems.length <= _PAIR, TRAIN)

    def trained_on(self, level: int, trained: Layout) -> bool:
        """All pairs are trained on, as they define the group. So is any shorter word, as a prefix of longer ones."""
        return level <= _PAIR or level < trained.hardest

    def solve(self, problem: Any) -> list[int]:
        group = elements(self.group)
        points = group[0]
        found = []
        for token in problem.elements[: problem.length]:
            first, second = (points, group[token]) if self.applied_first == "left" else (group[token], points)
            points = tuple(second[point] for point in first)
            found.append(group.index(points))
        return found + [IGNORE] * (len(problem.elements) - problem.length)

    def shortcuts(self, problems: Words, levels: range, trained: Layout) -> dict[str, Answers]:
        """Each shortcut multiplies only the last few elements, always fewer than the longest word has."""
        windows = [window for window in sorted({1, 2, trained.hardest}) if window < max(2, levels[-1])]
        return {f"last_{window}": Answers(self.products(problems.elements, window)) for window in windows}

    def score(self, problems: Words, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        right = (answers.tokens == targets).float()
        scores[accuracy_of("product")] = right.gather(1, problems.length[:, None] - 1)[:, 0]
        if len(self.levels()) > 1:
            scores[accuracy_of(self.level_name(levels.start))] = scores[ACCURACY]
        return scores

    def read_rows(self, rows: Rows) -> tuple[Words, Tensor]:
        """Reads the format of the paper's authors, in which the target is every running product, or only the last."""
        word = rows.numbers("input", range(self.order))
        length = word.counts
        lengths = " to ".join(map(str, sorted({self.levels()[0], self.length})))
        require(
            (length >= self.levels()[0]) & (length <= self.length),
            lambda row: f"the word has {length[row]} elements, and task.min_length and task.length allow {lengths}",
        )
        targets = rows.numbers("target", range(self.order))
        require(
            (targets.counts == 1) | (targets.counts == length),
            lambda row: f"target has {targets.counts[row]} numbers, and should have {length[row]}",
        )
        places = torch.arange(self.length)
        first_given = length - targets.counts  # [rows]: 0, or the last place if only the last product is given
        given = (places >= first_given[:, None]) & (places < length[:, None])  # [rows, length]
        products = torch.full(given.shape, IGNORE).masked_scatter(given, targets.values)
        return Words(word.padded(self.length, 0), length, products), length

    def agrees_with(self, problems: Words) -> bool:
        solved = self.products(problems.elements, self.length)
        return bool(((problems.products == solved) | (problems.products == IGNORE)).all())

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        order = self.order
        words: list[Any] = [record.get("word") for record in records]
        for word in words:
            is_a_word = isinstance(word, list) and all(type(each) is int and 0 <= each < order for each in word)
            if not is_a_word or not word:
                raise ValueError(f"an example has a word, a list of elements from 0 to {order - 1}")
        groups = []
        for rows in rows_by_key(map(len, words)):
            length = len(words[rows[0]])
            problems = self._solved(torch.tensor([words[row] for row in rows]), torch.full([len(rows)], length))
            groups.append(Parsed(rows, problems, range(length, length + 1)))
        return groups

    def about(self) -> str:
        return f"give every running product of a word of up to {self.length} elements of the group {self.group.upper()}"

    def decode(self, problems: Words, tokens: Tensor) -> list[Any]:
        return [row[:length] for row, length in zip(tokens.tolist(), problems.length.tolist(), strict=True)]


def _inside(word: Tensor, length: Tensor) -> Tensor:
    """A mask of the positions that lie within each word's length, [examples, length]."""
    return torch.arange(word.shape[1], device=word.device) < length[:, None]


def _shifted(word: Tensor, places: int) -> Tensor:
    """Shifts each word to the right by `places`, and fills its front with the identity."""
    return torch.nn.functional.pad(word, (places, 0))[:, : word.shape[1]]
