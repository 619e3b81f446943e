"""The answers of a model or a shortcut to a batch, and the scores that a task gives them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Answers(NamedTuple):
    """The answers of a model or a shortcut to a batch."""

    tokens: Tensor  # [examples, answers]: what the task's `decide` gives, which need not be tokens
    forced: Tensor | None = None  # [examples, answers]: the answers under teacher forcing, where answers are fed back
    losses: Tensor | None = None  # [examples, answers]: each target's loss in nats, if there are probabilities


class Ratio(NamedTuple):
    """A measure that is one sum over all examples divided by another, such as a mean over their tokens."""

    amounts: Tensor  # [examples]
    counts: Tensor  # [examples]


Scored = Mapping[str, Tensor | Ratio]
"""For each measure, what each example contributes to it."""

Shortcuts = Callable[[Any], dict[str, Answers]]
"""Maps problems to the answers of each shortcut, by name. A shortcut is a solver that does not do the task."""


def of_each_example(scored: Tensor | Ratio) -> Tensor:
    """Each example's own value of a measure, [examples]."""
    return scored.amounts / scored.counts if isinstance(scored, Ratio) else scored
