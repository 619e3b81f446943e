"""What a user must be told about a study's data: where examples come from, which are left out, and which are few."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from search_spaces.spec.examples import DATA_KEYS, SCORED, SPLIT_NAMES, Data, examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.session.data import splits_of
from study.training.scoring.eval_batches import levels_of
from tasks.base import Task
from tasks.draws import Draws, Split
from tasks.errors import BadInput
from tasks.reading.files import base_name
from tasks.splits import SPLITS, TEST, TRAIN, VAL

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
        with suppress(BadInput):  # it is one of the study's objections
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
