"""The back end `torch`, which runs a pruned graph in torch on any device.

On a CPU it splits a large batch into micro-batches that fit the cache. A step falls back to the reference if it has no
graph, a large vocabulary, or an objective that wraps the plain one, such as a halting loss.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from models.backend import Backend, Decode, Examples, new_positions
from models.base import Inputs
from models.carry import Carry
from models.fast.graph import Graph, Node, overlap, rows_of
from models.fast.operations import TorchContext
from models.fast.tracing import Graphs, Signature
from models.loop import Run
from models.looped import outputs_of
from models.loss import Objective, Targets

_TOKENS_PER_MICRO_BATCH = 6000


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
        size = self._examples_fitting_the_cache(inputs)
        micro_batches = (inputs.rows(slice(start, start + size)) for start in range(0, len(inputs.tokens), size))
        return torch.cat([self._forward(micro_batch, run) for micro_batch in micro_batches], dim=1)

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """Decodes with a key-value cache, so that each node is computed only once at each position."""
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
            """The logits [examples, outputs] of the answer token at index `answer`. Adds its positions to the cache."""
            uncached_positions = new_positions(inputs, answer)
            values = {node: (value, node.positions) for node, value in cache.items()}
            for node in graph.nodes:
                positions = overlap(node.positions, uncached_positions)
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
        """Splits a batch only if it runs as a graph, because only a graph proves that examples do not interact."""
        runs_in_the_reference = targets.wrap or self._split_if_too_large(inputs, run.readouts)
        if runs_in_the_reference or self._graphs.of(Signature.of(inputs, run, carry)) is None:
            return len(inputs.tokens)
        return self._examples_fitting_the_cache(inputs)

    def _training_outputs(
        self, inputs: Examples, run: Run, targets: Targets, objective: Objective, carry: Carry | None
    ) -> Tensor:
        if targets.wrap:  # such an objective may end the loop early, which a graph cannot do
            return super()._training_outputs(inputs, run, targets, objective, carry)
        return self._forward(inputs, run, carry)

    def _examples_fitting_the_cache(self, inputs: Inputs) -> int:
        """The size of a micro-batch that fits a CPU's cache. On another device it is the whole batch."""
        examples, length = inputs.tokens.shape[:2]
        count = max(1, round(examples * length / _TOKENS_PER_MICRO_BATCH)) if self.device.type == "cpu" else 1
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
            for source in node.inputs:  # free each value after its last reader, or memory would grow with the unrolls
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
    """A node's value at these positions: [examples, positions, features]."""

    def batch_tensor(source: str) -> Tensor:
        return graph.hashes(inputs.tokens) if graph.hashes and source == "hashes" else getattr(inputs, source)

    reads = zip(node.inputs, node.reads(positions), strict=True)
    context = TorchContext(positions, batch_tensor, carry)
    return node.operation.in_torch(context, [_read(values, source, read) for source, read in reads])
