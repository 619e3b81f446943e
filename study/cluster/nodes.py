"""Checks each node of a user's cluster once: whether it can run a trial, shares the storage, and has usable GPUs."""

import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from study.record.errors import summarize
from study.record.storage import Storage
from study.training import gpu_health

CHECK_SECONDS = 600 + 120  # Ray's own limit for setting up a runtime_env, and then the time to import torch


def _probe(storage: Storage, name: str) -> gpu_health.GpuSupport:
    """Runs on a node: imports what a worker imports, appends to the file `name` in storage, and describes the GPUs."""
    import study.cluster.worker  # noqa: F401

    storage.write(name, storage.read(name) + b".")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides the GPUs from a task that holds none
    return gpu_health.gpu_support()


class _Check(NamedTuple):
    """A check of one node that is under way."""

    address: str
    file: str
    call: Any
    """Ray's reference to the result of `_probe`."""
    deadline: float


class NodeChecks:
    """The checks of a cluster's nodes. Each node's id is a key of `running`, and later of `passed` or `refused`."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.refused: dict[str, str] = {}
        """The reason for each refusal."""
        self.running: dict[str, _Check] = {}
        self.passed: dict[str, gpu_health.GpuSupport] = {}

    def advance(self, nodes: Iterable[dict[str, Any]]) -> None:
        """Starts a check on each new node, and collects the results that are ready, without waiting.

        Raises OSError if the launch itself cannot use the storage. The next call then carries on.
        """
        import ray

        for node in nodes:
            if node["NodeID"] not in {*self.passed, *self.refused, *self.running}:
                self.running[node["NodeID"]] = self._start(node)
        for node_id, check in list(self.running.items()):
            if ray.wait([check.call], timeout=0)[0] or time.monotonic() > check.deadline:
                del self.running[node_id]
                self._finish(node_id, check)

    def close(self) -> None:
        for check in self.running.values():
            with suppress(OSError):
                self.storage.delete(check.file)

    def _start(self, node: dict[str, Any]) -> _Check:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.storage.check_is_there()
        file = f".probe-{uuid.uuid4().hex}"
        self.storage.write(file, b"")
        on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        probe = ray.remote(num_cpus=0, max_calls=1, max_retries=0, scheduling_strategy=on_this_node)(_probe)
        return _Check(
            node["NodeManagerAddress"], file, probe.remote(self.storage, file), time.monotonic() + CHECK_SECONDS
        )

    def _finish(self, node_id: str, check: _Check) -> None:
        import ray

        self.storage.read(check.file)  # if the storage fails here too, the fault is not the node's
        self.storage.delete(check.file)
        try:
            self.passed[node_id] = ray.get(check.call, timeout=1)
        except ray.exceptions.RayError as error:
            self.refused[node_id] = self._refusal(check.address, getattr(error, "cause", error))

    def _refusal(self, address: str, cause: BaseException) -> str:
        if isinstance(cause, OSError) and not isinstance(cause, TimeoutError):
            return (
                f"The node {address} cannot use {self.storage.location}: {summarize(cause)}. "
                "Give --storage a folder that every node shares, or an S3 URI that every node may write."
            )
        return f"The node {address} cannot run a trial: {summarize(cause)}. {str(cause)[-300:]}"
