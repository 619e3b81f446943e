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

_FEW = 0.9  # a slice is too small if it has less than this share of the examples that it asks for


def data_notes(valid: ValidSpace, evaluation: Eval) -> Iterator[str]:
    """The notes on all arms' data, each once.

    `evaluation` is the stored study's, which may have begun with other defaults than the space has.
    """
    all_splits = [splits for family in valid.space.arms for splits in splits_of(family, valid, evaluation)]
    notes: list[str] = []
    for splits in all_splits:
        notes += _file_notes(splits)
        notes += _scoring_notes(splits)
        notes += _small_slice_notes(splits)
        notes += _trained_slice_notes(splits)
    yield from dict.fromkeys(notes)
    if evaluation.seed and not any(map(_seed_matters, all_splits)):
        yield "eval.seed has no effect here: the validation and test examples are the same for every seed."


def _scoring_notes(splits: Splits) -> Iterator[str]:
    """What a user must know about scoring each validation and test file."""
    if not splits.config.budget.trains:
        for task, data in splits.every_file[TEST]:
            yield from _shared_text_notes(splits, task, data)
        return
    for task, data in [*splits.every_file[VAL], *splits.every_file[TEST]]:
        with suppress(BadInput):  # `leaks` reports it
            yield from remarks_on(splits, task, data)


def remarks_on(splits: Splits, task: Task, data: Data) -> list[str]:
    """What a user must know about scoring a file after this training. Raises BadInput if the task refuses to."""
    training = splits.data[TRAIN]
    if not training:
        return []
    trained = splits.config.stage_tasks()[0]

    def remarks() -> list[str]:
        from_the_task = task.remarks(examples_of(trained, training, splits.files), splits.scored_examples(task, data))
        return [*_shared_text_notes(splits, task, data), *from_the_task]

    return splits.once(("remarks", task, data), remarks)


def _shared_text_notes(splits: Splits, task: Task, data: Data) -> Iterator[str]:
    """How much of a scored text is also in another split, for a task whose examples are cuts of one text."""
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
    """Two phrases for a message: the splits' names, and the keys of a space that give them a file."""
    return listed(SPLIT_NAMES[split] for split in splits), listed(DATA_KEYS[split] for split in splits)


def _file_notes(splits: Splits) -> Iterator[str]:
    """Which splits come from files, and what those files have in common."""
    generated = [SPLITS[split] for split, data in splits.data.items() if not data]
    if generated and any(splits.data.values()):
        names, keys = _names_and_keys(generated)
        yield f"The {names} examples are generated. To read them from a file too, set {keys}."
    training = splits.data[TRAIN]
    if training and training.cut_off:
        names, keys = _names_and_keys(training.cut_off)
        yield f"The {names} examples are held out of {base_name(training.file)}. For files of your own, set {keys}."
    if not splits.config.task.has_identity:
        return
    for split, uses in splits.every_file.items():
        for task, data in uses:
            yield from _shared_row_notes(splits, split, task, data)


def _shared_row_notes(splits: Splits, split: int, task: Task, data: Data) -> Iterator[str]:
    """How many of a file's rows are left out: those that a later split has too, and those that are repeated.

    The order of the splits is training, validation, test.
    """
    examples = examples_of(task, data, splits.files)
    of_the_file = f"of the {len(examples):,} rows of {data.name}"
    later = [other for other in (VAL, TEST) if other > split and splits.every_file[other]]
    if not later and split == TRAIN:
        return
    fingerprints = torch.cat([splits.file_fingerprints(task, data, level) for level in examples.rows_by_level])

    in_later_files = [splits.in_file(other, fingerprints) for other in later]
    left_out = 0
    if later and (shared := int(torch.stack(in_later_files).any(0).sum())):
        sharing = [other for other, is_in_it in zip(later, in_later_files, strict=True) if is_in_it.any()]
        names = " or ".join(SPLIT_NAMES[SPLITS[other]] for other in sharing)
        is_left_out = splits.held_out and (split == TRAIN or splits.gives_way_to_the_test(task, data))
        left_out = shared if is_left_out else 0
        outcome = f"are left out of {SPLIT_NAMES[data.split]}" if is_left_out else "so those are not held out"
        yield f"{shared:,} {of_the_file} are also {names} examples, and {outcome}."
    if not splits.held_out or split == TRAIN:
        return
    scored = sum(len(splits.scored_rows(task, data, level)) for level in examples.rows_by_level)
    if repeats := len(examples) - left_out - scored:
        yield f"{repeats:,} {of_the_file} repeat an earlier one, and are not scored again."
    if not splits.data[TRAIN] and splits.in_file(split, fingerprints).any():
        yield f"Training leaves out the problems of {data.name}."


def _slice_name(part: Slice, split: str, level_name: str = "") -> str:
    """The name of a slice as in a metric, `SPLIT/SLICE.LEVEL`, without the parts that are empty."""
    within_the_split = ".".join(filter(None, [part.name, level_name]))
    return f"{split}/{within_the_split}" if within_the_split else split


def _small_slice_notes(splits: Splits) -> Iterator[str]:
    """A note on the generated slices that have fewer distinct problems than they ask for."""
    few = []
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            count = sum(len(level.numbers) for level in levels_of(part, splits, split) if not level.excluded_from_total)
            if not part.data and count < _FEW * part.examples:
                few.append(f"{count:,} for {_slice_name(part, split)}")
    if few:
        yield (
            f"The task has few distinct problems to score: {listed(dict.fromkeys(few))}. "
            "Intervals count just those. A larger task has more."
        )


def _trained_slice_notes(splits: Splits) -> Iterator[str]:
    """A note on the test slices whose problems are also trained on."""
    names = []
    beside_held_out_ones = False
    for part in slices(splits.config.task, splits.evaluation, "test"):
        for level in levels_of(part, splits, "test"):
            if level.trained_on:
                names.append(
                    _slice_name(part, "test", part.task.level_name(level.level) if level.excluded_from_total else "")
                )
                beside_held_out_ones |= level.excluded_from_total
    if names:
        pooled = " A score over several difficulties leaves them out." if beside_held_out_ones else ""
        yield f"These slices are trained on, as the task's protocol has it: {listed(dict.fromkeys(names))}.{pooled}"


def _seed_matters(splits: Splits) -> bool:
    """Whether `eval.seed` changes any score: some slice samples its answers, or generates its examples from it."""
    for split in SCORED:
        for part in slices(splits.config.task, splits.evaluation, split):
            first, second = (part.task.draw(Draws.at(seed, split, 0, 16), part.task.levels()) for seed in (0, 1))
            draws_differ = not all(map(torch.equal, first, second))
            if part.temperature or (draws_differ and not part.data):
                return True
    return False
