"""A network's forward pass as a list of operations, each computed only at the positions that are read later.

A position's number is its index in the batch's tokens. That holds in both sides of an encoder-decoder too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from models.fast.operations import Attend, Operation, Shape


@dataclass(eq=False)
class Node:
    """One operation with its inputs. Its value is [examples, positions, features]."""

    operation: Operation
    inputs: tuple["Node", ...]
    features: int
    positions: range
    differentiated: bool
    """Whether gradients flow through the node. It is false in an untrained unroll."""

    def reads(self, own: range) -> list[range]:
        """For each input, the positions that are needed to compute the node at the positions `own`."""
        return self.operation.reads(own, len(self.inputs))

    @property
    def shape(self) -> Shape:
        return Shape(self.positions, self.features, self.inputs[0].features if self.inputs else 0)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    """The nodes, in the order in which they are computed."""
    readouts: list[Node]
    answers: range
    """The positions at which each readout is read."""
    hashes: Callable[[Tensor], Tensor] | None
    """Maps the tokens to the indices of the source `hashes`. It is None unless the network has an `InitialState`."""

    @property
    def attended(self) -> list[Node]:
        """The nodes that are attention's keys and values, which decoding caches from one token to the next."""
        return [source for node in self.nodes if isinstance(node.operation, Attend) for source in node.inputs[1:]]

    @property
    def shortest(self) -> int:
        """The shortest length to which an input can be truncated without changing the remaining outputs."""
        return max(node.operation.looks_ahead_to() for node in self.nodes)

    def pruned(self) -> "Graph":
        """The graph without the nodes that nothing reads.

        Each remaining node is narrowed, in place, to the positions that are read. That saves most of the last block.
        """
        needed = dict.fromkeys(self.readouts, self.answers)
        needed |= {node: node.positions for node in self.nodes if node.operation.has_side_effect}
        for node in reversed(self.nodes):
            if node not in needed:
                continue
            node.positions = needed[node]
            for source, read in zip(node.inputs, node.reads(node.positions), strict=True):
                needed[source] = _covering(needed.get(source, read), read, source.positions)
        return replace(self, nodes=[node for node in self.nodes if node in needed])


def contains(outer: range, inner: range) -> bool:
    """Whether every position of `inner` is in `outer`. For ranges, the first two and the last decide that."""
    return all(position in outer for position in (*inner[:2], inner[-1]))


def _covering(first: range, second: range, everything: range) -> range:
    """Whichever of two ranges contains the other, or `everything` if neither does."""
    if contains(first, second):
        return first
    return second if contains(second, first) else everything


def overlap(positions: range, window: range) -> range:
    """The positions that lie in `window`, whose step must be 1."""
    before = len(range(positions.start, window.start, positions.step))
    through = len(range(positions.start, window.stop, positions.step))
    return positions[before:through]


def rows_of(positions: range, among: range) -> slice:
    """The slice that selects `positions` from a tensor whose rows are the positions `among`."""
    step = positions.step // among.step if len(positions) > 1 else 1
    return slice(among.index(positions[0]), among.index(positions[-1]) + 1, step)
