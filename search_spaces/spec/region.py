"""An arm as a set of points: its ranges, and the configuration at each point."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from search_spaces.errors import suggest
from search_spaces.spec.files import Files
from search_spaces.spec.paths import RANGE_KINDS, flatten, is_range, nest
from search_spaces.spec.schema import Arm
from search_spaces.spec.trial import TrialConfig

Point = dict[str, int | float]
"""A coordinate for each range, by path. That of a choice is its index."""


@dataclass(frozen=True)
class Range:
    kind: Literal["choice", "int", "uniform", "log_uniform"]
    low: Any
    high: Any
    choices: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, written: dict[str, Any]) -> "Range":
        """Raises ValueError with what to change."""
        if len(written) > 1:
            extra = next((name for name in written if name not in RANGE_KINDS), None)
            raise ValueError(f"a range has one key. {suggest(extra, RANGE_KINDS) if extra else 'Keep one.'}")
        kind: Any = next(iter(written))
        values = written[kind]
        if kind == "choice":
            if not isinstance(values, list) or not values:
                raise ValueError("a choice is a list of one or more values, as in {choice: [2, 4]}.")
            if any(map(is_range, flatten(dict(enumerate(values))).values())):  # type: ignore[arg-type]
                raise ValueError("a choice holds values, not other ranges. Make them separate arms.")
            return cls(kind, 0, len(values) - 1, tuple(values))
        pair = isinstance(values, list) and len(values) == 2
        if not pair or not all(type(end) in (int, float) and abs(end) < 1e31 for end in values):
            raise ValueError(f"a range is two numbers, as in {{{kind}: [low, high]}}.")
        low, high = values
        if low > high:
            raise ValueError(f"the range is the wrong way round. Write {{{kind}: [{high}, {low}]}}.")
        if kind == "log_uniform" and low <= 0:
            raise ValueError("a log_uniform range must start above 0.")
        if kind != "int":
            return cls(kind, float(low), float(high))
        if low % 1 or high % 1 or high - low > 2**50:
            raise ValueError("an int range has whole numbers as ends, less than 1e15 apart. Did you mean uniform?")
        return cls(kind, int(low), int(high))

    @property
    def discrete(self) -> bool:
        return self.kind in ("choice", "int")

    @property
    def steps(self) -> Sequence[Any]:
        """Every coordinate of a discrete range, or the ends of a continuous one."""
        return range(self.low, self.high + 1) if self.discrete else sorted({self.low, self.high})

    def at(self, quantile: float) -> int | float:
        """The coordinate with this share of the range below it."""
        if self.discrete:
            found = self.low + int(quantile * len(self.steps))
        elif self.kind == "uniform":
            found = self.low + quantile * (self.high - self.low)
        else:
            found = self.low * (self.high / self.low) ** quantile
        return min(self.high, found)

    def value(self, coordinate: Any) -> Any:
        return self.choices[coordinate] if self.kind == "choice" else coordinate


class Region:
    def __init__(self, arm: Arm, files: Files) -> None:
        self.arm = arm
        self.files = files
        self.written = flatten(arm.model_dump(include={"task", "model", "train"}))
        self._unsearched = arm.model_dump(include={"budget", "stages", "plugin"})
        self.ranges = {path: Range.parse(value) for path, value in self.written.items() if is_range(value)}

    @property
    def discrete(self) -> bool:
        return all(axis.discrete or axis.low == axis.high for axis in self.ranges.values())

    @property
    def grid_size(self) -> int:
        return math.prod(len(axis.steps) for axis in self.ranges.values())

    def grid_point(self, index: int) -> Point:
        """A point of the grid of every range's steps, counted with the last range turning fastest."""
        point = {}
        for path, axis in reversed(self.ranges.items()):
            index, step = divmod(index, len(axis.steps))
            point[path] = axis.steps[step]
        return point

    def sample(self, generator: random.Random) -> Point:
        return {path: axis.at(generator.random()) for path, axis in self.ranges.items()}

    def test_points(self, most: int) -> Iterator[Point]:
        """The whole grid if it has at most this many points; else its extremes, then random points without end."""
        if self.grid_size <= most:
            yield from map(self.grid_point, range(self.grid_size))
            return
        lowest, highest = self.grid_point(0), self.grid_point(self.grid_size - 1)
        yield from (lowest, highest)
        for path, axis in self.ranges.items():
            for step in axis.steps if axis.kind == "choice" else (axis.low, axis.high):
                yield from (lowest | {path: step}, highest | {path: step})
        yield from map(self.sample, itertools.repeat(random.Random(0)))

    def settings(self, point: Point) -> dict[str, Any]:
        values = {path: axis.value(point[path]) for path, axis in self.ranges.items()}
        settings = nest({path: value for path, value in (self.written | values).items() if value is not None})
        return {"model": {}, **settings, **self._unsearched}

    def config(self, point: Point) -> TrialConfig:
        """Raises ValueError, or its subclass ValidationError, where the point is not a valid one."""
        config = TrialConfig.of(self.settings(point), self.files)
        for name, bounds in self.arm.constraints.items():
            value = getattr(config, name)
            if bounds.min is not None and value < bounds.min:
                raise ValueError(f"{value:,.0f} {name} are below constraints.{name}.min ({bounds.min:,.0f})")
            if bounds.max is not None and value > bounds.max:
                raise ValueError(f"{value:,.0f} {name} are above constraints.{name}.max ({bounds.max:,.0f})")
        return config
