"""What goes on inside our networks: their loop, run one unroll at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.encoder_decoder import EncoderDecoder, answer_so_far, question, side_run
from models.loop import Run
from models.transformer import State, Transformer

Patch = Mapping[int, Tensor]
"""What takes the place of the residual stream after so many unrolls."""


def transformers_of(network: nn.Module) -> list[nn.Module]:
    """The two sides of an encoder-decoder that does nothing but join them. Any other network stands for itself."""
    has_hooks = network._forward_hooks or network._forward_pre_hooks
    return [network.encoder, network.decoder] if type(network) is EncoderDecoder and not has_hooks else [network]


def _states(loop: Transformer, state: State, unrolls: int, patch: Patch) -> Iterator[State]:
    for unroll in range(unrolls):
        state = loop.step_of_a_run(state, unroll)
        if unroll + 1 in patch:
            state = state._replace(x=patch[unroll + 1])
        yield state


def open_loop(
    network: Any, inputs: Inputs, unrolls: int, patch: Patch
) -> tuple[Iterator[State], Callable[[State], Tensor]]:
    """The state after each unroll, and what gives a state's logits. Where both sides loop, it is the decoder's."""
    if not isinstance(network, EncoderDecoder):
        return _states(network, network.begin(inputs), unrolls, patch), network.read
    encoder = network.encoder
    decoder = network.decoder
    if network.looped != "encoder":
        start = decoder.begin(answer_so_far(inputs), network.encode(inputs, Run(unrolls)))
        return _states(decoder, start, unrolls, patch), decoder.read

    def read(state: State) -> Tensor:
        return decoder(answer_so_far(inputs), 1, encoder_output=encoder.read(state))[0]

    return _states(encoder, encoder.begin(question(inputs)), unrolls, patch), read


def attention_before(states: Iterable[State]) -> list[Tensor]:
    """[examples, heads, queries, keys] for each block that led to these states, in order."""
    applied = (application for state in states for application in state.applied)
    return [block.attention_weights(x, context, positions) for block, x, context, positions in applied]


def _from_stem_to_coda(network: Transformer, inputs: Inputs, unrolls: int) -> list[State]:
    start = network.begin(inputs)
    states = [start, *_states(network, start, unrolls, {})]
    return [*states, network.through(network.coda, states[-1])]


@torch.no_grad()
def attention_maps(network: Transformer, inputs: Inputs, unrolls: int) -> list[Tensor]:
    """[examples, heads, queries, keys] for each application of a block, in order."""
    return attention_before(_from_stem_to_coda(network, inputs, unrolls))


@torch.no_grad()
def encoder_layers(network: EncoderDecoder, inputs: Inputs, unrolls: int) -> Tensor:
    """[layers, examples, length, width]: the encoder's input to each block that it applies, then its output."""
    own_unrolls = side_run("encoder", network.looped, Run(unrolls)).unrolls
    states = _from_stem_to_coda(network.encoder, question(inputs), own_unrolls)
    block_inputs = [application.x for state in states for application in state.applied]
    return torch.stack([*block_inputs, network.encoder.read(states[-2])])
