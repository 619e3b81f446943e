"""One searched setting: the values that it can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from search_spaces.spec.paths import RANGE_KINDS, flatten, is_range
from tasks.errors import suggest

_MOST_STEPS = 100_000
_EDGE = 0.05  # the share of a continuous range, at each end, that counts as its edge

Coordinate = int | float
"""A value of a range of numbers, or an index into a choice."""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e31


def _rounded(value: float) -> float:
    """The value without the rounding error of added steps, by which 0.1 + 0.2 misses 0.3."""
    return float(f"{value:.12g}")


@dataclass(frozen=True)
class Range:
    """A searched setting's range. For a choice, `low` and `high` are its first and last index."""

    kind: Literal["choice", "int", "log_int", "uniform", "log_uniform"]
    low: Any
    high: Any
    choices: tuple[Any, ...] = ()
    step: Any = None
    """The distance between two coordinates, or None for a continuous range."""

    @classmethod
    def parse(cls, written: dict[str, Any]) -> "Range":
        """Reads a range as a space writes it, such as {int: [1, 4]}. Raises ValueError with what to change."""
        keys = [key for key in written if key != "step"]
        if len(keys) > 1:
            unknown = [key for key in keys if key not in RANGE_KINDS]
            advice = suggest(unknown[0], (*RANGE_KINDS, "step")) if unknown else "Keep one."
            raise ValueError(f"a range has one key, and perhaps a step. {advice}")
        kind: Any = keys[0]
        if "step" in written and kind not in ("int", "uniform"):
            raise ValueError(f"only int and uniform take a step, and this is {kind}.")
        if kind == "choice":
            return cls._of_choices(written[kind])
        low, high = _ends(kind, written[kind])
        step = written.get("step", 1 if kind in ("int", "log_int") else None)
        if "step" in written:
            _check_step(kind, low, high, step)
        return cls(kind, low, high, step=step if step is None else type(low)(step))

    @classmethod
    def _of_choices(cls, values: Any) -> "Range":
        if not isinstance(values, list) or not values:
            raise ValueError("a choice is a list of one or more values, as in {choice: [2, 4]}.")
        inner = flatten({str(index): value for index, value in enumerate(values)})
        if any(map(is_range, inner.values())):
            raise ValueError("a choice holds values, not other ranges. Make them separate arms.")
        return cls("choice", 0, len(values) - 1, tuple(values), step=1)

    @property
    def discrete(self) -> bool:
        return self.step is not None

    @property
    def fractional(self) -> bool:
        return self.kind in ("uniform", "log_uniform")

    @property
    def logarithmic(self) -> bool:
        return self.kind in ("log_int", "log_uniform")

    @property
    def steps(self) -> Sequence[Any]:
        """Every coordinate of a discrete range, or the ends of a continuous one."""
        if not self.discrete:
            return sorted({self.low, self.high})
        if not self.fractional:
            return range(self.low, self.high + 1, self.step)
        count = round((self.high - self.low) / self.step) + 1
        return [_rounded(self.low + number * self.step) for number in range(count)]

    def at(self, quantile: float) -> Coordinate:
        """The coordinate with this share of the range below it."""
        if self.kind == "log_int":  # each whole number owns the reals that round to it
            found = round((self.low - 0.5) * ((self.high + 0.5) / (self.low - 0.5)) ** quantile)
        elif self.kind == "log_uniform":
            found = self.low * (self.high / self.low) ** quantile
        elif self.discrete:
            steps = self.steps
            found = steps[min(int(quantile * len(steps)), len(steps) - 1)]
        else:
            found = self.low + quantile * (self.high - self.low)
        return max(self.low, min(self.high, found))

    def value(self, coordinate: Any) -> Any:
        """The setting's value at a coordinate."""
        if self.kind == "choice":
            return self.choices[coordinate]
        return _rounded(coordinate) if self.fractional and self.discrete else coordinate

    def coordinate(self, value: Any) -> Coordinate | None:
        """The value's index in a choice, or the value itself in a range of numbers. None if it is not in the range."""
        if self.kind == "choice":
            # Python has True == 1, but a boolean must not match a number.
            alike = [each == value and isinstance(each, bool) == isinstance(value, bool) for each in self.choices]
            return alike.index(True) if any(alike) else None
        if not _is_number(value) or value < self.low or value > self.high:
            return None
        coordinate = type(self.low)(value)  # The range's ends decide whether this is an int or a float.
        if not self.discrete:
            return coordinate
        return coordinate if coordinate == value and coordinate in self.steps else None

    @property
    def ends(self) -> tuple[Any, Any]:
        """The least and the greatest value. The range must be one of numbers."""
        return min(self.choices, default=self.low), max(self.choices, default=self.high)

    def edge(self, coordinate: Any) -> Literal["lowest", "highest"] | None:
        """The end of the range at which a coordinate lies, if the range could be widened there."""
        if self.kind == "choice" and (len(self.choices) < 3 or not all(map(_is_number, self.choices))):
            return None
        value = self.value(coordinate)
        low, high = self.ends
        if low == high:
            return None
        scale = math.log if self.logarithmic else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        reach = 0 if self.discrete else _EDGE
        if place >= 1 - reach:
            return "highest"
        is_the_least_possible = low == 0 or (low == 1 and not self.fractional)
        return "lowest" if place <= reach and not is_the_least_possible else None


def _ends(kind: str, values: Any) -> tuple[Any, Any]:
    """The checked low and high end of a range of numbers."""
    if not isinstance(values, list) or len(values) != 2 or not all(map(_is_number, values)):
        raise ValueError(f"a range is two numbers, as in {{{kind}: [low, high]}}.")
    low, high = values
    if low > high:
        raise ValueError(f"the range is the wrong way round. Write {{{kind}: [{high}, {low}]}}.")
    if kind.startswith("log_") and low <= 0:
        raise ValueError(f"a {kind} range must start above 0.")
    if kind in ("uniform", "log_uniform"):
        return float(low), float(high)
    if low % 1 or high % 1 or high - low > 2**50:
        other = kind.replace("int", "uniform")
        raise ValueError(f"a range of {kind} has whole numbers as ends, less than 1e15 apart. Did you mean {other}?")
    return int(low), int(high)


def _check_step(kind: str, low: float, high: float, step: Any) -> None:
    if not _is_number(step) or step <= 0 or (kind == "int" and step % 1):
        raise ValueError(f"its step should be a {'whole ' if kind == 'int' else ''}number above 0.")
    count = (high - low) / step
    if kind == "uniform" and count > _MOST_STEPS:
        raise ValueError(f"its step makes more than {_MOST_STEPS:,} values. Leave it out.")
    if abs(count - round(count)) > 1e-9:
        raise ValueError(f"steps of {step:g} from {low:g} miss {high:g}. End it at {low + int(count) * step:g}.")
