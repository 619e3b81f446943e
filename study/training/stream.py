"""A trial's training data: fresh, from a fixed set or from a file, with a replay buffer of earlier stages.

An example is a function of its number, so a fixed set or a buffer is just a range of numbers.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from search_spaces.spec.curriculum import levels_at
from search_spaces.spec.examples import training_set
from search_spaces.spec.files import Files
from search_spaces.spec.trial import TrialConfig
from tasks.base import Batch, Task
from tasks.draws import Draws, key

# Making a small batch costs little but the calls, so those of many steps are made at once.
_STEPS_AT_ONCE = 128
_TOKENS_AT_ONCE = 2**17
_ANY_LINE = 2**62


class _Request(NamedTuple):
    """Some examples of one step's batch."""

    stage: int
    """The one whose task they are from."""
    levels: range
    numbers: Tensor


class _Planned(NamedTuple):
    levels: range
    parts: list[tuple[int, Batch]]
    """Each with the stage whose task it is from."""


class Stream:
    def __init__(self, config: TrialConfig, seed: int, device: torch.device, files: Files) -> None:
        self.config = config
        self.seed = seed
        self.device = device
        self.files = files
        self.tasks = config.stage_tasks(seed)
        self._stage_seeds = [key(seed, "stage", stage) if stage else seed for stage in range(len(self.tasks))]
        self._noise_seeds = [key(stage_seed, "noise") for stage_seed in self._stage_seeds]
        self._planned: dict[tuple[int, range, int], _Planned] = {}  # by stage, allowed levels and step
        self._file_problems: dict[tuple[int, range], Any] = {}

    def draw(self, stage: int, stage_start: int, step: int, progress: float) -> tuple[Batch, int]:
        """A step's batch and its unroll count. `progress` is the share of the stage that is spent."""
        allowed = levels_at(self.config.train, self.tasks[stage].levels(), progress)
        if (stage, allowed, step) not in self._planned:
            self._plan(stage, stage_start, step, allowed)
        planned = self._planned[stage, allowed, step]
        batch = Batch.join([self._disturb(source, part, step - stage_start) for source, part in planned.parts])
        return batch, self.config.model.loop.count(planned.levels.start, progress, key(self.seed, "unrolls", step))

    def _levels(self, allowed: range, step: int) -> range:
        if self.config.model.loop.kind != "aligned":
            return allowed
        # The examples of a batch share their unroll count.
        level = allowed[key(self.seed, "level", step) % len(allowed)]
        return range(level, level + 1)

    def _plan(self, stage: int, stage_start: int, first_step: int, allowed: range) -> None:
        """Makes the batches of the next steps, with one call for all the examples of one task and difficulty."""
        tokens_a_step = self.config.train.batch_size * self.config.layout.length
        count = max(1, min(_STEPS_AT_ONCE, _TOKENS_AT_ONCE // tokens_a_step, self.config.steps))
        levels = {step: self._levels(allowed, step) for step in range(first_step, first_step + count)}
        requests = {step: self._requests(stage, step - stage_start, own) for step, own in levels.items()}

        numbers = defaultdict(list)
        for request in (request for own in requests.values() for request in own):
            numbers[request.stage, request.levels].append(request.numbers)
        made = {}
        for (source, own_levels), parts in numbers.items():
            whole = self._encode(source, torch.cat(parts), own_levels)
            made[source, own_levels] = iter(_split(whole, [part.shape[0] for part in parts]))

        self._planned = {}
        for step, own in requests.items():
            batches = [(request.stage, next(made[request.stage, request.levels])) for request in own]
            self._planned[stage, allowed, step] = _Planned(levels[step], batches)

    def _requests(self, stage: int, step: int, levels: range) -> list[_Request]:
        """`step` counts from the stage's start."""
        train = self.config.train
        replayed = 0
        if self.config.replay(stage):
            replayed = min(train.batch_size - 1, max(1, round(train.replay_share * train.batch_size)))
        fresh = train.batch_size - replayed
        if train.examples or train.data:
            numbers = self._pick(train.examples or _ANY_LINE, fresh, "set", stage, step)
        else:
            numbers = torch.arange(step * fresh, (step + 1) * fresh, device=self.device)
        return [_Request(stage, levels, numbers), *self._replay_requests(stage, step, levels, replayed)]

    def _replay_requests(self, stage: int, step: int, levels: range, replayed: int) -> list[_Request]:
        """The earlier stages share the buffer, and take turns at the rows of the batch."""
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
            requests.append(_Request(source, own_levels, self._pick(below, rows, "buffer", stage, step, earlier)))
        return requests

    def _pick(self, below: int, count: int, *purpose: int | str) -> Tensor:
        return Draws.at(key(self.seed, *purpose), "train", 0, count, self.device).integers(below, 1)[:, 0]

    def _encode(self, stage: int, numbers: Tensor, levels: range) -> Batch:
        task = self.tasks[stage]
        if self.config.train.data:
            whole = self._from_file(stage, levels)
            problems = type(whole)(*(field[numbers % len(field)] for field in whole))
        else:
            problems = task.draw(Draws(self._stage_seeds[stage], "train", numbers), levels)
        batch = task.encode(problems, self.config.layout, levels)
        if not self.config.taught_difficulty:
            return replace(batch, difficulty=None)  # which spares each step some work
        return replace(batch, difficulty=torch.full_like(numbers, levels.start)) if len(levels) == 1 else batch

    def _disturb(self, stage: int, batch: Batch, step: int) -> Batch:
        if type(self.tasks[stage]).disturb is Task.disturb:  # which does nothing
            return batch
        noise = Draws.at(self._noise_seeds[stage], "train", step, batch.tokens.shape[0], self.device)
        return self.tasks[stage].disturb(batch, noise)

    def _from_file(self, stage: int, levels: range) -> Any:
        """The file's problems of these difficulties, joined once and kept on the device."""
        if (stage, levels) not in self._file_problems:
            by_level = training_set(self.tasks[stage], self.config.train.data or "", self.files)
            fields = zip(*(by_level[level] for level in levels), strict=True)
            joined = [torch.cat(parts).to(self.device) for parts in fields]
            self._file_problems[stage, levels] = type(by_level[levels.start])(*joined)
        return self._file_problems[stage, levels]


def _split(batch: Batch, sizes: list[int]) -> list[Batch]:
    present = {name: tensor.contiguous().split(sizes) for name, tensor in vars(batch).items() if tensor is not None}
    return [type(batch)(**dict(zip(present, parts, strict=True))) for parts in zip(*present.values(), strict=True)]
