"""The learning rate over a stage. Each entry of `SCHEDULES` is a value of `train.schedule`."""

import math
from collections.abc import Callable
from typing import Protocol


class Settings(Protocol):
    """The keys of `train` that a schedule reads."""

    @property
    def lr(self) -> float: ...

    @property
    def schedule(self) -> str: ...

    @property
    def warmup(self) -> float: ...

    @property
    def cooldown(self) -> float: ...


Schedule = Callable[[Settings, float], float]
"""Gives the factor on the peak rate, from the share of the stage that is spent. It applies after warm-up."""


def _after_warmup(train: Settings, spent: float) -> float:
    """The progress from 0 to 1 through the part of the stage that follows the warm-up."""
    return max(0.0, spent - train.warmup) / (1 - train.warmup)


SCHEDULES: dict[str, Schedule] = {
    "cosine": lambda train, spent: (1 + math.cos(math.pi * _after_warmup(train, spent))) / 2,
    "linear": lambda train, spent: 1 - _after_warmup(train, spent),
    "constant": lambda train, spent: 1.0,
    "cooldown": lambda train, spent: min(1.0, (1 - spent) / train.cooldown),
}


def learning_rate(train: Settings, before: float, after: float) -> float:
    """The rate of a step that takes the share of the stage that is spent from `before` to `after`."""
    if after < train.warmup:
        return train.lr * after / train.warmup
    return train.lr * SCHEDULES[train.schedule](train, before)
