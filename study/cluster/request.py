"""What the user asks of the cluster, and all that can be worked out or refused before Ray starts."""

import argparse
import os
import re
import shutil
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from study.cluster.private_ray import usable_cpus
from study.cluster.watch import PATIENCE_SECONDS
from study.training.device import why_no_gpu
from tasks.errors import BadInput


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
        """A request whose address, if none is given, is looked up in the environment.

        `resources` are the other fields, in their order. The address `local` stands for a private Ray.
        """
        address = address or _running_ray() or os.environ.get("RAY_ADDRESS") or _symmetric_run_address() or "local"
        return cls(None if address == "local" else address, *resources)


def _running_ray() -> str | None:
    """The address of the Ray that this process is connected to, as a notebook may be."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def symmetric_run() -> psutil.Process | None:
    """The `ray symmetric-run` process that started this one, if any. It passes on neither address nor signals."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if {"symmetric-run", "--"} <= set(parent.cmdline()):
                return parent
    return None


def _symmetric_run_address() -> str | None:
    parent = symmetric_run()
    if parent is None:
        return None
    words = parent.cmdline()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--address")
    address: str | None = parser.parse_known_args(words[: words.index("--")])[0].address
    return address


def local_gpus(request: Request) -> int:
    """The number of this machine's GPUs that torch can use. Raises BadInput if a trial asks for more."""
    gpus = 0 if why_no_gpu() else torch.cuda.device_count()
    if request.gpus and request.gpus > gpus:
        raise BadInput(
            f"--gpus-per-trial is {request.gpus:g}, and PyTorch finds {gpus or 'no'} GPU on this machine. "
            "Lower it or leave it out, or name a cluster with --address."
        )
    return gpus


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
    """Raises BadInput if nothing listens at the cluster's address. Ray would keep trying for many minutes."""
    if request.address is None or request.address == "auto":
        return
    try:
        socket.create_connection(_host_and_port(request.address), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"No Ray cluster answers at {request.address}: {error}. Check --address.") from None
