"""Checks that a network's forward pass is a pure function of its inputs and its weights.

A fast path runs one trace in place of the network's code. So it would miss a hook, a random number, and whatever the
code changes or reads in Python from one step to the next. The tracer itself refuses unknown operations on tensors.

The package `models` and torch's layers are assumed to be pure. A user's code is inspected as bytecode, before any of it
runs. It may assign only to local variables, and may reach only constants, layers and functions that pass this check.
"""

import builtins
import dis
import inspect
import math
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn
from torch.nn.modules import module as torch_module

import models
from models.fast.functions import FUNCTIONS

_TRUSTED_FOLDERS = tuple(f"{Path(package.__file__ or '').parent}/" for package in (models, nn))
_CONSTANTS = (type(None), Number, str, bytes, range, slice, Enum, torch.dtype, torch.device)
_BUILTINS = "abs all any bool divmod enumerate float int isinstance len list max min pow range reversed round slice sum"
_PURE_CALLABLES = (
    *(getattr(builtins, name) for name in (*_BUILTINS.split(), "super", "tuple", "dict", "zip")),
    *(function for function in vars(math).values() if callable(function)),
    *(torch.no_grad, torch.tensor, torch.arange),
)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NOT_IN_A_FORWARD_PASS = frozenset({"__init__", "reset_parameters", "extra_repr", "__repr__"})
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# Through these attributes, code could change a module or bypass the stand-ins. The names that are subtracted are
# harmless, or are also the names of tensor methods.
_MODULE_INTERNALS = frozenset(dir(nn.Module())) - {"forward", "training", *FUNCTIONS}


class _Impure(Exception):
    """The network is not pure. The message is a clause about it, such as "it has a hook"."""


class Purity:
    """Checks a network once, and then watches the constants that a user's code reads for changes."""

    def __init__(self, network: nn.Module) -> None:
        self._reachable: dict[int, Any] = {}  # by id: the objects whose attributes a user's code can reach
        self._names: set[str] = set()  # the attributes that a user's code mentions
        self._checked: set[FunctionType] = set()
        self._constants: list[tuple[str, Callable[[], Any], Any]] = []  # (name, a function that reads it, first value)
        try:
            self._check_network(network)
            self._objection = ""
        except _Impure as error:
            self._objection = str(error)
        has_dropout = any(isinstance(owner, nn.Dropout) for owner in self._reachable.values())
        self.depends_on_the_mode = has_dropout or "training" in self._names

    def objection(self) -> str:
        """Why a trace cannot replace the network, or "" if it can.

        Other code may change a watched constant, so call this before each use of a trace.
        """
        for name, read, value in self._constants:
            if read() is not value:
                self._objection = f"the value of {name} changes"
        return self._objection

    def _check_network(self, network: nn.Module) -> None:
        if any(hooks for name, hooks in vars(torch_module).items() if name.startswith("_global_") and "hooks" in name):
            raise _Impure("a hook is set on all of torch's modules")
        modules = dict(network.named_modules())
        self._reachable = {id(module): module for module in modules.values()}
        for path, module in modules.items():
            for what in _module_objections(module):
                raise _Impure(f"{_subject(path)} {what}")
            for name in vars(module).keys() - _BASE_MODULE_ATTRIBUTES:
                self._check_value(vars(module)[name], f"{_subject(path)} has its own {name}")
        for kind in dict.fromkeys(map(type, modules.values())):
            for name, method in _overriding_methods(kind):
                self._check_value(method, f"its class {kind.__name__} has its own {name}")
        self._check_mentioned_attributes()

    def _check_mentioned_attributes(self) -> None:
        """Checks each attribute name that a user's code mentions, on every object that the code can reach.

        Bytecode does not show which object an attribute is read from. A check can find further names and objects, so
        this repeats until none is new.
        """
        done: set[tuple[int, str]] = set()
        while pending := {(owner, name) for owner in self._reachable for name in self._names - {"training"}} - done:
            done |= pending
            for owner_id, name in sorted(pending, key=lambda pair: pair[1]):
                owner = self._reachable[owner_id]
                for definition in _definitions(owner, name):
                    self._check_value(definition, f"its code reads {name}, which is no constant")
                    if isinstance(definition, (*_CONSTANTS, tuple)):
                        self._watch(name, partial(getattr, owner, name))

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        """Remembers the value that `read` returns, so that `objection` can notice a change."""
        self._constants.append((name, read, read()))

    def _check_value(self, value: Any, objection: str) -> None:
        """Raises _Impure with the objection, unless the value is a constant, a layer or a pure function."""
        if isinstance(value, _CONSTANTS) or id(value) in self._reachable or _is_a_pure_callable(value):
            return
        if isinstance(value, tuple | frozenset):
            for item in value:
                self._check_value(item, objection)
        elif isinstance(value, BaseModel) or _is_a_plain_class(value):
            self._reachable[id(value)] = value
        elif isinstance(value, property):
            self._check_value(value.fget, objection)
        elif isinstance(value, MethodType):
            self._check_value((value.__self__, value.__func__), objection)
        elif isinstance(value, staticmethod | classmethod):
            self._check_value(value.__func__, objection)
        elif isinstance(value, FunctionType) and not _is_from_torch(value):
            self._check_function(value)
        elif not _is_trusted(value):
            raise _Impure(objection)

    def _check_function(self, function: FunctionType) -> None:
        if function in self._checked or _is_trusted(function):
            return
        self._checked.add(function)
        subject = f"its {function.__qualname__}"
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._check_value(defaults, f"{subject} has a default that is no constant")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._check_value(cell.cell_contents, f"{subject} uses {name}")
            self._watch(name, partial(getattr, cell, "cell_contents"))
        for code in _with_nested_code(function.__code__):
            self._check_code(code, function, subject)

    def _check_code(self, code: CodeType, function: FunctionType, subject: str) -> None:
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        kinds = [each.opname for each in instructions]
        # An except clause could swallow Unsupported.
        if kinds.count("PUSH_EXC_INFO") > kinds.count("WITH_EXCEPT_START"):
            raise _Impure(f"{subject} has a try statement")
        following = iter(instructions)
        for instruction in following:
            kind, name = instruction.opname, instruction.argval
            if kind in _STORES or (kind == "STORE_DEREF" and name in function.__code__.co_freevars):
                raise _Impure(f"{subject} assigns to {name}")
            if kind == "IMPORT_NAME" or (kind in _ATTRIBUTE_LOADS and name in _MODULE_INTERNALS):
                raise _Impure(f"{subject} uses {name}")
            if kind in _ATTRIBUTE_LOADS:
                self._names.add(name)
            if kind == "LOAD_GLOBAL":
                self._check_global(name, function, following, subject)

    def _check_global(self, name: str, function: FunctionType, next_instructions: Iterator[Any], subject: str) -> None:
        """Raises _Impure unless a global is a constant, a layer or a pure function, and watches it for changes.

        For a dotted name such as `torch.nn.functional.gelu`, it takes the attribute loads from `next_instructions`.
        """
        namespace = function.__globals__ if name in function.__globals__ else vars(builtins)
        # NotImplemented stands for a missing name, as None would pass for a constant.
        read: Callable[[], Any] = partial(namespace.get, name, NotImplemented)
        while isinstance(read(), ModuleType) and (attribute := next(next_instructions)).opname in _ATTRIBUTE_LOADS:
            read = partial(getattr, read(), attribute.argval, NotImplemented)
            name = f"{name}.{attribute.argval}"
        self._check_value(read(), f"{subject} uses {name}")
        self._watch(name, read)


def _subject(path: str) -> str:
    """How a message names the module at `path`.

    Layer numbers are left out, so that trials that differ only in depth give the same message.
    """
    layer = ".".join(name for name in path.split(".") if not name.isdigit())
    return f"its layer {layer}" if path else "it"


def _module_objections(module: nn.Module) -> Iterator[str]:
    """Yields what a module has that a trace would miss: hooks, extra losses, metrics and unusual tensors."""
    for method in ("extra_loss", "metrics"):
        if hasattr(module, method):
            yield f"has {method}"
    if any(value for name, value in vars(module).items() if "hooks" in name and isinstance(value, dict)):
        yield "has a hook"
    for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield f"has a hook on its {name}"
        is_in_plain_memory = weight.layout == torch.strided and weight.is_contiguous()
        has_a_plain_type = type(weight) in (nn.Parameter, torch.Tensor) and weight.dtype in (torch.float32, torch.int64)
        if not is_in_plain_memory or not has_a_plain_type:
            yield f"has a {name} that is no plain tensor"


def _overriding_methods(kind: type) -> Iterator[tuple[str, Any]]:
    """Yields the user-defined methods of a class that `models` or torch may call.

    Any other method runs only if a user's code mentions its name, and is checked then.
    """
    classes = [each for each in kind.__mro__ if each not in (nn.Module, object)]
    known_classes = [nn.Module, *(each for each in classes if _is_trusted(each))]
    for name, member in (item for each in classes for item in vars(each).items()):
        is_code = callable(member) or isinstance(member, property | classmethod)
        if not is_code or isinstance(member, type) or name in _NOT_IN_A_FORWARD_PASS or _is_trusted(member):
            continue
        if isinstance(member, property) or name.startswith("__") or any(hasattr(each, name) for each in known_classes):
            yield name, member


def _definitions(owner: Any, name: str) -> list[Any]:
    """Every definition of an attribute: the object's own, and those in its classes, which `super()` can reach."""
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    library_classes = (nn.Module, BaseModel, tuple, object)
    namespaces = [vars(owner), *(vars(each) for each in classes if each not in library_classes)]
    found = [namespace[name] for namespace in namespaces if name in namespace]
    is_a_named_tuple = isinstance(owner, type) and issubclass(owner, tuple)
    return [] if is_a_named_tuple and name in (*owner._fields, "_replace", "_asdict") else found


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _is_trusted(value: Any) -> bool:
    """Whether a class or a function belongs to `models` or to `torch.nn`. Torch's decorators are unwrapped first."""
    if isinstance(value, type):
        return value.__module__.startswith(("models.", "torch.nn."))
    while isinstance(value, FunctionType) and _is_from_torch(value) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return isinstance(value, FunctionType) and value.__code__.co_filename.startswith(_TRUSTED_FOLDERS)


def _is_from_torch(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] == "torch"


def _is_a_pure_callable(value: Any) -> bool:
    if isinstance(value, np.ufunc) or any(value is each for each in _PURE_CALLABLES):
        return True
    if isinstance(value, type):
        return issubclass(value, Exception) and value.__module__ == "builtins"
    is_from_torch = _is_from_torch(value) if isinstance(value, FunctionType) else _is_built_into_torch(value)
    return is_from_torch and not hasattr(value, "__wrapped__") and value.__name__.removesuffix("_") in FUNCTIONS


def _is_built_into_torch(value: Any) -> bool:
    return inspect.isbuiltin(value) and str(value.__module__).partition(".")[0] == "torch"


def _is_a_plain_class(value: Any) -> bool:
    """Whether the value is a subclass of `nn.Module` or a named tuple class."""
    return isinstance(value, type) and (issubclass(value, nn.Module) or hasattr(value, "_fields"))
