"""The optimizer step in the kernel. It holds raw pointers, so the tensors must never be reallocated."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.fast.kernel.build import Library
from models.fast.kernel.instruction import OUT_OF_RANGE, RULES, STEP, Slot, Update

QueuedStep = tuple[int, int, int, float]
"""The fields of a STEP: the address of a prepared call, the batch's first row, its size, and the learning rate."""


class Parameter(NamedTuple):
    """A weight with its gradient, its moving average and its optimizer state."""

    rule: str
    decay: float
    weight: Tensor
    gradient: Tensor
    average: Tensor | None
    mean: Tensor
    square: Tensor | None = None
    steps: Tensor | None = None


class KernelUpdate:
    """Updates parameters in the kernel. A call takes one optimizer step with the current gradients."""

    def __init__(self, library: Library, parameters: Sequence[Parameter], **constants: Any) -> None:
        """`constants` are the fields of `Update` that are the same at every step."""
        self._library = library
        self._parameters = parameters  # keeps alive the memory that the slots point to
        self._slots = (Slot * len(parameters))(*map(_slot, parameters))
        scratch_floats = [_muon_floats(each.weight, library.lanes) for each in parameters if each.rule == "muon"]
        self._scratch = torch.empty(max(scratch_floats, default=0), dtype=torch.float32)
        self._update = Update(ctypes.addressof(self._slots), len(parameters), self._scratch.data_ptr(), **constants)

    def __call__(self, lr: float) -> None:
        self._update.lr = lr
        self._library.optimize(self._update)

    def take_steps(self, steps: list[QueuedStep], memory: tuple[int, int], loss_sum: Tensor) -> None:
        """Runs the forward pass, the backward pass and the update of each step, and adds the losses to `loss_sum`.

        `memory` holds the addresses of the workspace and of the scratch.
        """
        array = np.array(steps, dtype=STEP)
        if not self._library.train(array.ctypes.data, len(array), *memory, self._update, loss_sum.data_ptr()):
            raise IndexError(OUT_OF_RANGE)


def _slot(parameter: Parameter) -> Slot:
    rule, decay, *tensors = parameter
    addresses = [tensor.data_ptr() if isinstance(tensor, Tensor) else None for tensor in tensors]
    rows = len(parameter.weight) if parameter.weight.dim() else 1
    return Slot(*addresses, RULES.index(rule), rows, parameter.weight.numel() // rows, decay)


def _muon_floats(weight: Tensor, lanes: int) -> int:
    """Muon's scratch size in floats: two copies each of the matrix and its Gram matrix, with padded rows."""
    return 2 * sum(weight.shape) * (min(weight.shape) + 2 * lanes)
