"""From a name or a file, a scale and some `--set` flags to a validated space."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from search_spaces import document, merge
from search_spaces.catalog import locate
from search_spaces.document import Node
from search_spaces.errors import suggest
from search_spaces.messages import explain, show
from search_spaces.paths import flatten
from search_spaces.schema import Space
from search_spaces.survey import Survey, check_effects, check_exam, survey
from search_spaces.text import read_text

TOP_KEYS = tuple(dict.fromkeys([*Space.model_fields, *merge.ARM_KEYS, "scales"]))


@dataclass(frozen=True)
class Reading:
    space: Space
    """With every default written out."""
    written: list[str]
    """The paths that the file, the scale or a flag set."""
    surveys: dict[str, Survey]


def read_space(source: str | Path, scale: str | None = None, settings: Sequence[str] = ()) -> Reading:
    """Raises BadInput for anything that would not work."""
    path = locate(source)
    tree = merge.undot(document.parse(read_text(path, document.MAX_BYTES), str(path)))
    if not tree.children:
        raise tree.error("a space is a mapping with at least a task and a budget. 'study spaces iso_flop' prints one.")
    _refuse_unknown(tree, (*TOP_KEYS, "$schema"))
    for over in tree.nearest(["scales"]).children.values() if tree.find(["scales"]) else ():
        _refuse_unknown(over, TOP_KEYS[:-1])
    tree = merge.apply_scale(tree, scale)
    for setting in settings:
        tree = merge.apply_setting(tree, setting)
    _refuse_unknown(tree, (*TOP_KEYS[:-1], "$schema"))
    for arm in tree.nearest(["arms"]).children.values() if tree.find(["arms"]) else ():
        _refuse_unknown(arm, merge.ARM_KEYS)

    arms = merge.expand_arms(tree)
    _refuse_overridden(tree, arms, settings)
    top = {key: node for key, node in tree.children.items() if key in Space.model_fields}
    whole = Node({**top, "arms": Node(arms, tree.where)}, tree.where)
    data = {"name": path.stem, **whole.plain()}
    if isinstance(data.get("asha"), bool):
        data["asha"] = {} if data["asha"] else None
    if isinstance(data.get("notes"), str):
        data["notes"] = [data["notes"]]
    try:
        space = Space.model_validate(data)
    except ValidationError as error:
        raise explain(error, Space, whole) from None

    surveys = {name: survey(name, arm, arms[name], len(arms)) for name, arm in space.arms.items()}
    check_effects(surveys, arms)
    for name, found in surveys.items():
        check_exam(space, name, found, whole)
    _check_across_arms(space, surveys, whole)
    resolved = space.model_copy(update={"arms": {name: found.resolved() for name, found in surveys.items()}})
    return Reading(resolved, [path for path, value in flatten(data).items() if value != {}], surveys)


def _refuse_unknown(node: Node, valid: Sequence[str]) -> None:
    for key, child in node.children.items():
        if key not in valid:
            raise child.error(f"{key} (set to {show(child.plain())}) is not a known key. {suggest(key, valid)}")


def _refuse_overridden(tree: Node, arms: dict[str, Node], settings: Sequence[str]) -> None:
    def sources(nodes: Any) -> set[str]:
        return {found.where for node in nodes for found in node.walk() if not found.children}

    shared = sources(node for key, node in tree.children.items() if key in merge.ARM_KEYS and key != "sweep")
    lost = shared - sources(arms.values())
    for setting in settings:
        if f"--set {setting}" in lost:
            raise Node(None, f"--set {setting}").error(
                "every arm overrides this, so it would change nothing. "
                f"Reach into an arm, as in --set arms.{next(iter(tree.nearest(['arms']).children))}.{setting}"
                if tree.find(["arms"])
                else "the sweep overrides this, so it would change nothing. Set the sweep's list instead."
            )


def _check_across_arms(space: Space, surveys: dict[str, Survey], tree: Node) -> None:
    baseline = space.confirm.baseline
    if baseline is not None and baseline not in space.arms:
        message = f"confirm.baseline is {baseline}, which is not an arm. {suggest(baseline, space.arms)}"
        raise tree.nearest(["confirm", "baseline"]).error(message)
    for name, found in surveys.items():
        if space.search.sampler == "grid" and not found.region.discrete:
            path = next(path for path, axis in found.region.ranges.items() if not axis.discrete)
            message = f"{path} is continuous, and search.sampler is grid. List its values as a choice."
            raise tree.nearest(["arms", name, *path.split(".")]).error(message)
