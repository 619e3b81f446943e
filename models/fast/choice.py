"""The one place that picks a back end."""

import os

import torch
from torch import nn

from models.backend import Backend
from models.fast.compiled import Compiled
from models.fast.kernel.backend import Kernel, suits_the_kernel
from models.fast.kernel.check import checked_library
from models.fast.pruned import Pruned
from models.fast.tracing import Signature


def choose_backend(network: nn.Module, largest: Signature, precision: torch.dtype, wanted: str = "auto") -> Backend:
    """`largest` is the training step with the most unrolls.

    `wanted` is `auto`, or the name of a back end. One that cannot be had here gives way to the next best.
    """
    if wanted == Backend.name:
        return Backend(network, precision)
    device = next(network.parameters()).device
    may_compile = os.environ.get("TORCH_COMPILE_DISABLE") != "1"  # torch's own switch
    if wanted != Pruned.name and device.type == "cuda" and may_compile:
        return Compiled(network, precision)

    fallback = Pruned(network, precision)
    kernel_applies = device.type == "cpu" and precision == torch.float32 and suits_the_kernel(network, largest)
    if wanted == Pruned.name or not kernel_applies:
        return fallback
    library, problem = checked_library()
    if library is None:
        fallback.notice = f"Training runs in torch, which is several times slower than our CPU kernel. {problem}"
        return fallback
    return Kernel(network, library)
