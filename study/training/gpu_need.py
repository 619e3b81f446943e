"""Measures what a trial needs of a card, by training it for a few steps. This has never run on a GPU."""

import time
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.reading.files import Files

_WARM_STEPS = 12  # which record the graphs
_TIMED_STEPS = 12


class GpuNeed(NamedTuple):
    card_bytes: int
    trial_bytes: int
    """With the process's own CUDA context."""
    busy: float
    """The share of a step's time in which the card works. For the rest, it waits for the host."""


def measure_need(assignment: Assignment, files: Files) -> GpuNeed:
    device = torch.device("cuda")
    torch.cuda.reset_peak_memory_stats(device)
    trainer = Trainer(assignment, device, files)

    def train(steps: int) -> float:
        started = time.perf_counter()
        trainer.train_steps(steps)
        torch.cuda.synchronize(device)
        return time.perf_counter() - started

    train(_WARM_STEPS)
    seconds = train(_TIMED_STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:  # it slows the host, so it is not what is timed
        train(_TIMED_STEPS)
    busy_seconds = sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6
    trainer.validate()

    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)
    return GpuNeed(total, outside_torch + torch.cuda.max_memory_reserved(device), min(1.0, busy_seconds / seconds))
