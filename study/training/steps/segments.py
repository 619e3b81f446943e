"""Training in segments: each slot of the batch keeps its example and its loop state for several optimizer steps.

Each step offers a new example for every slot, but only a free slot takes it. All of this is done by tensor operations
on static memory, so a CUDA graph can replay it.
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

# Knuth's linear congruential generator. The highest bit of its state, which is the sign, is a fair coin.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407


def new_carry(backend: Backend, config: TrialConfig, batch: Batch) -> Carry:
    """A carry in which every example is fresh. Its shapes come from a forward pass that has no side effects."""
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
    """The batch's slots, each with an example, its loop state and the number of segments that it has had."""

    def __init__(self, backend: Backend, config: TrialConfig, seed: int) -> None:
        self._backend = backend
        self._config = config
        size = config.train.batch_size
        self._segments = torch.zeros(size, dtype=torch.int64, device=backend.device)  # [slots], taken so far
        self._unrolls = torch.zeros_like(self._segments)  # [slots], taken so far
        draws = Draws.at(key(seed, "refill"), "train", 0, size)
        self._rng_state = draws.integers(2**62, 1)[:, 0].to(backend.device)  # [slots]
        self._examples: dict[str, Tensor] = {}
        self._carry: Carry | None = None
        self._restored: Mapping[str, Tensor] = {}

    def state(self) -> Mapping[str, Tensor]:
        """The slots' whole state, under the names that it has in a checkpoint."""
        if self._carry is None:
            return self._restored
        carried = tree_leaves([self._carry.x, [] if self._carry.memory is None else self._carry.memory])
        counts = {
            "fresh": self._carry.fresh,
            "segments": self._segments,
            "unrolls": self._unrolls,
            "luck": self._rng_state,  # stored checkpoints have this name
        }
        return self._examples | counts | {f"state_{number}": tensor for number, tensor in enumerate(carried)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Sets the state that the first step will start from. It must be called before that step."""
        self._restored = state

    def fill(self, offered: Batch, unrolls: int) -> tuple[Batch, Carry]:
        """Puts the offered examples into the free slots. Returns the step's batch, and the state that it continues."""
        parts = self._parts_of(offered)
        carry = self._carry or self._start(offered, parts)
        if parts.keys() != self._examples.keys():
            raise ValueError("With train.segments, all batches must have positions and weights, or none.")
        for name, held in self._examples.items():
            is_free = carry.fresh.view(-1, *[1] * (held.dim() - 1))  # [slots, 1, ...]
            torch.where(is_free, parts[name], held, out=held)
        batch = Batch(**self._examples)
        if batch.trace is None:
            return batch, carry
        # Each example continues its trace where its last segment ended.
        due = self._unrolls[:, None, None] + torch.arange(unrolls, device=self._backend.device)  # [slots, 1, unrolls]
        return replace(batch, trace=batch.trace.take_along_dim(due, dim=2)), carry

    def advance(self, unrolls: int) -> None:
        """Counts a finished segment, and frees the slots whose examples have had all of theirs.

        With `train.refill`, a solved example also leaves. It does so with probability 1/2, so that the loop also learns
        to keep a right answer.
        """
        assert self._carry
        self._segments.add_(1)
        leaving = torch.ge(self._segments, self._config.train.segments, out=self._carry.fresh)  # [slots]
        if self._carry.last_outputs is not None:
            targets = self._examples["targets"]
            answers = self._config.task.decide(self._carry.last_outputs[..., : self._config.layout.classes])
            solved = ((answers == targets) | (targets == IGNORE)).all(1)
            self._rng_state.mul_(_MULTIPLIER).add_(_INCREMENT)
            leaving |= solved & (self._rng_state < 0)
        self._segments.masked_fill_(leaving, 0)
        self._unrolls.add_(unrolls).masked_fill_(leaving, 0)

    def _parts_of(self, batch: Batch) -> dict[str, Tensor]:
        """A batch's tensors by name, with the same names and shapes at every step."""
        config = self._config
        trace = None
        if config.dense and batch.trace is not None:
            trace = batch.targets_by_step(config.scored_unrolls(config.layout.hardest))
        if len(config.stages) > 1:
            batch = batch.with_weights()
        return replace(batch, trace=trace, difficulty=None).parts()

    def _start(self, offered: Batch, parts: dict[str, Tensor]) -> Carry:
        """Allocates the slots at the first step, and loads any restored state into them."""
        self._examples = {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}
        self._carry = new_carry(self._backend, self._config, offered)
        if self._restored:
            for name, tensor in self.state().items():
                tensor.copy_(self._restored[name])
        return self._carry
