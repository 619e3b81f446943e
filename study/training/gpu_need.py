"""Measures what a trial needs of a GPU, by training it for a few steps. This has never run on a GPU."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from study.training.device import free_memory
from study.training.interface import Assignment
from study.training.steps.captured import CapturedUpdates
from study.training.trainer import Trainer
from tasks.reading.files import Files

_TIMED_STEPS = 12
_MOST_ROUNDS = 100  # each has _TIMED_STEPS steps


class GpuNeed(NamedTuple):
    gpu_bytes: int
    """The GPU's total memory."""
    trial_bytes: int
    """The trial's peak memory, including its process's CUDA context."""
    busy: float
    """The share of a step's time in which the GPU works. For the rest, it waits for the host."""


def settled_seconds(trainer: Trainer, train: Callable[[int], float]) -> float:
    """The seconds that some steps take after the warm-up. `train` takes a number of steps and times them.

    With CUDA graphs, the warm-up lasts until a whole round of steps is replayed, as each unroll count has its own graph
    to record first.
    """
    train(_TIMED_STEPS)
    for _ in range(_MOST_ROUNDS):
        updates = trainer.updates
        if not isinstance(updates, CapturedUpdates) or not trainer.backend.recorder or not trainer.config.budget.trains:
            return train(_TIMED_STEPS)
        replays_before = updates.replays
        seconds = train(_TIMED_STEPS)
        if updates.replays - replays_before == _TIMED_STEPS:
            break
    return seconds


def measure_need(assignment: Assignment, files: Files) -> GpuNeed:
    device = torch.device("cuda")
    free_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
    trainer = Trainer(assignment, device, files)

    def train(steps: int) -> float:
        started = time.perf_counter()
        if trainer.config.budget.trains:
            trainer.train_steps(steps)
        else:
            trainer.validate()
        torch.cuda.synchronize(device)
        return time.perf_counter() - started

    seconds = settled_seconds(trainer, train)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:  # it slows the host, so it is not what is timed
        train(_TIMED_STEPS)
    busy_seconds = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    trainer.validate()

    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)
    return GpuNeed(total, outside_torch + torch.cuda.max_memory_reserved(device), min(1.0, busy_seconds / seconds))
