"""Whether a card can train, and whether an error is CUDA's."""

import re
from typing import NamedTuple

import torch

from study.training import device
from tasks.errors import first_line

_OF_CUDA = re.compile(r"CUDA|cuDNN|CUBLAS|outside graph capture")
_TAKEN = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED")


class GpuSupport(NamedTuple):
    """What a machine's cards can do, as far as torch knows without starting on one."""

    problem: str = ""
    """Why torch cannot use them."""
    bfloat16: bool = False
    """Whether all have it in hardware."""


class Fault(NamedTuple):
    text: str
    is_taken: bool = False
    """Whether the card may be sound, and only has no room for one more process."""


def gpu_support() -> GpuSupport:
    if problem := device.why_no_gpu():
        return GpuSupport(problem)
    return GpuSupport(
        bfloat16=all(torch.cuda.get_device_capability(card)[0] >= 8 for card in range(torch.cuda.device_count()))
    )


def known_good_step(on: torch.device) -> Fault | None:
    """A forward and a backward pass in plain torch. In a fresh process, no trial's code can be why it fails."""
    inputs, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))

    def gradient(on: torch.device) -> torch.Tensor:
        own = weight.to(on).requires_grad_()
        return torch.autograd.grad((inputs.to(on) @ own).square().mean(), own)[0].cpu()

    try:
        found = gradient(on)
    except RuntimeError as error:
        text = first_line(error)
        return Fault(text, is_taken=bool(_TAKEN.search(text)))
    expected = gradient(torch.device("cpu"))
    return None if (found - expected).norm() <= 0.01 * expected.norm() else Fault("it multiplies matrices wrongly")


def is_cuda_error(error: BaseException) -> bool:
    """Such an error may be the card's or the trial's, and can spoil the process for good."""
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
    return isinstance(error, RuntimeError) and not is_out_of_memory and bool(_OF_CUDA.search(str(error)))
