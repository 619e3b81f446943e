"""Runs a pruned graph in torch, and works a large batch in pieces that stay in a CPU's cache.

It runs on every device. A step without a graph, with a large vocabulary, or with an objective that wraps the plain one
is computed as the reference does it.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from models.backend import Backend, Decode, Examples, new_positions
from models.base import Inputs
from models.carry import Carry
from models.fast.graph import Graph, Node, overlap, rows_of
from models.fast.operations import Place
from models.fast.tracing import Graphs, Signature
from models.loop import Run
from models.looped import outputs_of
from models.loss import Objective, Targets

_TOKENS_IN_A_PIECE = 6000


class Pruned(Backend):
    name = "torch"

    def __init__(
        self, network: nn.Module, precision: torch.dtype = torch.float32, graphs: Graphs | None = None
    ) -> None:
        super().__init__(network, precision)
        self._graphs = graphs or Graphs(network)

    @torch.no_grad()
    def logits(
        self, inputs: Examples, unrolls: int, every_unroll: bool = False, needed_answers: Tensor | None = None
    ) -> Tensor:
        run = self.scoring_run(unrolls, every_unroll)
        if self._graphs.of(Signature.of(inputs, run)) is None:
            return super().logits(inputs, unrolls, every_unroll)
        size = self._fitting_the_cache(inputs)
        pieces = (inputs.rows(slice(start, start + size)) for start in range(0, len(inputs.tokens), size))
        return torch.cat([self._forward(piece, run) for piece in pieces], dim=1)

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """Each node is computed once at each position, so its earlier values are the usual cache."""
        graph = self._graphs.of(Signature.of(inputs, self.scoring_run(unrolls)))
        if graph is None:
            return super().decoder(inputs, unrolls)
        examples = len(inputs.tokens)
        cache = {
            node: torch.zeros(examples, len(node.positions), node.features, device=self.device)
            for node in graph.attended
        }

        @torch.no_grad()
        def decode(answer: int) -> Tensor:
            window = new_positions(inputs, answer)
            values = {node: (value, node.positions) for node, value in cache.items()}
            for node in graph.nodes:
                positions = overlap(node.positions, window)
                if not positions:
                    continue
                value = _compute(graph, node, positions, values, inputs)
                if node in cache:
                    cache[node][:, rows_of(positions, node.positions)] = value
                else:
                    values[node] = (value, positions)
            return values[graph.readouts[0]][0][:, -1]

        return decode

    def _micro_batch_size(self, inputs: Inputs, run: Run, targets: Targets, carry: Carry | None) -> int:
        """Only a graph shows that a network treats each example by itself."""
        is_as_the_reference = targets.wrap or self._split_if_too_large(inputs, run.readouts)
        if is_as_the_reference or self._graphs.of(Signature.of(inputs, run, carry)) is None:
            return len(inputs.tokens)
        return self._fitting_the_cache(inputs)

    def _training_outputs(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> Tensor:
        if targets.wrap:  # it may end the loop early, which a graph cannot
            return super()._training_outputs(inputs, run, targets, objective, carry)
        return self._forward(inputs, run, carry)

    def _fitting_the_cache(self, inputs: Inputs) -> int:
        """How many examples a piece has."""
        examples, length = inputs.tokens.shape[:2]
        count = max(1, round(examples * length / _TOKENS_IN_A_PIECE)) if self.device.type == "cpu" else 1
        return -(-examples // count)

    def _forward(self, inputs: Inputs, run: Run, carry: Carry | None = None) -> Tensor:
        graph = self._graphs.of(Signature.of(inputs, run, carry))
        if graph is None:
            return outputs_of(self.network, inputs, run, carry)
        readers = Counter([*graph.readouts, *(source for node in graph.nodes for source in node.inputs)])
        values: Values = {}
        for node in graph.nodes:
            with torch.set_grad_enabled(torch.is_grad_enabled() and node.differentiated):
                values[node] = (_compute(graph, node, node.positions, values, inputs, carry), node.positions)
            for source in node.inputs:  # a thousand unrolls must not hold a thousand states
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return torch.stack([_read(values, readout, graph.answers) for readout in graph.readouts])


Values = dict[Node, tuple[Tensor, range]]
"""Each node's value, [examples, positions, features], and the positions that it holds."""


def _read(values: Values, node: Node, positions: range) -> Tensor:
    value, held = values[node]
    return value if positions == held else value[:, rows_of(positions, held)]


def _compute(
    graph: Graph, node: Node, positions: range, values: Values, inputs: Inputs, carry: Carry | None = None
) -> Tensor:
    def of_the_batch(source: str) -> Tensor:
        return graph.hashes(inputs.tokens) if graph.hashes and source == "hashes" else getattr(inputs, source)

    reads = zip(node.inputs, node.reads(positions), strict=True)
    place = Place(positions, of_the_batch, carry)
    return node.operation.in_torch(place, [_read(values, source, read) for source, read in reads])
