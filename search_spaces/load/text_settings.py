"""The parser reads "007" as a number, quoted or not. This gives it back to a plug-in's settings that take text."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from search_spaces.load.document import Node
from search_spaces.spec import plugins
from tasks.reading.files import Files


def _leaves(annotation: Any) -> set[Any]:
    """The types of the plain values that a field can hold, at any depth."""
    if get_origin(annotation) is Literal:
        return set(map(type, get_args(annotation)))
    arguments = get_args(annotation)
    return set().union(*map(_leaves, arguments)) if arguments else {annotation}


def _text_fields(schema: type[BaseModel]) -> set[str]:
    """Those of nested settings too."""
    names = set()
    for name, field in schema.model_fields.items():
        leaves = _leaves(field.annotation)
        if str in leaves and not leaves & {int, float}:
            names.add(name)
        for leaf in leaves - {schema}:
            if isinstance(leaf, type) and issubclass(leaf, BaseModel):
                names |= _text_fields(leaf)
    return names


def _of_section(arm: Node, section: str, files: Files) -> set[str]:
    plugin = arm.find(["plugin"])
    kind = arm.find([section, "kind"])
    if plugin is None or kind is None or not isinstance(plugin.value, str) or not isinstance(kind.value, str):
        return set()
    schema = plugins.kinds(plugin.value, files)[section].get(kind.value)
    return _text_fields(schema) if schema else set()


def _restored(node: Node, names: Collection[str], is_text: bool = False) -> Node:
    if isinstance(node.value, dict):
        children = {key: _restored(child, names, is_text or key in names) for key, child in node.value.items()}
        return replace(node, value=children)
    if isinstance(node.value, list):
        return replace(node, value=[_restored(child, names, is_text) for child in node.value])
    return replace(node, value=node.text) if is_text and node.text is not None else node


def with_text_restored(arm: Node, files: Files) -> Node:
    children = dict(arm.children)
    for key, section in (("task", "task"), ("stages", "task"), ("model", "model")):
        if key in children:
            children[key] = _restored(children[key], _of_section(arm, section, files))
    return replace(arm, value=children)


def eval_with_text_restored(evaluation: Node, arms: Iterable[Node], files: Files) -> Node:
    return _restored(evaluation, {name for arm in arms for name in _of_section(arm, "task", files)})
