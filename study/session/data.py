"""A study's examples, looked at before it starts: what is refused, and what a user must be told of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch

from search_spaces.spec.examples import DATA_KEYS, SCORED, SPLIT_NAMES, Data, examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.training.scoring.eval_batches import levels_of
from tasks.base import Task
from tasks.draws import Draws, Split
from tasks.errors import BadInput
from tasks.reading.files import base_name
from tasks.splits import SPLITS, TEST, TRAIN, VAL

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


def check_enough_is_left(valid: ValidSpace, evaluation: Eval) -> None:
    """`evaluation` is the study's, which may have begun with other defaults than the space has."""
    if evaluation.splits != "held_out":
        return
    for family in valid.space.arms:
        for splits in splits_of(family, valid, evaluation):
            if splits.config.budget.trains:
                _check_training(family, splits)
            _check_scoring(family, splits)


def files_of(splits: Splits, *which: int) -> str:
    return listed(dict.fromkeys(data.name for split in which for _, data in splits.every_file[split]))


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
                    f"{files_of(splits, VAL, TEST)}, and so is scored. Keep only a part of the problems there."
                )


def _check_scoring(family: str, splits: Splits) -> None:
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            if not levels_of(part, splits, split):
                name = "/".join(filter(None, [split, part.name]))
                cause = f"every problem is in {files}" if (files := files_of(splits, TRAIN, VAL, TEST)) else ""
                raise BadInput(
                    f"The arm {family} has no problem to hold out for {name}: {cause or 'the task has too few'}. "
                    "Make the task larger, or give each split a file of its own."
                )


_FEW = 0.9  # of the examples that are asked for


def data_notes(valid: ValidSpace, evaluation: Eval) -> Iterator[str]:
    """`evaluation` is the study's, which may have begun with other defaults than the space has."""
    every = [splits for family in valid.space.arms for splits in splits_of(family, valid, evaluation)]
    notes = [
        note for splits in every for notes_of in (_of_files, _remarks, _few, _trained_on) for note in notes_of(splits)
    ]
    yield from dict.fromkeys(notes)
    if evaluation.seed and not any(map(_seed_matters, every)):
        yield "eval.seed has no effect here: the validation and test examples are the same for every seed."


def _remarks(splits: Splits) -> Iterator[str]:
    if not splits.config.budget.trains:
        yield from (note for use in splits.every_file[TEST] for note in _of_copies(splits, *use))
        return
    for task, data in [*splits.every_file[VAL], *splits.every_file[TEST]]:
        with suppress(BadInput):  # `leaks` reports it
            yield from remarks_on(splits, task, data)


def remarks_on(splits: Splits, task: Task, data: Data) -> list[str]:
    """What a user must know of scoring a file. The task may also refuse that, with BadInput."""
    training = splits.data[TRAIN]
    if not training:
        return []
    trained = splits.config.stage_tasks()[0]

    def remarks() -> list[str]:
        own = task.remarks(examples_of(trained, training, splits.files), splits.scored_examples(task, data))
        return [*_of_copies(splits, task, data), *own]

    return splits.once(("remarks", task, data), remarks)


def _of_copies(splits: Splits, task: Task, data: Data) -> Iterator[str]:
    if task.has_identity:
        return
    whole = examples_of(task, data, splits.files)
    apart_from_training = splits.apart_from_training(task, data)
    is_whole = splits.scored_examples(task, data) is whole
    outcome = "and are scored all the same" if is_whole else "and are left out of scoring"
    of_the_file = f"of the {whole.size:,} {whole.unit} of {data.name}"
    if copies := whole.size - apart_from_training.size:
        yield f"{copies:,} {of_the_file} are also in the training text, {outcome}."
    if data.split == "val" and not splits.gives_way_to_the_test(task, data):
        yield f"Most {of_the_file} are also in the test, so those are not held out."
    elif copies := apart_from_training.size - splits.unseen(task, data).size:
        yield f"{copies:,} {of_the_file} are also in the test, {outcome}."


def _names_and_keys(splits: Sequence[Split]) -> tuple[str, str]:
    return listed(SPLIT_NAMES[split] for split in splits), listed(DATA_KEYS[split] for split in splits)


def _of_files(splits: Splits) -> Iterator[str]:
    generated = [SPLITS[split] for split, data in splits.data.items() if not data]
    if 0 < len(generated) < len(SPLITS):
        names, keys = _names_and_keys(generated)
        yield f"The {names} examples are generated. To read them from a file too, set {keys}."
    training = splits.data[TRAIN]
    if training and training.cut_off:
        names, keys = _names_and_keys(training.cut_off)
        yield f"The {names} examples are held out of {base_name(training.file)}. For files of your own, set {keys}."
    for split, uses in splits.every_file.items() if splits.config.task.has_identity else ():
        for task, data in uses:
            yield from _of_one_file(splits, split, task, data)


def _of_one_file(splits: Splits, split: int, task: Task, data: Data) -> Iterator[str]:
    examples = examples_of(task, data, splits.files)
    of_the_file = f"of the {len(examples):,} rows of {data.name}"
    later = [other for other in (VAL, TEST) if other > split and splits.every_file[other]]
    if not later and split == TRAIN:
        return
    prints = torch.cat([splits.file_fingerprints(task, data, level) for level in examples.rows_by_level])

    in_later_files = [splits.in_file(other, prints) for other in later]
    left_out = 0
    if later and (shared := int(torch.stack(in_later_files).any(0).sum())):
        names = " or ".join(
            SPLIT_NAMES[SPLITS[other]] for other, own in zip(later, in_later_files, strict=True) if own.any()
        )
        is_left_out = splits.held_out and (split == TRAIN or splits.gives_way_to_the_test(task, data))
        left_out = shared if is_left_out else 0
        outcome = f"are left out of {SPLIT_NAMES[data.split]}" if is_left_out else "so those are not held out"
        yield f"{shared:,} {of_the_file} are also {names} examples, and {outcome}."
    if not splits.held_out or split == TRAIN:
        return
    scored = sum(len(splits.scored_rows(task, data, level)) for level in examples.rows_by_level)
    if repeats := len(examples) - left_out - scored:
        yield f"{repeats:,} {of_the_file} repeat an earlier one, and are not scored again."
    if not splits.data[TRAIN] and splits.in_file(split, prints).any():
        yield f"Training leaves out the problems of {data.name}."


def _name(part: Slice, split: str, *inner: str) -> str:
    return "/".join(filter(None, [split, ".".join(filter(None, [part.name, *inner]))]))


def _few(splits: Splits) -> Iterator[str]:
    few = []
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            count = sum(len(level.numbers) for level in levels_of(part, splits, split) if not level.apart)
            if not part.data and count < _FEW * part.examples:
                few.append(f"{count:,} for {_name(part, split)}")
    if few:
        yield (
            f"The task has few distinct problems to score: {listed(dict.fromkeys(few))}. "
            "Intervals count just those. A larger task has more."
        )


def _trained_on(splits: Splits) -> Iterator[str]:
    names = []
    beside_held_out_ones = False
    for part in slices(splits.config.task, splits.evaluation, "test"):
        for level in levels_of(part, splits, "test"):
            if level.trained_on:
                names.append(_name(part, "test", part.task.level_name(level.level) if level.apart else ""))
                beside_held_out_ones |= level.apart
    if names:
        pooled = " A score over several difficulties leaves them out." if beside_held_out_ones else ""
        yield f"These slices are trained on, as the task's protocol has it: {listed(dict.fromkeys(names))}.{pooled}"


def _seed_matters(splits: Splits) -> bool:
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            first, second = (part.task.draw(Draws.at(seed, split, 0, 16), part.task.levels()) for seed in (0, 1))
            if part.temperature or (not part.data and not all(map(torch.equal, first, second))):
                return True
    return False


def check_other_slice_files(valid: ValidSpace, before: Eval, now: Eval, families: Iterable[str]) -> None:
    """Training leaves out what a slice's file has. So one can come or go only if that changes no trial's examples."""
    for family in families:
        for old, new in zip(splits_of(family, valid, before), splits_of(family, valid, now), strict=True):
            for having, lacking in ((new, old), (old, new)):
                for task, data in (use for use in having.every_file[TEST] if use not in lacking.every_file[TEST]):
                    if shared := _needed_apart_from_the_test(task, data, lacking):
                        unit = "problems" if task.has_identity else examples_of(task, data, valid.files).unit
                        raise BadInput(
                            f"Without {data.name} as a slice, {shared:,} of its {unit} belong to the training or the "
                            f"validation of {family}. So that slice can be neither added to this study nor removed. "
                            "Give the changed space a --name."
                        )


def _needed_apart_from_the_test(task: Task, data: Data, splits: Splits) -> int:
    """How many of a file's problems belong to training or validation under these splits."""
    examples = examples_of(task, data, splits.files)
    if not splits.held_out:
        validation = [splits.scored_examples(*use) for use in splits.every_file[VAL]]
        is_scored_whole = task.scores_copies() or splits.evaluation.splits == "streams"
        return 0 if is_scored_whole else sum(own.size - task.apart_from(own, examples).size for own in validation)
    count = 0
    for level in examples.rows_by_level:
        for problems in examples.pieces(level):
            prints = splits.fingerprints(task, problems)
            owners = splits.owners(task, problems)
            is_drawn = level in splits.config.task.levels() and splits.can_hold(task)
            for split in (TRAIN, VAL):
                in_use = splits.in_file(split, prints) | (is_drawn and not splits.data[split])
                count += int(((owners == split) & in_use).sum())
    return count
