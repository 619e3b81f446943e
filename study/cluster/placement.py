"""What a trial gets of the cluster, which follows its nodes and cards as they come, go and fail."""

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
from study.training.card import Fault, cards_here
from study.training.gpu_need import GpuNeed
from tasks.errors import BadInput
from tasks.reading.files import Files

_MEASURE_SECONDS = 300
_REFUSALS_THAT_END_A_WAIT = 3  # an autoscaler would go on starting more of the same


class Placement(NamedTuple):
    """What a trial asks of Ray."""

    cpus: float
    gpus: float
    not_on: tuple[str, ...] = ()
    """Nodes, by their ids."""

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
    """As Ray has it, with cards that cannot be used."""
    kinds: list[str]
    """Of its cards."""
    described: dict[str, Any]

    @classmethod
    def of(cls, node: dict[str, Any]) -> "_Node":
        resources = node["Resources"]
        size = Size(resources.get("CPU", 0), resources.get("GPU", 0))
        kinds = [name for name in resources if name.startswith("accelerator_type:")]
        return cls(node["NodeID"], node["NodeManagerAddress"], size, kinds, node)


class Cluster:
    def __init__(self, request: Request, valid: ValidSpace, storage: Storage, files: Files, trials_left: int) -> None:
        self.request = request
        self.notices: set[str] = set()
        self.placement = Placement(request.cpus or 1, request.gpus or 0)
        self._valid = valid
        self._files = files
        self._trials_left = trials_left
        self._checks = NodeChecks(storage)
        self._nodes: list[_Node] = []  # those that live, and were not refused
        self._bad_cards: set[tuple[str, str]] = set()  # by the node's id and the card's
        self._cards_can_be_shared = True
        self._served_at = time.monotonic()  # when there last was a node, or a reason to hope for one
        if not request.address:
            cards = cards_here()
            self._checks.passed = {node["NodeID"]: cards for node in ray.nodes()}
            if cards.problem and request.gpus != 0 and Path("/dev/nvidia0").exists():
                self.notices.add(f"This machine has a GPU, and trials train on the CPU: {cards.problem}.")

    def await_checks(self, stop: Stop) -> None:
        """Of the nodes that are there at the start. One that fails now is bad input."""
        self._follow_nodes()
        while self._checks.running and not stop.requested:
            time.sleep(0.1)
            self._follow_nodes()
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
        """A node that joins later and fails its check is left out."""
        with suppress(OSError):  # the storage fails, which the trials report
            self._follow_nodes()
        if not self._nodes and not self.request.address:
            raise StudyFailed(DIED)
        refusals = list(self._checks.refused.values())
        if self.capacity() or self._checks.running or not refusals:
            self._served_at = time.monotonic()
        elif len(refusals) >= _REFUSALS_THAT_END_A_WAIT or time.monotonic() - self._served_at > self.request.patience:
            raise StudyFailed(f"No node can train, and {len(refusals)} failed their check. {refusals[-1]}")
        self.notices.update(f"{why} The study goes on without it." for why in refusals)

    def close(self) -> None:
        self._checks.close()

    def capacity(self, parked: Iterable[Hardware] = ()) -> int:
        """How many trials the nodes can hold, beside the workers that are `parked` on bad cards."""
        cpus, gpus, _ = self.placement
        slots = sum(self._usable(node).slots(cpus, gpus) for node in self._checked())
        return max(0, slots - sum(not self.is_left_out(hardware) for hardware in parked))

    def concurrency(self, parked: Iterable[Hardware] = ()) -> int:
        """How many trials to keep under way. Those beyond the capacity are what an autoscaler reacts to."""
        capacity = self.capacity(parked)
        most = self.request.max_concurrent
        if self.request.wait_for_nodes:
            return most or capacity + 1
        return max(1, min(capacity, most or capacity))

    def precision(self) -> str:
        """What suits all the devices that trials get now."""
        cards = [self._checks.passed[node.id] for node in self._checked() if self._usable(node).gpus]
        return "bfloat16" if self.placement.gpus and all(own.bfloat16 for own in cards) else "float32"

    def has_checked(self, hardware: Hardware) -> bool:
        return any(node_id.startswith(hardware.node) for node_id in self._checks.passed)

    def is_left_out(self, hardware: Hardware) -> bool:
        """Whether a trial would no longer be placed where this worker is."""
        on_another_device = bool(hardware.gpus) != bool(self.placement.gpus)
        return on_another_device or any(node_id.startswith(hardware.node) for node_id in self.placement.not_on)

    def has_a_bad_card(self, hardware: Hardware) -> bool:
        return any(node_id.startswith(hardware.node) and card in hardware.gpus for node_id, card in self._bad_cards)

    def note_fault(self, hardware: Hardware, fault: Fault, share: float) -> None:
        """A fresh worker, with this share of its card, could not take a known-good step."""
        node = next((node for node in self._nodes if node.id.startswith(hardware.node)), None)
        if fault.is_taken and share < 1:
            self._cards_can_be_shared = False
            self.notices.add(f"A card has no room for another process, so each trial gets a whole one: {fault.text}.")
        elif node and not self.has_a_bad_card(hardware):
            self._bad_cards.update((node.id, card) for card in hardware.gpus)
            self.notices.add(
                f"The GPU {', '.join(hardware.gpus)} of the node {node.address} fails a known-good step, and is left "
                f"out. Its trials run again elsewhere. {fault.text}."
            )
        self._place()

    def _checked(self) -> list[_Node]:
        return [node for node in self._nodes if node.id in self._checks.passed]

    def _usable(self, node: _Node) -> Size:
        """A node keeps its size while it has a good card, as workers are parked on the bad ones."""
        cards = self._checks.passed.get(node.id)
        bad = sum(node_id == node.id for node_id, _ in self._bad_cards)
        return node.size._replace(gpus=0) if (cards and cards.problem) or bad >= node.size.gpus else node.size

    def _follow_nodes(self) -> None:
        self._checks.advance([])
        alive = (_Node.of(node) for node in ray.nodes() if node["Alive"])
        self._nodes = [node for node in alive if node.id not in self._checks.refused]
        self._place()
        cpus, gpus, _ = self.placement
        with_cards = [node for node in self._nodes if self._usable(node).slots(cpus, 1) and self.request.gpus != 0]
        others = [] if gpus else [node for node in self._nodes if node.size.slots(cpus, 0)]
        self._checks.advance(node.described for node in with_cards or others)

    def _place(self) -> None:
        checked = self._checked()
        sizes = [self._usable(node) for node in checked]
        unusable = [node for node in checked if node.size.gpus and not self._usable(node).gpus]
        gpus = gpus_per_trial(self.request, sizes, lambda: self._needs, self._trials_left)
        if unusable and not any(size.gpus for size in sizes):
            gpus = 0
        if gpus and not self._cards_can_be_shared:
            gpus = max(1, gpus)
        not_on = [*self._checks.refused, *(node.id for node in unusable if gpus)]
        self.placement = Placement(self.placement.cpus, gpus, tuple(sorted(not_on)))
        for node in unusable:
            if (problem := self._checks.passed[node.id].problem) and self.request.gpus != 0:
                self.notices.add(f"The GPUs of the node {node.address} count for nothing: {problem}.")
        if unusable and not gpus and self.request.gpus != 0:
            self.notices.add("No GPU can be used, so trials train on the CPUs.")

    def _note_idle_cores(self) -> None:
        cores = sum(node.size.cpus for node in self._nodes)
        idle = cores - min(self.capacity(), self.concurrency()) * self.placement.cpus
        if self.placement.gpus and self.request.gpus is None and 2 * idle > cores:
            self.notices.add(
                f"Trials train on the GPUs, which leaves {idle:g} of {cores:g} cores idle. With --gpus-per-trial 0 "
                "they train on the cores, which can be faster for small models. Another study can do so beside this."
            )

    @cached_property
    def _needs(self) -> list[GpuNeed]:
        """On each kind of card. If that fails, as while other work holds the cards, a trial gets a whole one."""
        measure = ray.remote(num_cpus=0, num_gpus=1, max_calls=1, max_retries=0)(measure_needs)
        by_kind = {tuple(node.kinds): node.id for node in self._checked() if self._usable(node).gpus}
        trials = heaviest_trials(self._valid)
        calls = [
            measure.options(label_selector={"ray.io/node-id": node_id}).remote(trials, self._files)
            for node_id in by_kind.values()
        ]
        try:
            return [need for needs in ray.get(calls, timeout=_MEASURE_SECONDS) for need in needs]
        except ray.exceptions.RayError:
            for call in calls:
                ray.cancel(call, force=True)
            return [GpuNeed(card_bytes=1, trial_bytes=1, busy=1)]
