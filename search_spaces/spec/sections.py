"""Finds the class of a task, a model or an optimizer by its kind, and validates its settings with that."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticCustomError

from search_spaces.spec import plugins
from search_spaces.spec.model_kinds import PretrainedConfig
from search_spaces.spec.paths import value_at
from tasks.base import Task
from tasks.errors import suggest
from tasks.reading.data_file import Context
from tasks.reading.files import Files


def config_class(section: str, settings: dict[str, Any], known: plugins.Kinds) -> type[BaseModel]:
    """The class that validates the `task`, `model` or `optimizer` settings, by their kind."""
    kinds = known[section]
    kind = settings.get("kind", "transformer" if section == "model" else None)
    if not isinstance(kind, str) or kind not in kinds:
        problem = "needs a kind." if kind is None else f"has the unknown kind {kind}."
        hint = suggest(str(kind or ""), kinds) if kinds else "Write adamw or muon without a mapping, or name a plugin."
        raise PydanticCustomError("kind", "{text}", {"text": f"{problem} {hint}"})
    return kinds[kind]


def context_of(settings: Mapping[str, Any], files: Files) -> Context:
    """The context in which a trial's sections are validated: its study's files, and its training file."""
    return Context(files, value_at(settings, "train.data"))


def validated_section(section: str, settings: dict[str, Any], plugin: str | None, context: Context) -> Any:
    """The task, the model or the optimizer of these settings."""
    return _class_of(section, settings, plugin, context.files).model_validate(settings, context=context)


def _class_of(section: str, settings: dict[str, Any], plugin: str | None, files: Files) -> type[BaseModel]:
    """The class of a section's settings. The plug-in is run only for a kind that is not shipped."""
    known = plugins.kinds(None if plugins.is_shipped(section, settings) else plugin, files)
    return config_class(section, settings, known)


def task_for(model: Any, settings: dict[str, Any], plugin: str | None, context: Context) -> Task:
    """The task of these settings. With a pretrained model, it has that model's tokenizer."""
    if isinstance(model, PretrainedConfig):
        task_class: Any = _class_of("task", settings, plugin, context.files)
        settings = model.with_its_tokenizer(task_class, settings, context.files)
    return validated_section("task", settings, plugin, context)


def task_of(settings: Mapping[str, Any], files: Files) -> Task:
    """The task of a trial's settings. This runs no plug-in that only the model needs."""
    return validated_section("task", settings["task"], settings.get("plugin"), context_of(settings, files))
