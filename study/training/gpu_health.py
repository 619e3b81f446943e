"""Checks whether a GPU can train, and whether an error comes from CUDA."""

import re
from typing import NamedTuple

import torch

from study.training import device
from tasks.errors import first_line

_OF_CUDA = re.compile(r"CUDA|cuDNN|CUBLAS|outside graph capture")
_TAKEN = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED")


class GpuSupport(NamedTuple):
    """What a machine's GPUs can do, as far as torch can tell without running on one."""

    problem: str = ""
    """Why torch cannot use the GPUs. Empty if it can."""
    bfloat16: bool = False
    """Whether every GPU has bfloat16 in hardware."""


class Fault(NamedTuple):
    """Why a GPU failed its check."""

    text: str
    is_taken: bool = False
    """Whether the GPU may be healthy, and only lacks room for one more process."""


def gpu_support() -> GpuSupport:
    if problem := device.why_no_gpu():
        return GpuSupport(problem)
    major_versions = [torch.cuda.get_device_capability(gpu)[0] for gpu in range(torch.cuda.device_count())]
    return GpuSupport(bfloat16=all(major >= 8 for major in major_versions))


def known_good_step(on: torch.device) -> Fault | None:
    """Checks a device with a forward and a backward pass in plain torch. Returns None if it passes.

    In a fresh process, a failure cannot be the fault of a trial's code.
    """
    inputs, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))

    def gradient(on: torch.device) -> torch.Tensor:
        parameter = weight.to(on).requires_grad_()
        loss = (inputs.to(on) @ parameter).square().mean()
        return torch.autograd.grad(loss, parameter)[0].cpu()

    try:
        found = gradient(on)
    except RuntimeError as error:
        text = first_line(error)
        return Fault(text, is_taken=bool(_TAKEN.search(text)))
    expected = gradient(torch.device("cpu"))
    return None if (found - expected).norm() <= 0.01 * expected.norm() else Fault("it multiplies matrices wrongly")


def is_cuda_error(error: BaseException) -> bool:
    """Whether an error comes from CUDA, other than by running out of memory.

    The GPU or the trial may be at fault, and the process may be unable to use CUDA again.
    """
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
    return isinstance(error, RuntimeError) and not is_out_of_memory and bool(_OF_CUDA.search(str(error)))
