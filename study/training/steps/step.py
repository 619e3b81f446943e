"""One training step: its passes, their loss and gradients, and the update.

`Updates.take_pass` is the one function that does this. `captured.py` records it as a CUDA graph, and `kernel_steps.py`
replaces it with the CPU kernel.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from models.backend import Backend
from models.update_rules import Rate
from search_spaces.spec.passes import Pass
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import TrialState
from study.training.device import DeterministicPasses, seed_noise
from study.training.steps.optimizer import make_optimizer
from study.training.steps.segments import Slots
from study.training.steps.stream import Rows
from study.training.steps.targets import training_targets
from tasks.batch import Batch
from tasks.draws import key

RateOf = Callable[[int], float]
"""A function from a step's FLOPs to its learning rate. With a budget of FLOPs, the schedule depends on them."""


class Step(NamedTuple):
    """The weighted sum of a step's passes so far."""

    loss: Tensor
    gradients: list[Tensor]
    """The gradient of each parameter that trains, in the network's order."""
    flops: int


class Learner:
    """Computes losses and gradients for the parameters that train in one stage."""

    def __init__(self, backend: Backend, config: TrialConfig, stage: int, seed: int = 0) -> None:
        parameters: list[Tensor] = [each for each in backend.network.parameters() if each.requires_grad]
        self._config = config
        self.differentiate = backend.differentiator(parameters)
        self._deterministically = DeterministicPasses()
        self._forget_gradients = backend.network.zero_grad
        self._passes = cache(config.passes)
        self.flops = cache(partial(config.charged_flops, stage=stage))
        self.slots = Slots(backend, config, seed) if config.train.segments > 1 else None
        # With the progressive loss, the first pass's loss and gradients wait for the second in static memory.
        results = [torch.zeros((), device=backend.device), *parameters] if config.train.progressive else []
        self._first_pass = [torch.zeros_like(each) for each in results]
        self._flops_of_the_first_pass = 0

    def state(self) -> Mapping[str, Tensor]:
        """The tensors that are carried from one step to the next. Only training in segments has any."""
        return self.slots.state() if self.slots else {}

    def passes(self, unrolls: int, step_seed: int = 0) -> list[Pass]:
        return self._config.passes(unrolls, step_seed) if self._config.train.progressive else self._passes(unrolls)

    def step(self, batch: Batch, unrolls: int, step_seed: int = 0) -> Step:
        """Runs all the passes of a step, and does not update the weights."""
        sums = [self.add_pass(batch, loop_pass) for loop_pass in self.passes(unrolls, step_seed)]
        return sums[-1]

    def add_pass(self, batch: Batch, loop_pass: Pass, unrolls_needed: Tensor | None = None) -> Step:
        """Runs one forward and backward pass, and returns the step's weighted sum so far.

        With `unrolls_needed`, nothing is read back from the device. `training_targets` says how.
        """
        carry = None
        if self.slots:
            batch, carry = self.slots.fill(batch, loop_pass.run.unrolls)
        targets = training_targets(batch, self._config, loop_pass.run, unrolls_needed)
        differentiate = partial(self.differentiate, batch, loop_pass.run, targets, carry)
        loss, gradients, ran = self._deterministically(differentiate, undo=self._forget_gradients)
        if self.slots:
            self.slots.advance(loop_pass.run.unrolls)

        flops = self.flops(ran)
        if loop_pass.weight != 1:
            results = [loss, *gradients]
            torch._foreach_mul_(results, loop_pass.weight)
            if loop_pass.is_the_last:
                torch._foreach_add_(results, self._first_pass)
                flops += self._flops_of_the_first_pass
            else:
                torch._foreach_copy_(self._first_pass, results)
                self._flops_of_the_first_pass = flops
        return Step(loss, gradients, flops)


class Updates:
    """Takes one stage's training steps eagerly, with a fresh optimizer."""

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
        """Takes the trial's next step, and returns its FLOPs."""
        batch = rows.batch()
        passes = self.learner.passes(unrolls, self._seed_step())
        flops_so_far = [self.take_pass(batch, loop_pass, rate_of) for loop_pass in passes]
        return flops_so_far[-1]

    def take_pass(
        self, batch: Batch, loop_pass: Pass, rate_of: Callable[[int], Rate], unrolls_needed: Tensor | None = None
    ) -> int:
        """Runs one pass, and returns the step's FLOPs so far.

        A step's last pass also updates the weights, and adds the loss to `loss_sum`.
        """
        step = self.learner.add_pass(batch, loop_pass, unrolls_needed)
        if loop_pass.is_the_last:
            self.optimizer.step(step.gradients, rate_of(step.flops))
            self.loss_sum += step.loss
        return step.flops

    def finish(self) -> None:
        """Takes any steps that a subclass has deferred."""

    def _seed_step(self) -> int:
        """Seeds torch's generators for the next step, and returns that step's seed."""
        step_seed = key(self._state.seed, "network", self._state.step)
        seed_noise(self.backend.device, step_seed)
        return step_seed
