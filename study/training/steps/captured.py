"""Training steps that are recorded once as CUDA graphs and then replayed, so that the GPU need not wait for the host.

A graph repeats the same operations on the same addresses, and a Python number in it is frozen. So the batch and the
learning rate are copied into static tensors, and each kind of pass has a graph of its own.
"""

import gc
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.fast.compiled import Compiled
from models.fast.cuda_graphs import CaptureFailed
from models.fast.proof import agree
from models.looped import is_a_loop
from models.update_rules import ShippedRule
from search_spaces.spec.passes import Pass
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import TrialState
from study.training.device import free_memory
from study.training.steps.step import RateOf, Updates
from study.training.steps.stream import Rows
from tasks.batch import Batch
from tasks.errors import first_line

NAME = "captured"
_RUNS_BEFORE_RECORDING = 2  # a graph costs several eager steps, which a rare kind of pass would not repay
_MOST_GRAPHS = 256


@dataclass
class _Work:
    """One kind of pass on one shape of batch, with its graph. The last pass of a step includes the update."""

    function: Callable[[], Any]
    runs: int = 0
    """How often the function has run eagerly."""
    replay: Callable[[], None] | None = None
    proven: bool = False
    """Whether a replay has given the eager step's results."""


class CapturedUpdates(Updates):
    """Takes steps by replaying CUDA graphs, and falls back to eager steps if that is not possible.

    A step gives the same numbers whether it runs eagerly or is replayed, so a trial can resume at any step.
    """

    def __init__(self, backend: Backend, config: TrialConfig, state: TrialState, loss_sum: Tensor) -> None:
        super().__init__(backend, config, state, loss_sum)
        assert backend.recorder
        self._record = backend.recorder()
        self.replays = 0
        """How many steps were replayed whole."""
        self._graphs = 0
        """How many graphs have been recorded."""
        self._changes_the_host = False
        """Whether an eager pass has changed state in Python, which a replay would not do."""
        self._ends_early = config.model.loop.may_end_early
        self._batches: dict[Hashable, Batch] = {}
        """The static batch that the graphs read, for each shape of batch."""
        self._works: dict[Hashable, _Work] = {}
        self._unrolls_needed = torch.zeros(1, dtype=torch.long, device=backend.device)
        """A loop that may end early runs to its cap in a graph, and writes here how many unrolls it needed."""
        self._rates = loss_sum.new_zeros(config.model.most_unrolls(config.layout) + 1)
        """The step's learning rate for each number of unrolls needed, as the rate depends on the step's FLOPs."""
        # Unrolls past an early end would add to a module's extra loss, and update buffers such as running statistics.
        persistent_buffers = dict(backend.network.named_buffers()).keys() & backend.network.state_dict().keys()
        if config.train.has_a_plugins_optimizer:
            self._fall_back("its optimizer is a plug-in's, whose rate is a number in Python")
        elif self._ends_early and (backend.with_a_loss or persistent_buffers) and is_a_loop(backend.network):
            self._fall_back("its loop can end early, and its layers would see the unrolls after that")

    @property
    def backend_name(self) -> str:
        return NAME if self.backend.recorder and self.backend.name != Compiled.name else self.backend.name

    def take(self, rows: Rows, unrolls: int, rate_of: RateOf) -> int:
        eagerly = partial(super().take, rows, unrolls, rate_of)
        if not self.backend.recorder:
            return eagerly()
        passes = self.learner.passes(unrolls, self._seed_step())
        costs = self._costs(passes)
        self._set_rates([rate_of(cost) for cost in costs])
        works = self._works_for(rows.batch(), passes)
        if why_not := self._record_and_prove(works, eagerly):
            works.clear()  # the eager step may need the memory of their graphs
            self._fall_back(why_not)
            return eagerly()
        self.replays += all(work.proven for work in works)
        for work in works:
            self._run(work)
        if self._changes_the_host:
            works.clear()
            self._fall_back("a step changes something in Python, such as a counter or a generator")
        return costs[int(self._unrolls_needed) if self._ends_early else 0]

    def _costs(self, passes: list[Pass]) -> list[int]:
        """The step's FLOPs, in a list. If the loop may end early, the list is indexed by the unrolls that it needs."""
        if not self._ends_early:
            return [sum(self.learner.flops(loop_pass.run) for loop_pass in passes)]
        run = passes[0].run
        return [self.learner.flops(run.with_only(max(1, count))) for count in range(run.unrolls + 1)]

    def _set_rates(self, rates: list[float]) -> None:
        if len(set(rates)) == 1:
            self._rates.fill_(rates[0])
        else:
            self._rates[: len(rates)].copy_(torch.tensor(rates), non_blocking=True)

    def _works_for(self, batch: Batch, passes: list[Pass]) -> list[_Work]:
        """Copies the batch into the static batch of its shape, and returns the work of each pass on that."""
        parts = batch.parts()
        shape = tuple((name, part.shape, part.dtype) for name, part in parts.items())
        if shape not in self._batches:
            self._batches[shape] = replace(batch, **{name: part.contiguous().clone() for name, part in parts.items()})
        static_batch = self._batches[shape]
        for name, part in parts.items():
            getattr(static_batch, name).copy_(part)
        works = []
        for loop_pass in passes:
            if (shape, loop_pass) not in self._works:
                function = partial(self.take_pass, static_batch, loop_pass, self._rate, self._unrolls_needed)
                self._works[shape, loop_pass] = _Work(function)
            works.append(self._works[shape, loop_pass])
        return works

    def _rate(self, _flops: int) -> Tensor:
        """The step's learning rate. It is looked up on the device, so a replay reads the current value."""
        return self._rates.index_select(0, self._unrolls_needed).squeeze(0)

    def _run(self, work: _Work) -> None:
        """Replays a proven graph. Otherwise it runs the pass eagerly, and notes any change to Python's state."""
        if work.replay and work.proven:
            work.replay()
            return
        before = _host_state(self.backend.network)
        work.function()
        if work.runs and before != _host_state(self.backend.network):  # a first run may fill caches
            self._changes_the_host = True
        work.runs += 1

    def _record_and_prove(self, works: list[_Work], eagerly: Callable[[], object]) -> str:
        """Records and proves the graphs that are due. Returns why the step cannot be replayed, or "" if it can.

        A graph is proved on a later step than the one that recorded it, as only then does a frozen value show.
        """
        due = [work for work in works if not work.proven and work.runs >= _RUNS_BEFORE_RECORDING]
        try:
            if unproven := [work for work in due if work.replay]:
                if not self._replays_as(works, eagerly):
                    return "a replay does not give the eager step's results"
                for work in unproven:
                    work.proven = True
            for work in due:
                if not work.replay and self._graphs < _MOST_GRAPHS:
                    self._record_graph(work)
        except RuntimeError as error:  # if the fault is the GPU's or the network's, the eager step raises it again
            return f"recording failed with: {first_line(error)[:200]}"
        return ""

    def _record_graph(self, work: _Work) -> None:
        if not self._graphs:
            # An earlier stage's or trial's graphs lie in reference cycles. Freeing one later would also free the
            # cuBLAS workspace that this graph uses.
            gc.collect()
        with self._undone():
            try:
                work.replay = self._record(work.function)
            except CaptureFailed:
                self.backend.capture_failed = True
                raise
        self._graphs += 1

    def _replays_as(self, works: list[_Work], eagerly: Callable[[], object]) -> bool:
        """Whether replaying the step has the same effects as running it eagerly, up to rounding."""

        def replayed() -> None:
            for work in works:
                (work.replay or work.function)()

        return agree(self._effects_of(replayed), self._effects_of(eagerly), self.backend.precision)

    def _effects_of(self, step: Callable[[], object]) -> list[list[Tensor]]:
        """Takes a step and undoes it. Returns its loss, its gradients, the size of its update and the buffers."""
        weights = [weight.detach() for weight in self.optimizer.parameters.values()]
        means = [mean for rule in self.optimizer.rules if isinstance(rule, ShippedRule) for mean in rule.means.values()]
        before = [weight.clone() for weight in weights]
        with self._undone():
            torch._foreach_zero_([self.loss_sum, *means])  # so that they hold this step's loss and gradients alone
            step()
            # An update is as large as the learning rate even where a gradient is only rounding error, so its
            # direction may differ. Only its norm is compared.
            moved = torch.stack(torch._foreach_norm(torch._foreach_sub(weights, before))).norm()
            carried = [tensor for tensor in self.learner.state().values() if tensor.is_floating_point()]
            buffers = [[buffer.float().clone()] for buffer in (*self.backend.network.buffers(), *carried)]
            return [[self.loss_sum.clone()], [mean.clone() for mean in means], [moved], *buffers]

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """A context after which the weights, the optimizer and the generators are as they were before it."""
        network = self.backend.network
        tensors = [*network.parameters(), *network.buffers(), *self.optimizer.state.values(), self.loss_sum]
        tensors += [*self.learner.state().values(), *self.backend.metrics.values()]
        saved = [tensor.detach().clone() for tensor in tensors]
        device = self.backend.device
        try:
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                yield
        finally:
            network.zero_grad()
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.detach().copy_(value)

    def _fall_back(self, why: str) -> None:
        """Frees the graphs, takes all later steps eagerly, and leaves a notice that says why."""
        self._works.clear()
        self._batches.clear()
        free_memory(self.backend.device)
        self.backend.recorder = None
        notice = f"A network's step cannot run as a CUDA graph, and is several times slower, as {why}."
        self.backend.notice = f"{self.backend.notice} {notice}".strip()


def _host_state(network: nn.Module) -> list[object]:
    """The Python state that a replay cannot change: numeric attributes, buffers' addresses and `random`'s state."""
    plain = [value for module in network.modules() for value in vars(module).values() if isinstance(value, int | float)]
    return [plain, [buffer.data_ptr() for buffer in network.buffers()], random.getstate()]
