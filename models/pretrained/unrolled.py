"""A looped pretrained model as a plain model of the library's, with its loop written out as layers."""

import copy
from typing import Any

from torch import nn

from models.pretrained.network import PretrainedLoop
from models.pretrained.settings import PretrainedSettings


def why_no_plain_layers(settings: PretrainedSettings) -> str:
    """Why a list of the source's layers cannot express this loop. It is empty if one can."""
    if settings.update == "damped" and settings.step_size != 1:
        return "its update is damped, and plain layers cannot mix their output with the input of an earlier one"
    if settings.input_injection:
        return "its input_injection is a linear map that no layer of the source has"
    return ""


def unrolled(network: PretrainedLoop, unrolls: int) -> Any:
    """The model is only fit to be saved, as its layers still have the numbers that they had in the source."""
    window = network.window
    numbers = [*window.stem, *[*window.looped] * unrolls, *window.coda]
    looped = [layer for unroll in range(unrolls) for layer in network.layers_of(unroll)]
    ends = copy.deepcopy(network.readout.ends)
    config = ends.model.config.get_text_config(decoder=True)
    for name, value in list(vars(config).items()):
        is_by_layer = isinstance(value, list | tuple) and len(value) == config.num_hidden_layers
        if is_by_layer and name != "architectures" and not name.endswith("token_id"):  # such as the kinds of attention
            setattr(config, name, [value[number] for number in numbers])
    config.num_hidden_layers = len(numbers)
    layers = nn.ModuleList(map(copy.deepcopy, [*network.stem, *looped, *network.coda]))
    ends.model.set_submodule(ends.path_of_the_layers, layers)
    return ends.model
