"""Connects to Ray, a private one or the user's, and checks that it can run the study."""

import ipaddress
import logging
import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.spec.files import Files
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.cluster import private_ray
from study.cluster.nodes import NodeChecks
from study.cluster.packing import heaviest_trials, measure_needs
from study.cluster.request import Request, gpus_per_trial, local_gpus, trials_per_node
from study.record.errors import StudyFailed, summarize
from study.record.provenance import PACKAGES, ROOT
from study.record.storage import Storage
from study.training.contract import batches_are_made_on_the_device_without_reading_it, problems
from study.training.device import why_no_gpu
from study.training.gpu_need import GpuNeed

_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would build the workers a second environment
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_MEASURE_SECONDS = 300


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
    private = None if request.address else private_ray.start(local_gpus(request), ROOT)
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
            with closing(Cluster(request, valid)) as cluster:
                yield cluster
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


def _contract_problems(by_arm: dict[str, dict[str, Any]], files: Files) -> dict[str, dict[str, str | None]]:
    """Runs on a node."""
    return {arm: problems(TrialConfig.of(config, files)) for arm, config in by_arm.items()}


def _size(node: dict[str, Any]) -> tuple[float, float]:
    """Its CPUs and GPUs."""
    return node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)


class Cluster:
    def __init__(self, request: Request, valid: ValidSpace) -> None:
        import ray

        self._ray = ray
        self.request = request
        self._checks: NodeChecks | None = None
        self.cpus = request.cpus or 1
        sizes = set(map(_size, self._nodes()))
        self.gpus = gpus_per_trial(request, sizes, lambda: self._measure_on_each_kind_of_card(valid))
        self.notices: set[str] = set()
        on_cpu_unasked = not self.gpus and request.gpus != 0
        if on_cpu_unasked and not request.address and Path("/dev/nvidia0").exists():
            self.notices.add(f"This machine has a GPU, and trials train on the CPU: {why_no_gpu()}.")
        if not self.capacity() and not request.wait_for_nodes:
            available = "; ".join(f"{cpus:g} CPUs and {gpus:g} GPUs" for cpus, gpus in sorted(sizes))
            raise BadInput(
                f"No node has {self.cpus:g} CPUs and {self.gpus:g} GPUs for a trial. The nodes have: {available}. "
                "Lower --cpus-per-trial or --gpus-per-trial, or add --wait-for-nodes if an autoscaler will add one."
            )

    def capacity(self) -> int:
        """How many trials the living nodes can hold."""
        return sum(map(self._slots, self._nodes()))

    def concurrency(self) -> int:
        """How many trials to keep under way. Those beyond the capacity are what an autoscaler reacts to."""
        capacity = self.capacity()
        most = self.request.max_concurrent
        if self.request.wait_for_nodes:
            return most or capacity + 1
        return max(1, min(capacity, most or capacity))

    def resources(self) -> Any:
        """What Tune is to give a trial."""
        from ray.tune import PlacementGroupFactory

        bundle = {"CPU": self.cpus, "GPU": self.gpus}
        if not self._refused:
            return PlacementGroupFactory([bundle])
        elsewhere = {"ray.io/node-id": f"!in({','.join(self._refused)})"}
        return PlacementGroupFactory([bundle], bundle_label_selector=[elsewhere])

    def check_nodes(self, storage: Storage) -> None:
        """Has each node that can train read a file of ours and write it back. One that fails now is bad input."""
        self._checks = NodeChecks(storage)
        self._checks.advance(filter(self._slots, self._nodes()))
        while self._checks.running:
            time.sleep(0.1)
            self._checks.advance([])
        for why in self._refused.values():
            raise BadInput(why)

    def check_new_nodes(self) -> None:
        """One that joins later and fails is left out."""
        if self._checks:
            with suppress(OSError):
                self._checks.advance(filter(self._slots, self._nodes()))
            self.notices.update(f"{why} The study goes on without it." for why in self._refused.values())

    def has_refused(self, short_id: str) -> bool:
        return any(node_id.startswith(short_id) for node_id in self._refused)

    def close(self) -> None:
        if self._checks:
            self._checks.close()

    @property
    def _refused(self) -> dict[str, str]:
        return self._checks.refused if self._checks else {}

    def check_contract(self, by_arm: Mapping[str, TrialConfig], files: Files) -> None:
        """Has a worker test a user's tasks and models, as it may lack a library that they import."""
        if not by_arm:
            return
        check = self._ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_contract_problems)
        dumps = {arm: config.model_dump() for arm, config in by_arm.items()}
        try:
            found = self._ray.get(check.remote(dumps, files))
        except self._ray.exceptions.RayError as error:
            raise BadInput(f"A worker cannot run the plug-in: {summarize(getattr(error, 'cause', error))}") from None
        for arm, by_check in found.items():
            if by_check.pop(batches_are_made_on_the_device_without_reading_it.__name__) and self.gpus:
                self.notices.add(f"The task of {arm} may fail on a GPU, or be slow there. 'study check' says why.")
            for name, problem in by_check.items():
                if problem:
                    raise BadInput(f"The arm {arm} fails the check that {name.replace('_', ' ')}: {problem}.")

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
        return [node for node in self._ray.nodes() if node["Alive"] and node["NodeID"] not in self._refused]

    def _slots(self, node: dict[str, Any]) -> int:
        return trials_per_node(self.request, _size(node), self.gpus)
