"""What a model or a shortcut says to a batch, and what that adds to each measure."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Answers(NamedTuple):
    """What a model or a shortcut says to a batch."""

    tokens: Tensor  # [examples, answers]: what the task's `decide` gives, which need not be tokens
    forced: Tensor | None = None  # the same given the true answers before each, where answers are fed back
    losses: Tensor | None = None  # [examples, answers]: of each target, in nats, from a solver that gives chances


class Ratio(NamedTuple):
    """A measure that is one sum over all examples divided by another, as a mean over their tokens is."""

    amounts: Tensor  # [examples]
    counts: Tensor  # [examples]


Scored = Mapping[str, Tensor | Ratio]
"""What each example adds to each measure."""

Shortcuts = Callable[[Any], dict[str, Answers]]
"""From problems to the answers of solvers that do not do the task, by name."""


def of_each_example(scored: Tensor | Ratio) -> Tensor:
    return scored.amounts / scored.counts if isinstance(scored, Ratio) else scored
