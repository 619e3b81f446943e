"""What a trial is given, and what it hands back. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from search_spaces.spec.schema import Asha, Eval


@dataclass(frozen=True)
class Assignment:
    """Everything that determines a trial's results."""

    config: dict[str, Any]
    seed: int
    evaluation: Eval
    asha: Asha | None = None
    objective: str | None = None
    """The metric that a search trial is ranked by. A trial without one is scored on the test split."""
    borrowed_at: tuple[float, ...] = ()
    """The shares of the budget at which other arms borrow this trial's weights."""
    probed: bool = False
    """Whether the trial's encoder is probed when it is tested."""
    compared: str = ""
    """The test metric that arms are compared on. Its score keeps each example's contribution."""
    backend: str = ""
    """The back end to use in place of the config's, which may be an earlier launch's. It may name one fast path."""
    precision: str = "auto"
    """The precision to use if the config says `auto`."""


@dataclass(frozen=True)
class Score:
    """A metric's value on one set of examples."""

    value: float
    examples: int
    deviation: float
    """The standard deviation over the examples."""
    shortcut: float | None = None
    """The best value that one of the task's shortcuts gets on the same examples."""
    shortcut_name: str | None = None
    trained_on: bool = False
    """Whether the task's protocol has these examples in training too."""
    by_example: str = field(default="", repr=False)
    """Each example's contribution, packed by `by_example.py`. Only the metric that arms are compared on has it."""

    @classmethod
    def exact(cls, value: float) -> "Score":
        """A score with no sampling error, for a fact about a run such as its cost."""
        return cls(value, examples=1, deviation=0)


@dataclass(frozen=True)
class Result:
    """A trial's state after some steps. It has metrics if it follows an evaluation."""

    step: int
    flops: float
    progress: float
    stage: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    rungs: tuple[int, ...] = ()
    """The rungs that were reached since the last evaluation."""
    scores: dict[str, Score] = field(default_factory=dict)
    """The test scores in full, at the end of a confirm trial."""
    outcome: Literal["completed", "diverged"] | None = None
    needs_checkpoint: bool = False
    borrowed_at: tuple[float, ...] = ()
    """The points of `Assignment.borrowed_at` at which other arms get this step's weights."""
    hardest: int | None = None
    """The greatest difficulty that the trial or its donors train on."""
