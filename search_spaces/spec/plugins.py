"""A user's own tasks, models and optimizers, from one Python file or several."""

import ast
import shlex
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from models.base import ModelConfig
from models.optimizer_config import OptimizerConfig
from search_spaces.spec.bundle import module_name, sources_of
from search_spaces.spec.importer import Importer
from search_spaces.spec.model_kinds import MODELS
from search_spaces.spec.schema import Arm, Space
from search_spaces.spec.trust import Untrusted, is_trusted, trust
from tasks.base import Task
from tasks.catalog import TASKS
from tasks.errors import BadInput, first_line
from tasks.reading.files import Files, base_name

Kinds = Mapping[str, Mapping[str, Any]]
"""The classes of the `task`, the `model` and the `optimizer` settings, by section and then by kind."""

SHIPPED: Kinds = {"task": TASKS, "model": MODELS, "optimizer": {}}
_BASES = {"task": Task, "model": ModelConfig, "optimizer": OptimizerConfig}


def is_shipped(section: str, settings: Mapping[str, Any]) -> bool:
    """Whether the `task`, `model` or `optimizer` settings are of a kind that needs no plug-in."""
    return str(settings.get("kind", "transformer")) in SHIPPED[section]


def uses_a_plugin(arm: Arm) -> bool:
    optimizer = arm.train.get("optimizer")
    optimizers = optimizer.get("choice", [optimizer]) if isinstance(optimizer, Mapping) else []
    has_its_optimizer = any(isinstance(each, Mapping) for each in optimizers)
    return has_its_optimizer or not is_shipped("task", arm.task) or not is_shipped("model", arm.model)


def used_in(space: Space) -> list[str]:
    """The plug-ins whose kinds the space's arms use."""
    return list(dict.fromkeys(arm.plugin for arm in space.arms.values() if arm.plugin and uses_a_plugin(arm)))


def trust_all(spaces: Iterable[Space], files: Files) -> list[str]:
    """Records that the plug-ins of these spaces may run, and returns their names. Raises OSError if it cannot."""
    plugins = list(dict.fromkeys(plugin for space in spaces for plugin in used_in(space)))
    for plugin in plugins:
        trust(sources_of(plugin, files))
    return plugins


def check_may_run(plugin: str, files: Files) -> None:
    """Raises Untrusted, unless the plug-in has run in this process, or the user has allowed all of its files."""
    if _has_run(plugin):
        return
    sources = sources_of(plugin, files)
    named_by_the_user = (sources_of(named, files) for named in files.trusted)
    if is_trusted(sources) or any(sources.items() <= named.items() for named in named_by_the_user):
        return
    raise Untrusted(
        f"This needs the study's plug-in, {plugin}, which is code that would run as you. "
        f"If you have read it or trust its author, allow it once: study trust {shlex.quote(files.study)}"
    )


def kinds(plugin: str | None, files: Files) -> Kinds:
    """The classes of all shipped kinds and of the plug-in's. This runs the plug-in."""
    if plugin is None:
        return SHIPPED
    modules = _imported(plugin, files)
    found = {section: dict(shipped) for section, shipped in SHIPPED.items()}
    for section, base in _BASES.items():
        for defined in (each for module in modules for each in _classes_with_a_kind(module, base)):
            kind = defined.model_fields["kind"].default
            name = f"{base_name(plugin)}: {defined.__name__}"
            if not isinstance(kind, str) or kind in found[section]:
                example = 'kind: Literal["mine"] = "mine"'
                raise BadInput(f"{name} needs a kind that no other has, as in '{example}'.")
            lacking = [*defined.__abstractmethods__, *(defined.lacking() if base is Task else [])]
            if lacking:
                raise BadInput(f"{name} lacks {', '.join(sorted(lacking))}.")
            found[section][kind] = defined
    if found == SHIPPED:
        raise BadInput(f"{base_name(plugin)} defines no Task, ModelConfig or OptimizerConfig with a kind of its own.")
    return found


def _classes_with_a_kind(module: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` that the module itself defines and that declare a field `kind`."""
    classes = dict.fromkeys(value for value in vars(module).values() if isinstance(value, type))
    own = [cls for cls in classes if cls.__module__ == module.__name__]
    return [cls for cls in own if issubclass(cls, base) and "kind" in cls.__annotations__]


def _module_name(plugin: str) -> str:
    _, digest, _ = plugin.split("/", 2)
    return f"study_plugin_{digest}"


def _has_run(plugin: str) -> bool:
    return getattr(sys.modules.get(_module_name(plugin)), "__plugin__", None) == plugin


def _imported(plugin: str, files: Files) -> list[ModuleType]:
    """Runs the plug-in once, and returns its modules that define kinds.

    The modules are named after the plug-in's content, so a file called models.py hides nothing of ours.
    """
    name = _module_name(plugin)
    if not _has_run(plugin):
        check_may_run(plugin, files)
        sources = sources_of(plugin, files)
        importer = Importer(name, plugin, sources)
        try:
            # A folder may hold scripts too, which must not run.
            wanted = [
                path for path, source in sources.items() if len(sources) == 1 or _has_a_kind(source, plugin, path)
            ]
            modules = [importer.load(module_name(path)) for path in wanted]
        except (Exception, SystemExit) as error:
            raise blame(error, plugin) or BadInput(f"{base_name(plugin)} is not Python: {error}") from None
        vars(importer.load("")).update(__plugin__=plugin, __with_kinds__=modules)
    return sys.modules[name].__with_kinds__


def _has_a_kind(source: bytes, plugin: str, path: str) -> bool:
    """Whether a file annotates a field called `kind`, as found without running it."""
    fields = (
        node.target for node in ast.walk(ast.parse(source, f"{plugin}/{path}")) if isinstance(node, ast.AnnAssign)
    )
    return any(isinstance(field, ast.Name) and field.id == "kind" for field in fields)


def blame(error: BaseException, plugin: str | None) -> BadInput | None:
    """The error as BadInput with the plug-in's file and line, or None if it did not pass through the plug-in."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    own = [(path.removeprefix(f"{plugin}/"), line) for path, line in places if path.startswith(f"{plugin}/")]
    if not own:
        return None
    path, line = own[-1]
    cause = error.msg if isinstance(error, SyntaxError) else first_line(error)
    return BadInput(f"{path}, line {line}: {type(error).__name__}: {cause}")


def explain(error: Exception, used: Sequence[str]) -> Exception:
    """The error to raise in place of one that came up while the plug-ins `used` were in play.

    An error in a plug-in's code gets its line. One in our code is put down to what a plug-in returned.
    """
    for plugin in used:
        if blamed := blame(error, plugin):
            return blamed
    if not used or isinstance(error, BadInput):
        return error
    names = " or ".join(map(base_name, used))
    return BadInput(
        f"A method in {names} returns something of the wrong type or shape "
        f"({type(error).__name__}: {first_line(error)}). 'study check' on that file says more."
    )
