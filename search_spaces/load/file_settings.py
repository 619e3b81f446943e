"""Finds the settings that name a file, by their type, and gives each the name of the study's copy."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from search_spaces.load.document import Node
from search_spaces.spec import plugins
from search_spaces.spec.bundle import add_plugin
from search_spaces.spec.schema import Arm, Eval, Search, Stage, Train
from search_spaces.spec.slices import SliceOptions
from tasks.errors import BadInput
from tasks.reading.data_file import DataFile
from tasks.reading.files import Files, Place


@dataclass(frozen=True)
class Origin:
    """Where a space is asked for, and whether the user chose its file."""

    folder: Path = Path()
    """The folder that the paths in flags are relative to."""
    names_the_file: bool = True
    """Whether the user has named the space's file, and so allows the plug-in that it names to run."""


@dataclass(frozen=True)
class _Kinds:
    """The classes that a space's tasks and models may have."""

    tasks: list[Any]
    models: list[Any]

    def of_field(self, owner: type[BaseModel], key: str) -> list[Any]:
        """The types of a field's value. The schema leaves some open, as they depend on the task's or model's kind."""
        sections = {"task": self.tasks, "model": self.models, "train": [Train]}
        if owner in (Arm, Stage, Eval) and key in sections:
            return sections[key]
        if owner is Eval and key in ("val", "test"):
            return [*self.tasks, SliceOptions]
        if owner is Search and key == "start":
            return [Arm]
        return [owner.model_fields[key].annotation]

    def under(self, types: Sequence[Any], key: str) -> list[Any]:
        """The types that the value at this key can have, in a mapping that has one of `types`."""
        if key == "choice":
            return list(types)
        owners = [each for each in _alternatives(types) if _is_a(each, BaseModel) and key in each.model_fields]
        if len(owners) > 1 and SliceOptions in owners:  # a task's own setting comes first
            owners.remove(SliceOptions)
        values = [get_args(each)[1] for each in _alternatives(types) if get_origin(each) is dict]
        return [*values, *(found for owner in owners for found in self.of_field(owner, key))]


def _is_a(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and not get_origin(annotation) and issubclass(annotation, base)


def _alternatives(types: Sequence[Any]) -> Iterator[Any]:
    """The types themselves, with each union and list replaced by its members."""
    for each in types:
        if get_args(each) and get_origin(each) not in (dict, Literal):
            yield from _alternatives(get_args(each))
        else:
            yield each


class FileFinder:
    """Adds the files that a space names to `files`, and replaces each path with the name of that copy.

    A path in the space file is relative to that file, and a path in a flag to the current folder.
    """

    def __init__(self, home: Path, origin: Origin, places: Sequence[Place] = ()) -> None:
        """`home` is the folder of the space file, and `places` are where the study that it continues is stored."""
        self.home = home
        self.origin = origin
        self.files = Files()
        self.files.places = tuple(places)
        if (home / "ledger.db").exists():  # whoever made that study wrote the space, and chose its plug-in
            self.origin = replace(origin, names_the_file=False)
            self.files.study = str(home)
        self._names: dict[tuple[object, ...], str] = {}

    def with_its_plugin(self, arm: Node) -> Node:
        """The arm with its `plugin` paths replaced by the name of the plug-in's copy."""
        node = arm.children.get("plugin")
        if node is None or not isinstance(node.value, str | list):
            return arm
        named = node.value if isinstance(node.value, list) else [node]
        if not named or not all(isinstance(each.value, str) for each in named):
            raise node.error("plugin is a Python file, a list of them, or a folder.")
        paths = [self._path(each.value, each) for each in named]
        plugin = self._read(node, ("plugin", *paths), partial(add_plugin, self.files, *paths))
        if self.origin.names_the_file or node.where.startswith("--set"):
            self.files.trusted.add(plugin)
        return Node({**arm.children, "plugin": Node(plugin, node.where)}, arm.where)

    def with_content_names(self, node: Node, schema: Any, arms: Sequence[Node]) -> Node:
        """The node with each path replaced by the name of that file's copy.

        `schema` is the node's type, and `arms` are the arms that it applies to.
        """
        return self._with_files_added(node, [schema], _Kinds(self._classes("task", arms), self._classes("model", arms)))

    def _classes(self, section: str, arms: Sequence[Node]) -> list[Any]:
        """The distinct classes of the arms' `task` or `model`."""
        found = []
        for arm in arms:
            plugin = arm.children["plugin"].value if "plugin" in arm.children else None
            kind = arm.under(section)["kind"].value if "kind" in arm.under(section) else None
            if isinstance(kind, str):
                found.append(plugins.kinds(plugin if isinstance(plugin, str) else None, self.files)[section].get(kind))
        return list(dict.fromkeys(filter(None, found)))

    def _with_files_added(self, node: Node, types: list[Any], kinds: _Kinds) -> Node:
        if isinstance(node.value, dict):
            children = {
                key: self._with_files_added(child, kinds.under(types, key), kinds) for key, child in node.value.items()
            }
            return Node(children, node.where)
        if isinstance(node.value, list):
            return Node([self._with_files_added(child, types, kinds) for child in node.value], node.where)
        written = node.text or node.value
        file_type = next((each for each in _alternatives(types) if _is_a(each, DataFile)), None)
        keywords = [word for each in _alternatives(types) if get_origin(each) is Literal for word in get_args(each)]
        if file_type is None or not isinstance(written, str) or node.value in keywords:
            return node
        path = self._path(written, node)
        name = self._read(node, (file_type, path), partial(file_type.add_to, self.files, path, written))
        return Node(name, node.where)

    def _path(self, written: str, node: Node) -> Path:
        home = self.origin.folder if node.where.startswith("--set") else self.home
        return home / os.path.expanduser(written)  # noqa: PTH111 (pathlib raises on an unknown ~user)

    def _read(self, node: Node, key: tuple[object, ...], add: Callable[[], str]) -> str:
        """The name that `add` gives a file. It is called once for each key, as many arms may name one file."""
        if key not in self._names:
            try:
                self._names[key] = add()
            except BadInput as error:
                raise node.error(str(error)) from None
        return self._names[key]
