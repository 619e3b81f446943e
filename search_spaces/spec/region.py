"""An arm as a set of points: its ranges, and the configuration at each point."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from search_spaces.spec.paths import flatten, is_range, nest, value_at
from search_spaces.spec.ranges import Coordinate, Range
from search_spaces.spec.schema import Arm
from search_spaces.spec.trial import TrialConfig
from tasks.reading.files import Files

Point = dict[str, Coordinate]
"""A coordinate for each range, by path."""


class Region:
    def __init__(self, arm: Arm, files: Files) -> None:
        self.arm = arm
        self.files = files
        self.written = flatten(arm.model_dump(include={"task", "model", "train"}))
        self.ranges = {path: Range.parse(value) for path, value in self.written.items() if is_range(value)}
        self._steps = {path: axis.steps for path, axis in self.ranges.items()}
        self._unsearched = arm.model_dump(include={"budget", "stages", "plugin"})

    @property
    def discrete(self) -> bool:
        return all(axis.discrete or axis.low == axis.high for axis in self.ranges.values())

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self._steps.values()))

    def grid_point(self, index: int) -> Point:
        """The point with this index in the grid of all ranges' steps. The last range changes fastest."""
        point = {}
        for path, steps in reversed(self._steps.items()):
            index, step = divmod(index, len(steps))
            point[path] = steps[step]
        return point

    def sample(self, generator: random.Random) -> Point:
        return {path: axis.at(generator.random()) for path, axis in self.ranges.items()}

    def locate(self, settings: Mapping[str, Any]) -> Point:
        """The coordinates of the given settings that the arm searches. Empty if one lies outside its range."""
        point = {}
        for path, axis in self.ranges.items():
            value = value_at(settings, path, missing=...)
            if value is ...:
                continue
            coordinate = axis.coordinate(value)
            if coordinate is None:
                return {}
            point[path] = coordinate
        return point

    def test_points(self, most: int) -> Iterator[Point]:
        """The points to validate: the whole grid if it has at most `most`, else its extremes and endless samples."""
        if self.grid_size <= most:
            yield from map(self.grid_point, range(self.grid_size))
            return
        lowest = self.grid_point(0)
        highest = self.grid_point(self.grid_size - 1)
        yield from (lowest, highest)
        for path, axis in self.ranges.items():
            for step in axis.steps if axis.kind == "choice" else (axis.low, axis.high):
                yield from (lowest | {path: step}, highest | {path: step})
        generator = random.Random(0)
        while True:
            yield self.sample(generator)

    def settings(self, point: Point) -> dict[str, Any]:
        """The nested settings of the trial at a point, before validation."""
        values = self.written | {path: axis.value(point[path]) for path, axis in self.ranges.items()}
        settings = nest({path: value for path, value in values.items() if value is not None})
        return {"model": {}, **settings, **self._unsearched}

    def config(self, point: Point) -> TrialConfig:
        """The configuration at a point. Raises ValueError if it is invalid or breaks the arm's constraints."""
        config = TrialConfig.of(self.settings(point), self.files)
        for name, bounds in self.arm.constraints.items():
            value = getattr(config, name)
            if bounds.min is not None and value < bounds.min:
                raise ValueError(f"{value:,.0f} {name} are below constraints.{name}.min ({bounds.min:,.0f})")
            if bounds.max is not None and value > bounds.max:
                raise ValueError(f"{value:,.0f} {name} are above constraints.{name}.max ({bounds.max:,.0f})")
        return config
