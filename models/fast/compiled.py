"""A back end that trains with `torch.compile`, which fuses a block's small operations. It suits long GPU trials.

Only the block is compiled, not the whole model. So the compiled code is reused by every layer, every unroll count, and
every later trial on the worker with the same width, heads and batch size. Scoring has varying shapes, so it runs the
pruned graph instead.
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

_RECOMPILE_LIMIT = 256  # the most input shapes that one worker compiles for


@cache
def _compiled_forward(compiler: Any) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    # The compiler's own CUDA graphs stay off, because they tie the code to one trial. The whole step is captured
    # instead.
    return torch.compile(Block.forward, fullgraph=True, dynamic=False, backend=compiler)


class Compiled(Pruned):
    """Trains with compiled blocks. If compiling fails, it takes the name of `Pruned` and behaves as that does."""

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
        """Calls the network itself while compiling works, because the pruned graph would bypass the compiled blocks."""
        backend_class = Backend if self.name == Compiled.name else Pruned
        return backend_class._training_outputs(self, inputs, run, targets, objective, carry)

    def _with_compiled_blocks(self, *arguments: Any) -> Differentiated:
        """Computes the loss and the gradients with each block's `forward` temporarily replaced by the compiled one."""
        for block in self._blocks:
            vars(block)["forward"] = MethodType(_compiled_forward(self._compiler), block)
        try:
            return super()._loss_and_gradients(*arguments)
        finally:
            for block in self._blocks:
                del vars(block)["forward"]
