"""Nested settings as flat ones, named by dotted paths such as `model.loop.margin`."""

from collections.abc import Iterable, Mapping
from typing import Any

RANGE_KINDS = ("choice", "int", "log_int", "uniform", "log_uniform")


def is_range(value: Any) -> bool:
    return isinstance(value, Mapping) and any(kind in value for kind in RANGE_KINDS)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted path. Lists, ranges and empty mappings stay whole.

    `arms` is never taken for a range, even if an arm is called `uniform`.
    """
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        path = f"{prefix}{name}"
        has_children = isinstance(value, Mapping) and len(value) > 0
        if has_children and (path == "arms" or not is_range(value)):
            flat |= flatten(value, f"{path}.")
        else:
            flat[path] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted path as nested ones. This undoes `flatten`."""
    settings: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        level = settings
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = dict(value) if isinstance(value, Mapping) else value
    return settings


def value_at(settings: Any, path: str, missing: Any = None) -> Any:
    """The value at a dotted path in nested settings, or `missing`."""
    for name in path.split("."):
        settings = settings.get(name, missing) if isinstance(settings, Mapping) else missing
    return settings


def within(path: str, parents: Iterable[str]) -> bool:
    """Whether the path is one of the parents, or lies under one."""
    return any(path == parent or path.startswith(f"{parent}.") for parent in parents)
