"""Connects to Ray: a private one, or the user's."""

import gc
import ipaddress
import logging
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from typing import Any

from study.cluster import private_ray
from study.cluster.request import Request, local_gpus
from study.record.errors import StudyFailed, summarize
from study.record.provenance import PACKAGES, ROOT
from tasks.errors import BadInput

_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would build the workers a second environment
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def connect(request: Request) -> Iterator[None]:
    """Connects to the requested cluster, or to a private Ray that it starts, for the length of a `with` block."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if request.address and _is_loopback(request.address):
        os.environ.update(private_ray.LOOPBACK_ENVIRONMENT)
    private = None if request.address else private_ray.start(local_gpus(request), ROOT)
    try:
        import ray
        import ray.tune  # this slow import overlaps with the private Ray's start

        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
        try:
            with chdir(ROOT.anchor):  # Ray puts the current folder first on the workers' path, before our code
                if private:
                    ray.init(private_ray.read_address(private), **options)
                else:
                    ray.init(request.address, runtime_env=_runtime_env(), **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            failure = StudyFailed if private else BadInput
            raise failure(f"Cannot connect to Ray: {summarize(error)}") from None
        try:
            yield
        finally:
            gc.disable()  # Ray ends the process if a collection in another thread frees a handle during shutdown
            try:
                ray.shutdown()
            finally:
                gc.enable()
    finally:
        if private:
            with suppress(subprocess.TimeoutExpired):
                private.communicate(timeout=30)


def _runtime_env() -> dict[str, Any]:
    """Ships our packages to workers that have no checkout. In a Ray job with py_modules, those must bring them."""
    if '"py_modules"' in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
        return {}
    return {"py_modules": [str(package) for package in PACKAGES]}


def on_a_node(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that runs a plug-in's code in a fresh process on some node, and returns its result."""
    import ray

    try:
        return ray.get(ray.remote(num_cpus=0, max_calls=1, max_retries=0)(function).remote(*arguments))
    except ray.exceptions.RayError as error:
        raise BadInput(f"A worker cannot run the plug-in: {summarize(getattr(error, 'cause', error))}") from None
