"""Trains through compiled blocks, which fuse their small operations. It is for long trials on a GPU.

It is the block that is compiled, and not the model. So the code that it becomes serves every layer, every unroll
count and every later trial of the worker that has the same width, heads and batch. Scoring, whose shapes vary, runs
the pruned graph.
"""

import warnings
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from models.backend import Backend, Differentiated, Examples
from models.block import Block
from models.carry import Carry
from models.fast.pruned import Pruned
from models.loop import Run
from models.loss import Objective, Targets

_MOST_SHAPES = 256  # that one worker may compile


@cache
def _compiled_forward(compiler: Any) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = _MOST_SHAPES
    torch._dynamo.config.accumulated_recompile_limit = _MOST_SHAPES
    # Not with the compiler's own CUDA graphs, which tie the code to one trial. The whole step is captured instead.
    return torch.compile(Block.forward, fullgraph=True, dynamic=False, backend=compiler)


class Compiled(Pruned):
    name = "compiled"

    def __init__(self, network: nn.Module, precision: torch.dtype = torch.float32, compiler: Any = "inductor") -> None:
        super().__init__(network, precision)
        self._compiler = compiler
        self._blocks = [module for module in network.modules() if type(module) is Block]

    def _loss_and_gradients(
        self, parameters: list[Tensor], inputs: Examples, run: Run, targets: Targets, carry: Carry | None = None
    ) -> Differentiated:
        if self.name == Compiled.name:
            try:
                return self._with_compiled_blocks(parameters, inputs, run, targets, carry)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler's errors share no base class
                cause = " ".join(str(error).strip().splitlines()[:2])[:200]
                self.name = Pruned.name
                self.notice = f"Compiling failed, so training is slower. {type(error).__name__}: {cause}"
                warnings.warn(self.notice, stacklevel=2)
        return super()._loss_and_gradients(parameters, inputs, run, targets, carry)

    def _training_outputs(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> Tensor:
        """The pruned graph would pass over the compiled blocks."""
        kind = Backend if self.name == Compiled.name else Pruned
        return kind._training_outputs(self, inputs, run, targets, objective, carry)

    def _with_compiled_blocks(self, *arguments: Any) -> Differentiated:
        for block in self._blocks:
            vars(block)["forward"] = MethodType(_compiled_forward(self._compiler), block)
        try:
            return super()._loss_and_gradients(*arguments)
        finally:
            for block in self._blocks:
                del vars(block)["forward"]
