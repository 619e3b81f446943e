"""Runs a pruned graph in torch, and works a large batch in pieces that stay in a CPU's cache.

It supports every network on every device. One that has no graph gets only the pieces.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.backend import Backend, Decode, Examples, gradients_of, new_positions
from models.base import Inputs
from models.fast.graph import Add, AddRows, Attend, Embed, Gelu, Graph, LayerNorm, Linear, Node, overlap, rows_of
from models.fast.tracing import Signature, Unsupported, trace
from models.layers import join_heads, split_heads
from models.loss import Targets, weighted_loss

_TOKENS_IN_A_PIECE = 6000


class Pruned(Backend):
    name = "torch"

    def __init__(self, network: nn.Module, precision: torch.dtype = torch.float32) -> None:
        super().__init__(network, precision)
        self._graphs: dict[Signature, Graph | None] = {}

    @torch.no_grad()
    def logits(self, inputs: Examples, unrolls: int, every_unroll: bool = False) -> Tensor:
        pieces = [self._forward(inputs.rows(piece), unrolls, every_unroll) for piece in self._pieces(inputs)]
        return torch.cat(pieces, dim=1)

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """Each node is computed once at each position, so its earlier values are the usual cache."""
        graph = self._graph(Signature.of(inputs, unrolls))
        if graph is None:
            return super().decoder(inputs, unrolls)
        examples = len(inputs.tokens)
        cached = {source for node in graph.nodes if isinstance(node.operation, Attend) for source in node.inputs[1:]}
        cache = {node: torch.zeros(examples, len(node.positions), node.features, device=self.device) for node in cached}

        @torch.no_grad()
        def decode(answer: int) -> Tensor:
            window = new_positions(inputs, answer)
            values = {node: (value, node.positions) for node, value in cache.items()}
            for node in graph.nodes:
                positions = overlap(node.positions, window)
                if positions and node in cache:
                    cache[node][:, rows_of(positions, node.positions)] = _compute(node, positions, values, inputs)
                elif positions:
                    values[node] = (_compute(node, positions, values, inputs), positions)
            return values[graph.readouts[0]][0][:, -1]

        return decode

    def _loss_and_gradients(
        self, parameters: list[Tensor], inputs: Examples, unrolls: int, targets: Targets
    ) -> tuple[Tensor, list[Tensor]]:
        classes, weights = targets.spelled_out()
        losses = []
        total: list[Tensor] = []
        for piece in self._pieces(inputs):
            with self._autocast():
                logits = self._forward(inputs.rows(piece), unrolls, targets.every_unroll)
            loss = weighted_loss(logits, classes[:, piece], weights[:, piece])
            losses.append(loss.detach())
            gradients = gradients_of(loss, parameters)
            if total:
                torch._foreach_add_(total, gradients)
            else:
                total = gradients
        return torch.stack(losses).sum(), total

    def _pieces(self, inputs: Inputs) -> Iterator[slice]:
        examples, length = inputs.tokens.shape[:2]
        count = max(1, round(examples * length / _TOKENS_IN_A_PIECE)) if self.device.type == "cpu" else 1
        size = -(-examples // count)
        return (slice(start, start + size) for start in range(0, examples, size))

    def _graph(self, signature: Signature) -> Graph | None:
        if signature not in self._graphs:
            try:
                self._graphs[signature] = trace(self.network, signature)
            except Unsupported:
                self._graphs[signature] = None
        return self._graphs[signature]

    def _forward(self, inputs: Inputs, unrolls: int, every_unroll: bool) -> Tensor:
        graph = self._graph(Signature.of(inputs, unrolls, every_unroll))
        if graph is None:
            return self.network(inputs, unrolls, every_unroll)
        readers = Counter([*graph.readouts, *(source for node in graph.nodes for source in node.inputs)])
        values: Values = {}
        for node in graph.nodes:
            values[node] = (_compute(node, node.positions, values, inputs), node.positions)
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


def _compute(node: Node, positions: range, values: Values, inputs: Inputs) -> Tensor:
    reads = zip(node.inputs, node.reads(positions), strict=True)
    arguments = [_read(values, source, read) for source, read in reads]
    match node.operation:
        case Embed(table, source):
            rows = F.embedding(getattr(inputs, source)[:, positions.start : positions.stop : positions.step], table)
            return rows if rows.dim() == 3 else rows.sum(2)
        case AddRows(table, first, step=0):
            return arguments[0] + table[first]
        case AddRows(table, first):
            return arguments[0] + table[first + positions.start : first + positions.stop : positions.step]
        case Add():
            return arguments[0] + arguments[1]
        case Linear(weight, bias):
            return F.linear(arguments[0], weight, bias).float()  # under autocast, only products are in bfloat16
        case LayerNorm(weight, bias, eps):
            return F.layer_norm(arguments[0], weight.shape, weight, bias, eps)
        case Gelu(approximate):
            return F.gelu(arguments[0], approximate=approximate)
        case Attend() as operation:
            return _attend(operation, positions, arguments)


def _attend(operation: Attend, positions: range, arguments: list[Tensor]) -> Tensor:
    queries, keys, values = (split_heads(x, operation.heads) for x in arguments)
    visible = None
    if operation.causal:
        asking, seen = (torch.arange(r.start, r.stop, r.step, device=keys.device) for r in (positions, operation.keys))
        visible = seen <= asking[:, None]
    return join_heads(F.scaled_dot_product_attention(queries, keys, values, visible))
