"""Counts the parameters and the FLOPs of a network that does not give its own, by building and running it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.backend import gradients_of


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """Torch's counter does not see inside fused attention and recurrent kernels, so those are switched off."""
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        yield counter


def flops_of(forward: Callable[[], Tensor], trained: Sequence[Tensor]) -> int:
    """Those of a forward pass, and of the backward pass to the parameters that are `trained`."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), counting_flops() as counter:
        logits = forward()
        if trained:
            gradients_of(logits.sum(), list(trained))
    return int(counter.get_total_flops())
