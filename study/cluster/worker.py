"""The Ray actor that trains. It is reused from trial to trial, as starting one costs seconds."""

import gc
import os
from typing import Any

import ray
import torch
from ray import tune

from search_spaces.spec.files import Files
from study.cluster.attempt import Attempt
from study.cluster.private_ray import USER_HOME
from study.record.entries import Hardware
from study.training import device


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        if USER_HOME in os.environ:  # credentials for storage may lie there
            os.environ["HOME"] = os.environ[USER_HOME]
        context = ray.get_runtime_context()
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        threads = max(1, int(context.get_assigned_resources().get("CPU", 1)))
        self.device = device.prepare(threads, gpu=bool(gpus))
        self.notices = []
        if gpus and self.device.type != "cuda":
            self.notices.append(f"Ray gave a trial a GPU, and it trains on the CPU: {device.why_no_gpu()}.")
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
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.attempt = Attempt(new_config["job"], self.device, self.hardware, self.files)
        self.usable = device.free_memory(self.device)
        return True

    def step(self) -> dict[str, Any]:
        if not self.usable:
            os._exit(1)  # the trial goes to a fresh worker, as after any death
        update = self.attempt.advance()
        update.notices += self.notices
        update.worker = ray.get_runtime_context().current_actor
        return {"update": update}

    def wind_down(self) -> None:
        """Makes the next step write a checkpoint and pause."""
        self.attempt.pausing = True
