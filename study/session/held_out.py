"""Refuses a study that would have nothing to train or score on, or whose donors have seen its test examples."""

from collections.abc import Iterator

import torch

from search_spaces.errors import BadInput
from search_spaces.spec.files import base_name
from search_spaces.spec.schema import Eval, Source
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.training.checkpoint import Checkpoint
from study.training.eval_batches import eval_batches, levels_of
from study.training.overlap import overlap
from tasks.base import Task
from tasks.draws import Split
from tasks.splits import TEST, TRAIN, VAL

SCORED: tuple[Split, ...] = ("val", "test")

_MOST_DATA_SETS = 16  # of one arm


def splits_of(family: str, valid: ValidSpace, evaluation: Eval) -> list[Splits]:
    """For each of an arm's configurations that have other examples."""
    unlike = {
        (*(task.plain() for task in (config.task, *config.stage_tasks())), config.train.data): config
        for config in valid.configs_by_arm[family].configs
    }
    configs = list(unlike.values())
    some = [*configs[:_MOST_DATA_SETS], *configs[_MOST_DATA_SETS:][-1:]]
    return [Splits(config, evaluation, valid.files) for config in some]


def check_held_out(valid: ValidSpace, evaluation: Eval) -> None:
    """`evaluation` is the study's, which may have begun with other defaults than the space has."""
    if evaluation.splits != "held_out":
        return
    for family, arm in valid.space.arms.items():
        sources = [source for stage in arm.stages for source in stage.borrow.values()]
        for splits in splits_of(family, valid, evaluation):
            _check_training(family, splits)
            _check_scoring(family, splits)
            for source in sources:
                _check_donor(family, splits, source, valid)


def _files(splits: Splits, *which: int) -> str:
    return listed(dict.fromkeys(base_name(name) for split in which if (name := splits.data[split])))


def _check_training(family: str, splits: Splits) -> None:
    for task in splits.config.stage_tasks():
        for level in task.levels():
            if splits.data[TRAIN]:
                is_left = len(splits.training_rows(task, range(level, level + 1))) > 0
            else:
                is_left = splits.can_draw_for_training(task, level)
            if not is_left:
                of_level = f" of difficulty {level}" if len(task.levels()) > 1 else ""
                raise BadInput(
                    f"The arm {family} has nothing left to train on: every problem{of_level} that it could use is in "
                    f"{_files(splits, VAL, TEST)}, and so is scored. Keep only a part of the problems there."
                )


def _check_scoring(family: str, splits: Splits) -> None:
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            if not levels_of(part, splits, split):
                name = "/".join(filter(None, [split, part.name]))
                cause = f"every problem is in {files}" if (files := _files(splits, TRAIN, VAL, TEST)) else ""
                raise BadInput(
                    f"The arm {family} has no problem to hold out for {name}: {cause or 'the task has too few'}. "
                    "Make the task larger, or give each split a file of its own."
                )


def _check_donor(family: str, splits: Splits, source: Source, valid: ValidSpace) -> None:
    for part in slices(splits.config.task, splits.evaluation, "test"):
        if source.arm:
            seen = _seen_by_an_arm(source.arm, part, splits, valid)
        else:
            seen = _seen_by_a_checkpoint(source.file or "", part, splits)
        for how_many in seen:
            donor = f"the arm {source.arm}" if source.arm else base_name(source.file or "")
            raise BadInput(
                f"The arm {family} borrows from {donor}, which trains on {how_many} that it is scored on. "
                "Train the donor in this study, on the same problems."
            )


def _seen_by_an_arm(donor: str, part: Slice, splits: Splits, valid: ValidSpace) -> Iterator[str]:
    for theirs in splits_of(donor, valid, splits.evaluation):
        if _may_train_on(theirs, part, splits):
            yield "test examples"
    for source in valid.space.arms[donor].donors():  # its weights hold what its own donors were taught
        yield from _seen_by_an_arm(source.arm or "", part, splits, valid)


def _may_train_on(donor: Splits, part: Slice, splits: Splits) -> bool:
    trained: list[Task] = [task for task in donor.config.stage_tasks() if task.kind == part.task.kind]
    for examples in eval_batches(part, splits, "test") if trained else ():
        level = examples.levels.start
        if examples.trained_on:
            continue
        if any(donor.trained_on(task, level) for task in trained):
            return True
        if any(level in task.levels() for task in trained) and _fits(part.task, donor):
            if donor.data[TRAIN]:
                seen = donor.in_file(TRAIN, donor.fingerprints(part.task, examples.problems))
                seen &= donor.owners(part.task, examples.problems) == TRAIN
            else:
                seen = donor.owners(part.task, examples.problems) == TRAIN
            if torch.any(seen):
                return True
    return False


def _fits(task: Task, donor: Splits) -> bool:
    """Whether its problems can be among the donor's at all."""
    try:
        task.plain().check_fits(donor.config.task.plain().layout())
    except ValueError:
        return False
    return True


def _seen_by_a_checkpoint(name: str, part: Slice, splits: Splits) -> Iterator[str]:
    """Nothing can be said of one whose plug-in or training file this study lacks."""
    state = Checkpoint.from_bytes(splits.files.read(name)).state
    try:
        config = TrialConfig.of(state.config, splits.files)
        if config.task.kind != part.task.kind:
            return
        theirs = Splits(config, Eval.model_validate({"splits": state.splits}), splits.files)
        found = overlap(theirs, state.seed, state.step, part, splits)
    except ValueError:
        return
    if found.shared:
        yield str(found)
