"""Reads a range as Hydra, Weights & Biases, Optuna or Ray Tune write it, so that a message can give our form."""

import re
from typing import Any

from search_spaces.load.document import parse

_ENDS = (("min", "max"), ("low", "high"), ("lower", "upper"))
_CALL = re.compile(r"(?:tune\.|tag\(log, *)?(\w+)\(\[?([^()\[\]]*)\]?\)\)?")
_LISTS = ("values", "choices", "categories", "grid_search")


def our_form(value: Any, whole: bool) -> dict[str, Any] | None:
    """Our form of a range in another tool's notation, or None if the value is no such range.

    `whole` says that the setting takes whole numbers.
    """
    if isinstance(value, dict):
        return _from_a_mapping(value, whole)
    return _from_text(value, whole) if isinstance(value, str) else None


def _between(ends: list[Any], whole: bool, logarithmic: bool) -> dict[str, Any]:
    kind = "int" if whole else "uniform"
    return {f"log_{kind}" if logarithmic else kind: ends}


def _from_a_mapping(value: dict[str, Any], whole: bool) -> dict[str, Any] | None:
    for key in _LISTS:
        if isinstance(value.get(key), list):
            return {"choice": value[key]}
    logarithmic = value.get("log") is True or "log" in f"{value.get('distribution')} {value.get('type')}"
    for low, high in _ENDS:
        if low in value and high in value:
            step = value.get("step", value.get("q"))
            return _between([value[low], value[high]], whole, logarithmic) | ({"step": step} if step else {})
    return None


def _from_text(text: str, whole: bool) -> dict[str, Any] | None:
    """Our form of a range that is written as a call, such as `range(1, 5)`, or as values between commas."""
    call = _CALL.fullmatch(text)
    name, inside = call.groups() if call else ("choice", text)
    if not re.fullmatch(r"[\w.+ -]+(,[\w.+ -]+)+", inside):
        return None
    values = [parse(part, "").plain() for part in inside.split(",")]
    has_a_decimal_comma = not whole and re.fullmatch(r"-?\d+,\d+([eE]-?\d+)?", text)
    if has_a_decimal_comma or re.fullmatch(r"\d{1,3}(,0\d\d)+", text):
        return None
    if name in ("choice", "grid_search"):
        return {"choice": values}
    if not all(type(each) in (int, float) for each in values):
        return None
    if name in ("range", "randint"):  # these leave their upper end out
        start, stop = values[:2]
        step = values[2] if len(values) > 2 and values[2] > 0 else 1
        count = -((start - stop) // step)  # (stop - start) / step, rounded up
        return _between([start, start + step * (count - 1)], whole, logarithmic=False) | (
            {"step": step} if step != 1 else {}
        )
    return _between(values[:2], whole, "log" in text) if name in ("interval", "uniform", "loguniform") else None
