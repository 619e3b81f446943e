"""A looped pretrained model as a plain `transformers` model, with its loop written out as layers."""

import copy
from typing import Any

from torch import nn

from models.pretrained.network import PretrainedLoop
from models.pretrained.settings import PretrainedSettings


def why_no_plain_layers(settings: PretrainedSettings) -> str:
    """Why a plain list of the source's layers cannot express this loop, or an empty string if it can."""
    if settings.update == "damped" and settings.step_size != 1:
        return "its update is damped, and plain layers cannot mix their output with the input of an earlier one"
    if settings.input_injection:
        return "its input_injection is a linear map that no layer of the source has"
    return ""


def unrolled(network: PretrainedLoop, unrolls: int) -> Any:
    """A `transformers` model that has a copy of the looped layers for each unroll.

    It can be saved but not run, as its layers still have the indices that they had in the source.
    """
    window = network.window
    numbers = [*window.stem, *[*window.looped] * unrolls, *window.coda]
    looped = [layer for unroll in range(unrolls) for layer in network.layers_of(unroll)]
    ends = copy.deepcopy(network.readout.ends)
    config = ends.model.config.get_text_config(decoder=True)
    # A setting with a value for each layer, such as the kind of attention, must follow the new list of layers.
    for name, value in list(vars(config).items()):
        is_per_layer = isinstance(value, list | tuple) and len(value) == config.num_hidden_layers
        if is_per_layer and name != "architectures" and not name.endswith("token_id"):
            setattr(config, name, [value[number] for number in numbers])
    config.num_hidden_layers = len(numbers)
    layers = nn.ModuleList(map(copy.deepcopy, [*network.stem, *looped, *network.coda]))
    ends.model.set_submodule(ends.layers_path, layers)
    return ends.model
