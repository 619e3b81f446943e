"""What the user asks of the cluster, and all that can be worked out or refused before Ray starts."""

import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from search_spaces.errors import BadInput
from search_spaces.validate.space import ValidSpace
from study.cluster.packing import gpu_share, heaviest_trials, measure_needs, trials_per_gpu
from study.cluster.private_ray import usable_cpus
from study.cluster.watch import PATIENCE_SECONDS
from study.training.gpu_need import GpuNeed


@dataclass(frozen=True)
class Request:
    """What the user asks of the cluster. None leaves the choice to us."""

    address: str | None = None
    cpus: float | None = None
    gpus: float | None = None
    max_concurrent: int | None = None
    wait_for_nodes: bool = False
    patience: float = PATIENCE_SECONDS

    @classmethod
    def of(cls, address: str | None, *resources: Any) -> "Request":
        address = address or _running_ray() or os.environ.get("RAY_ADDRESS") or "local"
        return cls(None if address == "local" else address, *resources)


def _running_ray() -> str | None:
    """The address of the Ray that this process is connected to, as a notebook may be."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def local_gpus(request: Request) -> int:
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
    if not gpus:
        return slots
    if gpus < 1:
        per_card = int(1 / gpus + 1e-6)
        return min(slots, int(node_gpus) * per_card)
    return min(slots, int(node_gpus // gpus))


def trials_per_node(request: Request, node: tuple[float, float], gpus: float) -> int:
    """`node` is its CPUs and GPUs, and `gpus` is what each trial gets."""
    return _slots(*node, request.cpus or 1, gpus)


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
    node = (usable_cpus(), local_gpus(request))
    gpus = gpus_per_trial(request, [node], lambda: measure_needs(heaviest_trials(valid), valid.files))
    slots = max(1, trials_per_node(request, node, gpus))
    return min(slots, request.max_concurrent or slots)


def check_request(request: Request) -> None:
    """Refuses what can be refused without asking a cluster."""
    if request.address is None:
        local_gpus(request)
        if not shutil.which("bash"):  # Ray would wait for ever, and say nothing
            raise BadInput(
                "Ray starts its workers through bash, which is not on the PATH. Install it, or add its folder."
            )
        if request.cpus and request.cpus > usable_cpus():
            raise BadInput(f"--cpus-per-trial is {request.cpus:g}, and this process may use {usable_cpus()}. Lower it.")
    elif request.address != "auto":
        _host_and_port(request.address)


def _host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"\[?([\w.:-]+)\]?:([0-9]{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise BadInput(
            "--address is the head's HOST:PORT (usually port 6379), or auto. "
            "From outside the cluster, start the launch with 'ray job submit'."
        )
    return found[1], int(found[2])


def check_cluster_answers(request: Request) -> None:
    """Ray itself would keep trying for many minutes."""
    if request.address is None or request.address == "auto":
        return
    try:
        socket.create_connection(_host_and_port(request.address), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"No Ray cluster answers at {request.address}: {error}. Check --address.") from None
