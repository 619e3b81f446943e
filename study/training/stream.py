"""A trial's training data: fresh or from a fixed set, with a replay buffer of earlier stages."""

import torch

from search_spaces.trial import TrialConfig
from tasks.base import Batch
from tasks.draws import Draws, key


class Stream:
    """An example is a function of its number, so a fixed set or a buffer is just a range of numbers."""

    def __init__(self, config: TrialConfig, seed: int, device: torch.device) -> None:
        self.config, self.seed, self.device = config, seed, device
        self.tasks = config.stage_tasks(seed)

    def batch(self, stage: int, step: int, levels: range) -> Batch:
        """`step` counts from the stage's start."""
        train, buffer = self.config.train, self.config.replay(stage)
        replayed = min(train.batch_size - 1, max(1, round(train.replay_share * train.batch_size))) if buffer else 0
        fresh = train.batch_size - replayed
        numbers = torch.arange(step * fresh, (step + 1) * fresh, device=self.device)
        if train.examples:
            numbers = self._pick(train.examples, fresh, "set", stage, step)
        parts = [self._encode(stage, numbers, levels)]
        for earlier in range(stage if replayed else 0):  # the earlier stages share the buffer and take turns
            kept, rows = len(range(earlier, buffer, stage)), len(range((earlier + step) % stage, replayed, stage))
            source = earlier if kept else 0
            if rows:
                numbers = self._pick(min(max(1, kept), train.examples or buffer), rows, "buffer", stage, step, earlier)
                own = levels if self.config.model.loop.kind == "aligned" else self.tasks[source].levels()
                parts.append(self._encode(source, numbers, own))
        return Batch.join(parts)

    def _pick(self, below: int, count: int, *stream: int | str) -> torch.Tensor:
        return Draws.at(key(self.seed, *stream), "train", 0, count, self.device).integers(below, 1)[:, 0]

    def _encode(self, stage: int, numbers: torch.Tensor, levels: range) -> Batch:
        task, seed = self.tasks[stage], key(self.seed, "stage", stage) if stage else self.seed
        return task.encode(task.draw(Draws(seed, "train", numbers), levels), self.config.layout, levels)
