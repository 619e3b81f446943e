"""Finds leaks: ways in which a study would train on, or select on, the examples that it scores.

A leak can come through the study's files, through another arm, or through a donor: the arm or checkpoint whose weights
an arm borrows.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch

from search_spaces.spec.examples import Data, examples_of
from search_spaces.spec.schema import Eval, Source, Space
from search_spaces.spec.slices import BEST_UNROLLS, Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.record.folder import LEDGER
from study.record.schedule import searched_paths
from study.record.storage import Storage
from study.session.data import files_of, splits_of
from study.session.data_notes import remarks_on
from study.training.checkpoint import Checkpoint
from study.training.overlap import overlap
from study.training.scoring.eval_batches import eval_batches
from tasks.base import Task
from tasks.errors import BadInput
from tasks.reading.files import Files, base_name
from tasks.splits import TEST, TRAIN, VAL


def leaks(valid: ValidSpace, evaluation: Eval) -> Iterator[str]:
    """One message for each leak, each a reason to refuse the study.

    `evaluation` is the stored study's, which may have begun with other defaults than the space has.
    """
    by_family = {family: splits_of(family, valid, evaluation) for family in valid.space.arms}
    yield from _refused_by_the_task(splits for variants in by_family.values() for splits in variants)
    if evaluation.splits != "held_out":
        return
    for family, variants in by_family.items():
        sources = [source for stage in valid.space.arms[family].stages for source in stage.borrow.values()]
        for splits in variants:
            for task, data in _scored_files(splits):
                yield from refusals_if_mostly_trained_on(splits, task, data)
            if _picks_on_validation(valid.space, family):
                yield from _validation_is_the_test(splits)
            for source in dict.fromkeys(sources):
                yield from _leaks_through_a_donor(family, splits, source, valid)
    yield from _arms_scored_on_different_text(by_family)


def _scored_files(splits: Splits) -> list[tuple[Task, Data]]:
    return [*splits.every_file[TEST], *splits.every_file[VAL]]


def _refused_by_the_task(all_splits: Iterable[Splits]) -> Iterator[str]:
    """The messages of tasks that refuse to score a file after training on another."""
    for splits in all_splits:
        for task, data in _scored_files(splits):
            try:
                remarks_on(splits, task, data)
            except BadInput as error:
                yield str(error)


def refusals_if_mostly_trained_on(splits: Splits, task: Task, data: Data) -> Iterator[str]:
    """A refusal if more than half of a scored file is also in the training file."""
    whole = examples_of(task, data, splits.files)
    trained_on = whole.size - splits.apart_from_training(task, data).size
    if 2 * trained_on > whole.size:
        yield (
            f"{trained_on:,} of the {whole.size:,} {whole.unit} of {data.name} are also in {files_of(splits, TRAIN)}, "
            "so most of it would be trained on. Take the copies out of the training text."
        )


def _picks_on_validation(space: Space, family: str) -> bool:
    """Whether validation scores choose anything for this family: a search's winner, or an unroll count."""
    return bool(searched_paths(space.arms[family])) or BEST_UNROLLS in space.confirm.metric


def _validation_is_the_test(splits: Splits) -> Iterator[str]:
    for task, data in splits.every_file[VAL]:
        if not splits.gives_way_to_the_test(task, data):
            yield (
                f"The validation examples of {data.name} are those of the test, {files_of(splits, TEST)}, so the study "
                "would pick on its test. Give validation other examples, or leave its file out."
            )


def _arms_scored_on_different_text(by_family: dict[str, list[Splits]]) -> Iterator[str]:
    """A refusal if two arms would be scored on different parts of one text.

    Scoring leaves out the passages that an arm's training text has too. That must leave the same text for all arms.
    """
    first_use: dict[Data, tuple[str, Splits, Task]] = {}
    for family, variants in by_family.items():
        for splits in variants:
            for task, data in _scored_files(splits):
                other_family, other, other_task = first_use.setdefault(data, (family, splits, task))
                if splits.data[TRAIN] == other.data[TRAIN]:
                    continue
                seen_by_the_other = _amount_trained_on(other, task, data, splits)
                if seen_by_the_other or _amount_trained_on(splits, other_task, data, other):
                    yield (
                        f"{files_of(other, TRAIN)} of the arm {other_family} and {files_of(splits, TRAIN)} of the arm "
                        f"{family} share different passages with {data.name}, so the two would be scored on "
                        "different text. Take those passages out of the scored file."
                    )


def _amount_trained_on(trained: Splits, task: Task, data: Data, splits: Splits) -> int:
    """How much of the text that `splits` scores in a file is also in the training file of `trained`.

    The amount is in the unit of the task's examples. It is 0 for a task that cannot compare texts.
    """
    training = trained.data[TRAIN]
    trained_task = trained.config.stage_tasks()[0]
    if task.has_identity or not training or type(trained_task) is not type(task):
        return 0
    scored = splits.unseen(task, data)
    return scored.size - task.apart_from(scored, examples_of(trained_task, training, trained.files)).size


def _leaks_through_a_donor(family: str, splits: Splits, source: Source, valid: ValidSpace) -> Iterator[str]:
    """A refusal for each test slice of the family that the donor `source` was trained on."""
    for part in slices(splits.config.task, splits.evaluation, "test"):
        if source.arm:
            seen = _seen_by_an_arm(source.arm, part, splits, valid)
        else:
            seen = _seen_by_a_checkpoint(source.file or "", part, splits)
        for how_many in seen:
            donor = f"the arm {source.arm}" if source.arm else base_name(source.file or "")
            yield (
                f"The arm {family} borrows from {donor}, which trains on {how_many} that it is scored on. "
                "Train the donor in this study, on the same problems."
            )


def _text_seen_by(donor: Splits, part: Slice, splits: Splits) -> Iterator[str]:
    """How much of a slice's text the donor trains on, as a phrase. Yields nothing if there is none."""
    if part.data and (count := _amount_trained_on(donor, part.task, part.data, splits)):
        yield f"{count:,} {examples_of(part.task, part.data, splits.files).unit} of {part.data.name}"


def _seen_by_an_arm(donor: str, part: Slice, splits: Splits, valid: ValidSpace) -> Iterator[str]:
    """Phrases for the parts of a slice that the arm `donor`, or a donor of that arm, trains on."""
    for donor_splits in splits_of(donor, valid, splits.evaluation):
        yield from _text_seen_by(donor_splits, part, splits)
        if part.task.has_identity and _may_train_on(donor_splits, part, splits):
            yield "test examples"
    for source in valid.space.arms[donor].donors():  # its weights hold what its own donors were taught
        yield from _seen_by_an_arm(source.arm or "", part, splits, valid)


def _may_train_on(donor: Splits, part: Slice, splits: Splits) -> bool:
    """Whether the donor's training can include a problem that the slice `part` holds out."""
    trained: list[Task] = [task for task in donor.config.stage_tasks() if task.kind == part.task.kind]
    if not trained:
        return False
    for examples in eval_batches(part, splits, "test"):
        level = examples.levels.start
        if examples.trained_on:
            continue
        if any(donor.trained_on(task, level) for task in trained):
            return True
        if any(level in task.levels() for task in trained) and donor.can_hold(part.task):
            seen = donor.owners(part.task, examples.problems) == TRAIN
            if donor.data[TRAIN]:
                seen &= donor.in_file(TRAIN, donor.fingerprints(part.task, examples.problems))
            if torch.any(seen):
                return True
    return False


def _seen_by_a_checkpoint(name: str, part: Slice, splits: Splits) -> Iterator[str]:
    """Phrases for the parts of a slice that the checkpoint file `name` was trained on.

    This cannot be known if the checkpoint's plug-in or training file is neither in this study nor in its own study. It
    then yields nothing.
    """
    state = Checkpoint.from_bytes(splits.files.read(name)).state
    files = _with_the_donors_files(name, splits.files)
    with suppress(ValueError):
        config = TrialConfig.of(state.config, files)
        if config.task.kind != part.task.kind:
            return
        donor_splits = Splits(config, Eval.model_validate({"splits": state.splits, **state.scored_files}), files)
        yield from _text_seen_by(donor_splits, part, splits)
        found = overlap(donor_splits, state.seed, state.step, part, splits)
        if found.shared:
            yield str(found)


def _with_the_donors_files(checkpoint: str, files: Files) -> Files:
    """This study's files, and those of the study in whose folder the checkpoint lies, which are not copied."""
    folders = files.origins[checkpoint].resolve().parents if checkpoint in files.origins else ()
    places = [Storage(str(folder)) for folder in folders if (folder / LEDGER).is_file()]
    return files.including(Files(*places[:1]))
