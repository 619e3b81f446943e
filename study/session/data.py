"""Checks of a study's data before it starts: each arm must have examples to train on and examples to score."""

from collections.abc import Iterable

from search_spaces.spec.examples import SCORED, Data, examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.spec.splits import Splits
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.training.scoring.eval_batches import levels_of
from tasks.base import Task
from tasks.errors import BadInput
from tasks.splits import TEST, TRAIN, VAL

_MOST_DATA_SETS = 16  # this many of an arm's data sets are checked, and also its last one


def splits_of(family: str, valid: ValidSpace, evaluation: Eval) -> list[Splits]:
    """The `Splits` of an arm: one for each different combination of tasks and training file in its configs."""
    by_data = {}
    for config in valid.configs_by_arm[family].configs:
        tasks = tuple(task.plain() for task in (config.task, *config.stage_tasks()))
        by_data[tasks, config.train.data] = config
    configs = list(by_data.values())
    if len(configs) > _MOST_DATA_SETS:
        configs = [*configs[:_MOST_DATA_SETS], configs[-1]]
    return [Splits(config, evaluation, valid.files) for config in configs]


def check_enough_is_left(valid: ValidSpace, evaluation: Eval) -> None:
    """Refuses an arm that has nothing to train on, or nothing to score, once the splits are held out.

    `evaluation` is the stored study's, which may have begun with other defaults than the space has.
    """
    if evaluation.splits != "held_out":
        return
    for family in valid.space.arms:
        for splits in splits_of(family, valid, evaluation):
            if splits.config.budget.trains:
                _check_training(family, splits)
            _check_scoring(family, splits)


def files_of(splits: Splits, *which: int) -> str:
    """The names of the files of the splits `which` (TRAIN, VAL or TEST), as a phrase for a message."""
    return listed(dict.fromkeys(data.name for split in which for _, data in splits.every_file[split]))


def _check_training(family: str, splits: Splits) -> None:
    for task in splits.config.stage_tasks():
        for level in task.levels():
            if splits.data[TRAIN]:
                has_problems = len(splits.training_rows(task, range(level, level + 1))) > 0
            else:
                has_problems = splits.can_draw_for_training(task, level)
            if not has_problems:
                of_level = f" of difficulty {level}" if len(task.levels()) > 1 else ""
                raise BadInput(
                    f"The arm {family} has nothing left to train on: every problem{of_level} that it could use is in "
                    f"{files_of(splits, VAL, TEST)}, and so is scored. Keep only a part of the problems there."
                )


def _check_scoring(family: str, splits: Splits) -> None:
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            if not levels_of(part, splits, split):
                name = "/".join(filter(None, [split, part.name]))
                files = files_of(splits, TRAIN, VAL, TEST)
                cause = f"every problem is in {files}" if files else "the task has too few"
                raise BadInput(
                    f"The arm {family} has no problem to hold out for {name}: {cause}. "
                    "Make the task larger, or give each split a file of its own."
                )


def check_other_slice_files(valid: ValidSpace, before: Eval, now: Eval, families: Iterable[str]) -> None:
    """Refuses to add or remove a test slice with a file, if that would change the examples of existing trials.

    Training and validation leave out the problems in a slice's file. `before` and `now` are the study's `eval` section
    before and after the edit, and `families` are those that have trials.
    """
    for family in families:
        for old, new in zip(splits_of(family, valid, before), splits_of(family, valid, now), strict=True):
            for having, lacking in ((new, old), (old, new)):
                only_in_one = [use for use in having.every_file[TEST] if use not in lacking.every_file[TEST]]
                for task, data in only_in_one:
                    if shared := _count_in_training_or_validation(task, data, lacking):
                        unit = "problems" if task.has_identity else examples_of(task, data, valid.files).unit
                        raise BadInput(
                            f"Without {data.name} as a slice, {shared:,} of its {unit} belong to the training or the "
                            f"validation of {family}. So that slice can be neither added to this study nor removed. "
                            "Give the changed space a --name."
                        )


def _count_in_training_or_validation(task: Task, data: Data, splits: Splits) -> int:
    """How many of a file's problems belong to training or validation under these splits."""
    examples = examples_of(task, data, splits.files)
    if not splits.held_out:
        validation = [splits.scored_examples(*use) for use in splits.every_file[VAL]]
        if task.scores_copies() or splits.evaluation.splits == "streams":  # validation leaves nothing out
            return 0
        return sum(scored.size - task.apart_from(scored, examples).size for scored in validation)
    count = 0
    for level in examples.rows_by_level:
        for problems in examples.pieces(level):
            fingerprints = splits.fingerprints(task, problems)
            owners = splits.owners(task, problems)
            can_be_generated = level in splits.config.task.levels() and splits.can_hold(task)
            for split in (TRAIN, VAL):
                in_use = splits.in_file(split, fingerprints) | (can_be_generated and not splits.data[split])
                count += int(((owners == split) & in_use).sum())
    return count
