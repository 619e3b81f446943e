"""A user's own tasks and models, from one Python file."""

import sys
import traceback
from collections.abc import Sequence
from functools import cache
from inspect import isabstract
from types import ModuleType
from typing import Any

from models import MODELS, ModelConfig
from search_spaces import files
from search_spaces.errors import BadInput
from tasks import TASKS, Task


@cache
def kinds(plugin: str | None) -> dict[str, dict[str, Any]]:
    """The classes of the `task` and the `model` settings, by kind: the shipped ones, and those of the file."""
    found: dict[str, dict[str, Any]] = {"task": dict(TASKS), "model": dict(MODELS)}
    if plugin is None:
        return found
    module, name = _run(plugin), files.base_name(plugin)
    own = {v: None for v in vars(module).values() if isinstance(v, type) and v.__module__ == module.__name__}
    for section, base in (("task", Task), ("model", ModelConfig)):
        for defined in (cls for cls in own if issubclass(cls, base) and "kind" in cls.__annotations__):
            kind = defined.model_fields["kind"].default
            if not isinstance(kind, str) or kind in found[section]:
                example = 'kind: Literal["mine"] = "mine"'
                raise BadInput(f"{name}: {defined.__name__} needs a kind that no other has, as in '{example}'.")
            if isabstract(defined):
                raise BadInput(f"{name}: {defined.__name__} lacks {', '.join(sorted(defined.__abstractmethods__))}.")
            found[section][kind] = defined
    if found == kinds(None):
        raise BadInput(f"{name} defines no Task and no ModelConfig with a kind of its own.")
    return found


def _run(plugin: str) -> ModuleType:
    """Under a name of its own, so that a file called models.py or tasks.py does no harm."""
    source, module = files.read(plugin), ModuleType(f"study_plugin_{plugin.split('/')[1]}")
    sys.modules[module.__name__] = module  # pydantic and dataclasses look their classes' modules up
    try:
        exec(compile(source, plugin, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise blame(error, plugin) or BadInput(f"{files.base_name(plugin)} is not Python: {error}") from None
    return module


def blame(error: BaseException, plugin: str | None) -> BadInput | None:
    """An error that came from the plug-in's code, with its line."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
    if isinstance(error, SyntaxError) and error.filename == plugin:
        lines.append(error.lineno)
    if not lines or plugin is None:
        return None
    cause = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
    return BadInput(f"{files.base_name(plugin)}, line {lines[-1]}: {type(error).__name__}: {cause}")


def explain(error: Exception, used: Sequence[str]) -> Exception:
    """The same among several plug-ins. An error in our code is put down to what one of them returned."""
    if blamed := next(filter(None, (blame(error, plugin) for plugin in used)), None):
        return blamed
    if not used or isinstance(error, BadInput):
        return error
    names, cause = " or ".join(map(files.base_name, used)), str(error).partition("\n")[0]
    return BadInput(
        f"A method in {names} returns something of the wrong type or shape ({type(error).__name__}: {cause}). "
        "'study check' on that file says more."
    )
