"""Numbers as people read them."""

import math
import re
from collections.abc import Iterable

_MOST_DECIMALS = 6


def listed(names: Iterable[str], most: int = 8) -> str:
    """Such as `a, b and c`. A long list ends with the number of names that are left out."""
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
    if value is None:
        return "-"
    if 0 < abs(value) < 0.01:
        return f"{value:.1e}"
    return format(value, form_for(value))


def form_for(value: float, bounds: tuple[float, float] = (0, 1)) -> str:
    """A format that suits the value's size. A small value of a measure without bounds keeps three digits."""
    if 0 < abs(value) < 0.1 and math.isinf(bounds[1] - bounds[0]):
        decimals = 2 - math.floor(math.log10(abs(value)))
        return f"z.{decimals}f" if decimals <= _MOST_DECIMALS else ".2e"
    if abs(value) < 20:
        return "z.3f"
    if abs(value) < 1e7:
        return ".0f"
    return ".2e"


def plural(count: int, noun: str) -> str:
    """Such as `1 seed` or `3 seeds`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: float) -> str:
    """Of bytes."""
    unit, factor = next((each for each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= each[1]), ("kB", 1e3))
    return f"{count / factor:,.{0 if count >= 10 * factor else 1}f} {unit}"


def flops(count: float) -> str:
    """Such as `2.4e10`, with at most three digits."""
    return re.sub(r"\.?0*e\+0?", "e", f"{count:.2e}") if count else "0"
