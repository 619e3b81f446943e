"""The JSON Schema of a space file, with which an editor completes keys and shows what they mean.

It is looser than the reader: any part may be partial, as it is in an arm or a scale.
"""

from typing import Any

from pydantic import BaseModel

from search_spaces.spec.model_kinds import MODELS
from search_spaces.spec.paths import RANGE_KINDS
from search_spaces.spec.schema import Space, Train
from tasks.catalog import TASKS

Schema = dict[str, Any]

_RANGE = {"$ref": "#/$defs/range"}
_NULL = {"type": "null"}
_NUMERAL = {"type": "string", "pattern": r"^[-+]?[\d_.]+([eE][-+]?\d+)?$"}  # YAML 1.1 takes 1e-3 for text


def _object_with(properties: Schema) -> Schema:
    """The schema of a mapping that has only these keys, and dotted ones."""
    dotted: Schema = {r"\.": {}}
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": dotted,
        "additionalProperties": False,
    }


def _loosened(schema: Schema, definitions: Schema, ranges: bool) -> Schema:
    """The schema with null allowed at every level, and with a range allowed too if `ranges`."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        schema = {**definitions[name], **schema}
    notes: Schema = {key: schema[key] for key in ("description", "default") if key in schema}
    forms = [*_forms(schema, definitions, ranges), _NULL]
    if ranges:
        forms.append(_RANGE)
    return {**notes, "anyOf": forms}


def _forms(schema: Schema, definitions: Schema, ranges: bool) -> list[Schema]:
    """The ways to write a value of the schema."""
    if "properties" in schema:
        properties = {name: _loosened(each, definitions, ranges) for name, each in schema["properties"].items()}
        return [_object_with(properties)]
    if "anyOf" in schema:
        return [_loosened(form, definitions, ranges=False) for form in schema["anyOf"]]
    if isinstance(schema.get("additionalProperties"), dict):
        values = _loosened(schema["additionalProperties"], definitions, ranges=False)
        return [{"type": "object", "additionalProperties": values}]
    if "$ref" in schema.get("items", {}):
        return [{"type": "array", "items": _loosened(schema["items"], definitions, ranges=False)}]
    if schema.get("type") in ("integer", "number"):
        return [schema, _NUMERAL]
    return [schema]


def _schema_of(model: type[BaseModel], ranges: bool = False) -> Schema:
    schema = model.model_json_schema()
    return _loosened(schema, schema.get("$defs", {}), ranges)


def json_schema() -> Schema:
    top = _schema_of(Space)["anyOf"][0]["properties"]
    arms = top["arms"]["anyOf"][0]  # the first form is the one that the class declares
    arm = arms["additionalProperties"]["anyOf"][0]["properties"]
    arm["task"] = {"anyOf": [_schema_of(task, ranges=True) for task in TASKS.values()]}
    arm["model"] = {"anyOf": [_schema_of(model, ranges=True) for model in MODELS.values()]}
    arm["train"] = _schema_of(Train, ranges=True)
    arm["budget"]["anyOf"].append(_object_with({"times": {"type": "number", "exclusiveMinimum": 0}}))
    arm["plugin"]["anyOf"].append({"type": "array", "items": {"type": "string"}})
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
            "space": _object_with({"$schema": {"type": "string"}, **top, **arm}),
            "range": {**_object_with({**lists, "step": {}}), "oneOf": [{"required": [kind]} for kind in RANGE_KINDS]},
        },
    }
