"""Linear layers through oneDNN, for the back end `torch` and for pretrained models.

Torch multiplies float32 matrices with MKL, which on AMD processors reaches less than half of oneDNN's speed. Only the
library changes, so this path needs no check against the reference. A user's untraced code does not use it, because it
breaks `vmap` and activation checkpointing.
"""

from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from models.backend import Backend

_LEAST_WEIGHTS = 2**16  # for a matrix with fewer elements, the Python overhead of a call outweighs the gain
_LEAST_ROWS = 16


@cache
def is_faster_here() -> bool:
    """Whether oneDNN beats torch's default on this machine, which is so on an AMD processor with MKL."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def suits_onednn(backend: Backend) -> bool:
    """Whether the network runs in float32 on a CPU where oneDNN is faster, and most of its matrices are large."""
    if backend.device.type != "cpu" or backend.precision != torch.float32 or not is_faster_here():
        return False
    layers = (module for module in backend.network.modules() if not isinstance(module, nn.Embedding))
    sizes = [weight.numel() for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() == 2]
    return 2 * sum(size >= _LEAST_WEIGHTS for size in sizes) > len(sizes)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes x @ weight.T + bias."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x_is_live, weight_is_live, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_is_live else None, weight if x_is_live else None)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = output_gradient.reshape(-1, output_gradient.shape[-1])
        return (
            None if weight is None else _product(output_gradient, weight.T),
            None if x is None else _product(rows.T, x.reshape(len(rows), -1).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster."""
    if not input.is_cpu or not is_faster_here():
        return F.linear(input, weight, bias)
    is_large = weight.dim() == 2 and weight.numel() >= _LEAST_WEIGHTS and input.numel() >= _LEAST_ROWS * weight.shape[1]
    is_plain = type(input) is Tensor and type(weight) in (Tensor, nn.Parameter)
    is_float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_large and is_plain and is_float32 and (bias is None or bias.shape == weight.shape[:1]):
        return OneDnnLinear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


class _ThroughOneDnn(TorchFunctionMode):
    """A mode in which every linear layer is computed by `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return linear(*args, **kwargs or {})
        if func is torch.addmm and len(args) == 3 and not kwargs and args[0].shape == args[2].shape[1:]:
            bias, x, transposed_weight = args  # GPT-2's form of a linear layer
            return linear(x, transposed_weight.T, bias)
        return func(*args, **kwargs or {})


class OneDnn(Backend):
    """The reference back end, with its linear layers routed through oneDNN."""

    name = "onednn"

    def products(self) -> AbstractContextManager[Any]:
        return _ThroughOneDnn()
