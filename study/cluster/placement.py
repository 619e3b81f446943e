"""The resources that a trial asks for, kept up to date as the cluster's nodes and GPUs come, go and fail."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.tune import PlacementGroupFactory

from search_spaces.validate.space import ValidSpace
from study.cluster.nodes import NodeChecks
from study.cluster.packing import Size, gpus_per_trial, heaviest_trials, measure_needs
from study.cluster.private_ray import DIED
from study.cluster.request import Request
from study.cluster.stop import Stop
from study.record.entries import Hardware
from study.record.errors import StudyFailed
from study.record.storage import Storage
from study.training.gpu_health import Fault, gpu_support
from study.training.gpu_need import GpuNeed
from tasks.errors import BadInput
from tasks.reading.files import Files

_MEASURE_SECONDS = 300
_REFUSALS_THAT_END_A_WAIT = 3  # an autoscaler would keep starting nodes that fail their check


class Placement(NamedTuple):
    """What a trial asks of Ray."""

    cpus: float
    gpus: float
    not_on: tuple[str, ...] = ()
    """The ids of the nodes to avoid."""

    def resources(self) -> PlacementGroupFactory:
        bundle = {"CPU": self.cpus, "GPU": self.gpus}
        if not self.not_on:
            return PlacementGroupFactory([bundle])
        elsewhere = {"ray.io/node-id": f"!in({','.join(self.not_on)})"}
        return PlacementGroupFactory([bundle], bundle_label_selector=[elsewhere])


class _Node(NamedTuple):
    id: str
    address: str
    size: Size
    """The resources that Ray reports, including any GPUs that cannot be used."""
    gpu_types: list[str]
    ray_info: dict[str, Any]
    """The node's entry in `ray.nodes()`."""

    @classmethod
    def of(cls, node: dict[str, Any]) -> "_Node":
        resources = node["Resources"]
        size = Size(resources.get("CPU", 0), resources.get("GPU", 0))
        gpu_types = [name for name in resources if name.startswith("accelerator_type:")]
        return cls(node["NodeID"], node["NodeManagerAddress"], size, gpu_types, node)


class Cluster:
    """The state of Ray's nodes and GPUs, and the `placement` of trials that follows from it.

    A worker's `Hardware.node` is only the start of its node's id, so the two are compared with `startswith`.
    """

    def __init__(self, request: Request, valid: ValidSpace, storage: Storage, files: Files, trials_left: int) -> None:
        self.request = request
        self.notices: set[str] = set()
        self.placement = Placement(request.cpus or 1, request.gpus or 0)
        self._valid = valid
        self._files = files
        self._trials_left = trials_left
        self._checks = NodeChecks(storage)
        self._nodes: list[_Node] = []  # the live nodes that were not refused
        self._bad_gpus: set[tuple[str, str]] = set()  # each is a node's id and a GPU's id
        self._gpus_can_be_shared = True
        self._last_usable_at = time.monotonic()  # when there last was a usable node, or a prospect of one
        if not request.address:
            support = gpu_support()
            self._checks.passed = {node["NodeID"]: support for node in ray.nodes()}
            if support.problem and request.gpus != 0 and Path("/dev/nvidia0").exists():
                self.notices.add(f"This machine has a GPU, and trials train on the CPU: {support.problem}.")

    def await_checks(self, stop: Stop) -> None:
        """Waits for the checks of the nodes that are there at the start.

        Raises BadInput if one of them fails, or if no node can hold a trial and the launch is not to wait for one.
        """
        self._refresh_nodes()
        while self._checks.running and not stop.requested:
            time.sleep(0.1)
            self._refresh_nodes()
        for why in self._checks.refused.values():
            raise BadInput(why)
        if not self.capacity() and not self.request.wait_for_nodes and not stop.requested:
            sizes = sorted({node.size for node in self._nodes})
            available = "; ".join(f"{cpus:g} CPUs and {gpus:g} GPUs" for cpus, gpus in sizes)
            raise BadInput(
                f"No node has {self.placement.cpus:g} CPUs and {self.placement.gpus:g} GPUs for a trial. "
                f"The nodes have: {available}. "
                "Lower --cpus-per-trial or --gpus-per-trial, or add --wait-for-nodes if an autoscaler will add one."
            )
        self._note_idle_cores()

    def update(self) -> None:
        """Follows the nodes that have come or gone. A new node that fails its check is left out.

        Raises StudyFailed if the private Ray has died, or if nodes keep failing their checks and none can train.
        """
        with suppress(OSError):  # the storage fails, which the trials report
            self._refresh_nodes()
        if not self._nodes and not self.request.address:
            raise StudyFailed(DIED)
        refusals = list(self._checks.refused.values())
        has_waited_too_long = time.monotonic() - self._last_usable_at > self.request.patience
        if self.capacity() or self._checks.running or not refusals:
            self._last_usable_at = time.monotonic()
        elif len(refusals) >= _REFUSALS_THAT_END_A_WAIT or has_waited_too_long:
            raise StudyFailed(f"No node can train, and {len(refusals)} failed their check. {refusals[-1]}")
        self.notices.update(f"{why} The study goes on without it." for why in refusals)

    def close(self) -> None:
        self._checks.close()

    def capacity(self, parked: Iterable[Hardware] = ()) -> int:
        """How many trials the nodes can hold, beside the idle workers that are `parked` on bad GPUs."""
        cpus, gpus, _ = self.placement
        slots = sum(self._usable_size(node).slots(cpus, gpus) for node in self._checked_nodes())
        return max(0, slots - sum(not self.is_excluded(hardware) for hardware in parked))

    def concurrency(self, parked: Iterable[Hardware] = ()) -> int:
        """How many trials to keep under way. Any beyond the capacity wait, which makes an autoscaler add nodes."""
        capacity = self.capacity(parked)
        most = self.request.max_concurrent
        if self.request.wait_for_nodes:
            return most or capacity + 1
        return max(1, min(capacity, most or capacity))

    def precision(self) -> str:
        """The precision that suits every device that trials can get now."""
        gpu_nodes = [node for node in self._checked_nodes() if self._usable_size(node).gpus]
        all_have_bfloat16 = all(self._checks.passed[node.id].bfloat16 for node in gpu_nodes)
        return "bfloat16" if self.placement.gpus and all_have_bfloat16 else "float32"

    def has_checked(self, hardware: Hardware) -> bool:
        """Whether the node of the worker with this hardware has passed its check."""
        return any(node_id.startswith(hardware.node) for node_id in self._checks.passed)

    def is_excluded(self, hardware: Hardware) -> bool:
        """Whether a trial would no longer be placed where this worker is."""
        on_another_device = bool(hardware.gpus) != bool(self.placement.gpus)
        return on_another_device or any(node_id.startswith(hardware.node) for node_id in self.placement.not_on)

    def has_a_bad_gpu(self, hardware: Hardware) -> bool:
        return any(node_id.startswith(hardware.node) and gpu in hardware.gpus for node_id, gpu in self._bad_gpus)

    def note_fault(self, hardware: Hardware, fault: Fault, share: float) -> None:
        """Records that a fresh worker with this `share` of its GPU could not take a known-good step.

        If the GPU only has no room for one more process, GPUs are no longer shared. Otherwise it is left out.
        """
        node = next((node for node in self._nodes if node.id.startswith(hardware.node)), None)
        if fault.is_taken and share < 1:
            self._gpus_can_be_shared = False
            self.notices.add(f"A GPU has no room for another process, so each trial gets a whole one: {fault.text}.")
        elif node and not self.has_a_bad_gpu(hardware):
            self._bad_gpus.update((node.id, gpu) for gpu in hardware.gpus)
            self.notices.add(
                f"The GPU {', '.join(hardware.gpus)} of the node {node.address} fails a known-good step, and is left "
                f"out. Its trials run again elsewhere. {fault.text}."
            )
        self._update_placement()

    def _checked_nodes(self) -> list[_Node]:
        return [node for node in self._nodes if node.id in self._checks.passed]

    def _usable_size(self, node: _Node) -> Size:
        """The node's resources, with no GPUs if none of them works.

        While one GPU works, the bad ones still count, as parked workers take up their slots.
        """
        support = self._checks.passed.get(node.id)
        torch_cannot_use_them = support and support.problem
        bad_gpus = sum(node_id == node.id for node_id, _ in self._bad_gpus)
        if torch_cannot_use_them or bad_gpus >= node.size.gpus:
            return node.size._replace(gpus=0)
        return node.size

    def _refresh_nodes(self) -> None:
        """Reads Ray's list of nodes, updates the placement, and starts checks on the nodes that trials may get."""
        self._checks.advance([])  # collects the results that are ready
        alive = (_Node.of(node) for node in ray.nodes() if node["Alive"])
        self._nodes = [node for node in alive if node.id not in self._checks.refused]
        self._update_placement()
        cpus, gpus, _ = self.placement
        gpu_nodes = []
        if self.request.gpus != 0:
            gpu_nodes = [node for node in self._nodes if self._usable_size(node).slots(cpus, 1)]
        cpu_nodes = [] if gpus else [node for node in self._nodes if node.size.slots(cpus, 0)]
        self._checks.advance(node.ray_info for node in gpu_nodes or cpu_nodes)

    def _update_placement(self) -> None:
        """Chooses a trial's share of a GPU, and the nodes that it must avoid."""
        checked = self._checked_nodes()
        sizes = [self._usable_size(node) for node in checked]
        unusable = [node for node in checked if node.size.gpus and not self._usable_size(node).gpus]
        gpus = gpus_per_trial(self.request, sizes, lambda: self._gpu_needs, self._trials_left)
        if unusable and not any(size.gpus for size in sizes):
            gpus = 0
        if gpus and not self._gpus_can_be_shared:
            gpus = max(1, gpus)
        not_on = [*self._checks.refused, *(node.id for node in unusable if gpus)]
        self.placement = Placement(self.placement.cpus, gpus, tuple(sorted(not_on)))
        for node in unusable:
            if (problem := self._checks.passed[node.id].problem) and self.request.gpus != 0:
                self.notices.add(f"The GPUs of the node {node.address} count for nothing: {problem}.")
        if unusable and not gpus and self.request.gpus != 0:
            self.notices.add("No GPU can be used, so trials train on the CPUs.")

    def _note_idle_cores(self) -> None:
        """Tells the user if our choice of the GPUs leaves most of the cluster's cores idle."""
        cores = sum(node.size.cpus for node in self._nodes)
        idle = cores - min(self.capacity(), self.concurrency()) * self.placement.cpus
        if self.placement.gpus and self.request.gpus is None and 2 * idle > cores:
            self.notices.add(
                f"Trials train on the GPUs, which leaves {idle:g} of {cores:g} cores idle. With --gpus-per-trial 0 "
                "they train on the cores, which can be faster for small models. Another study can do so beside this."
            )

    @cached_property
    def _gpu_needs(self) -> list[GpuNeed]:
        """What the heaviest trials need of a GPU, measured on each type of GPU in the cluster.

        If the measurement fails, as when other work holds the GPUs, the result gives each trial a whole GPU.
        """
        measure = ray.remote(num_cpus=0, num_gpus=1, max_calls=1, max_retries=0)(measure_needs)
        node_by_gpu_type = {
            tuple(node.gpu_types): node.id for node in self._checked_nodes() if self._usable_size(node).gpus
        }
        trials = heaviest_trials(self._valid)
        calls = [
            measure.options(label_selector={"ray.io/node-id": node_id}).remote(trials, self._files)
            for node_id in node_by_gpu_type.values()
        ]
        try:
            return [need for needs in ray.get(calls, timeout=_MEASURE_SECONDS) for need in needs]
        except ray.exceptions.RayError:
            for call in calls:
                ray.cancel(call, force=True)
            return [GpuNeed(gpu_bytes=1, trial_bytes=1, busy=1)]
