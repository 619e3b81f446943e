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

_CENSUS_SIZES = (96, 8192)  # the first shows of all but small tasks that no split is empty
_DRAWS_IN_VAIN = 16_384  # after so many without a new problem, a split is taken to have no more
_MOST_TOKENS_AT_ONCE = 2**20
_MOST_ROUNDS = 10_000


class _Set:
    """Of fingerprints."""

    def __init__(self, members: Tensor) -> None:
        self._sorted = np.sort(members.numpy())

    def holds(self, wanted: Tensor) -> Tensor:
        if not len(self._sorted):
            return torch.zeros_like(wanted, dtype=torch.bool)
        places = np.searchsorted(self._sorted, wanted.numpy()).clip(max=len(self._sorted) - 1)
        return torch.from_numpy(self._sorted[places]) == wanted


def _first_of_each(values: Tensor) -> Tensor:
    """The place at which each value first occurs, in the order of those places."""
    return torch.from_numpy(np.sort(np.unique(values.numpy(), return_index=True)[1]))


class Splits:
    """With `eval.splits: streams`, each split is only a random stream of its own, and nothing is held out."""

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
        """The same with the slices' own files, each with the task that reads it."""
        for number, data in self.data.items():
            task = self._trained[0] if number == TRAIN else self._scored
            parts = slices_with_a_file(config.task, evaluation, SPLITS[number]) if number != TRAIN else []
            uses = [(task, data), *((part.task.plain(), part.data) for part in parts)]
            self.every_file[number] = list(dict.fromkeys((task, data) for task, data in uses if data))
        uses_by_split = map(tuple, self.every_file.values())
        self._key = (self.held_out, repr(self._layout), *self._trained, self._scored, *uses_by_split)

    def fingerprints(self, task: Task, problems: Any) -> Tensor:
        """Equal for problems of which one gives the other away."""
        return fingerprints(task.plain().kin(problems, self._layout))

    def owners(self, task: Task, problems: Any) -> Tensor:
        """[examples]: TRAIN, VAL or TEST."""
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
        """Each example is the first of its own draws that belongs to training, so it is a function of its number."""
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
            spares = max(1, min(4 ** min(round_, 6), self._rows_at_once // len(missing)))
            own_numbers = (numbers[missing, None] << 24) + torch.arange(tried, tried + spares)  # [missing, spares]
            drawn = task.draw(Draws(key(seed, "spares"), "train", own_numbers.flatten()), levels)
            usable = (self.owners(task, drawn) == TRAIN).view(-1, spares)
            found = usable.any(1)
            firsts = (spares * torch.arange(len(missing)) + usable.int().argmax(1))[found]
            for field, spare in zip(problems, drawn, strict=True):
                field[missing[found]] = spare[firsts]
            missing = missing[~found]
            tried += spares
        raise ValueError("nearly every problem that the task draws for training is held out")

    def can_draw_for_training(self, task: Task, level: int) -> bool:
        censuses = (self._census(task, "train", level, size) for size in _CENSUS_SIZES)
        return not self.held_out or any((self.owners(task, problems) == TRAIN).any() for problems in censuses)

    def training_rows(self, task: Task, levels: range) -> Tensor | range:
        """Those of the training file at these difficulties, without the rows that a scored file has too."""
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
        """All those rows, as examples of their own."""
        data = self.data[TRAIN]
        assert data
        examples = examples_of(task, data, self.files)

        def is_kept(problems: Any, level: int) -> Tensor:
            prints = self.fingerprints(task, problems)
            return ~self.in_file(VAL, prints) & ~self.in_file(TEST, prints)

        return examples.where(is_kept) if self.held_out else examples

    def scored_examples(self, task: Task, data: Data) -> Examples:
        """A scored file's examples. Where those are cuts of a whole, they are cut from what no other split has."""
        if task.scores_copies() or self.evaluation.splits == "streams":
            return examples_of(task, data, self.files)
        return self.unseen(task, data)

    def unseen(self, task: Task, data: Data) -> Examples:
        """What the task leaves of a scored file, apart from training, and for validation apart from the test."""
        gives_way = not task.has_identity and self.gives_way_to_the_test(task, data)
        return self._apart_from_the_test(task, data) if gives_way else self.apart_from_training(task, data)

    def apart_from_training(self, task: Task, data: Data) -> Examples:
        examples = examples_of(task, data, self.files)
        training = self.data[TRAIN]
        if not training:
            return examples
        trained = examples_of(self._trained[0], training, self.files)
        return self.once(("apart from training", task.plain(), data), lambda: task.apart_from(examples, trained))

    def _apart_from_the_test(self, task: Task, data: Data) -> Examples:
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
        """Those of a file at one difficulty: each problem once, and in validation none that a test file has too."""
        examples = self.scored_examples(task, data)
        rows = examples.rows_by_level[level]
        if not self.held_out:
            return torch.arange(rows.start, rows.stop)

        def kept() -> Tensor:
            identities = (task.plain().identity(piece, self._layout) for piece in examples.pieces(level))
            distinct = _first_of_each(torch.cat(list(map(fingerprints, identities))))
            if self.gives_way_to_the_test(task, data):
                distinct = distinct[self._in_no_file(task, data, level, (TEST,))[distinct]]
            return rows.start + distinct

        return self.once(("scored rows", task.plain(), data, level), kept)

    def gives_way_to_the_test(self, task: Task, data: Data) -> bool:
        """A validation file does, unless it is the test: it has no other problem, or most of its text is the test's.

        It is then used whole.
        """
        if data.split != "val":
            return False
        if not task.has_identity:
            return 2 * self._apart_from_the_test(task, data).size >= self.apart_from_training(task, data).size
        levels = examples_of(task, data, self.files).rows_by_level
        return any(self._in_no_file(task, data, level, (TEST,)).any() for level in levels)

    def scored_numbers(self, task: Task, split: Split, level: int, count: int) -> Tensor:
        """Those of up to `count` generated examples of one difficulty. They belong to the split, and all differ."""
        levels = task.levels()
        stream = range(level - levels.start, 2**62, len(levels))
        if not self.held_out:
            return _as_tensor(stream[:count])
        about = ("scored numbers", task.plain(), self.evaluation.seed, split, level, count)
        return self.once(about, lambda: self._scored_numbers(task, split, level, stream, count))

    def _scored_numbers(self, task: Task, split: Split, level: int, stream: range, count: int) -> Tensor:
        def find(belongs: Callable[[Any], Tensor], most: int) -> Tensor:
            found = torch.zeros(0, dtype=torch.int64)
            seen = found
            drawn = 0
            in_vain = 0
            while len(found) < most and in_vain < _DRAWS_IN_VAIN:
                numbers = _as_tensor(stream[drawn : drawn + min(self._rows_at_once, max(12 * most, drawn))])
                problems = task.draw(Draws(self.evaluation.seed, split, numbers), range(level, level + 1))
                own = belongs(problems)
                seen = torch.cat([seen, self.fingerprints(task, problems)[own]])
                distinct = _first_of_each(seen)
                in_vain = 0 if len(distinct) > len(found) else in_vain + len(numbers)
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
        prints = self.fingerprints(task, task.draw(Draws(self.evaluation.seed, split, unused), range(level, level + 1)))
        return unused[prints.argsort()[int(split == "val") :: 2].sort().values]

    def _is_beyond_training(self, task: Task, level: int) -> bool:
        length = task.plain().layout().length
        return not self.data[TRAIN] and all(
            level not in trained.levels() or length > trained.layout().length for trained in self._trained
        )

    def file_fingerprints(self, task: Task, data: Data, level: int) -> Tensor:
        """Those of a file's rows at one difficulty."""

        def of_every_row() -> Tensor:
            pieces = examples_of(task, data, self.files).pieces(level)
            return torch.cat([self.fingerprints(task, piece) for piece in pieces])

        return self.files.once(("fingerprints", repr(self._layout), task.plain(), data, level), of_every_row)

    def in_file(self, split: int, prints: Tensor) -> Tensor:
        """Whether one of the split's files has each of these problems, at a difficulty that is held out."""

        def members() -> _Set:
            held = [
                self.file_fingerprints(task, data, level)
                for task, data in self.every_file[split]
                for level in examples_of(task, data, self.files).rows_by_level
                if not self.trained_on(task, level)
            ]
            return _Set(torch.cat([prints[:0], *held]))

        return self.once(("file", split), members).holds(prints)

    def _in_no_file(self, task: Task, data: Data, level: int, splits: tuple[int, ...]) -> Tensor:
        prints = self.file_fingerprints(task, data, level)
        return ~torch.stack([self.in_file(split, prints) for split in splits]).any(0)

    def _owners(self, task: Task, problems: Any, moved: dict[int, int]) -> Tensor:
        owners = task.plain().split_of(problems, self._layout)
        if not moved and not any(self.every_file.values()):
            return owners
        prints = self.fingerprints(task, problems)
        for fingerprint, split in moved.items():
            owners = owners.masked_fill(prints == fingerprint, split)
        for split in (TRAIN, VAL, TEST):
            owners = owners.masked_fill(self.in_file(split, prints), split)
        return owners

    @cached_property
    def _moved(self) -> dict[int, int]:
        """The problems that fill a split which would be empty, by fingerprint, each with that split."""

        def moved() -> dict[int, int]:
            found: dict[int, int] = {}
            for task in dict.fromkeys([*self._trained, self._scored]):
                for level in task.levels():
                    for split in self._empty_splits(task, level, found):
                        found |= self._one_to_spare(task, level, split, found)
            return found

        return self.once(("moved",), moved) if self.config.task.generates() else {}

    def _empty_splits(self, task: Task, level: int, moved: dict[int, int]) -> Iterator[int]:
        """The most needed first."""
        for split in () if self.trained_on(task, level) else (TRAIN, TEST, VAL):
            censuses = (self._census(task, SPLITS[split], level, size) for size in _CENSUS_SIZES)
            is_drawn = split != TRAIN or not self.data[TRAIN]
            if is_drawn and not any((self._owners(task, problems, moved) == split).any() for problems in censuses):
                yield split

    def _one_to_spare(self, task: Task, level: int, split: int, moved: dict[int, int]) -> dict[int, int]:
        """A problem that is in no file, and whose own split has another. Training may take the last."""
        problems = self._census(task, SPLITS[split], level, _CENSUS_SIZES[-1])
        problems = rows_of(problems, _first_of_each(self.fingerprints(task, problems)))
        prints = self.fingerprints(task, problems)
        owners = self._owners(task, problems, moved)
        free = ~torch.stack([self.in_file(each, prints) for each in self.data]).any(0)
        free &= (owners.bincount()[owners] > 1) | (split == TRAIN)
        candidates = sorted(set(prints[free].tolist()) - moved.keys())
        return dict.fromkeys(itertools.islice(candidates, 1), split)

    def _census(self, task: Task, split: Split, level: int, size: int) -> Any:
        draws = Draws.at(key("census"), split, 0, min(size, max(self._rows_at_once, _CENSUS_SIZES[0])))
        return task.plain().draw(draws, range(level, level + 1))

    @property
    def _rows_at_once(self) -> int:
        return max(64, _MOST_TOKENS_AT_ONCE // self._layout.length)

    def once(self, about: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """Keeps what depends only on this and on the splits, for all of a worker's trials."""
        return self.files.once((*self._key, *about), make)


def _as_tensor(numbers: range) -> Tensor:
    return torch.arange(numbers.start, numbers.start + len(numbers) * numbers.step, numbers.step)
