"""A network's forward pass as a list of a few kinds of operation, each on only the positions that are read later.

Positions are numbered as the batch's tokens are, also in the two sides of an encoder-decoder.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from models.fast.operations import Attend, Operation, Shape


@dataclass(eq=False)
class Node:
    operation: Operation
    inputs: tuple["Node", ...]
    features: int
    positions: range
    differentiated: bool
    """False in an unroll that gets no gradient."""

    def reads(self, own: range) -> list[range]:
        """The positions of each input that go into these positions of its own."""
        return self.operation.reads(own, len(self.inputs))

    @property
    def shape(self) -> Shape:
        return Shape(self.positions, self.features, self.inputs[0].features if self.inputs else 0)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    """The nodes in the order of computing."""
    readouts: list[Node]
    answers: range
    """The positions at which each readout is read."""
    hashes: Callable[[Tensor], Tensor] | None
    """Computes the indices of the source `hashes` from the tokens, if a node embeds them."""

    @property
    def attended(self) -> list[Node]:
        """The keys and the values, which decoding keeps from one token to the next."""
        return [source for node in self.nodes if isinstance(node.operation, Attend) for source in node.inputs[1:]]

    @property
    def shortest(self) -> int:
        """The least length to which an input can be cut, if nothing is read after it, with no change to the rest."""
        return max(node.operation.looks_ahead_to() for node in self.nodes)

    def pruned(self) -> "Graph":
        """Narrows each node, in place, to the positions that are read. That spares most of a last block."""
        needed = dict.fromkeys(self.readouts, self.answers)
        needed |= {node: node.positions for node in self.nodes if node.operation.has_an_effect}
        for node in reversed(self.nodes):
            if node not in needed:
                continue
            node.positions = needed[node]
            for source, read in zip(node.inputs, node.reads(node.positions), strict=True):
                needed[source] = _covering(needed.get(source, read), read, source.positions)
        return replace(self, nodes=[node for node in self.nodes if node in needed])


def contains(outer: range, inner: range) -> bool:
    return all(position in outer for position in (*inner[:2], inner[-1]))


def _covering(first: range, second: range, everything: range) -> range:
    if contains(first, second):
        return first
    return second if contains(second, first) else everything


def overlap(positions: range, window: range) -> range:
    """The positions that lie in a window. The window has no gaps."""
    before = len(range(positions.start, window.start, positions.step))
    through = len(range(positions.start, window.stop, positions.step))
    return positions[before:through]


def rows_of(positions: range, among: range) -> slice:
    """Where some positions lie in a tensor that holds these."""
    step = positions.step // among.step if len(positions) > 1 else 1
    return slice(among.index(positions[0]), among.index(positions[-1]) + 1, step)
