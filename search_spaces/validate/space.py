"""Reads a space, and refuses it if any part of it would not run as written."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from search_spaces.load.document import Node
from search_spaces.load.file_settings import Origin
from search_spaces.load.merge import parse_setting
from search_spaces.load.reader import LoadedSpace, load
from search_spaces.spec import plugins
from search_spaces.spec.former_defaults import Defaults
from search_spaces.spec.ladder import Contender, at_shares, beyond_the_ladder
from search_spaces.spec.schema import Space
from search_spaces.validate.arms import ArmConfigs, list_configs
from search_spaces.validate.as_written import check_as_written
from search_spaces.validate.comparisons import (
    check_comparisons,
    check_law,
    check_names,
    check_same_measuring,
    check_search,
    checked_contenders,
)
from search_spaces.validate.data import check_data, check_lengths, check_one_split, conventions_of_the_files
from search_spaces.validate.differences import is_unedited
from search_spaces.validate.donors import check_donors
from search_spaces.validate.evaluation import check_evaluation, task_measures
from search_spaces.validate.looping import check_unrolls_matter
from search_spaces.validate.training import check_budget, check_effects, check_effects_in_choices, check_stages
from tasks.errors import BadInput
from tasks.measures import Measure
from tasks.reading.files import Files, Place


@dataclass(frozen=True)
class ValidSpace:
    """A space that has passed validation, with what was found out on the way."""

    space: Space
    """The space with every default written out."""
    written: list[str]
    """The paths that the file, the scale or a flag set."""
    configs_by_arm: dict[str, ArmConfigs]
    """The valid configurations of every arm, at every budget."""
    measures: dict[str, Measure]
    """The measures that the arms' tasks declare."""
    files: Files
    """The files that the space names, of which its study keeps a copy."""
    notices: list[str]
    further_shares: list[float]
    """The shares of the budget beyond the ladder that a repeat may climb to."""
    defaults: Defaults = field(default_factory=Defaults)
    """The defaults of the study that the space continues."""

    def with_space(self, space: Space, files: Files) -> "ValidSpace":
        """A copy that has a study's stored space in place of this one, with its arms at the full budget."""
        no_tree = Node({}, "the stored space")
        by_arm = {name: list_configs(name, arm, no_tree, files, len(space.arms)) for name, arm in space.arms.items()}
        return replace(self, space=space, configs_by_arm=by_arm, files=files)

    @property
    def presentation(self) -> dict[str, list[str]]:
        """By the kind of task, the settings that change only how a problem is shown."""
        tasks = (found.configs[0].task for found in self.configs_by_arm.values())
        return {task.kind: sorted(task.presentation) for task in tasks}

    @property
    def scored_once(self) -> list[str]:
        """The families whose configurations all give the same scores with every seed."""
        by_family = {family: self.configs_by_arm[family].configs for family in self.space.arms}
        return [
            family for family, configs in by_family.items() if not any(each.depends_on_the_seed for each in configs)
        ]


class Begun(NamedTuple):
    """What a space takes over from the study that it continues."""

    places: Sequence[Place] = ()
    """Where the study is stored, so that its tasks can reuse the files that they have made."""
    defaults: Defaults = Defaults()
    further_shares: Collection[float] = ()
    """The shares that the study's repeats could climb to. They stay, or their trials would be set aside."""
    space: Space | None = None
    """The study's space, if the study has trials."""
    written: Collection[str] = ()
    """The paths that were set in that space."""


def read_space(
    source: str | Path,
    scale: str | None = None,
    settings: Sequence[str] = (),
    origin: Origin | None = None,
    begun_as: Callable[[str], Begun] = lambda name: Begun(),
) -> ValidSpace:
    """Loads and validates a space. Raises BadInput for anything that would not work.

    `settings` are the texts of `--set`. `begun_as` takes the space's name, and describes the study that it continues.
    """
    begun_as = cache(begun_as)
    flags = list(map(parse_setting, settings))
    loaded = load(source, scale, flags, origin or Origin(), lambda name: begun_as(name).places)
    begun = begun_as(loaded.space.name)
    used = list(dict.fromkeys(arm.plugin for arm in loaded.space.arms.values() if arm.plugin))
    for plugin in used:
        plugins.kinds(plugin, loaded.files)
    try:
        check_as_written(loaded)
        return _validated(_with_defaults(loaded, begun.defaults), begun)
    except Exception as error:  # the checks run the plug-ins' code
        raise plugins.explain(error, used) from None


def _with_defaults(loaded: LoadedSpace, defaults: Defaults) -> LoadedSpace:
    arms = {
        name: arm.model_copy(update=defaults.filled_in(arm.task, arm.train)) for name, arm in loaded.space.arms.items()
    }
    return replace(loaded, space=loaded.space.model_copy(update={"arms": arms}))


def _validated(loaded: LoadedSpace, begun: Begun) -> ValidSpace:
    space = loaded.space
    tree = loaded.tree
    arms = checked_contenders(space, tree)
    beyond = beyond_the_ladder(space, begun.further_shares)
    count = len(arms) + len(space.arms) * sum(map(len, beyond))
    by_arm = _configs_of(arms, loaded, count)
    by_family = {name: by_arm[name] for name in space.arms}
    if conventions := conventions_of_the_files(by_family, space.eval):
        return _validated(_with_conventions(loaded, by_family, conventions), begun)
    measures = task_measures(by_family, tree)
    resolved = space.model_copy(update={"arms": {name: found.resolved() for name, found in by_family.items()}})
    notices = list(_notices_of_dropped_settings(loaded, by_family))
    try:
        _check(space, arms, by_arm, measures, tree)
    except BadInput as fault:
        # A check may be newer than a stored study, which must be able to go on as it is.
        if begun.space is None or not is_unedited(begun.space, resolved, {*begun.written, *loaded.written}):
            raise
        notices.append(tolerated(fault))

    further = dict(_configs_beyond_the_ladder(beyond, loaded, count))
    for at_a_share in further.values():
        by_arm |= at_a_share
    return ValidSpace(resolved, loaded.written, by_arm, measures, loaded.files, notices, list(further), begun.defaults)


def tolerated(fault: BadInput | str) -> str:
    """The notice for a fault that a stored study already has, and goes on with."""
    return f"A new study would be refused for this: {fault}"


def _check(
    space: Space, arms: dict[str, Contender], by_arm: dict[str, ArmConfigs], measures: dict[str, Measure], tree: Node
) -> None:
    """Raises BadInput at the first fault. `arms` are those at the full budget and on the ladder."""
    arm_trees = tree.under("arms")
    by_family = {name: by_arm[name] for name in space.arms}
    check_effects(by_family, arm_trees)
    for name, found in by_family.items():
        check_effects_in_choices(name, found, arm_trees[name])
        check_evaluation(space, name, found, tree)
        check_data(found, space.eval)
        check_lengths(found, space.eval)
        check_unrolls_matter(name, found, space.eval, tree)
    check_one_split(by_family, space.eval)
    _check_stages_of(arms, by_arm, tree)
    check_comparisons(space, measures, tree)
    check_same_measuring(space, by_family, measures, tree)
    check_law(space, by_family, tree)
    check_search(space, by_family, tree)
    check_donors(space, by_family, tree)
    check_names(arms, tree)
    for name, contender in arms.items():
        check_budget(name, contender, by_arm[name], arm_trees[contender.family].nearest(["budget"]))


def _configs_of(arms: dict[str, Contender], loaded: LoadedSpace, count: int) -> dict[str, ArmConfigs]:
    """The valid configurations of these arms. `count` is the number of all arms of the space."""
    trees = loaded.tree.under("arms")
    return {name: list_configs(name, each.arm, trees[each.family], loaded.files, count) for name, each in arms.items()}


def _check_stages_of(arms: dict[str, Contender], by_arm: dict[str, ArmConfigs], tree: Node) -> None:
    for name, found in by_arm.items():
        check_stages(name, found, tree.under("arms")[arms[name].family].find(["stages"]) or tree)


def _configs_beyond_the_ladder(
    beyond: list[list[float]], loaded: LoadedSpace, count: int
) -> Iterator[tuple[float, dict[str, ArmConfigs]]]:
    """Each share beyond the ladder, with its arms. A chain of shares ends where a family cannot train."""
    for side in beyond:
        with suppress(BadInput, ValidationError):
            for share in side:
                arms = at_shares(loaded.space, [share])
                by_arm = _configs_of(arms, loaded, count)
                _check_stages_of(arms, by_arm, loaded.tree)
                yield share, by_arm


def _with_conventions(
    loaded: LoadedSpace, by_family: dict[str, ArmConfigs], conventions: dict[str, Mapping[str, Any]]
) -> LoadedSpace:
    """The space with each convention's settings in every arm that has that kind of task and does not set them."""
    evaluation = loaded.space.eval
    arms = {}
    written = list(loaded.written)
    for name, arm in loaded.space.arms.items():
        convention = conventions.get(arm.task["kind"], {})
        arms[name] = arm.model_copy(update={"task": {**convention, **arm.task}})
        if not (by_family[name].configs[0].train.data and evaluation.val_data and evaluation.test_data):
            # Generated examples without them contradict the file, so a stored study must not go on with those.
            written += [f"arms.{name}.task.{setting}" for setting in convention]
    return replace(loaded, space=loaded.space.model_copy(update={"arms": arms}), written=written)


def _notices_of_dropped_settings(loaded: LoadedSpace, by_family: dict[str, ArmConfigs]) -> Iterator[str]:
    """A notice for each arm that loses top-level settings by having a task or a model of another kind."""
    for name, found in by_family.items():
        for section in ("task", "model"):
            settings = getattr(found.configs[0], section)
            own = loaded.tree.under("arms")[name].under(section)
            shared = loaded.top_level.under(section)
            if lost := [key for key in type(settings).model_fields if key in shared and key not in own]:
                yield (
                    f"The arm {name} has a {section} of another kind, so it does not get the top level's "
                    f"{', '.join(lost)}. Repeat in the arm what it is to share."
                )
