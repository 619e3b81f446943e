"""The device that a trial runs on, and how this process is set up for it."""

import ctypes
import gc
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from tasks.errors import first_line

T = TypeVar("T")

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# With a smaller network, an operation is over so soon that threads on a busy machine mostly wait for each other.
_PARAMETERS_THAT_REPAY_THREADS = 2_000_000


def prepare(threads: int, gpu: bool) -> torch.device:
    """Sets this process up for training, and returns the device to use: a GPU if one is wanted and can be had."""
    torch.set_flush_denormal(True)  # sharp attention makes denormal numbers, on which a CPU crawls
    torch.set_num_threads(threads)
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # By default, the memory of a freed activation goes back to the OS, and is faulted in again at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    if not gpu or why_no_gpu():
        return torch.device("cpu")
    _prefer_deterministic_algorithms()
    return torch.device("cuda")


@contextmanager
def threads_for(parameters: int) -> Iterator[None]:
    """A context in which torch uses one thread if the network is small. A large one keeps the caller's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if parameters >= _PARAMETERS_THAT_REPAY_THREADS else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _prefer_deterministic_algorithms() -> None:
    """Turns on torch's deterministic mode, but lets an operation with no deterministic form run with a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling would add a kernel launch to most operations.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class DeterministicPasses:
    """Runs training's passes in torch's strict deterministic mode, until an operation turns out not to allow it.

    Fused attention has a deterministic form, but torch uses it only in strict mode, where any operation without such a
    form raises an error. After that error, the passes are undone and run again, and strict mode stays off.
    """

    def __init__(self) -> None:
        self.is_possible = True

    def __call__(self, passes: Callable[[], T], undo: Callable[[], None]) -> T:
        if not self.is_possible or not torch.is_deterministic_algorithms_warn_only_enabled():
            return passes()
        torch.use_deterministic_algorithms(True)
        try:
            return passes()
        except RuntimeError as error:
            if "does not have a deterministic implementation" not in str(error):
                raise
            self.is_possible = False
        finally:
            torch.use_deterministic_algorithms(True, warn_only=True)
        undo()
        return passes()


def why_no_gpu() -> str:
    """Why torch cannot use a GPU in this process, or "" if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA. Install one that has it"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the error below says the same
        if torch.cuda.is_available():
            return ""
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names the cause, such as a driver that is too old
        return first_line(error)
    return "torch finds no GPU"


def seed_noise(device: torch.device, seed: int) -> None:
    """Seeds torch's global generators, for a user's network that draws from them, as dropout does."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def free_memory(device: torch.device) -> bool:
    """Frees the GPU memory that the last trial held. Returns whether the device still works in this process."""
    # CUDA is left to start inside a trial, so that an error at its start is reported as that trial's.
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.synchronize(device)
        gc.collect()  # a trial's CUDA graphs hold their memory until they are collected
        torch.cuda.empty_cache()
    except RuntimeError:  # after an illegal access, which the last trial reported, every later call fails too
        return False
    return True


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def describe(device: torch.device) -> str:
    """The model name of the GPU or the CPU."""
    if device.type == "cuda":
        try:
            return torch.cuda.get_device_name(device)
        except RuntimeError:  # the trial meets the same error, and reports it
            return "a GPU on which CUDA does not start"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
