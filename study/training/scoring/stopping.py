"""Scores a model that picks its own unroll count, by its gate or by an exit."""

import torch
from torch import Tensor

from models.backend import Backend, Decode
from models.halting import Exit, Stopped, stop
from search_spaces.spec.trial import TrialConfig
from tasks.batch import Batch

_GROWTH = 4


class Stopping(Backend):
    """It stands for another back end, and takes each unroll count as a cap."""

    def __init__(self, backend: Backend, config: TrialConfig, by: Exit | None = None) -> None:
        super().__init__(backend.network)
        self._backend = backend
        self._config = config
        self._by = by or config.model.loop

    def logits(self, inputs: Batch, unrolls: int, every_unroll: bool = False) -> Tensor:  # type: ignore[override]
        return self.stopped(inputs, unrolls).logits[None]

    def decoder(self, inputs: Batch, unrolls: int) -> Decode:  # type: ignore[override]
        return lambda answer: self.stopped(inputs, unrolls).logits[:, answer]

    def stopped(self, batch: Batch, cap: int, first_try: int = 0) -> Stopped:
        """Most examples halt long before a high cap, so only those that have not are run again, for longer."""
        count = min(cap, first_try or self._config.model.most_unrolls(self._config.layout))
        found = stop(every_readout(self._backend, self._config, batch, count), self._config.layout.classes, self._by)
        running = ~found.halted.all(dim=1)
        if count < cap and running.any():
            for own, later in zip(found, self.stopped(batch.rows(running), cap, _GROWTH * count), strict=True):
                own[running] = later
        return found


def every_readout(backend: Backend, config: TrialConfig, batch: Batch, unrolls: int) -> Tensor:
    """The logits that a run of each count up to this one ends on."""
    if config.model.passes_through_shorter_runs:
        return backend.logits(batch, unrolls, every_unroll=True)
    return torch.cat([backend.logits(batch, count) for count in range(1, unrolls + 1)])
