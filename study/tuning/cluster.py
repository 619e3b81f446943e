"""Connects to Ray, a private one or the user's, and checks that it can run the study."""

import ipaddress
import logging
import os
import socket
import subprocess
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from search_spaces.errors import BadInput
from search_spaces.validate.space import ValidSpace
from study.record.errors import StudyFailed, summarize
from study.record.provenance import PACKAGES, ROOT
from study.record.storage import Storage
from study.training.device import why_no_gpu
from study.training.gpu_need import GpuNeed
from study.tuning import private_ray
from study.tuning.packing import gpu_share, heaviest_trials, measure_needs, trials_per_gpu

_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would build the workers a second environment
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_CHECK_SECONDS = 120
_MEASURE_SECONDS = 300


@dataclass(frozen=True)
class Request:
    """What the user asks of the cluster. None leaves the choice to us."""

    address: str | None = None
    cpus: float | None = None
    gpus: float | None = None
    max_concurrent: int | None = None
    wait_for_nodes: bool = False

    @classmethod
    def of(cls, address: str | None, *resources: Any) -> "Request":
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        return cls(None if address == "local" else address, *resources)


def _local_gpus(request: Request) -> int:
    gpus = torch.cuda.device_count()
    if request.gpus and request.gpus > gpus:
        raise BadInput(
            f"--gpus-per-trial is {request.gpus:g}, and PyTorch finds {gpus or 'no'} GPU on this machine. "
            "Lower it or leave it out, or name a cluster with --address."
        )
    return gpus


def _slots(node_cpus: float, node_gpus: float, cpus: float, gpus: float) -> int:
    """How many trials a node holds. A fraction never spans two cards."""
    slots = int(node_cpus / cpus + 1e-6)
    if gpus:
        slots = min(slots, int(node_gpus) * int(1 / gpus + 1e-6) if gpus < 1 else int(node_gpus // gpus))
    return slots


def gpus_per_trial(
    request: Request, nodes: Iterable[tuple[float, float]], measure: Callable[[], list[GpuNeed]]
) -> float:
    """`nodes` are the CPUs and GPUs of each. `measure` is called only if the share is ours to choose."""
    sizes = [size for size in nodes if all(size)]
    if request.gpus is not None or not sizes:
        return request.gpus or 0
    wanted = trials_per_gpu(measure())
    return max(gpu_share(wanted, *size, request.cpus or 1) for size in sizes)


def local_workers(request: Request, valid: ValidSpace) -> int:
    """How many trials this machine would run at once, or the user says that a cluster would."""
    if request.address and request.max_concurrent:
        return request.max_concurrent
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    node = (cpus, _local_gpus(request))
    gpus = gpus_per_trial(request, [node], lambda: measure_needs(heaviest_trials(valid), valid.files))
    slots = max(1, _slots(*node, request.cpus or 1, gpus))
    return min(slots, request.max_concurrent or slots)


def check_request(request: Request) -> None:
    """Refuses what can be refused without starting Ray."""
    if request.address is None:
        _local_gpus(request)
        if request.cpus and request.cpus > (os.cpu_count() or 1):
            raise BadInput(f"--cpus-per-trial is {request.cpus:g}, and this machine has {os.cpu_count()}. Lower it.")
    elif request.address != "auto":
        host, _, port = request.address.rpartition(":")
        if "://" in host or not host or not port.isdigit() or int(port) > 65535:
            raise BadInput(
                "--address is the head's HOST:PORT (usually port 6379), or auto. "
                "From outside the cluster, start the launch with 'ray job submit'."
            )
        try:  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise BadInput(f"No Ray cluster answers at {request.address}: {error}. Check --address.") from None


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def connect(request: Request, valid: ValidSpace) -> Iterator["Cluster"]:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if request.address and _is_loopback(request.address):
        os.environ.update(private_ray.LOOPBACK_ENVIRONMENT)
    private = None if request.address else private_ray.start(_local_gpus(request), ROOT)
    try:
        import ray
        import ray.tune  # while the private Ray starts

        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
        try:
            with chdir(ROOT.anchor):  # Ray puts the current folder first on the workers' path, before our code
                if private:
                    ray.init(_address_of(private), **options)
                else:
                    ray.init(request.address, runtime_env=_shipped_code(), **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            failure = StudyFailed if private else BadInput
            raise failure(f"Cannot connect to Ray: {summarize(error)}") from None
        try:
            yield Cluster(request, valid)
        finally:
            ray.shutdown()
    finally:
        if private:
            with suppress(subprocess.TimeoutExpired):
                private.communicate(timeout=30)


def _address_of(private: "subprocess.Popen[str]") -> str:
    line = private.stdout.readline().strip() if private.stdout else ""
    if not line or line.startswith("error"):
        raise RuntimeError(f"it did not start. {line}")
    return line


def _shipped_code() -> dict[str, Any]:
    """Our packages, for workers that have no checkout. A Ray job's own py_modules must bring them instead."""
    if '"py_modules"' in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
        return {}
    return {"py_modules": [str(package) for package in PACKAGES]}


def _probe(storage: Storage, name: str) -> None:
    """Runs on a node. It needs what a worker needs, and answers the launch through the storage."""
    import study.tuning.worker  # noqa: F401

    storage.write(name, storage.read(name) + b".")


def _size(node: dict[str, Any]) -> tuple[float, float]:
    return node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)


class Cluster:
    def __init__(self, request: Request, valid: ValidSpace) -> None:
        import ray

        self.request, self._ray = request, ray
        self.cpus = request.cpus or 1
        sizes = set(map(_size, self._nodes()))
        self.gpus = gpus_per_trial(request, sizes, lambda: self._measure_on_each_kind_of_card(valid))
        self.notices = []
        if not (request.address or self.gpus or request.gpus == 0) and Path("/dev/nvidia0").exists():
            self.notices.append(f"This machine has a GPU, and trials train on the CPU: {why_no_gpu()}.")
        if not self.capacity() and not request.wait_for_nodes:
            raise BadInput(
                f"No node has {self.cpus:g} CPUs and {self.gpus:g} GPUs for a trial. The nodes have: "
                f"{'; '.join(f'{cpus:g} CPUs and {gpus:g} GPUs' for cpus, gpus in sorted(sizes))}. "
                "Lower --cpus-per-trial or --gpus-per-trial, or add --wait-for-nodes if an autoscaler will add one."
            )

    def capacity(self) -> int:
        """How many trials the living nodes can hold."""
        return sum(map(self._slots, self._nodes()))

    def concurrency(self) -> int:
        """How many trials to keep under way. Those beyond the capacity are what an autoscaler reacts to."""
        capacity, most = self.capacity(), self.request.max_concurrent
        if self.request.wait_for_nodes:
            return most or capacity + 1
        return max(1, min(capacity, most or capacity))

    def check_storage(self, storage: Storage) -> None:
        """Has each node that can train read a file of ours and write it back."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        probe, names, calls = self._ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_probe), {}, {}
        try:
            for node in filter(self._slots, self._nodes()):
                name = f".probe-{uuid.uuid4().hex}"
                storage.write(name, b"")
                strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                names[name], calls[name] = (
                    node["NodeManagerAddress"],
                    probe.options(scheduling_strategy=strategy).remote(storage, name),
                )
            for name, call in calls.items():
                try:
                    self._ray.get(call, timeout=_CHECK_SECONDS)
                    storage.read(name)
                except (self._ray.exceptions.RayError, OSError) as error:
                    cause = getattr(error, "cause", error)
                    advice = "Give --storage a folder that every node shares, or an S3 URI that every node may write."
                    raise BadInput(
                        f"The node {names[name]} cannot use {storage.location}: {summarize(cause)}. {advice}"
                        if isinstance(cause, OSError)
                        else f"The node {names[name]} cannot run a trial: {summarize(cause)}. {str(cause)[-300:]}"
                    ) from None
        finally:
            for name in names:
                storage.delete(name)

    def _measure_on_each_kind_of_card(self, valid: ValidSpace) -> list[GpuNeed]:
        """If that fails, as it does while other work holds the cards, each trial gets a whole card."""
        measure = self._ray.remote(num_cpus=0, num_gpus=1, max_calls=1, max_retries=0)(measure_needs)
        resources = {name for node in self._nodes() for name in node["Resources"]}
        kinds = [{name: 0.001} for name in resources if name.startswith("accelerator_type:")] or [{}]
        calls = [measure.options(resources=kind).remote(heaviest_trials(valid), valid.files) for kind in kinds]
        try:
            return [need for needs in self._ray.get(calls, timeout=_MEASURE_SECONDS) for need in needs]
        except self._ray.exceptions.RayError:
            for call in calls:
                self._ray.cancel(call, force=True)
            return [GpuNeed(card_bytes=1, trial_bytes=1, busy=1)]

    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"]]

    def _slots(self, node: dict[str, Any]) -> int:
        return _slots(*_size(node), self.cpus, self.gpus)
