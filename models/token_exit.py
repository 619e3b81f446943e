"""An exit for each token of a causal transformer, as in Huginn (arXiv 2502.05171).

A position that has stopped keeps its state, and offers the keys and values of its last unroll to later positions. Here
all positions go on being computed, and what a stopped one would not have computed is thrown away.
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
    """Whether it is our transformer, and its positions meet only in attention."""
    if not isinstance(network, Transformer) or not is_a_loop(network):
        return False
    transformer: Any = network
    blocks = [*transformer.looped, *transformer.coda]
    return all(isinstance(getattr(block, "attention", None), Attention) for block in blocks)


def _projections(network: Transformer) -> Iterator[tuple[tuple[object, ...], nn.Module]]:
    """Those of keys and values, each with its place in an unroll or a readout. Untied unrolls share the places."""
    depth = len(network.blocks_of(0))
    places = [("looped", number % depth) for number in range(len(network.looped))]
    places += [("coda", number) for number in range(len(network.coda))]
    blocks: list[Any] = [*network.looped, *network.coda]
    for place, block in zip(places, blocks, strict=True):
        yield (*place, "keys"), block.attention.key
        yield (*place, "values"), block.attention.value


@torch.no_grad()
def exit_by_token(network: Transformer, inputs: Inputs, run: Run, classes: int, by: Exit) -> Stopped:
    """`run` is the longest that a position can have. The unrolls of the result are [examples, positions]."""
    running = torch.ones(inputs.tokens.shape[:2], dtype=torch.bool, device=inputs.tokens.device)
    unrolls = torch.zeros_like(running, dtype=torch.int64)
    offered: dict[object, Tensor] = {}

    def latest(place: object, computed: Tensor) -> Tensor:
        """What each position computed at this place in the last unroll that it ran."""
        offered[place] = computed.where(running[..., None], offered.get(place, computed))
        return offered[place]

    def after_a_projection(place: object, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return latest(place, output)

    with ExitStack() as hooks:
        for place, projection in _projections(network):
            hooks.enter_context(projection.register_forward_hook(partial(after_a_projection, place)))
        last_two: list[Tensor] = []
        for state in run_loop(network, inputs, run):
            last_two = [*last_two[-1:], latest("logits", network.read(state._replace(answers=slice(None))))]
            unrolls += running
            running &= ~exit_signals(torch.stack(last_two)[..., :classes], by)[-1]
            if not running.any():
                break
    return Stopped(last_two[-1][:, state.answers], unrolls, ~running)
