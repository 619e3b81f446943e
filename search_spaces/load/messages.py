"""Turns a validation error into a message with the place, the value and what to write instead."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from search_spaces.load.document import Node
from search_spaces.load.foreign_ranges import our_form
from search_spaces.load.schema_lookup import Location, schema_at
from search_spaces.spec.paths import RANGE_KINDS
from search_spaces.spec.plugins import SHIPPED, Kinds
from search_spaces.spec.trial import TrialConfig
from tasks.errors import BadInput, suggest


def show(value: Any) -> str:
    """A value as a user would write it in YAML, cut to 80 characters."""
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False).replace('"', "")
    return text if len(text) <= 80 else f"{text[:77]}..."


def reason(error: ValueError) -> str:
    """The cause of an error in one line."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    text = first["msg"].removeprefix("Value error, ")
    if first["type"] == "value_error":
        return text
    return f"{_dotted(first['loc'])}: {_uncapitalized(text)}"


def _uncapitalized(text: str) -> str:
    return text[0].lower() + text[1:]


def explain(
    error: ValidationError, schema: type[BaseModel], tree: Node, also: Sequence[str] = (), known: Kinds = SHIPPED
) -> BadInput:
    """A validation error as BadInput, with the line, the value and a hint.

    `tree` is what `schema` refused. `also` are further keys that are valid at the top of the tree.
    """
    # A misspelled key explains a missing one, so it is told first.
    first = min(error.errors(), key=lambda found: (found["type"] != "extra_forbidden", found["type"] == "value_error"))
    location = first["loc"]
    kind = first["type"]
    value = first["input"]
    inside_arm = len(location) > 2 and location[0] == "arms"
    path = _dotted(location[2:] if inside_arm else location)
    node = tree.nearest(location)
    if kind == "extra_forbidden":
        parent = schema_at(schema, location[:-1], tree, known)
        valid = list(parent.model_fields) if parent else []
        if len(location) == 1:
            valid += also
        return node.error(f"{path} (set to {show(value)}) is not a known key. {suggest(str(location[-1]), valid)}")
    if kind == "missing":
        examples = {"task": ", as in 'task: {kind: pointer}'", "budget": ", as in 'budget: {flops: 1e12}'"}
        return node.error(f"{path} is required{examples.get(path, '')}.")
    if kind == "kind":
        return tree.nearest([*location, "kind"]).error(f"{path} {first['msg']}")
    text = first["msg"].removeprefix("Value error, ").rstrip(".")
    if kind == "value_error":
        return node.error(f"{path}: {text}." if path else f"{text}.")
    if kind in ("model_type", "dict_type", "model_attributes_type"):
        text = "Input should be a mapping of 'key: value' lines"
    if isinstance(value, bool) and kind in ("int_type", "float_type"):
        text = "Input should be a number"
    if value == {}:
        return node.error(f"{path} has no value. Give it one, or remove the line.")
    text = text.replace("Input should", "it should")
    hint = _hint(value, kind, ranges=schema is TrialConfig)
    if path == "train.optimizer" and known["optimizer"]:
        hint += f" The plug-in's is written as {{kind: {next(iter(known['optimizer']))}}}."
    return node.error(f"{path} is {show(value)}, but {_uncapitalized(text)}.{hint}")


def _hint(value: Any, kind: str, ranges: bool) -> str:
    """Advice for a wrong value, or "". `kind` is pydantic's type of error, and `ranges` says if one may stand here."""
    if ranges and (ours := our_form(value, whole=kind.startswith("int"))):
        return f" To search, write {show(ours)}."
    if isinstance(value, str) and re.fullmatch(r"-?\d[\d., ]*([eE]-?\d+)?", value):
        return " Write numbers as 0.003, 3e-3 or 25_000: with a decimal point, and no comma or space."
    if kind in ("model_type", "dict_type"):
        return ""
    if isinstance(value, list) and ranges:
        return _range_hint(value)
    if isinstance(value, dict) and ranges:
        return f" If this is a range: {suggest(next(iter(value)), RANGE_KINDS)}"
    if isinstance(value, dict):
        return " Only settings under task, model and train can be ranges."
    return ""


def _range_hint(values: list[Any]) -> str:
    """Advice for a list that stands where a range was probably meant."""
    hint = f" To search, write {{choice: {show(values)}}} for these values"
    if len(values) == 2 and all(type(end) in (int, float) for end in values):
        kind = "int" if all(isinstance(end, int) for end in values) else "log_uniform"
        hint += f", or {{{kind}: {show(values)}}} for all between"
    return f"{hint}."


def _dotted(location: Location) -> str:
    return ".".join(str(part) for part in location if part != "[key]")
