"""Scores a model that picks its own unroll count, by its gate or by an exit."""

from typing import Any

import torch
from torch import Tensor

from models.backend import Backend, Decode
from models.halting import Exit, Stopped, stop
from models.token_exit import exit_by_token
from search_spaces.spec.trial import TrialConfig
from tasks.batch import IGNORE, Batch

_GROWTH = 4


class Stopping(Backend):
    """Wraps a back end so that the model decides when to stop. Each unroll count that it is given is a cap."""

    def __init__(self, backend: Backend, config: TrialConfig, by: Exit | None = None) -> None:
        super().__init__(backend.network)
        self._backend = backend
        self._config = config
        self._by = by or config.model.loop

    @property
    def is_by_token(self) -> bool:
        return isinstance(self._by, Exit) and self._by.per_token

    def unrolls_used(self, batch: Batch, stopped: Stopped, cap: int) -> tuple[Tensor, Tensor]:
        """Each example's unroll count, and whether it ran to the cap.

        An example runs as long as its slowest answer. With an exit for each token, both are means over its positions.
        """
        if not self.is_by_token:
            used = (stopped.unrolls * (batch.targets != IGNORE)).amax(dim=1)
            return used, used == cap
        length = batch.tokens.shape[1]
        needed = length - self._config.layout.positions_after_the_last_target(batch)
        counted = torch.arange(length, device=needed.device) < needed[:, None]  # [examples, length]
        mean_unrolls = (stopped.unrolls * counted).sum(1).double() / needed
        share_capped = ((stopped.unrolls == cap) & counted).sum(1) / needed
        return mean_unrolls, share_capped

    def logits(
        self, inputs: Any, unrolls: int, every_unroll: bool = False, needed_answers: Tensor | None = None
    ) -> Tensor:
        return self.stopped(inputs, unrolls).logits[None]

    def decoder(self, inputs: Batch, unrolls: int) -> Decode:  # type: ignore[override]
        return lambda answer: self.stopped(inputs, unrolls).logits[:, answer]

    def stopped(self, batch: Batch, cap: int, first_try: int = 0) -> Stopped:
        """Runs a batch until each answer halts or reaches the cap.

        Most examples halt long before a high cap. So the batch first runs for `first_try` unrolls, or for as many as in
        training, and only the examples that have not halted are run again for longer.
        """
        if self.is_by_token:
            network: Any = self.network
            assert isinstance(self._by, Exit)
            return exit_by_token(network, batch, self._backend.scoring_run(cap), self._config.layout.classes, self._by)
        count = min(cap, first_try or self._config.model.most_unrolls(self._config.layout))
        found = stop(every_readout(self._backend, self._config, batch, count), self._config.layout.classes, self._by)
        running = ~found.halted.all(dim=1)
        if count < cap and running.any():
            longer = self.stopped(batch.rows(running), cap, _GROWTH * count)
            for field, longer_field in zip(found, longer, strict=True):
                field[running] = longer_field
        return found


def every_readout(backend: Backend, config: TrialConfig, batch: Batch, unrolls: int) -> Tensor:
    """The final logits of a run of each length from 1 to `unrolls`, [unrolls, examples, answers, outputs]."""
    if config.model.passes_through_shorter_runs:
        return backend.logits(batch, unrolls, every_unroll=True)
    return torch.cat([backend.logits(batch, count) for count in range(1, unrolls + 1)])
