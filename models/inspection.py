"""Attention maps and hidden states of the built-in transformers, block by block."""

import torch
from torch import Tensor

from models.base import Inputs
from models.encoder_decoder import EncoderDecoder, question, side_run
from models.loop import Run
from models.looped import run_loop
from models.transformer import Transformer, TransformerState


def _from_stem_to_coda(network: Transformer, inputs: Inputs, unrolls: int) -> list[TransformerState]:
    """The states after the stem, after each unroll, and after the coda."""
    states = [network.begin(inputs), *run_loop(network, inputs, Run(unrolls))]
    return [*states, network.through(network.coda, states[-1])]


@torch.no_grad()
def attention_maps(network: Transformer, inputs: Inputs, unrolls: int) -> list[Tensor]:
    """The attention weights [examples, heads, queries, keys] of each application of a block, in order."""
    states = _from_stem_to_coda(network, inputs, unrolls)
    return [weights for state in states for weights in network.attention_weights(state)]


@torch.no_grad()
def encoder_layers(network: EncoderDecoder, inputs: Inputs, unrolls: int) -> Tensor:
    """The encoder's input to each block that it applies, and then its output: [layers, examples, length, width]."""
    own_unrolls = side_run("encoder", network.looped, Run(unrolls)).unrolls
    states = _from_stem_to_coda(network.encoder, question(inputs), own_unrolls)
    block_inputs = [application.x for state in states for application in state.applied]
    return torch.stack([*block_inputs, network.encoder.read(states[-2])])
