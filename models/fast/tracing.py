"""Finds a network's graph by running its own code on stand-ins for tensors.

So the fast paths hold no second description of the architecture. An option or a user's subclass that is made of known
operations is fast at once. One that is not raises Unsupported, which leaves that network to the reference.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from models.base import Inputs
from models.carry import Carry
from models.fast import operations
from models.fast.functions import FUNCTIONS
from models.fast.graph import Graph
from models.fast.purity import Purity
from models.fast.stand_ins import Indices, Recorder, States, Unsupported, Weight, require
from models.loop import Run
from models.looped import outputs_of


class Signature(NamedTuple):
    """Everything that a graph depends on, besides the network."""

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
    """A cache of a network's graphs, with one trace for each signature."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self.purity = Purity(network)
        self._traced: dict[tuple[Signature, bool], Graph | Unsupported] = {}

    def __getitem__(self, signature: Signature) -> Graph:
        """The graph for a signature. Raises Unsupported with a clause about the network, such as "it has dropout"."""
        if objection := self.purity.objection():
            raise Unsupported(objection)
        key = (signature, self.purity.depends_on_the_mode and self._network.training)
        if key not in self._traced:
            try:
                self._traced[key] = _trace(self._network, signature)
            except Unsupported as error:
                self._traced[key] = Unsupported(f"it has {error}")
        if isinstance(found := self._traced[key], Unsupported):
            raise found.with_traceback(None)
        return found

    def of(self, signature: Signature) -> Graph | None:
        """The graph for a signature, or None if it cannot be traced.

        That depends on the signature: a test slice with its own position ids may have no graph though training has one.
        """
        with suppress(Unsupported):
            return self[signature]
        return None


@torch.enable_grad()  # the loop turns gradients off in its untrained unrolls
def _trace(network: nn.Module, signature: Signature) -> Graph:
    """Traces a network, and returns its pruned graph.

    Every error becomes Unsupported. If the network itself has a bug, the reference raises the real error later.
    """
    length, *fields = signature.example_shape
    recorder = Recorder(FUNCTIONS, length, next(network.parameters()).device)
    tokens = Indices(recorder, range(length), "tokens", tuple(fields))
    positions = Indices(recorder, range(length), "positions") if signature.own_positions else None
    values = recorder.record(operations.Values(), [], signature.channels, range(length)) if signature.channels else None
    inputs: Any = _Inputs(tokens, positions, values, signature.answers)
    carry: Any = _Carry() if signature.carries else None
    try:
        with _weights_replaced(network, recorder):
            readouts: Any = outputs_of(network, inputs, signature.run, carry)
        _check_readouts(readouts, signature)
    except Unsupported:
        raise
    except Exception as error:  # the stand-ins lack most of what a tensor has
        raise Unsupported(f"an expression that gives {type(error).__name__}") from error
    return Graph(recorder.nodes, [each.node for each in readouts], readouts[0].positions, recorder.hashes).pruned()


def _check_readouts(readouts: list[States], signature: Signature) -> None:
    first = readouts[0]
    require(len({each.node for each in readouts}) == signature.run.readouts, "readouts that repeat each other")
    for each in readouts:
        require(each.shape[1:] == (signature.answers, first.features), "another number of answers than the batch has")
        require(each.positions == first.positions and each.uniform_dimensions is None, "readouts at other positions")


@contextmanager
def _weights_replaced(network: nn.Module, recorder: Recorder) -> Iterator[None]:
    """Temporarily replaces each parameter and buffer of the network with a stand-in."""
    tables: list[dict[str, Any]] = [
        own for module in network.modules() for own in (module._parameters, module._buffers)
    ]
    originals = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    for table, name, tensor in originals:
        table[name] = Weight(recorder, tensor, tensor)
    try:
        yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor


class _Inputs(NamedTuple):
    tokens: Indices
    positions: Indices | None
    values: States | None
    answers: int


class _Carry:
    """Stands in for the `Carry` of training by segments. A graph carries only the state's `x`."""

    def choose(self, if_fresh: States, otherwise: States) -> States:
        require(if_fresh.shape[1:] == otherwise.shape[1:] and if_fresh.ndim == 3, "a choice between unlike states")
        return if_fresh.then(operations.Choose(), otherwise)

    def resume(self, begun: Any) -> Any:
        require(begun.x.uniform_dimensions is None, "a state without examples")
        self._carried = begun.x.recorder.record(operations.Carried(), [], begun.x.features, begun.x.positions)
        self._carried.shares_memory = True
        return begun._replace(x=self.choose(begun.x, self._carried))

    def keep(self, state: Any) -> None:
        require(state.memory is None, "a memory that is carried from one segment to the next")
        require(state.x.shape[1:] == self._carried.shape[1:], "a state that changes its shape")
        state.x.then(operations.Keep())
