"""Finds a network's graph by running its own `forward` on stand-ins for tensors.

So the fast paths hold no second description of the architecture. An option that is made of known operations is fast
at once, and one that is not raises Unsupported, which leaves that model to plain torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.encoder_decoder import EncoderDecoder
from models.fast import graph
from models.fast.graph import Graph, Node, Operation
from models.initial_state import InitialState
from models.loop import Run
from models.transformer import Transformer

_KNOWN_PACKAGES = ("models.", "torch.nn.")


class Unsupported(Exception):
    """The network does something that a graph cannot hold."""


class Signature(NamedTuple):
    """All that a graph depends on, besides the network."""

    example_shape: tuple[int, ...]
    own_positions: bool
    answers: int
    run: Run

    @classmethod
    def of(cls, inputs: Inputs, run: Run) -> "Signature":
        return cls(inputs.tokens.shape[1:], inputs.positions is not None, inputs.answers, run)


@torch.enable_grad()  # the network switches it off where an unroll gets no gradient
def trace(network: nn.Module, signature: Signature) -> Graph:
    # A user's network may branch on values or draw random numbers, which a trace would miss.
    changed = any(not type(module).__module__.startswith(_KNOWN_PACKAGES) for module in network.modules())
    if changed or type(network) not in (Transformer, EncoderDecoder):
        raise Unsupported("a user's module")
    recorder = _Recorder(network)
    length, *fields = signature.example_shape
    tokens = _Indices(recorder, range(length), "tokens", tuple(fields))
    positions = _Indices(recorder, range(length), "positions", ()) if signature.own_positions else None
    readouts = network(_Inputs(tokens, positions, signature.answers), signature.run)
    if len(readouts[0].positions) != signature.answers:
        raise ValueError(f"the model gives {len(readouts[0].positions)} answers, and the batch has {signature.answers}")
    nodes = [readout.node for readout in readouts]
    return Graph(recorder.nodes, nodes, readouts[0].positions, recorder.hashes).pruned()


class _Recorder:
    def __init__(self, network: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.hashes: Callable[[Tensor], Tensor] | None = None
        self._parameters = set(network.parameters())

    def record(self, operation: Operation, inputs: list["_States"], features: int, positions: range) -> "_States":
        node = Node(operation, tuple(each.node for each in inputs), features, positions, torch.is_grad_enabled())
        self.nodes.append(node)
        return _States(self, positions, node)

    def table_of(self, rows: Tensor) -> Tensor:
        """The parameter that these rows were cut from."""
        table = rows._base
        if table is None or table not in self._parameters or not rows.is_contiguous():
            raise Unsupported("a tensor that is no part of a parameter")
        return table


@dataclass(frozen=True)
class _StandIn:
    recorder: _Recorder
    positions: range

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (slice() as examples, slice() as positions) if examples == slice(None):
                return replace(self, positions=self.positions[positions])
        raise Unsupported(f"the index {index}")

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Unsupported)(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.__name__ not in _FUNCTIONS:
            raise Unsupported(function.__name__)
        return _FUNCTIONS[function.__name__](*arguments, **(options or {}))


@dataclass(frozen=True)
class _Indices(_StandIn):
    source: Literal["tokens", "positions", "hashes"]
    fields: tuple[int, ...]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (None, len(self.positions), *self.fields)

    def dim(self) -> int:
        return len(self.shape)


class _Inputs(NamedTuple):
    tokens: _Indices
    positions: _Indices | None
    answers: int


@dataclass(frozen=True)
class _States(_StandIn):
    """[examples, positions, features]."""

    node: Node

    def then(self, operation: Operation, *others: "_States", features: int | None = None) -> "_States":
        if not isinstance(operation, graph.Attend) and any(other.positions != self.positions for other in others):
            raise Unsupported("an operation on different positions")
        return self.recorder.record(operation, [self, *others], features or self.node.features, self.positions)

    def __add__(self, other: "_States | Tensor") -> "_States":
        if isinstance(other, _States):
            return self.then(graph.Add(), other)
        table = self.recorder.table_of(other)
        row = (other.storage_offset() - table.storage_offset()) // self.node.features
        if other.dim() == 1:
            return self.then(graph.AddRows(table, row, step=0))
        if len(other) != len(self.positions) or self.positions.step != 1:
            raise ValueError(f"the model has {len(other)} positions, and the input has {len(self.positions)}")
        return self.then(graph.AddRows(table, row - self.positions.start, step=1))

    def __mul__(self, other: Any) -> "_States":
        if not isinstance(other, _States):
            raise Unsupported("a product with anything but states")
        return self.then(graph.Multiply(), other)

    def type_as(self, _: Any) -> "_States":
        return self


def _embedding(indices: _Indices, weight: Tensor, **_: Any) -> _States:
    return indices.recorder.record(graph.Embed(weight, indices.source), [], weight.shape[1], indices.positions)


def _linear(x: _States, weight: Tensor, bias: Tensor | None = None) -> _States:
    return x.then(graph.Linear(weight, bias), features=len(weight))


def _hashed_rows(state: InitialState, tokens: _Indices) -> _Indices:
    tokens.recorder.hashes = state.hashed_rows
    return replace(tokens, source="hashes", fields=())


def _cat(parts: list[_States], dim: int) -> _States:
    if dim != -1 or len(parts) != 2:
        raise Unsupported("joining anything but the features of two states")
    return parts[0].then(graph.Join(), parts[1], features=sum(part.node.features for part in parts))


def _in_order(positions: Any) -> None:
    """A graph knows the distances between positions only where the batch does not bring its own."""
    if isinstance(positions, _StandIn):
        raise Unsupported("rotary positions or ALiBi with a batch's own positions")


def _rotate(x: _States, positions: Any, heads: int) -> _States:
    _in_order(positions)
    return x.then(graph.Rotate(heads))


def _attend(queries: _States, keys: _States, values: _States, heads: int, causal: bool, apart: Any) -> _States:
    if apart:
        _in_order(apart[0])
    return queries.then(graph.Attend(heads, causal, keys.positions, alibi=bool(apart)), keys, values)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "embed_fields": _embedding,
    "hashed_rows": _hashed_rows,
    "linear": _linear,
    "layer_norm": lambda x, _, weight, bias, eps: x.then(graph.Norm(weight, bias, eps)),
    "rms_norm": lambda x, _, weight, eps: x.then(graph.Norm(weight, None, eps)),
    "gelu": lambda x, approximate: x.then(graph.Activate("gelu_tanh" if approximate == "tanh" else "gelu")),
    "silu": lambda x, inplace: x.then(graph.Activate("silu")),
    "rotate": _rotate,
    "attend": _attend,
    "cat": _cat,
    "stack": list,
}
