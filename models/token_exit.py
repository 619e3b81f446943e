"""Per-token early exit for a causal transformer, as in Huginn (arXiv 2502.05171).

A position that has stopped keeps its state, and later positions attend to the keys and values of its last unroll. This
module only simulates the saving: it computes every position, and discards the results of the stopped ones.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.halting import Exit, Stopped, exit_signals
from models.layers import Attention
from models.loop import Run
from models.looped import is_a_loop, run_loop
from models.transformer import Transformer


def can_exit_by_token(network: nn.Module) -> bool:
    """Whether the network is the built-in transformer, and its positions interact only through attention."""
    if not isinstance(network, Transformer) or not is_a_loop(network):
        return False
    transformer: Any = network
    blocks = [*transformer.looped, *transformer.coda]
    return all(isinstance(getattr(block, "attention", None), Attention) for block in blocks)


def _projections(network: Transformer) -> Iterator[tuple[tuple[object, ...], nn.Module]]:
    """Yields the key and value projections, each with a cache slot that names its block in an unroll or the coda.

    The corresponding blocks of untied unrolls share a slot.
    """
    depth = len(network.blocks_of(0))
    slots = [("looped", number % depth) for number in range(len(network.looped))]
    slots += [("coda", number) for number in range(len(network.coda))]
    blocks: list[Any] = [*network.looped, *network.coda]
    for slot, block in zip(slots, blocks, strict=True):
        yield (*slot, "keys"), block.attention.key
        yield (*slot, "values"), block.attention.value


@torch.no_grad()
def exit_by_token(network: Transformer, inputs: Inputs, run: Run, classes: int, by: Exit) -> Stopped:
    """Runs the loop until every position has stopped, or until `run` ends.

    In the result, `unrolls` and `halted` are [examples, positions].
    """
    running = torch.ones(inputs.tokens.shape[:2], dtype=torch.bool, device=inputs.tokens.device)
    unrolls = torch.zeros_like(running, dtype=torch.int64)
    cached: dict[object, Tensor] = {}

    def latest(slot: object, computed: Tensor) -> Tensor:
        """Updates a slot's cache at the running positions, and returns it. Stopped positions keep their values."""
        cached[slot] = computed.where(running[..., None], cached.get(slot, computed))
        return cached[slot]

    def after_a_projection(slot: object, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return latest(slot, output)

    with ExitStack() as hooks:
        for slot, projection in _projections(network):
            hooks.enter_context(projection.register_forward_hook(partial(after_a_projection, slot)))
        last_two: list[Tensor] = []
        for state in run_loop(network, inputs, run):
            at_all_positions = network.read(state._replace(answers=slice(None)))  # [examples, positions, outputs]
            last_two = [*last_two[-1:], latest("logits", at_all_positions)]
            unrolls += running
            running &= ~exit_signals(torch.stack(last_two)[..., :classes], by)[-1]
            if not running.any():
                break
    return Stopped(last_two[-1][:, state.answers], unrolls, ~running)
