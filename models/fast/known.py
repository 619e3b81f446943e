"""Whether a network holds only what the fast paths know.

They run a trace in place of the network's modules, and work a batch in pieces. So they would miss a hook, and whatever
a module does by its values, at random or across examples. Plain settings are safe: they act only through the trace.
"""

from collections.abc import Iterator

import torch
from pydantic import BaseModel
from torch import nn
from torch.nn.modules import module as every_module

from models.block import Block
from models.encoder_decoder import EncoderDecoder, LoopedEncoder
from models.initial_state import InitialState
from models.layers import Attention, KeyProjection, PositionMLP
from models.transformer import Transformer

_NETWORKS = (Transformer, EncoderDecoder, LoopedEncoder)
_MODULES = (
    *(*_NETWORKS, Block, Attention, KeyProjection, PositionMLP, InitialState),
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.SiLU, nn.Identity, nn.ModuleList, nn.Sequential),
)
_SETTINGS = (type(None), bool, int, float, str, tuple, BaseModel)
_CONTENTS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def strange_part(network: nn.Module) -> str:
    """The first thing in it that they do not know, in words. It is empty if there is none."""
    if type(network) not in _NETWORKS:
        return f"it is a {type(network).__name__}"
    if any(hooks for name, hooks in vars(every_module).items() if name.startswith("_global_") and "hooks" in name):
        return "a hook is set on all of torch's modules"
    for path, module in network.named_modules():
        for what in _strange_in(module):
            return f"{f'its layer {_without_numbers(path)}' if path else 'it'} {what}"
    return ""


def _without_numbers(path: str) -> str:
    """So that the trials of a study, which differ in depth, all give one reason."""
    return ".".join(name for name in path.split(".") if not name.isdigit())


def _strange_in(module: nn.Module) -> Iterator[str]:
    if type(module) not in _MODULES:
        yield f"is a {type(module).__name__}"
    if hasattr(module, "extra_loss"):
        yield "has an extra_loss"
    if hasattr(module, "metrics"):
        yield "has metrics"
    for name, value in vars(module).items():
        if "hooks" in name and isinstance(value, dict):
            if value:
                yield "has a hook"
        elif name not in _CONTENTS and name not in module._modules and not isinstance(value, _SETTINGS):
            yield f"has its own {name}"
    for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield f"has a hook on its {name}"
        in_plain_memory = weight.layout == torch.strided and weight.is_contiguous()
        is_of_a_plain_type = type(weight) in (nn.Parameter, torch.Tensor) and weight.dtype in (
            torch.float32,
            torch.int64,
        )
        if not in_plain_memory or not is_of_a_plain_type:
            yield f"has a {name} that is no plain tensor"
