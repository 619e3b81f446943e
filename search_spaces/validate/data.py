"""Reads the files of examples that a space names, and refuses one that contradicts the other examples."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from search_spaces.load.messages import show
from search_spaces.spec.examples import SCORED, Data, agrees_with_the_solver, data_of, examples_of, training_set
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, slices, slices_with_a_file
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from tasks.base import Task
from tasks.errors import BadInput
from tasks.reading.files import Files

ONE_SPLIT = (
    "It says what is held out, so with two values one trial would be scored on what another trains on, or on its own "
    "training. Give it one value, under task."
)


def _file_uses(found: ArmConfigs, evaluation: Eval) -> list[tuple[Task, Data]]:
    """Each file, with each of the arm's tasks that reads it."""
    uses = []
    for config in _configs_with_distinct_data(found):
        training = data_of(config.task, "train", evaluation, config.train.data)
        uses += [(task, training) for task in config.stage_tasks()]
        for split in SCORED:
            with suppress(ValueError):  # `check_evaluation` says what is wrong with a setting, and where
                pinned = config.task.changed(evaluation.task)
                uses.append((pinned, data_of(pinned, split, evaluation)))
                uses += [(part.task, part.data) for part in slices_with_a_file(config.task, evaluation, split)]
    return list(dict.fromkeys((task, data) for task, data in uses if data))


def _configs_with_distinct_data(found: ArmConfigs) -> list[TrialConfig]:
    """One of the arm's configurations for each combination of task and training file."""
    return list({(config.task, config.train.data): config for config in found.configs}.values())


def check_one_split(by_arm: Mapping[str, ArmConfigs], evaluation: Eval) -> None:
    """Refuses a study whose arms, stages and slices do not all hold out the same problems."""
    configs = [
        config for found in by_arm.values() for config in _configs_with_distinct_data(found) if config.task.splitting
    ]
    tasks = [task for config in configs for task in (config.task, *config.stage_tasks())]
    for config, split in itertools.product(configs, SCORED):
        tasks += [part.task for part in slices(config.task, evaluation, split)]
    if why := why_not_one_split(tasks):
        raise BadInput(why)


def why_not_one_split(tasks: Iterable[Task]) -> str:
    """A message if two tasks of one kind differ in a setting that says what is held out, and else ""."""
    firsts: dict[tuple[str, str], Any] = {}
    for task in tasks:
        for setting in sorted(task.splitting):
            value = getattr(task, setting)
            first = firsts.setdefault((task.kind, setting), value)
            if value != first:
                return f"task.{setting} is both {show(first)} and {show(value)}. {ONE_SPLIT}"
    return ""


def check_lengths(found: ArmConfigs, evaluation: Eval) -> None:
    distinct = {(each.task, each.model.tied_to_length(each.layout)): each for each in found.configs}
    for config, split in itertools.product(distinct.values(), SCORED):
        for part in slices(config.task, evaluation, split):
            check_length(part, config, found.region.files)


def check_length(part: Slice, config: TrialConfig, files: Files) -> None:
    """Refuses a slice whose file has longer examples than the model can take."""
    if not part.data or part.task.generates():  # a generator's settings say how long its problems are
        return
    batch = part.task.encode(examples_of(part.task, part.data, files).at(slice(1)), config.layout, part.task.levels())
    try:
        config.model.check_takes_length(config.layout, batch.tokens.shape[1])
    except ValueError as error:
        raise BadInput(f"{part.data.name} cannot be scored: {error}.") from None
    if remedy := config.why_too_long(batch):
        raise BadInput(
            f"{part.data.name} has examples of {batch.tokens.shape[1]} positions, "
            f"and a model takes only the {config.layout.length} of its training, as {remedy}."
        )


def conventions_of_the_files(by_arm: Mapping[str, ArmConfigs], evaluation: Eval) -> dict[str, Mapping[str, Any]]:
    """By the kind of task, the settings that make its solver agree with a file, where the space leaves them open."""
    found: dict[str, Mapping[str, Any]] = {}
    for arm in by_arm.values():
        files = arm.region.files
        for task, data in _file_uses(arm, evaluation):
            unwritten = [each for each in task.conventions if not each.keys() & arm.region.arm.task.keys()]
            if unwritten and not agrees_with_the_solver(task, data, files):
                for convention in unwritten:
                    if agrees_with_the_solver(task.changed(convention), data, files):
                        found[task.kind] = convention
    return found


def check_data(found: ArmConfigs, evaluation: Eval) -> None:
    """Refuses a file whose targets contradict the task's solver, unless no generated example is used beside it."""
    files = found.region.files
    uses = _file_uses(found, evaluation)
    for task, data in uses:
        if data.split == "train":
            training_set(task, data, files)
    all_are_files = all([evaluation.val_data, evaluation.test_data, *(each.train.data for each in found.configs)])
    all_are_files |= not found.configs[0].task.generates()
    for task, data in uses:
        if agrees_with_the_solver(task, data, files):
            continue
        opening = f"The targets in {data.name} are not those of our solver"
        for convention in _other_conventions(task):
            if agrees_with_the_solver(task.changed(convention), data, files):
                settings = ", ".join(f"task.{setting}: {value}" for setting, value in convention.items())
                raise BadInput(f"{opening}. They are with {settings}, which the space or its other files rule out.")
        if not all_are_files:
            raise BadInput(
                f"{opening}, so it does not go with generated examples. It may number things otherwise. "
                "Give all of train.data, eval.val_data and eval.test_data."
            )
        parts = [*slices(found.configs[0].task, evaluation, "val"), *slices(found.configs[0].task, evaluation, "test")]
        if generated := [part.name for part in parts if not part.data]:
            raise BadInput(f"{opening}, so it does not go with the generated slice {generated[0]}. Remove that slice.")


def _other_conventions(task: Task) -> Iterator[Mapping[str, Any]]:
    """Each of the task's conventions, and the defaults of the same settings."""
    fields = type(task).model_fields
    for convention in task.conventions:
        yield convention
        yield {setting: fields[setting].default for setting in convention}
