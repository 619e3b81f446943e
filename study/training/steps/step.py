"""One step: the forward and the backward pass on a batch, what they cost, and the update."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.backend import Backend, Differentiated
from models.halting import HaltingLoss
from models.loop import Run
from models.loss import Targets
from search_spaces.spec.passes import Pass
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import TrialState
from study.training.device import Exactly, seed_noise
from study.training.steps.optimizer import make_optimizer
from study.training.steps.segments import Places
from study.training.steps.stream import Rows
from tasks.batch import IGNORE, Batch
from tasks.draws import key

RateOf = Callable[[int], float]
"""The learning rate of a step that costs this many FLOPs."""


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

    def __init__(self, backend: Backend, config: TrialConfig, stage: int, seed: int = 0) -> None:
        parameters: list[Tensor] = [each for each in backend.network.parameters() if each.requires_grad]
        self._config = config
        self.differentiate = backend.differentiator(parameters)
        self._exactly = Exactly()
        self._forget_gradients = backend.network.zero_grad
        self._passes = cache(config.passes)
        self.flops = cache(partial(config.charged_flops, stage=stage))
        self.places = Places(backend, config, seed) if config.train.segments > 1 else None

    def state(self) -> Mapping[str, Tensor]:
        """What it carries from one step to the next."""
        return self.places.state() if self.places else {}

    def passes(self, unrolls: int, luck: int = 0) -> list[Pass]:
        return self._config.passes(unrolls, luck) if self._config.train.progressive else self._passes(unrolls)

    def step(self, batch: Batch, unrolls: int, luck: int = 0) -> Step:
        passes = self.passes(unrolls, luck)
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

    def to_the_cap(self, batch: Batch, run: Run, unrolls_needed: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The loss and gradients of one pass, which reads nothing back. A halting loop notes where it could end."""
        loss, gradients, _ = self._differentiated(batch, run, unrolls_needed)
        return loss, gradients

    def _pass(self, batch: Batch, run: Run) -> Step:
        loss, gradients, ran = self._differentiated(batch, run)
        return Step(loss, gradients, self.flops(ran))

    def _differentiated(self, batch: Batch, run: Run, unrolls_needed: Tensor | None = None) -> Differentiated:
        if self.places:
            batch = self.places.fill(batch, run.unrolls)
        aim = training_aim(batch, self._config, run)
        if isinstance(aim, HaltingLoss):
            aim = replace(aim, count_into=unrolls_needed)
        found = self._exactly(partial(self.differentiate, batch, run, aim), undo=self._forget_gradients)
        if self.places:
            self.places.advance(run.unrolls)
        return found


class Updates:
    """Changes the weights that train in one stage, with an optimizer that remembers nothing of earlier ones."""

    def __init__(self, backend: Backend, config: TrialConfig, state: TrialState, loss_sum: Tensor) -> None:
        self.backend = backend
        self.learner = Learner(backend, config, state.stage, state.seed)
        self.optimizer = make_optimizer(backend, config.train)
        self.loss_sum = loss_sum
        self._state = state

    @property
    def backend_name(self) -> str:
        return self.backend.name

    def take(self, rows: Rows, unrolls: int, rate_of: RateOf) -> int:
        """Takes the state's next step, adds its loss to the sum, and returns its FLOPs."""
        step = self.learner.step(rows.batch(), unrolls, self._seeded_luck())
        self.optimizer.step(step.gradients, rate_of(step.flops))
        self.loss_sum += step.loss
        return step.flops

    def finish(self) -> None:
        """A subclass may put steps off until this is called."""

    def _seeded_luck(self) -> int:
        """A large random number of the next step's own, with which torch's generator is seeded too."""
        luck = key(self._state.seed, "network", self._state.step)
        seed_noise(self.backend.device, luck)
        return luck
