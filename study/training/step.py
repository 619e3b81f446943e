"""The forward and the backward pass on one batch, and what they cost."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.fast.choice import choose_backend
from models.fast.tracing import Signature
from models.loss import Targets
from search_spaces.spec.trial import TrialConfig
from tasks.base import Batch


class Step(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    """In the order of the parameters that train."""
    flops: int


def backend_for(model: nn.Module, config: TrialConfig, wanted: str, precision: torch.dtype = torch.float32) -> Backend:
    layout = config.layout
    largest = Signature((layout.length,), False, layout.answers, config.model.most_unrolls(layout), config.dense)
    return choose_backend(model, largest, precision, wanted)


def training_targets(batch: Batch, config: TrialConfig, unrolls: int) -> Targets:
    if not config.dense:
        by_readout = batch.targets.unsqueeze(2)
    elif batch.trace is not None and batch.trace.shape[2] == unrolls:  # a trace ends on the targets
        by_readout = batch.trace
    else:
        by_readout = batch.targets_by_step(unrolls)
    return Targets(by_readout, batch.weights, config.layout.ahead)


class Learner:
    """Takes steps for the parameters that train in one stage."""

    def __init__(self, backend: Backend, config: TrialConfig, stage: int) -> None:
        parameters: list[Tensor] = [each for each in backend.network.parameters() if each.requires_grad]
        self._config = config
        self._differentiate = backend.differentiator(parameters)
        self._flops = cache(partial(config.step_flops, stage=stage))

    def step(self, batch: Batch, unrolls: int) -> Step:
        loss, gradients = self._differentiate(batch, unrolls, training_targets(batch, self._config, unrolls))
        return Step(loss, gradients, self._flops(unrolls))
