"""Training steps that the CPU kernel takes many at a time, so that little time is spent in Python."""

from time import perf_counter

from torch import Tensor

from models.backend import Backend
from models.fast.kernel.backend import Kernel, KernelDifferentiator, Prepared
from models.fast.kernel.optimizer import QueuedStep
from models.loop import Run
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import TrialState
from study.training.steps.optimizer import KernelOptimizer
from study.training.steps.step import RateOf, Updates
from study.training.steps.stream import Rows
from study.training.steps.targets import training_targets

_SECONDS_A_CALL = 0.04  # a call is short, because signals and checkpoints must wait for it to end


def kernel_can_take_steps(backend: Backend, config: TrialConfig) -> bool:
    """Whether the kernel can take a whole step by itself: the pass, the loss and the update."""
    if not isinstance(backend, Kernel) or backend.threads > 1 or config.train.has_a_plugins_optimizer:
        return False
    is_one_pass = not config.train.progressive and config.train.segments == 1
    return is_one_pass and config.task.uses_cross_entropy() and not config.layout.gates


class KernelSteps(Updates):
    """Queues steps, and gives them to the kernel in one call. The results equal those of one call a step."""

    def __init__(self, backend: Backend, config: TrialConfig, state: TrialState, loss_sum: Tensor) -> None:
        super().__init__(backend, config, state, loss_sum)
        assert isinstance(backend, Kernel)
        self._purity = backend.graphs.purity
        self._config = config
        # The key has the batch's id. A Prepared keeps its batch alive, so that id is not reused.
        self._prepared: dict[tuple[int, Run], Prepared | None] = {}
        self._queue: list[QueuedStep] = []
        self._queued_flops = 0
        self._flops_a_call = 0.0

    def take(self, rows: Rows, unrolls: int, rate_of: RateOf) -> int:
        run = self.learner.passes(unrolls)[0].run
        flops = self.learner.flops(run)
        prepared = self._prepared.get((id(rows.whole), run)) or self._prepare(rows, run)
        if prepared is None or self._purity.objection():  # the kernel cannot run this step, so the reference does
            self.finish()
            return super().take(rows, unrolls, rate_of)
        self._queue.append((prepared.address, rows.first, rows.examples, rate_of(flops)))
        self._queued_flops += flops
        if self._queued_flops >= self._flops_a_call:
            self.finish()
        return flops

    def finish(self) -> None:
        """Takes the queued steps. Their speed sets how many FLOPs are queued for the next call."""
        if not self._queue:
            return
        assert isinstance(self.learner.differentiate, KernelDifferentiator)
        assert isinstance(self.optimizer, KernelOptimizer)
        update = self.optimizer.update_for(self.learner.differentiate.gradients)
        started = perf_counter()
        update.take_steps(self._queue, self.learner.differentiate.memory(), self.loss_sum)
        self._flops_a_call = self._queued_flops * _SECONDS_A_CALL / (perf_counter() - started)
        self._queue = []
        self._queued_flops = 0
        self._prepared = {}

    def _prepare(self, rows: Rows, run: Run) -> Prepared | None:
        targets = training_targets(rows.whole, self._config, run)
        assert isinstance(self.learner.differentiate, KernelDifferentiator)
        prepared = self.learner.differentiate.prepare(rows.whole, run, targets)
        self._prepared[id(rows.whole), run] = prepared
        return prepared
