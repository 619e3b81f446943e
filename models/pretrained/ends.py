"""The two ends of a pretrained model: all that comes before its first layer, and all that follows its last.

Architectures differ in both: in masks, rotary tables, scaled embeddings and capped logits. So we do not write them out.
The library's own `forward` runs, with a stand-in in the place of each layer.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

_NAMES_OF_THE_CACHE = ("cache", "past_key_values", "cache_params")


class Call(NamedTuple):
    """What the model gives one of its layers beside the hidden states, such as the mask and the positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, layer: nn.Module, x: Tensor) -> Tensor:
        """The layer's output for the hidden states x, [examples, positions, width]."""
        output = layer(x, *self.args, **self.kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def replacing(self, old: Any, new: Any) -> Self:
        """This call with `new` wherever it has the object `old`."""
        args = tuple(new if value is old else value for value in self.args)
        kwargs = {name: new if value is old else value for name, value in self.kwargs.items()}
        return self._replace(args=args, kwargs=kwargs)


class _StandIn(nn.Module):
    """Takes a layer's place. It has the layer's attributes, which some models read, and none of its weights."""

    def __init__(self, layer: nn.Module, further_outputs: int | None) -> None:
        super().__init__()
        self._attribute_of_the_layer = lambda name: getattr(layer, name)  # a function, so that a copy shares the layer
        self._further_outputs = further_outputs
        self.act: Callable[[Tensor, Call], Tensor] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._attribute_of_the_layer(name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self.act
        x = self.act(hidden_states, Call(args, kwargs))
        return x if self._further_outputs is None else (x, *[None] * self._further_outputs)


class _PastTheLayers(Exception):
    """Ends a forward pass before its head."""


class Ends(nn.Module):
    def __init__(self, model: Any, path_of_the_layers: str, further_outputs: int | None) -> None:
        """Takes the layers out of the model.

        `further_outputs` is the number of values that a layer returns after its hidden states, or None if it returns
        a bare tensor.
        """
        super().__init__()
        layers = model.get_submodule(path_of_the_layers)
        model.set_submodule(path_of_the_layers, nn.ModuleList(_StandIn(layer, further_outputs) for layer in layers))
        self.model = model
        self.path_of_the_layers = path_of_the_layers
        arguments = inspect.signature(model.forward).parameters
        self.name_of_the_cache = next((name for name in _NAMES_OF_THE_CACHE if name in arguments), None)

    def embed(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, list[Call]]:
        """The first layer's input, [examples, positions, width], and the further arguments of every layer."""
        inputs: list[Tensor] = []
        calls: list[Call] = []

        def note(x: Tensor, call: Call) -> Tensor:
            inputs.append(x)
            calls.append(call)
            if len(calls) == len(self._stand_ins):
                raise _PastTheLayers
            return x

        caching = {"use_cache": False} if cache is None else {"use_cache": True, str(self.name_of_the_cache): cache}
        with suppress(_PastTheLayers):
            self._run(note, input_ids=tokens, **caching)
        return inputs[0], calls

    def logits(self, x: Tensor) -> Tensor:
        """From the last layer's output, [..., width], to [..., rows of the head]."""
        rows = x.reshape(-1, 1, x.shape[-1])  # each position is an example, as nothing here mixes positions
        tokens = torch.zeros(len(rows), 1, dtype=torch.int64, device=x.device)
        logits: Tensor = self._run(lambda _x, _call: rows, input_ids=tokens, use_cache=False).logits
        return logits.view(*x.shape[:-1], -1)

    @property
    def _stand_ins(self) -> Any:
        return self.model.get_submodule(self.path_of_the_layers)

    def _run(self, act: Callable[[Tensor, Call], Tensor], **arguments: Any) -> Any:
        """The model's forward pass, in which `act` does the work of every layer."""
        for stand_in in self._stand_ins:
            stand_in.act = act
        try:
            return self.model(**arguments)
        finally:
            for stand_in in self._stand_ins:
                stand_in.act = None
