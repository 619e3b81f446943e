"""The forward and the backward pass on one batch, and what they cost."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.backend import Backend
from models.halting import HaltingLoss
from models.loop import Run
from models.loss import Targets
from search_spaces.spec.trial import TrialConfig
from tasks.base import IGNORE, Batch


class Step(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    """In the order of the parameters that train."""
    flops: int


def training_aim(batch: Batch, config: TrialConfig, run: Run) -> Targets | HaltingLoss:
    loop = config.model.loop
    by_readout = batch.targets.unsqueeze(2)
    if loop.halts and loop.rule == "supervised":
        by_readout = _up_to_the_halt(batch, run.unrolls, config.dense)
    elif config.dense and not loop.halts:
        whole_trace = batch.trace is not None and batch.trace.shape[2] == run.unrolls  # a trace ends on the targets
        by_step: Any = batch.trace if whole_trace else batch.targets_by_step(run.unrolls)
        by_readout = by_step if run.readouts == run.unrolls else by_step[:, :, -run.readouts :]
    elif run.readouts > 1 and not loop.halts:
        by_readout = by_readout.expand(-1, -1, run.readouts)
    targets = Targets(by_readout, batch.weights, config.layout.ahead)
    return HaltingLoss(loop, targets, batch.difficulty, config.layout.count_digits) if loop.halts else targets


def _up_to_the_halt(batch: Batch, unrolls: int, dense: bool) -> Tensor:
    """[examples, answers, unrolls]. An example that needs more unrolls is cut off before its answer."""
    assert batch.difficulty is not None
    left = batch.difficulty[:, None, None] - torch.arange(1, unrolls + 1, device=batch.targets.device)
    on_the_way = batch.targets_by_step(unrolls, finished=False).masked_fill(left < 0, IGNORE) if dense else IGNORE
    return torch.where(left == 0, batch.targets[:, :, None], on_the_way)


class Learner:
    """Takes steps for the parameters that train in one stage."""

    def __init__(self, backend: Backend, config: TrialConfig, stage: int) -> None:
        parameters: list[Tensor] = [each for each in backend.network.parameters() if each.requires_grad]
        self._config = config
        self._differentiate = backend.differentiator(parameters)
        self._passes = cache(config.passes)
        self._flops = cache(partial(config.charged_flops, stage=stage))

    def step(self, batch: Batch, unrolls: int, luck: int = 0) -> Step:
        passes = self._config.passes(unrolls, luck) if self._config.train.progressive else self._passes(unrolls)
        if len(passes) == 1:
            return self._pass(batch, passes[0].run)
        first, second = passes
        earlier = self._pass(batch, first.run)
        kept = torch._foreach_mul(earlier.gradients, first.weight)  # the next pass may overwrite the gradients
        later = self._pass(batch, second.run)
        torch._foreach_mul_(later.gradients, second.weight)
        torch._foreach_add_(later.gradients, kept)
        loss = first.weight * earlier.loss + second.weight * later.loss
        return Step(loss, later.gradients, earlier.flops + later.flops)

    def _pass(self, batch: Batch, run: Run) -> Step:
        loss, gradients, ran = self._differentiate(batch, run, training_aim(batch, self._config, run))
        return Step(loss, gradients, self._flops(ran))
