"""Counts the FLOPs of a network that has no formula for them, by running it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.backend import gradients_of


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """Torch's FLOP counter, with fused attention and recurrent kernels off, because it cannot see inside them."""
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        yield counter


def flops_of(forward: Callable[[], Tensor], trained: Sequence[Tensor]) -> int:
    """FLOPs of a forward pass, plus those of the backward pass to the `trained` parameters if there are any."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), counting_flops() as counter:
        logits = forward()
        if trained:
            gradients_of(logits.sum(), list(trained))
    return int(counter.get_total_flops())
