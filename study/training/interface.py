"""What a trial is given, and what it hands back. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from search_spaces.spec.schema import Asha, Eval


@dataclass(frozen=True)
class Assignment:
    """All that decides a trial's numbers."""

    config: dict[str, Any]
    seed: int
    evaluation: Eval
    asha: Asha | None = None
    objective: str | None = None
    """The metric that a search trial is ranked by. A trial without one is scored on the test split."""
    borrowed_at: tuple[float, ...] = ()
    """The shares of the budget at which other arms borrow this trial's weights."""
    probed: bool = False
    compared: str = ""
    """The test metric whose score keeps each example's part."""
    backend: str = ""
    """In place of the config's, which may be from an earlier launch. It can also name one fast path."""
    precision: str = "auto"
    """What `auto` in the config stands for."""


@dataclass(frozen=True)
class Score:
    """A metric's value on one set of examples."""

    value: float
    examples: int
    deviation: float
    """The standard deviation over the examples."""
    shortcut: float | None = None
    shortcut_name: str | None = None
    trained_on: bool = False
    """Whether the task's protocol has these examples in training too."""
    by_example: str = field(default="", repr=False)
    """Of the metric that verdicts rest on, in the form of `by_example.py`."""

    @classmethod
    def exact(cls, value: float) -> "Score":
        """A fact about a run, such as its cost, which is no mean over examples."""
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
    """Those of the assignment that this step's weights stand for."""
    hardest: int | None = None
    """The greatest difficulty that the trial or its donors train on."""
