"""Finds the pydantic class or the type that the schema has for a place in a space file."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from search_spaces.load.document import Node
from search_spaces.spec.plugins import Kinds
from search_spaces.spec.schema import Train
from search_spaces.spec.sections import config_class
from search_spaces.spec.trial import TrialConfig

Location = Sequence[str | int]
"""The keys and list indices that lead to a value."""


def leaf_types(annotation: Any) -> set[Any]:
    """The types that an annotation is made of, through unions and containers: {int, NoneType} for list[int] | None."""
    if get_origin(annotation) is Literal:
        return set(map(type, get_args(annotation)))
    if get_origin(annotation) is Annotated:
        return leaf_types(get_args(annotation)[0])
    arguments = get_args(annotation)
    return set().union(*map(leaf_types, arguments)) if arguments else {annotation}


def schema_at(annotation: Any, location: Location, tree: Node, known: Kinds) -> type[BaseModel] | None:
    """The class that validates the mapping at a location, if there is one."""
    for depth, part in enumerate(location):
        if (annotation is TrialConfig and part in ("task", "model")) or (annotation is Train and part == "optimizer"):
            node = tree.find(location[: depth + 1])
            settings = node.plain() if node and isinstance(node.value, dict) else {}
            try:
                annotation = config_class(str(part), settings, known)
            except ValueError:
                return None
        elif get_origin(annotation) in (dict, list, tuple):
            annotation = _model_in(annotation)
        elif model := _model_in(annotation):
            annotation = model.model_fields[part].annotation if part in model.model_fields else None
    return _model_in(annotation)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """The first pydantic class in an annotation, through unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        if model := _model_in(argument):
            return model
    return None
