"""A trial's training data: fresh, from a fixed set or from a file, with a replay buffer of earlier stages."""

from typing import Any

import torch

from search_spaces.data import training_set
from search_spaces.trial import TrialConfig
from tasks.base import Batch
from tasks.draws import Draws, key

# Making a small batch costs little but the calls, so those of several steps are made at once.
_STEPS_AT_ONCE, _TOKENS_AT_ONCE = 16, 2**17


class Stream:
    """An example is a function of its number, so a fixed set or a buffer is just a range of numbers."""

    def __init__(self, config: TrialConfig, seed: int, device: torch.device) -> None:
        self.config, self.seed, self.device = config, seed, device
        self.tasks = config.stage_tasks(seed)
        self._made: dict[tuple[int, int, range], Batch] = {}
        self._files: dict[tuple[int, range], Any] = {}

    def batch(self, stage: int, step: int, levels: range) -> Batch:
        """`step` counts from the stage's start."""
        train, buffer = self.config.train, self.config.replay(stage)
        replayed = min(train.batch_size - 1, max(1, round(train.replay_share * train.batch_size))) if buffer else 0
        parts = [self._disturb(stage, self._fresh(stage, step, train.batch_size - replayed, levels), step)]
        for earlier in range(stage if replayed else 0):  # the earlier stages share the buffer and take turns
            kept, rows = len(range(earlier, buffer, stage)), len(range((earlier + step) % stage, replayed, stage))
            source = earlier if kept else 0
            if rows:
                numbers = self._pick(min(max(1, kept), train.examples or buffer), rows, "buffer", stage, step, earlier)
                own = self.tasks[source].levels()
                if self.config.model.loop.kind == "aligned" and levels.start in own:  # it suits the unroll count
                    own = levels
                parts.append(self._disturb(source, self._encode(source, numbers, own), step))
        return Batch.join(parts)

    def _fresh(self, stage: int, step: int, count: int, levels: range) -> Batch:
        train, aligned = self.config.train, self.config.model.loop.kind == "aligned"  # whose levels change each step
        steps = 1 if aligned else max(1, min(_STEPS_AT_ONCE, _TOKENS_AT_ONCE // (count * self.config.layout.length)))
        first, offset = step - step % steps, step % steps
        if (stage, first, levels) not in self._made:
            numbers = torch.arange(first * count, (first + steps) * count, device=self.device)
            if train.examples or train.data:
                below = train.examples or 2**62
                numbers = torch.cat([self._pick(below, count, "set", stage, at) for at in range(first, first + steps)])
            self._made = {(stage, first, levels): self._encode(stage, numbers, levels)}
        return self._made[stage, first, levels].rows(slice(offset * count, (offset + 1) * count))

    def _pick(self, below: int, count: int, *stream: int | str) -> torch.Tensor:
        return Draws.at(key(self.seed, *stream), "train", 0, count, self.device).integers(below, 1)[:, 0]

    def _encode(self, stage: int, numbers: torch.Tensor, levels: range) -> Batch:
        task = self.tasks[stage]
        if self.config.train.data:
            whole = self._file(stage, levels)
            problems = type(whole)(*(field[numbers % len(field)] for field in whole))
        else:
            problems = task.draw(Draws(self._seed(stage), "train", numbers), levels)
        return task.encode(problems, self.config.layout, levels)

    def _disturb(self, stage: int, batch: Batch, step: int) -> Batch:
        noise = Draws.at(key(self._seed(stage), "noise"), "train", step, len(batch.tokens), self.device)
        return self.tasks[stage].disturb(batch, noise)

    def _seed(self, stage: int) -> int:
        return key(self.seed, "stage", stage) if stage else self.seed

    def _file(self, stage: int, levels: range) -> Any:
        """The file's problems of these difficulties, joined once and kept on the device."""
        if (stage, levels) not in self._files:
            by_level = training_set(self.tasks[stage], self.config.train.data or "")
            fields = zip(*(by_level[level] for level in levels), strict=True)
            self._files[stage, levels] = type(by_level[levels.start])(*(torch.cat(f).to(self.device) for f in fields))
        return self._files[stage, levels]
