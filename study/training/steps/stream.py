"""A trial's training data: fresh, from a fixed set or from a file, with a replay buffer of earlier stages.

An example is a function of its number, so a fixed set or a buffer is just a range of numbers. Problems are
chosen on the CPU, and encoded on the training device.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from search_spaces.spec.curriculum import levels_at
from search_spaces.spec.examples import training_set
from search_spaces.spec.splits import Splits
from tasks.base import Task
from tasks.batch import Batch
from tasks.draws import Draws, key
from tasks.splits import TRAIN

# The cost of making a small batch is mostly the overhead of calls, so the batches of many steps are made at once.
_STEPS_AT_ONCE = 512
_TOKENS_AT_ONCE = 2**17
_SHARE_OF_A_TRIAL_AT_ONCE = 0.255  # ASHA stops many trials after a quarter of their steps
_ANY_LINE = 2**62  # a number below this picks a file's row, modulo the number of rows


class Request(NamedTuple):
    """The numbers of some of the examples in one step's batch."""

    stage: int
    """The stage whose task the examples are from."""
    levels: range
    numbers: Tensor | range


def numbers_of(requests: Sequence[Request]) -> Tensor:
    """The example numbers of all the requests, concatenated in order."""
    spans = [request.numbers for request in requests if isinstance(request.numbers, range)]
    if len(spans) == len(requests):  # only fresh examples come as ranges, and every step has equally many
        starts = torch.tensor([span.start for span in spans])  # [requests]
        return (starts[:, None] + torch.arange(len(spans[0]))).flatten()
    return torch.cat([torch.as_tensor(request.numbers) for request in requests])


class Rows(NamedTuple):
    """A step's batch, as a range of rows in a larger batch that was made for many steps."""

    whole: Batch
    first: int
    examples: int

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        return cls(batch, 0, len(batch.tokens))

    def batch(self) -> Batch:
        return self.whole.rows(slice(self.first, self.first + self.examples))


class _Planned(NamedTuple):
    """A step's batch that was made ahead of time."""

    levels: range
    parts: list[tuple[int, Rows]]
    """The batch's parts, each with the stage whose task it is from."""


class Stream:
    """Makes each step's batch and unroll count.

    Both are functions of the seed and of where the step is in the trial.
    """

    def __init__(self, splits: Splits, seed: int, device: torch.device, steps_at_once: int = _STEPS_AT_ONCE) -> None:
        self.steps_at_once = steps_at_once
        self.splits = splits
        self.config = splits.config
        self.seed = seed
        self.device = device
        self.tasks = self.config.stage_tasks(seed)
        self._levels_by_stage = [task.levels() for task in self.tasks]
        self._disturbs = any(map(_disturbs, self.tasks))
        self._stage_seeds = [key(seed, "stage", stage) if stage else seed for stage in range(len(self.tasks))]
        self._noise_seeds = [key(stage_seed, "noise") for stage_seed in self._stage_seeds]
        self._planned: dict[tuple[int, range, int], _Planned] = {}  # by stage, allowed levels and step

    def draw(self, stage: int, stage_start: int, step: int, progress: float) -> tuple[Batch, int]:
        """A step's batch and its unroll count. `progress` is the share of the stage that is spent."""
        rows, unrolls = self.rows(stage, stage_start, step, progress)
        return rows.batch(), unrolls

    def rows(self, stage: int, stage_start: int, step: int, progress: float) -> tuple[Rows, int]:
        """A step's batch and its unroll count, as `draw` gives them, but with the batch left inside its larger one."""
        allowed = levels_at(self.config.train, self._levels_by_stage[stage], progress)
        if (stage, allowed, step) not in self._planned:
            self._plan(stage, stage_start, step, allowed)
        levels, parts = self._planned[stage, allowed, step]
        rows = parts[0][1]
        if len(parts) > 1 or self._disturbs:
            batches = [self._disturb(source, part.batch(), step - stage_start) for source, part in parts]
            rows = Rows.of(Batch.join(batches))
        return rows, self.unrolls(levels, step, progress)

    def requests(self, stage: int, stage_start: int, step: int, progress: float) -> list[Request]:
        """The requests that make up a step's batch. The first one's difficulty sets the unroll count."""
        allowed = levels_at(self.config.train, self.tasks[stage].levels(), progress)
        return self._requests(stage, step - stage_start, self._levels(allowed, step))

    def unrolls(self, levels: range, step: int, progress: float) -> int:
        loop = self.config.model.loop
        return loop.count(levels.start, progress, key(self.seed, "unrolls", step) if loop.kind == "dynamic" else 0)

    def _levels(self, allowed: range, step: int) -> range:
        """The difficulties that a step's fresh examples may have."""
        if self.config.model.loop.kind != "aligned":
            return allowed
        # An aligned loop's unroll count follows the difficulty, and a batch has only one unroll count.
        level = allowed[key(self.seed, "level", step) % len(allowed)]
        return range(level, level + 1)

    def _plan(self, stage: int, stage_start: int, first_step: int, allowed: range) -> None:
        """Makes the batches of the next steps, with one call for all the examples of one task and difficulty."""
        tokens_a_step = self.config.train.batch_size * self.config.layout.length
        share_of_the_trial = 1 + int(_SHARE_OF_A_TRIAL_AT_ONCE * self.config.steps)
        count = max(1, min(self.steps_at_once, _TOKENS_AT_ONCE // tokens_a_step, share_of_the_trial))
        levels = {step: self._levels(allowed, step) for step in range(first_step, first_step + count)}
        requests = {step: self._requests(stage, step - stage_start, levels[step]) for step in levels}

        groups: dict[tuple[int, range], list[Request]] = defaultdict(list)  # by stage and difficulties
        for request in chain.from_iterable(requests.values()):
            groups[request.stage, request.levels].append(request)
        batches = {group: self._encode(group[0], numbers_of(members), group[1]) for group, members in groups.items()}

        self._planned = {}
        next_row = dict.fromkeys(batches, 0)
        for step in requests:
            parts = []
            for request in requests[step]:
                group = (request.stage, request.levels)
                parts.append((request.stage, Rows(batches[group], next_row[group], len(request.numbers))))
                next_row[group] += len(request.numbers)
            self._planned[stage, allowed, step] = _Planned(levels[step], parts)

    def _requests(self, stage: int, step: int, levels: range) -> list[Request]:
        """The request for a step's own examples, and then any for replayed ones. `step` counts within the stage."""
        train = self.config.train
        replayed = 0
        if self.config.replay(stage):
            replayed = min(train.batch_size - 1, max(1, round(train.replay_share * train.batch_size)))
        fresh = train.batch_size - replayed
        numbers: Tensor | range
        if train.examples or train.data:
            numbers = self._pick(train.examples or _ANY_LINE, fresh, "set", stage, step)
        else:
            numbers = range(step * fresh, (step + 1) * fresh)
        replays = self._replay_requests(stage, step, levels, replayed) if replayed else []
        return [Request(stage, levels, numbers), *replays]

    def _replay_requests(self, stage: int, step: int, levels: range, replayed: int) -> list[Request]:
        """The requests for a batch's `replayed` rows, which come from the replay buffer.

        The earlier stages have equal shares of the buffer, and the rows are dealt out to them in turn.
        """
        buffer = self.config.replay(stage)
        requests = []
        for earlier in range(stage):
            rows = len(range((earlier + step) % stage, replayed, stage))
            if not rows:
                continue
            stored = len(range(earlier, buffer, stage))
            source = earlier if stored else 0
            below = min(max(1, stored), self.config.train.examples or buffer)
            own_levels = self.tasks[source].levels()
            if self.config.model.loop.kind == "aligned" and levels.start in own_levels:  # it suits the unroll count
                own_levels = levels
            requests.append(Request(source, own_levels, self._pick(below, rows, "buffer", stage, step, earlier)))
        return requests

    def _pick(self, below: int, count: int, *purpose: int | str) -> Tensor:
        """`count` random numbers below `below`, from a random stream that `purpose` names."""
        return Draws.at(key(self.seed, *purpose), "train", 0, count).integers(below, 1)[:, 0]

    def problems(self, stage: int, numbers: Tensor, levels: range) -> Any:
        """The problems that have these example numbers in a stage's task."""
        task = self.tasks[stage]
        data = self.splits.data[TRAIN]
        if not data:
            return self.splits.draw_for_training(task, self._stage_seeds[stage], numbers, levels)
        rows = self.splits.training_rows(task, levels)
        indices = numbers % len(rows)
        examples = training_set(task, data, self.splits.files)
        problems = examples.at(rows.start + indices if isinstance(rows, range) else rows[indices])
        return task.vary(problems, Draws(self._stage_seeds[stage], "train", numbers))

    def _encode(self, stage: int, numbers: Tensor, levels: range) -> Batch:
        task = self.tasks[stage]
        on_the_cpu = self.problems(stage, numbers, levels)
        problems = tree_map(lambda field: field.to(self.device, non_blocking=True), on_the_cpu)
        batch = task.encode(problems, self.config.layout, levels)
        if unrolls := self._dense_unrolls(levels):  # so that no step has to cut or extend the trace
            batch = replace(batch, trace=batch.targets_by_step(unrolls))
        if not self.config.taught_difficulty:
            return replace(batch, difficulty=None)  # no step reads it, so none should have to slice or copy it
        if len(levels) > 1:
            return batch
        return replace(batch, difficulty=batch.tokens.new_full([len(batch.tokens)], levels.start))

    def _dense_unrolls(self, levels: range) -> int | None:
        """How many unrolls get a loss with dense supervision, so that the trace can be cut to that length now.

        None if the count is not known yet, or if the batch may be changed or joined with another before its step.
        """
        loop = self.config.model.loop
        stays_as_it_is = len(self.tasks) == 1 and not _disturbs(self.tasks[0])
        is_known = self.config.dense and loop.kind in ("fixed", "aligned") and self.config.train.segments == 1
        return loop.counts(levels.start)[-1] if is_known and stays_as_it_is else None

    def _disturb(self, stage: int, batch: Batch, step: int) -> Batch:
        if not _disturbs(self.tasks[stage]):
            return batch
        noise = Draws.at(self._noise_seeds[stage], "train", step, batch.tokens.shape[0], self.device)
        return self.tasks[stage].disturb(batch, noise)


def _disturbs(task: Task) -> bool:
    """Whether a task adds noise to its training batches."""
    return type(task).disturb is not Task.disturb
