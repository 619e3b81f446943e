"""The targets that each readout of a training pass is compared with."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.halting import HaltingLoss
from models.loop import Run
from models.loss import Targets
from search_spaces.spec.trial import TrialConfig
from tasks.batch import IGNORE, Batch


def training_targets(batch: Batch, config: TrialConfig, run: Run, unrolls_needed: Tensor | None = None) -> Targets:
    """The targets and the loss of one training pass.

    With `unrolls_needed`, a loop that could end early runs to its cap, and writes into that tensor how many unrolls it
    needed. The host then reads nothing back during the pass.
    """
    loop = config.model.loop
    by_readout = batch.targets.unsqueeze(2)  # [examples, answers, 1 or readouts]
    wrap = None
    if loop.halts:
        wrap = partial(HaltingLoss.around, loop, batch.difficulty, config.layout.count_digits, unrolls_needed)
        if loop.rule == "supervised":
            by_readout = _up_to_the_halt(batch, run.unrolls, config.dense)
    elif config.dense:
        whole_trace = batch.trace is not None and batch.trace.shape[2] == run.unrolls  # a trace ends on the targets
        by_step: Any = batch.trace if whole_trace else batch.targets_by_step(run.unrolls)
        by_readout = by_step if run.readouts == run.unrolls else by_step[:, :, -run.readouts :]
    elif run.readouts > 1:
        by_readout = by_readout.expand(-1, -1, run.readouts)
    task = config.task
    return Targets(task.loss, task.uses_cross_entropy(), by_readout, batch.weights, config.layout.ahead, wrap)


def _up_to_the_halt(batch: Batch, unrolls: int, dense: bool) -> Tensor:
    """The targets of a loop whose halting is supervised, [examples, answers, unrolls].

    An example's answer is due at the unroll that equals its difficulty. If that lies beyond `unrolls`, the answer is
    never a target.
    """
    assert batch.difficulty is not None
    done = torch.arange(1, unrolls + 1, device=batch.targets.device)
    left = batch.difficulty[:, None, None] - done  # [examples, 1, unrolls]
    on_the_way = batch.targets_by_step(unrolls, finished=False).masked_fill(left < 0, IGNORE) if dense else IGNORE
    return torch.where(left == 0, batch.targets[:, :, None], on_the_way)
