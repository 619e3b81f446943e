"""From a name or a file, a scale and some `--set` flags to a validated space."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from search_spaces import document, files, merge, plugins
from search_spaces.catalog import locate
from search_spaces.document import Node
from search_spaces.donors import check_donors
from search_spaces.errors import BadInput, suggest
from search_spaces.messages import explain, show
from search_spaces.paths import flatten
from search_spaces.schema import Space
from search_spaces.survey import Survey, check_data, check_effects, check_exam, check_stages, survey
from search_spaces.text import decode, read_bytes

TOP_KEYS = tuple(dict.fromkeys([*Space.model_fields, *merge.ARM_KEYS, "scales"]))


@dataclass(frozen=True)
class Reading:
    space: Space
    """With every default written out."""
    written: list[str]
    """The paths that the file, the scale or a flag set."""
    surveys: dict[str, Survey]
    files: list[str]
    """Those that the space names, and its study keeps a copy of."""


def read_space(source: str | Path, scale: str | None = None, settings: Sequence[str] = ()) -> Reading:
    """Raises BadInput for anything that would not work."""
    path = locate(source)
    tree = merge.undot(document.parse(decode(read_bytes(path, document.MAX_BYTES), str(path)), str(path)))
    if not tree.children:
        raise tree.error("a space is a mapping with at least a task and a budget. 'study spaces iso_flop' prints one.")
    _refuse_unknown(tree, (*TOP_KEYS, "$schema"))
    for over in tree.under("scales").values():
        _refuse_unknown(over, TOP_KEYS[:-1])
    tree = merge.apply_settings(merge.apply_scale(tree, scale), settings)
    _refuse_unknown(tree, (*TOP_KEYS[:-1], "$schema"))
    for arm in tree.under("arms").values():
        _refuse_unknown(arm, merge.ARM_KEYS)

    arms = merge.expand_arms(tree)
    _refuse_overridden(tree, arms, settings)
    adopted: dict[Path, str] = {}
    arms = {name: _adopt_files(arm, (), path.parent, adopted) for name, arm in arms.items()}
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

    surveys = _survey_arms(space, arms, whole)
    resolved = space.model_copy(update={"arms": {name: found.resolved() for name, found in surveys.items()}})
    return Reading(
        resolved, [path for path, value in flatten(data).items() if value != {}], surveys, [*adopted.values()]
    )


def _adopt_files(node: Node, path: tuple[str, ...], home: Path, adopted: dict[Path, str]) -> Node:
    """An arm with each file that it names read, and named by its content. A flag's path is the shell's."""
    if isinstance(node.value, dict):
        own = {key: _adopt_files(child, (*path, key), home, adopted) for key, child in node.value.items()}
        return Node(own, node.where)
    if isinstance(node.value, list):
        return Node([_adopt_files(child, path, home, adopted) for child in node.value], node.where)
    named = path[:2] in (("plugin",), ("train", "data")) or (path[:2], path[3:]) == (("stages", "borrow"), ("file",))
    if not named or not isinstance(node.value, str):
        return node
    file = Path("" if node.where.startswith("--set") else home, os.path.expanduser(node.value))  # noqa: PTH111
    try:
        adopted[file] = adopted.get(file) or files.adopt(file)
    except BadInput as error:
        raise node.error(str(error)) from None
    return Node(adopted[file], node.where)


def _survey_arms(space: Space, trees: dict[str, Node], whole: Node) -> dict[str, Survey]:
    used = list(dict.fromkeys(arm.plugin for arm in space.arms.values() if arm.plugin))
    for plugin in used:
        plugins.kinds(plugin)
    try:
        surveys = {name: survey(name, arm, trees[name], len(trees)) for name, arm in space.arms.items()}
        check_effects(surveys, trees)
        for name, found in surveys.items():
            check_exam(space, name, found, whole)
            check_stages(name, found, whole)
            check_data(found)
        _check_across_arms(space, surveys, whole)
        check_donors(space, surveys, whole)
    except Exception as error:
        raise plugins.explain(error, used) from None
    return surveys


def _refuse_unknown(node: Node, valid: Sequence[str]) -> None:
    for key, child in node.children.items():
        if key not in valid:
            raise child.error(f"{key} (set to {show(child.plain())}) is not a known key. {suggest(key, valid)}")


def _refuse_overridden(tree: Node, arms: dict[str, Node], settings: Sequence[str]) -> None:
    def sources(nodes: Iterable[Node]) -> set[str]:
        return {found.where for node in nodes for found in node.walk() if not isinstance(found.value, dict)}

    written = [node for key, node in tree.children.items() if key in merge.ARM_KEYS and key != "sweep"]
    for arm in tree.under("arms").values():
        written += [node for key, node in arm.children.items() if key in ("task", "model", "train")]
    lost, first = sources(written) - sources(arms.values()), next(iter(tree.under("arms")), None)
    for setting in (setting for setting in settings if f"--set {setting}" in lost):
        path = merge.parse_setting(setting)[0].split(".")
        raise Node(None, f"--set {setting}").error(
            "the sweep overrides this, so it would change nothing. Set the sweep's list instead."
            if first is None or path[0] == "arms" or tree.find(["sweep", *path])
            else "every arm overrides this, so it would change nothing. "
            f"Reach into an arm, as in --set arms.{first}.{setting}"
        )


def _check_across_arms(space: Space, surveys: dict[str, Survey], tree: Node) -> None:
    for path, arm in [("confirm.baseline", space.confirm.baseline), *(("eval.probes", a) for a in space.eval.probes)]:
        if arm is not None and arm not in space.arms:
            message = f"{path} names {arm}, which is not an arm. {suggest(arm, space.arms)}"
            raise tree.nearest(path.split(".")).error(message)
    for name, found in surveys.items():
        if space.search.sampler == "grid" and not found.region.discrete:
            path = next(path for path, axis in found.region.ranges.items() if not axis.discrete)
            message = f"{path} is continuous, and search.sampler is grid. List its values as a choice."
            raise tree.nearest(["arms", name, *path.split(".")]).error(message)
