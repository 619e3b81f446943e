"""LEGO: give every variable of a shuffled chain of clauses its value in a group.

    clauses    c = r0 a ;   a = e 1 ;   b = e c ;       a is the element 1, c is a reflected, b is c
    target     0            1           0

Only the first variables of the chain have a loss; accuracy on the later ones is generalization. After Zhang et
al., arXiv 2206.04301, and Redman, Johnson and Robinson, arXiv 2605.05495. The experiences are our reconstruction.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws

# Element 2i is the rotation of a triangle by i corners, and 2i + 1 the reflection i. So 0 and 1 are a group too.
CORNERS = [(0, 1, 2), (0, 2, 1), (1, 2, 0), (1, 0, 2), (2, 0, 1), (2, 1, 0)]
_PUBLISHED_TOKENS = 5


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """The element that does `second`, then `first`."""
    turns = first // 2 + (1 - 2 * (first % 2)) * (second // 2)
    return 2 * (turns % 3) + (first + second) % 2


class Chains(NamedTuple):
    names: Tensor  # [examples, variables], in the chain's order
    first: Tensor  # [examples]: the first variable's value
    operations: Tensor  # [examples, variables]: the first is the identity
    order: Tensor  # [examples, variables]: the place in the chain of each clause as it is shown
    experience: Tensor  # [examples]: the one that the chain starts in


def values(chains: Chains) -> Tensor:
    """[examples, variables], in the chain's order."""
    found = [chains.first]
    for operation in chains.operations.unbind(1)[1:]:
        found.append(multiply(operation, found[-1]))
    return torch.stack(found, dim=1)


class Lego(Task):
    kind: Literal["lego"] = "lego"
    group: Literal["z2", "d3"] = Field("d3", description="The two-element group, or the symmetries of a triangle.")
    variables: int = Field(6, ge=2, le=256, description="The length of a chain.")
    supervised: int = Field(4, ge=1, description="How many of the first variables have a loss.")
    names: int = Field(10, ge=2, le=4096, description="How many names a variable can have.")
    encoding: Literal["compact", "published"] = Field("compact", description="One token a clause, or five.")
    experiences: tuple[Annotated[int, Field(ge=0, le=2)], ...] = Field(
        (0, 1, 2), min_length=1, description="The flip-flops that chains come from, each with its own reflection."
    )
    shared_element: bool = Field(False, description="Every experience holds the identity; else they share nothing.")
    mixed: bool = Field(False, description="A chain may pass from one experience to another at the shared element.")

    presentation = frozenset({"encoding"})

    @field_validator("experiences", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else value

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not self.supervised <= self.variables <= self.names:
            raise ValueError("supervised must be at most variables, and variables at most names")
        if self.mixed and not self.shared_element:
            raise ValueError("mixed chains need shared_element: true")
        return self

    @property
    def order(self) -> int:
        return 6 if self.group == "d3" else 2

    @property
    def pool(self) -> list[int]:
        return sorted(set(self.experiences)) if self.group == "d3" else [0]

    def levels(self) -> range:
        return range(self.variables, self.variables + 1)

    def layout(self) -> Layout:
        compact = self.encoding == "compact"
        stride = 1 if compact else _PUBLISHED_TOKENS
        return Layout(
            vocabulary=2 * self.order + (2 * self.names if compact else self.names + 2),
            length=stride * self.variables,
            classes=self.order,
            answers=self.variables,
            hardest=self.variables,
            stride=stride,
            ordered=not compact,
        )

    def draw(self, draws: Draws, levels: range) -> Chains:
        picks = draws.integers(len(self.pool), self.variables)
        picks = sum((picks == index) * experience for index, experience in enumerate(self.pool)) + 0 * picks
        flips = draws.integers(2, self.variables)
        experience = picks[:, 0]
        home = 0 * experience if self.shared_element else (-2 * experience) % 6  # the element that is a rotation
        first = value = multiply(flips[:, 0] * (2 * experience + 1), home)
        operations, current = [0 * first], experience
        for place in range(1, self.variables):
            if self.mixed:
                current = torch.where(value == 0, picks[:, place], current)
            operations.append(flips[:, place] * (2 * current + 1))
            value = multiply(operations[-1], value) if self.mixed else value
        names = draws.permutation(self.names)[:, : self.variables]
        return Chains(names, first, torch.stack(operations, dim=1), draws.permutation(self.variables), experience)

    def encode(self, problems: Chains, layout: Layout, levels: range) -> Batch:
        # Tokens: the elements as values, the elements as operations, the names, then the names as arguments
        # (compact, where a clause is the sum of its fields' embeddings) or "=" and ";" (published).
        names, extra = 2 * self.order + problems.names, 2 * self.order + self.names
        compact = self.encoding == "compact"
        arguments = torch.cat([problems.first[:, None], names[:, :-1] + compact * self.names], dim=1)
        fields = [names, self.order + problems.operations, arguments]
        if not compact:
            fields = [names, 0 * names + extra, *fields[1:], 0 * names + extra + 1]
        tokens = torch.stack([field.gather(1, problems.order) for field in fields], dim=2)
        targets = values(problems).gather(1, problems.order).masked_fill(problems.order >= self.supervised, IGNORE)
        # After t steps of work, the first t variables are known.
        steps = torch.arange(self.variables, device=tokens.device)
        trace = torch.where(problems.order[:, :, None] <= steps, targets[:, :, None], IGNORE)
        return Batch(tokens if compact else tokens.flatten(1), targets, trace)

    def solve(self, problem: Any) -> list[int]:
        state, known = CORNERS[problem.first], []
        for operation in problem.operations:
            state = tuple(CORNERS[operation][corner] for corner in state)
            known.append(CORNERS.index(state))
        return [known[place] if place < self.supervised else IGNORE for place in problem.order]

    def shortcuts(self, problems: Chains, levels: range, trained: Layout) -> dict[str, Answers]:
        shown, first = problems.operations.gather(1, problems.order), problems.first[:, None]
        # A flip-flop's operations commute, so all of them in any order give the last variable.
        parity = reduce(lambda value, operation: multiply(operation, value), shown.split(1, dim=1), first)
        guesses = {"first_value": first, "own_operation": multiply(shown, first), "parity_of_all": parity}
        return {name: Answers(guess.expand_as(shown)) for name, guess in guesses.items()}

    def score(self, problems: Chains, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        right = answers.tokens.gather(1, problems.order.argsort(dim=1)) == values(problems)  # in the chain's order
        for place in range(self.variables):
            scores[f"a{place + 1}/accuracy"] = right[:, place].float()
        for experience in self.pool if len(self.pool) > 1 and not self.mixed else ():
            scores[f"experience_{experience}/accuracy"] = scores["accuracy"].where(
                problems.experience == experience, torch.nan
            )
        if self.mixed and len(self.pool) > 1:
            visited = values(problems)[:, : self.supervised]  # each element but the shared one is of one experience
            crossing = ((visited != 0) & (visited != visited.amax(dim=1, keepdim=True))).any(dim=1)
            scores["crossing/accuracy"] = scores["accuracy"].where(crossing, torch.nan)
        # An operation is blamed only where the variable that it acts on was right.
        for name, element in {"identity": 0, **{f"reflection_{e}": 2 * e + 1 for e in self.pool}}.items():
            asked = ((problems.operations[:, 1:] == element) & right[:, :-1])[:, : self.supervised - 1]
            scores[f"{name}/accuracy"] = (asked & right[:, 1 : self.supervised]).sum(1) / asked.sum(1)
        return scores

    def continual_measures(self) -> dict[str, str]:
        measures = {"task_accuracy": f"a{self.supervised}/accuracy"}
        if self.supervised < self.variables:
            measures["generalization_accuracy"] = f"a{self.supervised + 1}/accuracy"
        return measures

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Chains, range]:
        first, operations = record.get("first"), record.get("operations")
        if not isinstance(operations, list) or len(operations) != self.variables - 1:
            raise ValueError(f"an example has first, an element, and operations, a list of {self.variables - 1}")
        if not all(type(element) is int and 0 <= element < self.order for element in [first, *operations]):
            raise ValueError(f"first and operations hold elements, numbered from 0 to {self.order - 1}")
        places = torch.arange(self.variables)[None]
        return Chains(
            places, torch.tensor([first]), torch.tensor([[0, *operations]]), places, places[:, 0]
        ), self.levels()

    def check_fits(self, layout: Layout) -> None:
        own = self.layout()
        if (own.vocabulary, own.classes, own.stride) != (layout.vocabulary, layout.classes, layout.stride):
            raise ValueError("group, names and encoding must be those that the model is built for")
        if own.ordered:  # without positions, a model can be given a chain of any length
            super().check_fits(layout)

    def slice_name(self, changes: Mapping[str, Any]) -> str:
        return super().slice_name(
            {**changes, "experiences": "_".join(map(str, self.pool))} if "experiences" in changes else changes
        )

    def idle_settings(self) -> dict[str, str]:
        names = ("experiences", "shared_element", "mixed") if self.group == "z2" else ()
        return dict.fromkeys(names, "the group z2 is a single flip-flop")
