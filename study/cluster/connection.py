"""Connects to Ray, a private one or the user's, and checks that it can run the study."""

import gc
import ipaddress
import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from typing import Any

from search_spaces.spec.trial import TrialConfig
from study.cluster import private_ray
from study.cluster.request import Request, local_gpus
from study.record.errors import StudyFailed, summarize
from study.record.provenance import PACKAGES, ROOT
from study.training.contract import batches_are_made_on_the_device_without_reading_it, problems
from tasks.errors import BadInput
from tasks.reading.files import Files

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
            yield
        finally:
            gc.disable()  # Ray ends the process if another thread's collection frees a handle meanwhile
            try:
                ray.shutdown()
            finally:
                gc.enable()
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


def check_contract(by_arm: Mapping[str, TrialConfig], files: Files) -> list[str]:
    """Has a worker test a user's tasks and models, as it may lack a library that they import.

    Returns the arms whose task may not work on a GPU.
    """
    import ray

    if not by_arm:
        return []
    check = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_contract_problems)
    try:
        found = ray.get(check.remote({arm: config.model_dump() for arm, config in by_arm.items()}, files))
    except ray.exceptions.RayError as error:
        raise BadInput(f"A worker cannot run the plug-in: {summarize(getattr(error, 'cause', error))}") from None
    for_a_gpu = batches_are_made_on_the_device_without_reading_it.__name__
    for arm, by_check in found.items():
        for name, problem in by_check.items():
            if problem and name != for_a_gpu:
                raise BadInput(f"The arm {arm} fails the check that {name.replace('_', ' ')}: {problem}.")
    return [arm for arm, by_check in found.items() if by_check[for_a_gpu]]
