"""On a GPU, training runs through compiled blocks and CUDA graphs.

It is the block that is compiled, and not the model. So the code that it becomes serves every layer, every unroll
count and every later trial of the worker that has the same width, heads and batch.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from models.block import Block
from study.training.loss import loss_and_gradients

Gradients = Callable[..., tuple[Tensor, list[Tensor]]]
"""`loss_and_gradients` with its model given."""

_METHODS = ("forward", "consult")
_SHAPES = 256  # that one worker may compile


@cache
def _compiled(name: str, backend: Any) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _SHAPES
    mode = "reduce-overhead" if backend == "inductor" else None  # which records CUDA graphs
    return torch.compile(getattr(Block, name), fullgraph=True, dynamic=False, backend=backend, mode=mode)


class Compiled:
    """If compiling fails, this warns and goes on eagerly. Evaluation, whose shapes vary, is always eager."""

    def __init__(self, model: nn.Module, backend: Any = "inductor") -> None:
        self.model, self.backend, self.problem = model, backend, ""
        self._blocks = [module for module in model.modules() if type(module) is Block]

    def __call__(self, parameters: Any, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        if not self.problem:
            try:
                return self._step(parameters, *arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler's errors share no base class
                cause = str(error).strip().partition("\n")[0][:200]
                self.problem = f"Compiling failed, so training is eager and slower. {type(error).__name__}: {cause}"
                warnings.warn(self.problem, stacklevel=2)
        return loss_and_gradients(self.model, parameters, *arguments)

    def _step(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        torch.compiler.cudagraph_mark_step_begin()
        methods = {name: _compiled(name, self.backend) for name in _METHODS}
        for block in self._blocks:
            vars(block).update({name: MethodType(method, block) for name, method in methods.items()})
        try:
            return loss_and_gradients(self.model, *arguments)
        finally:
            for block in self._blocks:
                for name in _METHODS:
                    del vars(block)[name]


def accelerated(model: nn.Module, device: torch.device) -> Gradients:
    """On a CPU, compiling takes longer than it saves. TORCH_COMPILE_DISABLE=1 is torch's own switch."""
    compiling = device.type == "cuda" and os.environ.get("TORCH_COMPILE_DISABLE") != "1"
    return Compiled(model) if compiling else partial(loss_and_gradients, model)
