"""The two ends of a pretrained model: all that comes before its first layer, and all that follows its last.

Architectures differ at both ends, in masks, rotary tables, scaled embeddings and capped logits. So we implement
neither end: the model's own `forward` runs, with a stand-in in the place of each layer.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Call(NamedTuple):
    """The arguments that the model passes to a layer beside the hidden states, such as the mask and positions."""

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
    """Replaces a layer, and calls `substitute` for its output.

    Some models read their layers' attributes, so it forwards those. It holds none of the layer's weights.
    """

    def __init__(self, layer: nn.Module, extra_outputs: int | None) -> None:
        super().__init__()
        self._attribute_of_the_layer = lambda name: getattr(layer, name)  # a function, so that a copy shares the layer
        self._extra_outputs = extra_outputs
        self.substitute: Callable[[Tensor, Call], Tensor] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._attribute_of_the_layer(name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self.substitute
        x = self.substitute(hidden_states, Call(args, kwargs))
        return x if self._extra_outputs is None else (x, *[None] * self._extra_outputs)


class _PastTheLayers(Exception):
    """Raised to end a forward pass after the last layer, before the head is computed."""


class Ends(nn.Module):
    """A model without its layers. `embed` computes what comes before them, and `logits` what comes after."""

    def __init__(self, model: Any, layers_path: str, extra_outputs: int | None) -> None:
        """Replaces the layers of `model`, the module list at `layers_path`, with stand-ins.

        `extra_outputs` is the number of values that a layer returns after its hidden states, or None if it returns a
        bare tensor.
        """
        super().__init__()
        layers = model.get_submodule(layers_path)
        model.set_submodule(layers_path, nn.ModuleList(_StandIn(layer, extra_outputs) for layer in layers))
        self.model = model
        self.layers_path = layers_path
        arguments = inspect.signature(model.forward).parameters
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)

    def embed(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, list[Call]]:
        """The first layer's input, [examples, positions, width], and the other arguments of every layer."""
        inputs: list[Tensor] = []
        calls: list[Call] = []

        def record(x: Tensor, call: Call) -> Tensor:
            inputs.append(x)
            calls.append(call)
            if len(calls) == len(self._stand_ins):
                raise _PastTheLayers
            return x

        caching = {"use_cache": False} if cache is None else {"use_cache": True, str(self.cache_argument): cache}
        with suppress(_PastTheLayers):
            self._run(record, input_ids=tokens, **caching)
        return inputs[0], calls

    def logits(self, x: Tensor) -> Tensor:
        """The logits, [..., rows of the head], for the last layer's output x, [..., width]."""
        rows = x.reshape(-1, 1, x.shape[-1])  # each position is an example, as nothing here mixes positions
        tokens = torch.zeros(len(rows), 1, dtype=torch.int64, device=x.device)
        logits: Tensor = self._run(lambda _x, _call: rows, input_ids=tokens, use_cache=False).logits
        return logits.view(*x.shape[:-1], -1)

    @property
    def _stand_ins(self) -> Any:
        return self.model.get_submodule(self.layers_path)

    def _run(self, substitute: Callable[[Tensor, Call], Tensor], **arguments: Any) -> Any:
        """The model's forward pass, in which `substitute` does the work of every layer."""
        for stand_in in self._stand_ins:
            stand_in.substitute = substitute
        try:
            return self.model(**arguments)
        finally:
            for stand_in in self._stand_ins:
                stand_in.substitute = None
