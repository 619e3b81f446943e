"""Runs the files of a plug-in as modules."""

import builtins
import sys
from functools import partial
from types import ModuleType
from typing import Any

from search_spaces.spec.bundle import module_name


class Importer:
    """Lets a plug-in's files import each other by their plain names, which no other code can then see."""

    def __init__(self, root: str, plugin: str, sources: dict[str, bytes]) -> None:
        """`root` is the name under which the modules go into `sys.modules`, and `sources` the code by path."""
        self._root = root
        self._plugin = plugin
        self._sources = {module_name(path): (path, source) for path, source in sources.items()}
        # A single file may have the name of a library that it imports.
        self._top_level_names = {name.partition(".")[0] for name in self._sources} if len(sources) > 1 else set()
        self._modules: dict[str, ModuleType] = {}

    def load(self, name: str) -> ModuleType:
        """Runs a module of the plug-in, once, and returns it. The empty name is the root package."""
        if name in self._modules:
            return self._modules[name]
        if name and not self._has(name):
            raise ModuleNotFoundError(f"No module named {name!r} in the plug-in")
        parent_name, _, own_name = name.rpartition(".")
        parent = self.load(parent_name) if name else None
        if name in self._modules:  # loading its package has imported it
            return self._modules[name]
        module = ModuleType(f"{self._root}.{name}".rstrip("."))
        self._modules[name] = module
        sys.modules[module.__name__] = module  # pydantic and dataclasses look their classes' modules up
        if name in self._sources:
            path, source = self._sources[name]
            package = name if path.endswith("/__init__.py") else parent_name
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(self._import, package)}
            exec(compile(source, f"{self._plugin}/{path}", "exec"), vars(module))
        if parent:
            setattr(parent, own_name, module)
        return module

    def _has(self, name: str) -> bool:
        """Whether the plug-in has a module or a package of this name."""
        return any(f"{each}.".startswith(f"{name}.") for each in self._sources)

    def _import(
        self, package: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Stands for `__import__` in a module of `package`. Other names than the plug-in's go to Python's own."""
        if level:
            above = package.split(".")[: len(package.split(".")) - level + 1]
            name = ".".join(filter(None, [*above, name]))
        elif name.partition(".")[0] not in self._top_level_names:
            return builtins.__import__(name, globals, locals, fromlist)
        module = self.load(name)
        for child in (f"{name}.{each}".lstrip(".") for each in fromlist or ()):
            if self._has(child):
                setattr(module, child.rpartition(".")[2], self.load(child))
        return module if fromlist else self.load(name.partition(".")[0])
