"""LEGO: give every variable of a shuffled chain of clauses its value in a group.

    clauses    c = r0 a ;   a = e 1 ;   b = e c ;       a is the element 1, c is a reflected, b is c
    target     0            1           0

Only the first variables of the chain have a loss; accuracy on the later ones is generalization. After Zhang et
al., arXiv 2206.04301, and Redman, Johnson and Robinson, arXiv 2605.05495. The experiences are our reconstruction.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from tasks.answers import Answers
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.measures import ACCURACY, accuracy_of
from tasks.parsing import Parsed, Records
from tasks.reading.rows import Rows, require

# Element 2i is the rotation of a triangle by i corners, and 2i + 1 the reflection i. So 0 and 1 are a group too.
CORNERS = [(0, 1, 2), (0, 2, 1), (1, 2, 0), (1, 0, 2), (2, 0, 1), (2, 1, 0)]
_PUBLISHED_TOKENS = 5


def multiply(first: Tensor, second: Tensor) -> Tensor:
    """The group product: the element that applies `second`, and then `first`."""
    turns = first // 2 + (1 - 2 * (first % 2)) * (second // 2)
    return 2 * (turns % 3) + (first + second) % 2


def _reflection(experience: Any) -> Any:
    """The element that flips the values of an experience, for one experience or a tensor of them."""
    return 2 * experience + 1


class Chains(NamedTuple):
    names: Tensor  # [examples, variables], in the chain's order
    first: Tensor  # [examples]: the first variable's value
    operations: Tensor  # [examples, variables]: the first is the identity
    order: Tensor  # [examples, variables]: the place in the chain of each clause as it is shown
    experience: Tensor  # [examples]: the experience that the chain starts in


def values(chains: Chains) -> Tensor:
    """The value of every variable, [examples, variables], in the chain's order."""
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
    headings = ("names,first,operations,order",)

    @field_validator("experiences", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else value

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.supervised > self.variables or self.variables > self.names:
            raise ValueError("supervised must be at most variables, and variables at most names")
        if self.mixed and not self.shared_element:
            raise ValueError("mixed chains need shared_element: true")
        return self

    @property
    def order(self) -> int:
        """How many elements the group has."""
        return 6 if self.group == "d3" else 2

    @property
    def pool(self) -> list[int]:
        """The experiences that chains are drawn from."""
        return sorted(set(self.experiences)) if self.group == "d3" else [0]

    def levels(self) -> range:
        return range(self.variables, self.variables + 1)

    def layout(self) -> Layout:
        compact = self.encoding == "compact"
        stride = 1 if compact else _PUBLISHED_TOKENS
        return Layout(
            vocabulary=2 * self.order + (2 * self.names if compact else self.names + 2),  # see _clause_fields
            length=stride * self.variables,
            classes=self.order,
            answers=self.variables,
            hardest=self.variables,
            stride=stride,
            ordered=not compact,
        )

    def draw(self, draws: Draws, levels: range) -> Chains:
        experiences = self._draw_experiences(draws)  # [examples, variables]
        flips = draws.integers(2, self.variables)  # [examples, variables]: 1 for a reflection, 0 for the identity
        start = experiences[:, 0]
        # An experience has two elements: a rotation, and that rotation reflected.
        rotation = torch.zeros_like(start) if self.shared_element else (-2 * start) % 6
        first = multiply(flips[:, 0] * _reflection(start), rotation)

        operations = [torch.zeros_like(first)]
        current = start
        value = first  # only a mixed chain needs it, to see when it is at the shared element
        for place in range(1, self.variables):
            if self.mixed:
                current = torch.where(value == 0, experiences[:, place], current)
            operations.append(flips[:, place] * _reflection(current))
            if self.mixed:
                value = multiply(operations[-1], value)

        names = draws.permutation(self.names)[:, : self.variables]
        order = draws.permutation(self.variables)
        return Chains(names, first, torch.stack(operations, dim=1), order, start)

    def _draw_experiences(self, draws: Draws) -> Tensor:
        """A random experience of the pool for each variable, [examples, variables].

        Indexing a table of the pool instead would copy that table to the device.
        """
        picks = draws.integers(len(self.pool), self.variables)
        experiences = torch.zeros_like(picks)
        for index, experience in enumerate(self.pool):
            experiences = experiences.masked_fill(picks == index, experience)
        return experiences

    def encode(self, problems: Chains, layout: Layout, levels: range) -> Batch:
        order = problems.order
        fields = [field.gather(1, order) for field in self._clause_fields(problems)]
        tokens = torch.stack(fields, dim=2)  # [examples, variables, fields]
        if self.encoding == "published":
            tokens = tokens.flatten(1)
        targets = values(problems).gather(1, order)  # [examples, variables]
        targets = targets.masked_fill(order >= self.supervised, IGNORE)
        # After t steps of work, the first t variables are known.
        steps = torch.arange(self.variables, device=tokens.device)
        trace = torch.where(order[:, :, None] <= steps, targets[:, :, None], IGNORE)  # [examples, variables, steps]
        return Batch(tokens, targets, trace)

    def _clause_fields(self, problems: Chains) -> list[Tensor]:
        """The tokens of the clauses in the chain's order, as one [examples, variables] for each field.

        The vocabulary holds the elements as values, the elements as operations, and the names. The compact
        encoding adds the names as arguments, as it sums a clause's embeddings. The published one adds "=" and ";".
        """
        names = 2 * self.order + problems.names
        operations = self.order + problems.operations
        first = problems.first[:, None]
        if self.encoding == "compact":
            arguments = torch.cat([first, names[:, :-1] + self.names], dim=1)
            return [names, operations, arguments]
        arguments = torch.cat([first, names[:, :-1]], dim=1)
        equals = 2 * self.order + self.names
        semicolon = equals + 1
        return [names, torch.full_like(names, equals), operations, arguments, torch.full_like(names, semicolon)]

    def identity(self, problems: Chains, layout: Layout) -> Tensor:
        """Identifies a chain, whatever the order in which its clauses are shown."""
        clauses = torch.stack([1 + problems.names, problems.operations], dim=2)
        return torch.cat([problems.first[:, None], clauses.flatten(1)], dim=1)

    def solve(self, problem: Any) -> list[int]:
        state = CORNERS[problem.first]
        known = []
        for operation in problem.operations:
            state = tuple(CORNERS[operation][corner] for corner in state)
            known.append(CORNERS.index(state))
        return [known[place] if place < self.supervised else IGNORE for place in problem.order]

    def shortcuts(self, problems: Chains, levels: range, trained: Layout) -> dict[str, Answers]:
        shown = problems.operations.gather(1, problems.order)  # [examples, variables]
        first = problems.first[:, None]  # [examples, 1]
        # A flip-flop's operations commute, so all of them in any order give the last variable.
        parity = first
        for operation in shown.split(1, dim=1):
            parity = multiply(operation, parity)
        guesses = {"first_value": first, "own_operation": multiply(shown, first), "parity_of_all": parity}
        return {name: Answers(guess.expand_as(shown)) for name, guess in guesses.items()}

    def score(self, problems: Chains, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        scores = super().score(problems, targets, answers, levels)
        in_chain_order = answers.tokens.gather(1, problems.order.argsort(dim=1))
        right = in_chain_order == values(problems)  # [examples, variables]
        for place in range(self.variables):
            scores[accuracy_of(f"a{place + 1}")] = right[:, place].float()
        for name, members in self._experience_slices(problems).items():
            scores[accuracy_of(name)] = scores[ACCURACY].where(members, torch.nan)
        return scores | self._operation_scores(problems, right)

    def _experience_slices(self, problems: Chains) -> dict[str, Tensor]:
        """For each slice by experience, a mask of its examples, [examples]."""
        if len(self.pool) == 1:
            return {}
        if not self.mixed:
            return {f"experience_{experience}": problems.experience == experience for experience in self.pool}
        # Each element but the shared one belongs to one experience, so a chain that visits two has crossed over.
        visited = values(problems)[:, : self.supervised]
        another = (visited != 0) & (visited != visited.amax(dim=1, keepdim=True))
        return {"crossing": another.any(dim=1)}

    def _operation_scores(self, problems: Chains, right: Tensor) -> dict[str, Tensor]:
        """The accuracy of each operation, counted only where the variable that it acts on was right."""
        operations = problems.operations[:, 1 : self.supervised]  # [examples, supervised - 1]
        argument_right = right[:, : self.supervised - 1]
        result_right = right[:, 1 : self.supervised]
        elements = {"identity": 0}
        elements |= {f"reflection_{experience}": _reflection(experience) for experience in self.pool}
        scores = {}
        for name, element in elements.items():
            counted = (operations == element) & argument_right
            scores[accuracy_of(name)] = (counted & result_right).sum(1) / counted.sum(1)
        return scores

    def about(self) -> str:
        return f"work out a chain of {self.variables} variables, each of which is an operation on the one before"

    def continual_measures(self) -> dict[str, str]:
        measures = {"task_accuracy": accuracy_of(f"a{self.supervised}")}
        if self.supervised < self.variables:
            measures["generalization_accuracy"] = accuracy_of(f"a{self.supervised + 1}")
        return measures

    def read_rows(self, rows: Rows) -> tuple[Chains, Tensor]:
        names = rows.several("names", range(self.names), count=self.variables)
        order = rows.several("order", range(self.variables), count=self.variables)
        ascending = torch.stack([names, order]).sort().values  # [2, rows, variables]
        distinct = ascending.diff().all(dim=2).all(dim=0)  # [rows]
        require(distinct, lambda _: "names and order each hold no number twice")
        first = rows.single("first", range(self.order))
        later = rows.several("operations", range(self.order), count=self.variables - 1)
        # The chain starts in the experience of its first reflection.
        reflection = later.gather(1, (later % 2).argmax(dim=1, keepdim=True))[:, 0]
        experience = torch.where(reflection % 2 == 1, reflection // 2, self.pool[0])
        operations = torch.nn.functional.pad(later, (1, 0))
        return Chains(names, first, operations, order, experience), torch.full_like(first, self.variables)

    def agrees_with(self, problems: Chains) -> bool:
        return True  # a file has no targets

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        order = self.order
        elements = []
        for record in records:
            operations = record.get("operations")
            if not isinstance(operations, list) or len(operations) != self.variables - 1:
                raise ValueError(f"an example has first, an element, and operations, a list of {self.variables - 1}")
            elements += [record.get("first"), *operations]
        if not all(type(element) is int and 0 <= element < order for element in elements):
            raise ValueError(f"first and operations hold elements, numbered from 0 to {order - 1}")
        given = torch.tensor(elements).view(len(records), self.variables)  # the first value, and then the operations
        places = torch.arange(self.variables).repeat(len(records), 1)  # [examples, variables]
        chains = Chains(
            names=places,
            first=given[:, 0],
            operations=torch.nn.functional.pad(given[:, 1:], (1, 0)),
            order=places,
            experience=torch.zeros(len(records), dtype=torch.int64),
        )
        return [Parsed(list(range(len(records))), chains, self.levels())]

    def check_fits(self, layout: Layout) -> None:
        own = self.layout()
        if (own.vocabulary, own.classes, own.stride) != (layout.vocabulary, layout.classes, layout.stride):
            raise ValueError("group, names and encoding must be those that the model is built for")
        if own.ordered:  # without positions, a model can be given a chain of any length
            super().check_fits(layout)

    def slice_name(self, changes: Mapping[str, Any]) -> str:
        if "experiences" in changes:
            changes = {**changes, "experiences": "_".join(map(str, self.pool))}
        return super().slice_name(changes)

    def idle_settings(self) -> dict[str, str]:
        names = ("experiences", "shared_element", "mixed") if self.group == "z2" else ()
        return dict.fromkeys(names, "the group z2 is a single flip-flop")
