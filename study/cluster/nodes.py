"""Checks each node of a user's cluster once: that it can run a trial and shares the storage, and what its cards do."""

import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from study.record.errors import summarize
from study.record.storage import Storage
from study.training import card

CHECK_SECONDS = 600 + 120  # Ray allows a runtime_env the first part to be set up, and then torch is imported


def _probe(storage: Storage, name: str) -> card.Cards:
    """Runs on a node. It needs what a worker needs, and answers the launch through the storage."""
    import study.cluster.worker  # noqa: F401

    storage.write(name, storage.read(name) + b".")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides the cards from a task that holds none
    return card.cards_here()


class _Check(NamedTuple):
    address: str
    file: str
    call: Any
    deadline: float


class NodeChecks:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.refused: dict[str, str] = {}
        """Why, by the node's id."""
        self.running: dict[str, _Check] = {}
        self.passed: dict[str, card.Cards] = {}

    def advance(self, nodes: Iterable[dict[str, Any]]) -> None:
        """Starts on the nodes that are new, and takes in the answers that have come. It does not wait.

        It raises OSError if the launch itself cannot use the storage, and the next call then goes on.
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
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        probe = ray.remote(num_cpus=0, max_calls=1, max_retries=0, scheduling_strategy=there)(_probe)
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
            self.refused[node_id] = self._why(check.address, getattr(error, "cause", error))

    def _why(self, address: str, cause: BaseException) -> str:
        if isinstance(cause, OSError) and not isinstance(cause, TimeoutError):
            return (
                f"The node {address} cannot use {self.storage.location}: {summarize(cause)}. "
                "Give --storage a folder that every node shares, or an S3 URI that every node may write."
            )
        return f"The node {address} cannot run a trial: {summarize(cause)}. {str(cause)[-300:]}"
