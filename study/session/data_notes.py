"""What a user must know of a study's examples: where they come from, what is left out, and where they are few."""

from collections.abc import Iterator

import torch

from search_spaces.spec.examples import examples_of
from search_spaces.spec.files import base_name
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import listed
from study.session.held_out import SCORED, splits_of
from study.training.eval_batches import levels_of
from tasks.draws import Draws
from tasks.splits import TEST, TRAIN, VAL

_NAMES = {TRAIN: "training", VAL: "validation", TEST: "test"}
_KEYS = {TRAIN: "train.data", VAL: "eval.val_data", TEST: "eval.test_data"}
_FEW = 0.9  # of the examples that are asked for


def data_notes(valid: ValidSpace, evaluation: Eval) -> Iterator[str]:
    """`evaluation` is the study's, which may have begun with other defaults than the space has."""
    every = [splits for family in valid.space.arms for splits in splits_of(family, valid, evaluation)]
    notes = [note for splits in every for notes_of in (_of_files, _few, _trained_on) for note in notes_of(splits)]
    yield from dict.fromkeys(notes)
    if evaluation.seed and not any(map(_seed_matters, every)):
        yield "eval.seed has no effect here: the validation and test examples are the same for every seed."


def _of_files(splits: Splits) -> Iterator[str]:
    generated = [split for split, name in splits.data.items() if not name]
    if len(generated) == len(splits.data):
        return
    if generated:
        names = listed(_NAMES[split] for split in generated)
        keys = listed(_KEYS[split] for split in generated)
        yield f"The {names} examples are generated. To read them from a file too, set {keys}."
    for split, name in splits.data.items():
        if name:
            yield from _of_one_file(splits, split, name)


def _of_one_file(splits: Splits, split: int, name: str) -> Iterator[str]:
    config = splits.config
    task = config.stage_tasks()[0] if split == TRAIN else config.task.changed(splits.evaluation.task)
    examples = examples_of(task, name, splits.files)
    of_the_file = f"of the {len(examples):,} rows of {base_name(name)}"
    later = [other for other in (VAL, TEST) if other > split and splits.data[other]]
    if not later and split == TRAIN:
        return
    prints = torch.cat([splits.file_fingerprints(task, name, level) for level in examples.rows_by_level])

    in_later_files = [splits.in_file(other, prints) for other in later]
    if later and (shared := int(torch.stack(in_later_files).any(0).sum())):
        names = " or ".join(_NAMES[other] for other, own in zip(later, in_later_files, strict=True) if own.any())
        is_left_out = splits.held_out and (split == TRAIN or splits.validates_apart)
        outcome = f"are left out of {_NAMES[split]}" if is_left_out else "so those are not held out"
        yield f"{shared:,} {of_the_file} are also {names} examples, and {outcome}."
    if splits.held_out and split != TRAIN and (repeats := len(prints) - len(prints.unique())):
        yield f"{repeats:,} {of_the_file} repeat an earlier one, and are not scored again."
    if splits.held_out and split != TRAIN and not splits.data[TRAIN] and splits.in_file(split, prints).any():
        yield f"Training leaves out the problems of {base_name(name)}."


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
