"""Which problems a trial trains on, and which it is scored on.

A generated problem belongs to the split that its task's hash gives it. Two things come before that. A problem in a
file belongs to that file's split, the test's first and then validation's. And where the hash leaves a split of a small
task empty, one problem moves there.

All of this reads values, so it runs on the CPU, and a GPU never has to answer.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from search_spaces.spec.examples import Data, data_of, examples_of, training_set
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices_with_a_file
from search_spaces.spec.trial import TrialConfig
from tasks.base import Task
from tasks.batch import rows_of
from tasks.draws import Draws, Split, key
from tasks.reading.examples import Examples
from tasks.reading.files import Files
from tasks.splits import SPLITS, TEST, TRAIN, VAL, fingerprints

_SAMPLE_SIZES = (96, 8192)  # for all but small tasks, the first already shows that no split is empty
_MOST_FRUITLESS_DRAWS = 16_384  # after this many without a new problem, a split is taken to have no more
_MOST_TOKENS_AT_ONCE = 2**20
_MOST_ROUNDS = 10_000


class _FingerprintSet:
    """A set of fingerprints that answers many lookups at once."""

    def __init__(self, members: Tensor) -> None:
        self._sorted = np.sort(members.numpy())

    def holds(self, wanted: Tensor) -> Tensor:
        """A mask [examples] of the `wanted` fingerprints that are in the set."""
        if not len(self._sorted):
            return torch.zeros_like(wanted, dtype=torch.bool)
        places = np.searchsorted(self._sorted, wanted.numpy()).clip(max=len(self._sorted) - 1)
        return torch.from_numpy(self._sorted[places]) == wanted


def _first_occurrences(values: Tensor) -> Tensor:
    """The index at which each distinct value first occurs, in rising order."""
    return torch.from_numpy(np.sort(np.unique(values.numpy(), return_index=True)[1]))


class Splits:
    """Divides the problems of one configuration among training, validation and the test.

    With `eval.splits: streams`, each split is only a random stream of its own, and nothing is held out.
    """

    def __init__(self, config: TrialConfig, evaluation: Eval, files: Files | None = None) -> None:
        self.config = config
        self.evaluation = evaluation
        self.files = files or Files()
        self.held_out = evaluation.splits == "held_out" and config.task.has_identity
        self._layout = config.task.plain().layout()
        self._trained = list(dict.fromkeys(task.plain() for task in config.stage_tasks()))
        self._scored = config.task.changed(evaluation.task).plain()
        self.data = {
            number: data_of(config.task, split, evaluation, config.train.data) for number, split in enumerate(SPLITS)
        }
        """Each split's file, if it has one."""
        self.every_file: dict[int, list[tuple[Task, Data]]] = {}
        """Each split's files, with those of its slices, and for each the task that reads it."""
        for number, data in self.data.items():
            task = self._trained[0] if number == TRAIN else self._scored
            parts = slices_with_a_file(config.task, evaluation, SPLITS[number]) if number != TRAIN else []
            uses = [(task, data), *((part.task.plain(), part.data) for part in parts)]
            self.every_file[number] = list(dict.fromkeys((task, data) for task, data in uses if data))
        uses_by_split = map(tuple, self.every_file.values())
        self._key = (self.held_out, repr(self._layout), *self._trained, self._scored, *uses_by_split)

    def fingerprints(self, task: Task, problems: Any) -> Tensor:
        """A hash [examples] of each problem. It is equal for two problems of which one gives the other away."""
        return fingerprints(task.plain().kin(problems, self._layout))

    def owners(self, task: Task, problems: Any) -> Tensor:
        """The split [examples] that each problem belongs to: TRAIN, VAL or TEST."""
        return self._owners(task, problems, self._moved)

    def trained_on(self, task: Task, level: int) -> bool:
        """Whether the task declares that problems of this difficulty are scored although they are trained on."""
        return self.held_out and task.trained_on(level, self.config.trained)

    def is_unseen(self, task: Task, data: Data, level: int) -> bool:
        """Whether a file's problems are held out after all, as the training file has neither them nor harder ones."""
        training_file = self.data[TRAIN]
        if not training_file or level < self.config.trained.hardest:
            return False
        if level not in examples_of(self._trained[0], training_file, self.files).rows_by_level:
            return True
        trained = self.file_fingerprints(self._trained[0], training_file, level)
        return not torch.isin(self.file_fingerprints(task, data, level), trained).any()

    def draw_for_training(self, task: Task, seed: int, numbers: Tensor, levels: range) -> Any:
        """The training problems with these example numbers.

        A problem that is held out is replaced by the first of its own further draws that is not, so each example stays
        a function of its number.
        """
        problems = task.draw(Draws(seed, "train", numbers), levels)
        if not self.held_out:
            return problems
        missing = (self.owners(task, problems) != TRAIN).nonzero()[:, 0]
        if len(missing):
            problems = tree_map(torch.clone, problems)
        tried = 0
        for round_ in range(_MOST_ROUNDS):
            if not len(missing):
                return problems
            # Each round draws more replacements for each missing example. Their numbers follow from the example's.
            spares = max(1, min(4 ** min(round_, 6), self._rows_at_once // len(missing)))
            own_numbers = (numbers[missing, None] << 24) + torch.arange(tried, tried + spares)  # [missing, spares]
            drawn = task.draw(Draws(key(seed, "spares"), "train", own_numbers.flatten()), levels)
            usable = (self.owners(task, drawn) == TRAIN).view(-1, spares)  # [missing, spares]
            found = usable.any(1)  # [missing]
            first_usable = spares * torch.arange(len(missing)) + usable.int().argmax(1)  # [missing], rows of `drawn`
            firsts = first_usable[found]
            for field, spare in zip(problems, drawn, strict=True):
                field[missing[found]] = spare[firsts]
            missing = missing[~found]
            tried += spares
        raise ValueError("nearly every problem that the task draws for training is held out")

    def can_draw_for_training(self, task: Task, level: int) -> bool:
        """Whether the task has problems of this difficulty that belong to training."""
        samples = (self._sample(task, "train", level, size) for size in _SAMPLE_SIZES)
        return not self.held_out or any((self.owners(task, problems) == TRAIN).any() for problems in samples)

    def training_rows(self, task: Task, levels: range) -> Tensor | range:
        """The rows of the training file at these difficulties, without those that a scored file has too."""
        data = self.data[TRAIN]
        assert data
        examples = training_set(task, data, self.files)
        rows = range(examples.rows_by_level[levels[0]].start, examples.rows_by_level[levels[-1]].stop)
        if not self.held_out or not (self.every_file[VAL] or self.every_file[TEST]):
            return rows

        def kept() -> Tensor | range:
            own = torch.cat([self._in_no_file(task, data, level, (VAL, TEST)) for level in levels])
            return rows if own.all() else rows.start + own.nonzero()[:, 0]

        return self.once(("training rows", task.plain(), levels), kept)

    def training_examples(self, task: Task) -> Examples:
        """The examples of the training file, without those that a scored file has too."""
        data = self.data[TRAIN]
        assert data
        examples = examples_of(task, data, self.files)

        def is_kept(problems: Any, level: int) -> Tensor:
            hashes = self.fingerprints(task, problems)
            return ~self.in_file(VAL, hashes) & ~self.in_file(TEST, hashes)

        return examples.where(is_kept) if self.held_out else examples

    def scored_examples(self, task: Task, data: Data) -> Examples:
        """The examples that are scored of a file. Windows of a text are cut from what no other split has."""
        if task.scores_copies() or self.evaluation.splits == "streams":
            return examples_of(task, data, self.files)
        return self.unseen(task, data)

    def unseen(self, task: Task, data: Data) -> Examples:
        """A scored file's examples without what training has too, and for validation without what the test has."""
        gives_way = not task.has_identity and self.gives_way_to_the_test(task, data)
        return self._apart_from_the_test(task, data) if gives_way else self.apart_from_training(task, data)

    def apart_from_training(self, task: Task, data: Data) -> Examples:
        """A scored file's examples without what the task finds in the training file too."""
        examples = examples_of(task, data, self.files)
        training = self.data[TRAIN]
        if not training:
            return examples
        trained = examples_of(self._trained[0], training, self.files)
        return self.once(("apart from training", task.plain(), data), lambda: task.apart_from(examples, trained))

    def _apart_from_the_test(self, task: Task, data: Data) -> Examples:
        """A validation file's examples without what the task finds in the training file or a test file too."""

        def apart() -> Examples:
            tests = (examples_of(*use, self.files) for use in self.every_file[TEST])
            return reduce(task.apart_from, tests, self.apart_from_training(task, data))

        return self.once(("apart from the test", task.plain(), data), apart)

    def can_hold(self, task: Task) -> bool:
        """Whether a task's problems can be among this trial's at all."""
        try:
            task.plain().check_fits(self._layout)
        except ValueError:
            return False
        return True

    def scored_rows(self, task: Task, data: Data, level: int) -> Tensor:
        """The scored rows of a file at one difficulty: each problem once, and in validation none of a test file."""
        examples = self.scored_examples(task, data)
        rows = examples.rows_by_level[level]
        if not self.held_out:
            return torch.arange(rows.start, rows.stop)

        def kept() -> Tensor:
            identities = (task.plain().identity(piece, self._layout) for piece in examples.pieces(level))
            distinct = _first_occurrences(torch.cat(list(map(fingerprints, identities))))
            if self.gives_way_to_the_test(task, data):
                distinct = distinct[self._in_no_file(task, data, level, (TEST,))[distinct]]
            return rows.start + distinct

        return self.once(("scored rows", task.plain(), data, level), kept)

    def gives_way_to_the_test(self, task: Task, data: Data) -> bool:
        """Whether the problems that a test file has too are taken out of this file.

        They are from a validation file, unless that is in effect the test: it has no other problem, or most of its text
        is the test's. Such a file is used whole.
        """
        if data.split != "val":
            return False
        if not task.has_identity:
            return 2 * self._apart_from_the_test(task, data).size >= self.apart_from_training(task, data).size
        levels = examples_of(task, data, self.files).rows_by_level
        return any(self._in_no_file(task, data, level, (TEST,)).any() for level in levels)

    def scored_numbers(self, task: Task, split: Split, level: int, count: int) -> Tensor:
        """The numbers of up to `count` generated examples of one difficulty, which belong to the split and differ."""
        levels = task.levels()
        stream = range(level - levels.start, 2**62, len(levels))
        if not self.held_out:
            return _as_tensor(stream[:count])
        about = ("scored numbers", task.plain(), self.evaluation.seed, split, level, count)
        return self.once(about, lambda: self._scored_numbers(task, split, level, stream, count))

    def _scored_numbers(self, task: Task, split: Split, level: int, stream: range, count: int) -> Tensor:
        """Searches the example numbers in `stream` for those that `scored_numbers` returns."""

        def find(belongs: Callable[[Any], Tensor], most: int) -> Tensor:
            """The numbers of the first `most` distinct problems for which `belongs` is true, or of all there are."""
            found = torch.zeros(0, dtype=torch.int64)
            seen = found
            drawn = 0
            fruitless = 0
            while len(found) < most and fruitless < _MOST_FRUITLESS_DRAWS:
                size = min(self._rows_at_once, max(12 * most, drawn))
                numbers = _as_tensor(stream[drawn : drawn + size])
                problems = task.draw(Draws(self.evaluation.seed, split, numbers), range(level, level + 1))
                own = belongs(problems)
                seen = torch.cat([seen, self.fingerprints(task, problems)[own]])
                distinct = _first_occurrences(seen)
                fruitless = 0 if len(distinct) > len(found) else fruitless + len(numbers)
                found = torch.cat([found, numbers[own]])[distinct]
                seen = seen[distinct]
                drawn += len(numbers)
            return found[:most]

        if self.trained_on(task, level):
            return find(lambda problems: torch.ones(len(problems[0]), dtype=torch.bool), count)
        numbers = find(lambda problems: self.owners(task, problems) == SPLITS.index(split), count)
        if len(numbers) or not self._is_beyond_training(task, level):
            return numbers
        # Nothing trains on these, so validation and the test can share what the hash gives to training.
        unused = find(lambda problems: self.owners(task, problems) == TRAIN, 2 * count)
        problems = task.draw(Draws(self.evaluation.seed, split, unused), range(level, level + 1))
        hashes = self.fingerprints(task, problems)
        by_fingerprint = hashes.argsort()
        own_half = by_fingerprint[1::2] if split == "val" else by_fingerprint[::2]
        return unused[own_half.sort().values]

    def _is_beyond_training(self, task: Task, level: int) -> bool:
        """Whether no stage can draw a problem of this task at this difficulty."""
        length = task.plain().layout().length
        return not self.data[TRAIN] and all(
            level not in trained.levels() or length > trained.layout().length for trained in self._trained
        )

    def file_fingerprints(self, task: Task, data: Data, level: int) -> Tensor:
        """The fingerprints [rows] of a file's problems at one difficulty."""

        def of_every_row() -> Tensor:
            pieces = examples_of(task, data, self.files).pieces(level)
            return torch.cat([self.fingerprints(task, piece) for piece in pieces])

        return self.files.once(("fingerprints", repr(self._layout), task.plain(), data, level), of_every_row)

    def in_file(self, split: int, hashes: Tensor) -> Tensor:
        """A mask [examples] of the fingerprints that one of the split's files has, at a difficulty that is held out."""

        def members() -> _FingerprintSet:
            held = [
                self.file_fingerprints(task, data, level)
                for task, data in self.every_file[split]
                for level in examples_of(task, data, self.files).rows_by_level
                if not self.trained_on(task, level)
            ]
            return _FingerprintSet(torch.cat([hashes[:0], *held]))

        return self.once(("file", split), members).holds(hashes)

    def _in_no_file(self, task: Task, data: Data, level: int, splits: tuple[int, ...]) -> Tensor:
        """A mask [rows] of a file's problems at one difficulty that no file of these splits has."""
        hashes = self.file_fingerprints(task, data, level)
        return ~torch.stack([self.in_file(split, hashes) for split in splits]).any(0)

    def _owners(self, task: Task, problems: Any, moved: dict[int, int]) -> Tensor:
        """Each problem's split [examples]: by its hash, unless it is `moved`, or a split's file has it."""
        owners = task.plain().split_of(problems, self._layout)
        if not moved and not any(self.every_file.values()):
            return owners
        hashes = self.fingerprints(task, problems)
        for fingerprint, split in moved.items():
            owners = owners.masked_fill(hashes == fingerprint, split)
        for split in (TRAIN, VAL, TEST):
            owners = owners.masked_fill(self.in_file(split, hashes), split)
        return owners

    @cached_property
    def _moved(self) -> dict[int, int]:
        """The problems that are moved into a split that would be empty: by fingerprint, the split of each."""

        def moved() -> dict[int, int]:
            found: dict[int, int] = {}
            for task in dict.fromkeys([*self._trained, self._scored]):
                for level in task.levels():
                    for split in self._empty_splits(task, level, found):
                        found |= self._problem_to_move(task, level, split, found)
            return found

        return self.once(("moved",), moved) if self.config.task.generates() else {}

    def _empty_splits(self, task: Task, level: int, moved: dict[int, int]) -> Iterator[int]:
        """The splits that have no problem of this difficulty, the most needed first."""
        if self.trained_on(task, level):
            return
        for split in (TRAIN, TEST, VAL):
            samples = (self._sample(task, SPLITS[split], level, size) for size in _SAMPLE_SIZES)
            is_drawn = split != TRAIN or not self.data[TRAIN]
            if is_drawn and not any((self._owners(task, problems, moved) == split).any() for problems in samples):
                yield split

    def _problem_to_move(self, task: Task, level: int, split: int, moved: dict[int, int]) -> dict[int, int]:
        """A problem to fill an empty split, as {fingerprint: split}, or nothing if none can be spared.

        The problem is in no file, and its own split has another. Only training may take a split's last problem.
        """
        problems = self._sample(task, SPLITS[split], level, _SAMPLE_SIZES[-1])
        problems = rows_of(problems, _first_occurrences(self.fingerprints(task, problems)))
        hashes = self.fingerprints(task, problems)
        owners = self._owners(task, problems, moved)
        free = ~torch.stack([self.in_file(each, hashes) for each in self.data]).any(0)
        free &= (owners.bincount()[owners] > 1) | (split == TRAIN)
        candidates = sorted(set(hashes[free].tolist()) - moved.keys())
        return dict.fromkeys(itertools.islice(candidates, 1), split)

    def _sample(self, task: Task, split: Split, level: int, size: int) -> Any:
        """A fixed sample of up to `size` problems of one difficulty, which shows which splits have any."""
        draws = Draws.at(key("census"), split, 0, min(size, max(self._rows_at_once, _SAMPLE_SIZES[0])))
        return task.plain().draw(draws, range(level, level + 1))

    @property
    def _rows_at_once(self) -> int:
        return max(64, _MOST_TOKENS_AT_ONCE // self._layout.length)

    def once(self, about: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """The result of `make`, cached for all of a worker's trials. It may depend only on `about` and the splits."""
        return self.files.once((*self._key, *about), make)


def _as_tensor(numbers: range) -> Tensor:
    return torch.arange(numbers.start, numbers.start + len(numbers) * numbers.step, numbers.step)
