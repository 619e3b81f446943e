"""Runs a pruned graph in torch, and works a large batch in pieces that stay in a CPU's cache.

It supports, on every device, the networks that `known.py` finds nothing strange in. One that has no graph gets only
the pieces, and one that halts or has a large vocabulary trains as the reference does.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from models.backend import Backend, Decode, Differentiated, Examples, gradients_of, keep_last_readout, new_positions
from models.base import Inputs
from models.carry import carry_of
from models.fast.graph import Graph, Node, overlap, rows_of
from models.fast.operations import Place, Source
from models.fast.tracing import Graphs, Signature
from models.halting import HaltingLoss
from models.loop import Run
from models.loss import Targets, weighted_loss

_TOKENS_IN_A_PIECE = 6000


class Pruned(Backend):
    name = "torch"

    def __init__(self, network: nn.Module, precision: torch.dtype = torch.float32) -> None:
        super().__init__(network, precision)
        self._graphs = Graphs(network)

    @torch.no_grad()
    def logits(self, inputs: Examples, unrolls: int, every_unroll: bool = False) -> Tensor:
        run = Run.of(unrolls, every_unroll)
        pieces = [self._forward(inputs.rows(piece), run) for piece in self._pieces(inputs)]
        return torch.cat(pieces, dim=1)

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """Each node is computed once at each position, so its earlier values are the usual cache."""
        graph = self._graphs.of(Signature.of(inputs, Run(unrolls)))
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

    def _loss_and_gradients(
        self, parameters: list[Tensor], inputs: Examples, run: Run, aim: Targets | HaltingLoss
    ) -> Differentiated:
        if isinstance(aim, HaltingLoss) or self._has_too_many_logits(inputs, aim):
            return super()._loss_and_gradients(parameters, inputs, run, aim)
        classes, weights = aim.spelled_out()
        losses = []
        total: list[Tensor] = []
        for piece in self._pieces(inputs):
            own = inputs.rows(piece)
            with self._autocast():
                logits = self._forward(own, run)
            keep_last_readout(own, logits)
            loss = weighted_loss(logits, classes[:, piece], weights[:, piece])
            losses.append(loss.detach())
            gradients = gradients_of(loss, parameters)
            if total:
                torch._foreach_add_(total, gradients)
            else:
                total = gradients
        return Differentiated(torch.stack(losses).sum(), total, run)

    def _pieces(self, inputs: Inputs) -> Iterator[slice]:
        examples, length = inputs.tokens.shape[:2]
        count = max(1, round(examples * length / _TOKENS_IN_A_PIECE)) if self.device.type == "cpu" else 1
        size = -(-examples // count)
        return (slice(start, start + size) for start in range(0, examples, size))

    def _forward(self, inputs: Inputs, run: Run) -> Tensor:
        graph = self._graphs.of(Signature.of(inputs, run))
        if graph is None:
            return self.forward(inputs, run)
        readers = Counter([*graph.readouts, *(source for node in graph.nodes for source in node.inputs)])
        values: Values = {}
        for node in graph.nodes:
            with torch.set_grad_enabled(torch.is_grad_enabled() and node.differentiated):
                values[node] = (_compute(graph, node, node.positions, values, inputs), node.positions)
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


def _compute(graph: Graph, node: Node, positions: range, values: Values, inputs: Inputs) -> Tensor:
    def indices(source: Source) -> Tensor:
        return graph.hashes(inputs.tokens) if graph.hashes and source == "hashes" else getattr(inputs, source)

    reads = zip(node.inputs, node.reads(positions), strict=True)
    place = Place(positions, indices, carry_of(inputs))
    return node.operation.in_torch(place, [_read(values, source, read) for source, read in reads])
