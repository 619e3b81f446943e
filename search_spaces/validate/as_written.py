"""Refuses two mistakes in a space file that pydantic would pass over.

A key that is set to null is dropped before pydantic sees it, so a misspelled one would go unnoticed. And tasks, models
and optimizers declare a plain `int` or `float`, for which pydantic takes `true` as 1.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from search_spaces.load.document import Node
from search_spaces.load.messages import show
from search_spaces.load.reader import LoadedSpace
from search_spaces.load.schema_lookup import Location, leaf_types, schema_at
from search_spaces.spec import plugins
from search_spaces.spec.schema import Space
from search_spaces.spec.slices import SliceOptions
from search_spaces.spec.trial import TrialConfig
from tasks.errors import suggest

_KEYED_BY_NAME = ("arms", "borrow", "constraints")  # a null under these removes an entry, whose key is not a field


def check_as_written(loaded: LoadedSpace) -> None:
    tree = loaded.tree
    _refuse_unknown_nulls(tree, Space, plugins.SHIPPED)
    for name, arm in loaded.space.arms.items():
        arm_tree = tree.under("arms")[name]
        known = plugins.kinds(arm.plugin, loaded.files)
        sections = {key: node for key, node in arm_tree.children.items() if key in ("task", "model", "train")}
        settings = Node(sections, arm_tree.where)
        _refuse_unknown_nulls(settings, TrialConfig, known)
        _refuse_booleans(settings, TrialConfig, known)

        task_class = schema_at(TrialConfig, ["task"], settings, known)
        stage_tasks = [stage.find(["task"]) for stage in _items(arm_tree, ["stages"])]
        slices = [*_items(tree, ["eval", "val"]), *_items(tree, ["eval", "test"])]
        for changes in filter(None, [*stage_tasks, tree.find(["eval", "task"]), *slices]):
            _refuse_booleans(changes, task_class, known)
        for entry in slices:
            _refuse_booleans(entry, SliceOptions, known)


def _items(tree: Node, location: Location) -> list[Node]:
    """The items of the list at a location, or none if no list is there."""
    node = tree.find(location)
    return node.value if node and isinstance(node.value, list) else []


def _leaves(node: Node, location: Location = ()) -> Iterator[tuple[Location, Node]]:
    """Each scalar under the node, with its location."""
    if not isinstance(node.value, dict | list):
        yield location, node
        return
    children = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
    for key, child in children:
        yield from _leaves(child, (*location, key))


def _path_in_the_arm(location: Location) -> str:
    return ".".join(map(str, location[2:] if location[0] == "arms" else location))


def _refuse_unknown_nulls(tree: Node, schema: Any, known: plugins.Kinds) -> None:
    for location, node in _leaves(tree):
        *parents, key = location
        if node.value is not None or not isinstance(key, str):
            continue
        is_a_name = key == "sweep" or (parents and parents[-1] in _KEYED_BY_NAME)
        parent = schema_at(schema, parents, tree, known)
        if parent and not is_a_name and key not in parent.model_fields:
            hint = suggest(key, parent.model_fields)
            raise node.error(f"{_path_in_the_arm(location)} (set to null) is not a known key. {hint}")


def _refuse_booleans(tree: Node, schema: Any, known: plugins.Kinds) -> None:
    """Refuses `true` or `false` for a setting that takes numbers."""
    for location, node in _leaves(tree):
        if not isinstance(node.value, bool):
            continue
        # Each value of a choice stands for the whole setting, so the key `choice` and the index after it are dropped.
        setting = [key for before, key in pairwise(("", *location)) if "choice" not in (before, key)]
        types = _types_at(schema, setting, tree, known)
        if types & {int, float} and bool not in types:
            raise node.error(f"{_path_in_the_arm(setting)} is {show(node.value)}, but it should be a number.")


def _types_at(schema: Any, location: Location, tree: Node, known: plugins.Kinds) -> set[Any]:
    """The types of the innermost field that holds the value at a location."""
    for depth in reversed(range(len(location))):
        parent = schema_at(schema, location[:depth], tree, known)
        if parent and location[depth] in parent.model_fields:
            return leaf_types(parent.model_fields[str(location[depth])].annotation)
    return set()
