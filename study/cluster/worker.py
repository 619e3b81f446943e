"""The Ray actor that trains. It is reused from trial to trial, as starting one costs seconds."""

import gc
import os
import time
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray import tune

from study.cluster.attempt import Attempt
from study.cluster.private_ray import USER_HOME
from study.record.entries import Hardware
from study.search.messages import Job
from study.training import card, device
from tasks.reading.files import Files

_SECONDS_BETWEEN_GREETINGS = 0.5


@dataclass(repr=False)
class Greeting:
    """What a fresh worker says until it is admitted."""

    hardware: Hardware
    fault: card.Fault | None
    """Why its card cannot train."""
    worker: Any


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        if USER_HOME in os.environ:  # credentials for storage may lie there
            os.environ["HOME"] = os.environ[USER_HOME]
        context = ray.get_runtime_context()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        threads = max(1, int(context.get_assigned_resources().get("CPU", 1)))
        self.device = device.prepare(threads, gpu=bool(gpus))
        self.fault = None
        if gpus:
            self.fault = card.Fault(device.why_no_gpu()) if device.why_no_gpu() else card.known_good_step(self.device)
        self.precision = ""
        """The study's. The worker trains nothing until the launch has admitted it, and told it this."""
        self._has_greeted = False
        self.hardware = Hardware(
            device=device.describe(self.device),
            threads=threads,
            torch=str(torch.__version__),
            node=context.get_node_id()[:8],
            gpus=gpus,
        )
        # All of a worker's trials are of one study.
        self.files = Files(config["job"].storage, trusted=config["job"].plugins)
        gc.freeze()  # else each full collection walks through all that torch and Ray have imported
        self.attempt: Attempt | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.job: Job = new_config["job"]
        holds_much = self.attempt and (self.attempt.has_a_large_network or self.attempt.job.unscored)
        self.attempt = None
        if holds_much:  # a trainer has reference cycles, so many networks could pile up before Python collects them
            gc.collect()
        self.usable = device.free_memory(self.device)
        return True

    def step(self) -> dict[str, Any]:
        handle = ray.get_runtime_context().current_actor
        if not self.precision:
            time.sleep(_SECONDS_BETWEEN_GREETINGS * self._has_greeted)
            self._has_greeted = True
            return {"message": Greeting(self.hardware, self.fault, handle)}
        if not self.usable:
            os._exit(1)  # the trial goes to a fresh worker, as after any death
        if self.attempt is None:
            job = replace(self.job, assignment=replace(self.job.assignment, precision=self.precision))
            self.attempt = Attempt(job, self.device, self.hardware, self.files)
        update = self.attempt.advance()
        update.worker = handle
        return {"message": update}

    def admit(self, precision: str) -> None:
        self.precision = precision

    def wind_down(self) -> None:
        """Makes the next step write a checkpoint and pause."""
        if self.attempt:
            self.attempt.pausing = True
