"""Turns numbers back into text for a plug-in's settings that take text. The parser reads even "007" as a number."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from pydantic import BaseModel

from search_spaces.load.document import Node
from search_spaces.load.schema_lookup import leaf_types
from search_spaces.spec import plugins
from tasks.reading.files import Files


def _text_fields(schema: type[BaseModel]) -> set[str]:
    """The names of the fields that take text and no number, in this class and in those nested in it."""
    names = set()
    for name, field in schema.model_fields.items():
        leaves = leaf_types(field.annotation)
        if str in leaves and not leaves & {int, float}:
            names.add(name)
        for leaf in leaves - {schema}:
            if isinstance(leaf, type) and issubclass(leaf, BaseModel):
                names |= _text_fields(leaf)
    return names


def _text_fields_of(arm: Node, section: str, files: Files) -> set[str]:
    """The text fields of an arm's `task` or `model`, if the arm has a plug-in."""
    plugin = arm.find(["plugin"])
    kind = arm.find([section, "kind"])
    if plugin is None or kind is None or not isinstance(plugin.value, str) or not isinstance(kind.value, str):
        return set()
    schema = plugins.kinds(plugin.value, files)[section].get(kind.value)
    return _text_fields(schema) if schema else set()


def _restored(node: Node, names: Collection[str], is_text: bool = False) -> Node:
    """The node with each number under one of the keys in `names` as the text that it was written as."""
    if isinstance(node.value, dict):
        children = {key: _restored(child, names, is_text or key in names) for key, child in node.value.items()}
        return replace(node, value=children)
    if isinstance(node.value, list):
        return replace(node, value=[_restored(child, names, is_text) for child in node.value])
    return replace(node, value=node.text) if is_text and node.text is not None else node


def _restored_under(node: Node, keys: Collection[str], names: Collection[str]) -> Node:
    """Restores text only under these keys of a mapping, since a text field may have the name of one of our numbers."""
    if isinstance(node.value, list):
        return replace(node, value=[_restored_under(item, keys, names) for item in node.value])
    restored = {key: _restored(child, names) for key, child in node.children.items() if key in keys}
    return replace(node, value=node.children | restored) if restored else node


def with_text_restored(arm: Node, files: Files) -> Node:
    """The arm with numbers turned back into text, wherever its plug-in's task or model takes text."""
    task_fields = _text_fields_of(arm, "task", files)
    arm = _restored_under(arm, ["task"], task_fields)
    arm = _restored_under(arm, ["model"], _text_fields_of(arm, "model", files))
    if "stages" not in arm.children:
        return arm
    return replace(arm, value=arm.children | {"stages": _restored_under(arm.children["stages"], ["task"], task_fields)})


def eval_with_text_restored(evaluation: Node, arms: Iterable[Node], files: Files) -> Node:
    """The section `eval` with numbers turned back into text, wherever the task of one of the arms takes text."""
    task_fields = {name for arm in arms for name in _text_fields_of(arm, "task", files)}
    return _restored_under(evaluation, ["task", "val", "test"], task_fields)
