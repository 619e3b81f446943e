"""The JSON Schema of a space file, with which an editor completes keys and shows what they mean.

It is looser than the reader: any part may be partial, as it is in an arm or a scale.
"""

from typing import Any

from pydantic import BaseModel

from models.catalog import MODELS
from search_spaces.spec.paths import RANGE_KINDS
from search_spaces.spec.schema import Space, Train
from tasks.catalog import TASKS

Schema = dict[str, Any]

_RANGE = {"$ref": "#/$defs/range"}
_NULL = {"type": "null"}
_NUMERAL = {"type": "string", "pattern": r"^[-+]?[\d_.]+([eE][-+]?\d+)?$"}  # YAML 1.1 takes 1e-3 for text


def _mapping(properties: Schema) -> Schema:
    dotted: Schema = {r"\.": {}}
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": dotted,
        "additionalProperties": False,
    }


def _loosened(schema: Schema, definitions: Schema, ranges: bool) -> Schema:
    if "$ref" in schema:
        schema = {**definitions[schema["$ref"].rpartition("/")[2]], **schema}
    notes: Schema = {key: schema[key] for key in ("description", "default") if key in schema}
    if "properties" in schema:
        forms = [_mapping({k: _loosened(v, definitions, ranges) for k, v in schema["properties"].items()})]
    elif "anyOf" in schema:
        forms = [_loosened(form, definitions, False) for form in schema["anyOf"]]
    elif isinstance(schema.get("additionalProperties"), dict):
        forms = [
            {
                "type": "object",
                "additionalProperties": _loosened(schema["additionalProperties"], definitions, False),
            }
        ]
    elif "$ref" in schema.get("items", {}):
        forms = [{"type": "array", "items": _loosened(schema["items"], definitions, False)}]
    else:
        forms = [schema, *([_NUMERAL] if schema.get("type") in ("integer", "number") else [])]
    return {**notes, "anyOf": [*forms, _NULL, *([_RANGE] if ranges else [])]}


def _of(model: type[BaseModel], ranges: bool = False) -> Schema:
    schema = model.model_json_schema()
    return _loosened(schema, schema.get("$defs", {}), ranges)


def json_schema() -> Schema:
    top = _of(Space)["anyOf"][0]["properties"]
    arm = top["arms"]["anyOf"][0]["additionalProperties"]["anyOf"][0]["properties"]
    arm["task"] = {"anyOf": [_of(task, ranges=True) for task in TASKS.values()]}
    arm["model"] = {"anyOf": [_of(model, ranges=True) for model in MODELS.values()]}
    arm["train"] = _of(Train, ranges=True)
    arm["budget"]["anyOf"].append(_mapping({"times": {"type": "number", "exclusiveMinimum": 0}}))
    arm["sweep"] = {
        "type": "object",
        "description": "A list of values for each path; each combination is an arm.",
    }
    top["asha"]["anyOf"].append({"type": "boolean"})
    top["notes"]["anyOf"].append({"type": "string"})
    top["scales"] = {"type": "object", "additionalProperties": {"$ref": "#/$defs/space"}}
    lists = {kind: {"type": "array", "minItems": 1} for kind in RANGE_KINDS}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$ref": "#/$defs/space",
        "$defs": {
            "space": _mapping({"$schema": {"type": "string"}, **top, **arm}),
            "range": {**_mapping(lists), "minProperties": 1, "maxProperties": 1},
        },
    }
