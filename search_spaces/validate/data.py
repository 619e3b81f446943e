"""Reads the files of examples that a space names, and refuses one that contradicts the other examples."""

from collections.abc import Iterator, Mapping
from typing import Any

from search_spaces.spec.examples import agrees_with_the_solver, training_set
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.validate.arms import ArmConfigs
from tasks.base import Task
from tasks.errors import BadInput
from tasks.reading.files import base_name


def _uses(found: ArmConfigs, evaluation: Eval) -> list[tuple[Task, str]]:
    """Each file, with each of the arm's tasks that reads it."""
    scored = [name for name in (evaluation.val_data, evaluation.test_data) if name]
    uses = []
    for config in found.configs:
        uses += [(task, config.train.data) for task in config.stage_tasks()] if config.train.data else []
        uses += [(config.task.changed(evaluation.task), name) for name in scored]
    return list(dict.fromkeys(uses))


def conventions_of_the_files(by_arm: Mapping[str, ArmConfigs], evaluation: Eval) -> dict[str, Mapping[str, Any]]:
    """By the kind of task: the settings that a file's targets follow, where the space leaves those open."""
    found: dict[str, Mapping[str, Any]] = {}
    for arm in by_arm.values():
        files = arm.region.files
        for task, name in _uses(arm, evaluation):
            unwritten = [each for each in task.conventions if not each.keys() & arm.region.arm.task.keys()]
            if unwritten and not agrees_with_the_solver(task, name, files):
                for convention in unwritten:
                    if agrees_with_the_solver(task.changed(convention), name, files):
                        found[task.kind] = convention
    return found


def check_data(found: ArmConfigs, evaluation: Eval) -> Iterator[BadInput]:
    """Yields its objections."""
    files = found.region.files
    for config in found.configs:
        for task in config.stage_tasks() if config.train.data else ():
            training_set(task, config.train.data or "", files)
    all_are_files = all([evaluation.val_data, evaluation.test_data, *(each.train.data for each in found.configs)])
    for task, name in _uses(found, evaluation):
        if agrees_with_the_solver(task, name, files):
            continue
        opening = f"The targets in {base_name(name)} are not those of our solver"
        for convention in _other_conventions(task):
            if agrees_with_the_solver(task.changed(convention), name, files):
                settings = ", ".join(f"task.{setting}: {value}" for setting, value in convention.items())
                error = BadInput(f"{opening}. They are with {settings}, which the space or its other files rule out.")
                if not all_are_files:
                    raise error
                yield error
        if not all_are_files:
            raise BadInput(
                f"{opening}, so it does not go with generated examples. It may number things otherwise. "
                "Give all of train.data, eval.val_data and eval.test_data."
            )
        parts = [*slices(found.configs[0].task, evaluation, "val"), *slices(found.configs[0].task, evaluation, "test")]
        for part in (part for part in parts if not part.data):
            yield BadInput(f"{opening}, so it does not go with the generated slice {part.name}. Remove that slice.")


def _other_conventions(task: Task) -> Iterator[Mapping[str, Any]]:
    fields = type(task).model_fields
    for convention in task.conventions:
        yield convention
        yield {setting: fields[setting].default for setting in convention}
