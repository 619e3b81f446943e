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
from study.training import device, gpu_health
from tasks.reading.files import Files

_SECONDS_BETWEEN_HANDSHAKES = 0.5


@dataclass(repr=False)
class Handshake:
    """The message that a fresh worker repeats until the launch admits it."""

    hardware: Hardware
    fault: gpu_health.Fault | None
    """Why the worker's GPU cannot train, if it cannot."""
    worker: Any
    """Ray's handle of the worker."""


class Worker(tune.Trainable):
    """A Tune trainable whose every step returns one message: a `Handshake` at first, and then an `Update`."""

    def setup(self, config: dict[str, Any]) -> None:
        if USER_HOME in os.environ:  # credentials for storage may lie there
            os.environ["HOME"] = os.environ[USER_HOME]
        context = ray.get_runtime_context()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        threads = max(1, int(context.get_assigned_resources().get("CPU", 1)))
        self.device = device.prepare(threads, gpu=bool(gpus))
        self.fault = None
        if gpus:
            self.fault = (
                gpu_health.Fault(device.why_no_gpu())
                if device.why_no_gpu()
                else gpu_health.known_good_step(self.device)
            )
        self.precision = ""
        """The study's precision. It is empty, and the worker trains nothing, until the launch calls `admit`."""
        self._has_sent_a_handshake = False
        self.hardware = Hardware(
            device=device.describe(self.device),
            threads=threads,
            torch=str(torch.__version__),
            node=context.get_node_id()[:8],
            gpus=gpus,
        )
        # All of a worker's trials are of one study.
        self.files = Files(config["job"].storage, trusted=config["job"].plugins)
        gc.freeze()  # otherwise each full garbage collection walks through all that torch and Ray have imported
        self.attempt: Attempt | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Takes the next job, and frees the last one's memory. Tune calls this to reuse the actor."""
        self.job: Job = new_config["job"]
        held_much_memory = self.attempt and (self.attempt.has_a_large_network or self.attempt.job.unscored)
        self.attempt = None
        # A trainer has reference cycles, so many networks could pile up before Python collects them.
        if held_much_memory:
            gc.collect()
        self.device_works = device.free_memory(self.device)
        return True

    def step(self) -> dict[str, Any]:
        handle = ray.get_runtime_context().current_actor
        if not self.precision:
            if self._has_sent_a_handshake:
                time.sleep(_SECONDS_BETWEEN_HANDSHAKES)
            self._has_sent_a_handshake = True
            return {"message": Handshake(self.hardware, self.fault, handle)}
        if not self.device_works:
            os._exit(1)  # the trial then goes to a fresh worker, as whenever a worker dies
        if self.attempt is None:
            job = replace(self.job, assignment=replace(self.job.assignment, precision=self.precision))
            self.attempt = Attempt(job, self.device, self.hardware, self.files)
        update = self.attempt.advance()
        update.worker = handle
        return {"message": update}

    def admit(self, precision: str) -> None:
        """Lets the worker start training, in this precision."""
        self.precision = precision

    def wind_down(self) -> None:
        """Makes the next step write a checkpoint and pause."""
        if self.attempt:
            self.attempt.pausing = True
