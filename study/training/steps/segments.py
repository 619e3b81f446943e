"""Training in segments: each place of the batch keeps its example and its state for several optimizer steps.

The example that a step's batch has for a place is taken in only if the place is free. All of this is tensor
operations on memory that stays, so a card can replay it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from models.backend import Backend
from models.carry import Carry
from models.loop import Run
from models.looped import run_loop
from search_spaces.spec.trial import TrialConfig
from tasks.batch import IGNORE, Batch
from tasks.draws import Draws, key

# Knuth's generator. Its highest bit is a fair coin.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407


def new_carry(backend: Backend, config: TrialConfig, batch: Batch) -> Carry:
    """With every example fresh. A forward pass that leaves no trace gives it its shapes."""
    network: Any = backend.network
    was_training = network.training
    with torch.no_grad(), torch.random.fork_rng(devices=[backend.device] if backend.device.type == "cuda" else []):
        network.eval()
        [state] = run_loop(network, batch, Run(1))
        outputs = network.read(state)
        network.train(was_training)
    last_outputs = torch.zeros_like(outputs, memory_format=torch.contiguous_format) if config.train.refill else None
    return replace(Carry.like(state), last_outputs=last_outputs)


class Slots:
    def __init__(self, backend: Backend, config: TrialConfig, seed: int) -> None:
        self._backend = backend
        self._config = config
        size = config.train.batch_size
        self._segments = torch.zeros(size, dtype=torch.int64, device=backend.device)  # that each example has had
        self._unrolls = torch.zeros_like(self._segments)
        self._rng_state = Draws.at(key(seed, "refill"), "train", 0, size).integers(2**62, 1)[:, 0].to(backend.device)
        self._examples: dict[str, Tensor] = {}
        self._carry: Carry | None = None
        self._restored: Mapping[str, Tensor] = {}

    def state(self) -> Mapping[str, Tensor]:
        """All that it remembers."""
        if self._carry is None:
            return self._restored
        carried = tree_leaves([self._carry.x, [] if self._carry.memory is None else self._carry.memory])
        counts = {
            "fresh": self._carry.fresh,
            "segments": self._segments,
            "unrolls": self._unrolls,
            "luck": self._rng_state,
        }
        return self._examples | counts | {f"state_{number}": tensor for number, tensor in enumerate(carried)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Before the first step."""
        self._restored = state

    def fill(self, offered: Batch, unrolls: int) -> tuple[Batch, Carry]:
        """The step's batch, and the state that it goes on from."""
        parts = self._parts_of(offered)
        carry = self._carry or self._start(offered, parts)
        if parts.keys() != self._examples.keys():
            raise ValueError("With train.segments, all batches must have positions and weights, or none.")
        for name, own in self._examples.items():
            torch.where(carry.fresh.view(-1, *[1] * (own.dim() - 1)), parts[name], own, out=own)
        batch = Batch(**self._examples)
        if batch.trace is None:
            return batch, carry
        due = self._unrolls[:, None, None] + torch.arange(unrolls, device=self._backend.device)
        return replace(batch, trace=batch.trace.take_along_dim(due, dim=2)), carry

    def advance(self, unrolls: int) -> None:
        """After a step. Only half of the solved examples go at once, so that the loop also learns to stay put."""
        assert self._carry
        leaving = torch.ge(self._segments.add_(1), self._config.train.segments, out=self._carry.fresh)
        if self._carry.last_outputs is not None:
            targets = self._examples["targets"]
            answers = self._config.task.decide(self._carry.last_outputs[..., : self._config.layout.classes])
            solved = ((answers == targets) | (targets == IGNORE)).all(1)
            leaving |= solved & (self._rng_state.mul_(_MULTIPLIER).add_(_INCREMENT) < 0)
        self._segments.masked_fill_(leaving, 0)
        self._unrolls.add_(unrolls).masked_fill_(leaving, 0)

    def _parts_of(self, batch: Batch) -> dict[str, Tensor]:
        """In a form that is the same at every step."""
        config = self._config
        trace = None
        if config.dense and batch.trace is not None:
            trace = batch.targets_by_step(config.scored_unrolls(config.layout.hardest))
        if len(config.stages) > 1:
            batch = batch.with_weights()
        return replace(batch, trace=trace, difficulty=None).parts()

    def _start(self, offered: Batch, parts: dict[str, Tensor]) -> Carry:
        self._examples = {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}
        self._carry = new_carry(self._backend, self._config, offered)
        for name, tensor in self.state().items() if self._restored else ():
            tensor.copy_(self._restored[name])
        return self._carry
