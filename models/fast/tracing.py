"""Finds a network's graph by running its own loop on stand-ins for tensors.

The network must be one that `known.py` finds nothing strange in.

So the fast paths hold no second description of the architecture. An option that is made of known operations is fast
at once, and one that is not raises Unsupported, which leaves that model to plain torch.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.carry import Carry
from models.fast import operations
from models.fast.graph import Graph, Node
from models.fast.operations import Operation, Source
from models.initial_state import InitialState
from models.loop import Run
from models.looped import outputs_of

_PLAIN_LOOKUP = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}


class Unsupported(Exception):
    """The network does something that a graph cannot hold."""


class Signature(NamedTuple):
    """All that a graph depends on, besides the network."""

    example_shape: tuple[int, ...]
    own_positions: bool
    answers: int
    run: Run
    carries: bool
    channels: int

    @classmethod
    def of(cls, inputs: Inputs, run: Run, carry: Carry | None = None) -> "Signature":
        channels = 0 if inputs.values is None else inputs.values.shape[2]
        return cls(inputs.tokens.shape[1:], inputs.positions is not None, inputs.answers, run, bool(carry), channels)


class Graphs:
    """A network's graphs, each traced once."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._traced: dict[Signature, Graph | Unsupported] = {}

    def __getitem__(self, signature: Signature) -> Graph:
        """Raises Unsupported."""
        if signature not in self._traced:
            try:
                self._traced[signature] = trace(self._network, signature)
            except Unsupported as error:
                self._traced[signature] = error
        if isinstance(found := self._traced[signature], Unsupported):
            raise found.with_traceback(None)
        return found

    def of(self, signature: Signature) -> Graph | None:
        """A test slice may have none where training has one, as it may bring positions of its own."""
        with suppress(Unsupported):
            return self[signature]
        return None


@torch.enable_grad()  # the network switches it off where an unroll gets no gradient
def trace(network: nn.Module, signature: Signature) -> Graph:
    """Raises Unsupported for whatever goes wrong. If the network itself is at fault, the reference says so."""
    recorder = _Recorder(network)
    length, *fields = signature.example_shape
    tokens = _Indices(recorder, range(length), "tokens", tuple(fields))
    positions = _Indices(recorder, range(length), "positions", ()) if signature.own_positions else None
    values = recorder.record(operations.Values(), [], signature.channels, range(length)) if signature.channels else None
    inputs: Any = _Inputs(tokens, positions, values, signature.answers)
    carry: Any = _Carry() if signature.carries else None
    try:
        readouts: Any = outputs_of(network, inputs, signature.run, carry)
        nodes = [readout.node for readout in readouts]
    except Unsupported:
        raise
    except Exception as error:  # the stand-ins lack most of what a tensor has
        raise Unsupported(f"an expression that gives {type(error).__name__}") from error
    _require(len(readouts[0].positions) == signature.answers, "another number of answers than the batch has")
    return Graph(recorder.nodes, nodes, readouts[0].positions, recorder.hashes).pruned()


def _require(holds: bool, what_it_is_otherwise: str) -> None:
    if not holds:
        raise Unsupported(what_it_is_otherwise)


class _Recorder:
    def __init__(self, network: nn.Module) -> None:
        self.nodes: list[Node] = []
        self.hashes: Callable[[Tensor], Tensor] | None = None
        self._own = {*network.parameters(), *network.buffers()}

    def record(self, operation: Operation, inputs: list["_States"], features: int, positions: range) -> "_States":
        node = Node(operation, tuple(each.node for each in inputs), features, positions, torch.is_grad_enabled())
        self.nodes.append(node)
        return _States(self, positions, node)

    def check(self, weight: Tensor, *shape: int) -> None:
        """A graph keeps the tensor itself, and the kernel reads its memory by these sizes."""
        _require(weight in self._own, "a weight that is computed")
        _require(weight.shape == shape, "a weight whose shape does not fit its input")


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
    source: Source
    fields: tuple[int, ...]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (None, len(self.positions), *self.fields)

    def dim(self) -> int:
        return len(self.shape)


class _Carry:
    """A network that a graph can hold has no memory."""

    def choose(self, if_fresh: "_States", otherwise: "_States") -> "_States":
        return if_fresh.then(operations.Choose(), otherwise)

    def resume(self, begun: Any) -> Any:
        carried = begun.x.recorder.record(operations.Carried(), [], begun.x.node.features, begun.x.positions)
        return begun._replace(x=self.choose(begun.x, carried))

    def keep(self, state: Any) -> None:
        state.x.then(operations.Keep())


class _Inputs(NamedTuple):
    tokens: _Indices
    positions: _Indices | None
    values: "_States | None"
    answers: int


@dataclass(frozen=True)
class _States(_StandIn):
    """[examples, positions, features]."""

    node: Node

    def then(self, operation: Operation, *others: "_States", features: int | None = None) -> "_States":
        if not isinstance(operation, operations.Attend) and any(other.positions != self.positions for other in others):
            raise Unsupported("an operation on different positions")
        return self.recorder.record(operation, [self, *others], features or self.node.features, self.positions)

    def __add__(self, other: Any) -> "_States":
        return self._feature_by_feature(operations.Add(), other)

    def __sub__(self, other: Any) -> "_States":
        return self + other * -1

    def __mul__(self, other: Any) -> "_States":
        if isinstance(other, int | float):
            return self.then(operations.Scale(other))
        return self._feature_by_feature(operations.Multiply(), other)

    def _feature_by_feature(self, operation: Operation, other: Any) -> "_States":
        alike = isinstance(other, _States) and other.node.features == self.node.features
        _require(alike, "a sum or a product of anything but two states of one width")
        return self.then(operation, other)

    def sigmoid(self) -> "_States":
        return self.then(operations.Activate("sigmoid"))

    @property
    def mT(self) -> "_States":
        transpose = operations.Transpose(self.positions)
        return self.recorder.record(transpose, [self], len(self.positions), range(self.node.features))

    def type_as(self, _: Any) -> "_States":
        return self


def _check_lookup(options: Mapping[str, Any]) -> None:
    for name, usual in _PLAIN_LOOKUP.items():
        _require(options.get(name, usual) == usual, f"an embedding with {name}")


def _embedding(indices: _Indices, weight: Tensor, **options: Any) -> _States:
    _check_lookup(options)
    indices.recorder.check(weight, len(weight), weight.shape[1])
    return indices.recorder.record(operations.Embed(weight, indices.source), [], weight.shape[1], indices.positions)


def _embed_fields(indices: _Indices, embedding: nn.Module) -> _States:
    _require(type(embedding) is nn.Embedding, "fields that no plain table embeds")
    return embedding(indices)


def _table_for(x: _States, embedding: nn.Module) -> Tensor:
    _require(type(embedding) is nn.Embedding, "positions or unrolls that no plain table embeds")
    _check_lookup(vars(embedding))
    table = embedding.get_parameter("weight")
    x.recorder.check(table, len(table), x.node.features)
    return table


def _add_rows_at(x: _States, embedding: nn.Module, rows: Tensor) -> _States:
    table = _table_for(x, embedding)
    fits = rows.shape == (len(x.positions),) and rows.is_contiguous() and x.positions.step == 1
    _require(fits and 0 <= int(rows.min()) <= int(rows.max()) < len(table), "coordinates that do not fit its input")
    return x.then(operations.AddRows(table, -x.positions.start, 1, rows))


def _add_rows(x: _States, embedding: nn.Module, first: int, step: int) -> _States:
    table = _table_for(x, embedding)
    _require(x.positions.step == 1 or not step, "positions with gaps")
    _require(first + step * (len(x.positions) - 1) < len(table), "more positions than their table has")
    return x.then(operations.AddRows(table, first - step * x.positions.start, step))


def _linear(x: _States, weight: Tensor, bias: Tensor | None = None) -> _States:
    x.recorder.check(weight, len(weight), x.node.features)
    if bias is not None:
        x.recorder.check(bias, len(weight))
    return x.then(operations.Linear(weight, bias), features=len(weight))


def _layer_norm(x: _States, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> _States:
    if weight is None or bias is None:
        raise Unsupported("a layer norm without a weight or a bias")
    x.recorder.check(weight, x.node.features)
    x.recorder.check(bias, x.node.features)
    return x.then(operations.Norm(weight, bias, eps))


def _rms_norm(x: _States, shape: Any, weight: Tensor | None, eps: float | None) -> _States:
    if weight is None or eps is None:
        raise Unsupported("an RMS norm without a weight or an epsilon")
    x.recorder.check(weight, x.node.features)
    return x.then(operations.Norm(weight, None, eps))


def _silu(x: _States, inplace: bool) -> _States:
    _require(not inplace, "an activation in place")
    return x.then(operations.Activate("silu"))


def _hashed_rows(state: InitialState, tokens: _Indices) -> _Indices:
    tokens.recorder.hashes = state.hashed_rows
    return replace(tokens, source="hashes", fields=())


def _cat(parts: list[_States], dim: int) -> _States:
    if dim != -1 or len(parts) != 2:
        raise Unsupported("joining anything but the features of two states")
    return parts[0].then(operations.Join(), parts[1], features=sum(part.node.features for part in parts))


def _in_order(positions: Any) -> None:
    """A graph knows the distances between positions only where the batch does not bring its own."""
    if isinstance(positions, _StandIn):
        raise Unsupported("rotary positions or ALiBi with a batch's own positions")


def _rotate(x: _States, positions: Any, heads: int) -> _States:
    _in_order(positions)
    _require(x.node.features % (2 * heads) == 0, "heads of uneven width")
    return x.then(operations.Rotate(heads))


def _attend(queries: _States, keys: _States, values: _States, heads: int, causal: bool, apart: Any) -> _States:
    if apart:
        _in_order(apart[0])
    width = queries.node.features
    _require(keys.node.features == values.node.features == width and width % heads == 0, "heads of unlike widths")
    return queries.then(operations.Attend(heads, causal, keys.positions, alibi=bool(apart)), keys, values)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "embed_fields": _embed_fields,
    "add_rows": _add_rows,
    "add_rows_at": _add_rows_at,
    "hashed_rows": _hashed_rows,
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "gelu": lambda x, approximate: x.then(operations.Activate("gelu_tanh" if approximate == "tanh" else "gelu")),
    "silu": _silu,
    "rotate": _rotate,
    "attend": _attend,
    "cat": _cat,
    "stack": list,
}
