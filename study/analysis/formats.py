"""Formats numbers, durations and lists for people to read."""

import math
import re
from collections.abc import Iterable

_MOST_DECIMALS = 6
_BYTE_UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}


def listed(names: Iterable[str], most: int = 8) -> str:
    """Joins names as in `a, b and c`. A list of over `most` names is cut, and ends as in `b and 5 more`."""
    items = list(names)
    if len(items) > most:
        shown = items[: most - 1]
        items = [*shown, f"{len(items) - len(shown)} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    """A score as text, with digits that suit its size. None gives a dash."""
    if value is None:
        return "-"
    if 0 < abs(value) < 0.01:
        return f"{value:.1e}"
    return format(value, form_for(value))


def form_for(value: float, bounds: tuple[float, float] = (0, 1)) -> str:
    """A format spec that suits the value's size.

    `bounds` are the limits of the value's measure. If they are infinite, as for a loss, a small value keeps three
    significant digits.
    """
    if 0 < abs(value) < 0.1 and math.isinf(bounds[1] - bounds[0]):
        decimals = 2 - math.floor(math.log10(abs(value)))
        return f"z.{decimals}f" if decimals <= _MOST_DECIMALS else ".2e"
    if abs(value) < 20:
        return "z.3f"
    if abs(value) < 1e7:
        return ".0f"
    return ".2e"


def plural(count: int, noun: str) -> str:
    """The count with its noun, such as `1 seed` or `3 seeds`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: float) -> str:
    """A number of bytes as text, such as `1.5 MB` or `20 GB`."""
    unit = next((unit for unit, factor in _BYTE_UNITS.items() if count >= factor), "kB")
    amount = count / _BYTE_UNITS[unit]
    decimals = 0 if amount >= 10 else 1
    return f"{amount:,.{decimals}f} {unit}"


def flops(count: float) -> str:
    """A number of FLOPs as text with at most three significant digits, such as `2.4e10`."""
    return re.sub(r"\.?0*e\+0?", "e", f"{count:.2e}") if count else "0"
