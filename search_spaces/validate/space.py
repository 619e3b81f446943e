"""Reads a space, and refuses it if any part of it would not run as written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from search_spaces.errors import suggest
from search_spaces.load.document import Node
from search_spaces.load.reader import LoadedSpace, load
from search_spaces.spec import plugins
from search_spaces.spec.files import Files
from search_spaces.spec.schema import Space
from search_spaces.validate.arms import ArmConfigs, list_configs
from search_spaces.validate.donors import check_donors
from search_spaces.validate.evaluation import check_evaluation, task_measures
from search_spaces.validate.training import check_data, check_effects, check_stages
from tasks.measures import Measure


@dataclass(frozen=True)
class ValidSpace:
    space: Space
    """With every default written out."""
    written: list[str]
    """The paths that the file, the scale or a flag set."""
    configs_by_arm: dict[str, ArmConfigs]
    measures: dict[str, Measure]
    """Those that its tasks declare."""
    files: Files
    """Those that the space names, and its study keeps a copy of."""


def read_space(source: str | Path, scale: str | None = None, settings: Sequence[str] = ()) -> ValidSpace:
    """Raises BadInput for anything that would not work."""
    loaded = load(source, scale, settings)
    used = list(dict.fromkeys(arm.plugin for arm in loaded.space.arms.values() if arm.plugin))
    for plugin in used:
        plugins.kinds(plugin, loaded.files)
    try:
        return _validated(loaded)
    except Exception as error:  # the checks run the plug-ins' code
        raise plugins.explain(error, used) from None


def _validated(loaded: LoadedSpace) -> ValidSpace:
    space = loaded.space
    tree = loaded.tree
    arm_trees = tree.under("arms")
    by_arm = {
        name: list_configs(name, arm, arm_trees[name], loaded.files, len(space.arms))
        for name, arm in space.arms.items()
    }
    check_effects(by_arm, arm_trees)
    measures = task_measures(by_arm, tree)
    for name, found in by_arm.items():
        check_evaluation(space, name, found, tree)
        check_stages(name, found, tree)
        check_data(found)
    _check_arm_names(space, tree)
    _check_grids(space, by_arm, tree)
    check_donors(space, by_arm, tree)

    resolved = space.model_copy(update={"arms": {name: found.resolved() for name, found in by_arm.items()}})
    return ValidSpace(resolved, loaded.written, by_arm, measures, loaded.files)


def _check_arm_names(space: Space, tree: Node) -> None:
    named = [("confirm.baseline", space.confirm.baseline)]
    named += [("eval.probes", arm) for arm in space.eval.probes]
    for path, arm in named:
        if arm is not None and arm not in space.arms:
            message = f"{path} names {arm}, which is not an arm. {suggest(arm, space.arms)}"
            raise tree.nearest(path.split(".")).error(message)


def _check_grids(space: Space, by_arm: dict[str, ArmConfigs], tree: Node) -> None:
    if space.search.sampler != "grid":
        return
    for name, found in by_arm.items():
        if not found.region.discrete:
            path = next(path for path, axis in found.region.ranges.items() if not axis.discrete)
            message = f"{path} is continuous, and search.sampler is grid. List its values as a choice."
            raise tree.nearest(["arms", name, *path.split(".")]).error(message)
