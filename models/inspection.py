"""What goes on inside our networks, recorded by hooks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.encoder_decoder import EncoderDecoder
from models.loop import Run
from models.transformer import Transformer


@contextmanager
def _watching(modules: Iterable[nn.Module], watch: Callable[[Any, tuple[Any, ...]], None]) -> Iterator[None]:
    """Calls `watch` with each of these modules and its arguments, before it runs."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(watch))
        yield


@torch.no_grad()
def attention_maps(network: Transformer, inputs: Inputs, unrolls: int) -> list[Tensor]:
    """[examples, heads, queries, keys] for each application of a block, in order."""
    maps: list[Tensor] = []
    attentions = [block.attention for block in network.blocks]
    with _watching(attentions, lambda attention, arguments: maps.append(attention.weights(*arguments))):
        network(inputs, unrolls)
    return maps


@torch.no_grad()
def encoder_layers(network: EncoderDecoder, inputs: Inputs, unrolls: int) -> Tensor:
    """[layers, examples, length, width]: the encoder's input to each block that it applies, then its output."""
    block_inputs: list[Tensor] = []
    with _watching(network.encoder.blocks, lambda _, arguments: block_inputs.append(arguments[0])):
        output = network.encode(inputs, Run(unrolls))
    return torch.stack([*block_inputs, output])


@torch.no_grad()
def loop_states(network: Any, inputs: Inputs, unrolls: int) -> Tensor:
    """[unrolls, examples, positions, width]: the state after each unroll, of the decoder if that loops."""
    if isinstance(network, EncoderDecoder):
        looped = network.encoder if network.looped == "encoder" else network.decoder
    else:
        looped = network
    states: list[Tensor] = []
    with looped.unroll_norm.register_forward_hook(lambda _module, _arguments, state: states.append(state)):
        network(inputs, unrolls)
    return torch.stack(states)
