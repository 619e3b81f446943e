"""Numbers as people read them."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if 0 < abs(value) < 0.01 else format(value, form_for(value))


def form_for(value: float) -> str:
    """One for scores, one for steps and one for FLOPs."""
    return "z.3f" if abs(value) < 20 else ".0f" if abs(value) < 1e7 else ".2e"
