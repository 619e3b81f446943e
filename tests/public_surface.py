"""Lists all that a user's program may rely on, one line a promise.

`python tests/public_surface.py` adds today's lines to `fixtures/public_surface.txt`. It never takes one out.
"""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import yaml
from pydantic import BaseModel
from support import what_it_needs

from search_spaces.load.catalog import shipped
from search_spaces.load.file_settings import Origin
from search_spaces.load.json_schema import json_schema
from search_spaces.load.merge import parse_setting
from search_spaces.load.reader import load
from study import api, plugin
from study.cli.arguments import build_parser

PROMISES = Path(__file__).parent / "fixtures" / "public_surface.txt"
# Users get these from the library, and never make one.
NOT_CONSTRUCTED = {
    "Model",
    "Space",
    "Sizes",
    "Inputs",
    "BadInput",
    "StudyFailed",
    "Looped",
    "Transformer",
    "Rows",
    "BadRow",
    "Table",
}
# Of our own model's classes, only what the manual names is promised.
DOCUMENTED = {
    "Attention": {"scores", "mix"},
    "Block": {"attention_class", "mlp"},
    "Loop": set(),
    "Looped": {"begin", "step", "read"},
    "DataFile": {"name", "read_bytes", "read_text", "lines"},
    "Examples": {"of_table", "at"},
    "Rows": set(),
    "Table": {"with_columns"},
    "Transformer": {"blocks", "begin", "step", "update", "read"},
    "TransformerConfig": {"block_class", "network_class", "build"},
}
INTERNAL = {
    "ModelConfig": {
        "check_takes_length",
        "check_takes_segments",
        "inseparable",
        "has_formula",
        "is_in",
        "passes_through_shorter_runs",
        "run_flops",
        "sets_the_gate_bias",
    },
    "Task": {
        *("examples_in", "generates", "has_a_solver", "lacking", "scores_copies", "study_files"),
        *("picks_the_likeliest", "uses_cross_entropy"),
    },
    "Batch": {"parts", "with_weights"},
    "Layout": {"sizing", "stretched_for"},
}


def public_members(cls):
    names = {name for name in vars(cls) if not name.startswith(("_", "model_"))}
    return DOCUMENTED.get(cls.__name__, names) - INTERNAL.get(cls.__name__, set())


def arguments(owner, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{owner} requires {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters):
        position = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{owner} takes {each.name} {position}{default}"


def members(owner, cls):
    if issubclass(cls, BaseModel):
        yield from (f"{owner}.{name}" for name in cls.model_fields)
    elif cls.__name__ not in NOT_CONSTRUCTED and not issubclass(cls, str):
        yield from arguments(owner, cls)
    if dataclasses.is_dataclass(cls):
        yield from (f"{owner}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    for name in public_members(cls):
        yield f"{owner}.{name}"
        if inspect.isroutine(getattr(cls, name)):
            yield from arguments(f"{owner}.{name}", getattr(cls, name))


def python_names():
    for module in (api, plugin):
        for name in module.__all__:
            value = getattr(module, name)
            owner = f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield f"{owner} is a class"
                yield from members(owner, value)
            elif inspect.isfunction(value):
                yield from arguments(owner, value)
            else:
                yield f"{owner} = {value!r}"
    for base in (plugin.Task, plugin.ModelConfig):
        for name in public_members(base) - base.__abstractmethods__:
            yield f"a subclass of {base.__name__} may leave out {name}"


def flags():
    [commands] = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        for place, action in enumerate(positional):
            yield f"study {command} takes {action.metavar} at {place}, count {action.nargs}"
        for action in parser._actions:
            for flag in action.option_strings:
                usage = f"count {action.nargs}, default {action.default!r}, required {action.required}"
                yield f"study {command} {flag}: {usage}"


def keys(schema, path="space"):
    """Each key of a space file, with its default, the values that it lists and its limits."""
    for form in schema.get("anyOf", ()):
        yield from keys(form, path)
    if "kind" in schema.get("properties", ()) and re.search(r"\.(task|model)$", path):
        path += f"[{schema['properties']['kind']['default']}]"
    for name, inner in schema.get("properties", {}).items():
        if name != "arms":  # an arm's keys are also at the top level
            yield f"{path}.{name}"
            yield from keys(inner, f"{path}.{name}")
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from keys(inner, f"{path}.*")
    if "default" in schema and not isinstance(schema["default"], dict):
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for value in schema.get("enum", ()):
        yield f"{path} can be {value}"


def shipped_names():
    for name, path in shipped().items():
        for scale in [None, *yaml.safe_load(path.read_text())["scales"]]:
            yield f"{name} has the scale {scale}"
            arms = load(name, scale, list(map(parse_setting, what_it_needs(name))), Origin()).space.arms
            yield from (f"{name} at {scale} has the arm {arm}" for arm in arms)


def surface():
    definitions = json_schema()["$defs"]
    ranges = (f"a range can be {kind}" for kind in definitions["range"]["properties"])
    return {*python_names(), *flags(), *keys(definitions["space"]), *ranges, *shipped_names()}


if __name__ == "__main__":
    promised = set(PROMISES.read_text().splitlines()) if PROMISES.exists() else set()
    PROMISES.write_text("".join(f"{line}\n" for line in sorted(promised | surface())))
