"""The device that a trial runs on, and how this process is set up for it."""

import ctypes
import platform
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare(threads: int, gpu: bool) -> torch.device:
    """Sets this process up for training, and returns the device to use."""
    torch.set_flush_denormal(True)  # sharp attention makes denormal numbers, on which a CPU crawls
    torch.set_num_threads(threads)
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # By default each freed activation goes back to the kernel, and is faulted in again the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    return torch.device("cuda" if gpu and torch.cuda.is_available() else "cpu")


def seed_noise(device: torch.device, seed: int) -> None:
    """For a user's network that draws from torch's generator, as dropout does. Ours draw nothing."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def release(device: torch.device) -> bool:
    """Gives back the memory of the last trial, and says whether the device still works in this process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    except RuntimeError:  # after an illegal access, every later call fails too
        return False
    return True


def fast_dtype(device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    dtype = fast_dtype(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
