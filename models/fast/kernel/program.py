"""Compiles a graph to the kernel's instructions, and gives each value an offset in one group's workspace.

Sizes and offsets are counted in SIMD vectors, so a program is the same for every instruction set. Memory is reused as
soon as it is free, which keeps a step in the CPU cache.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from models.fast.graph import Graph, Node, overlap, rows_of
from models.fast.kernel.instruction import ABSENT, CODES, READOUT, Instruction, Sink, View


@dataclass(frozen=True)
class Program:
    """The kernel's instructions for a graph, with the vectors of workspace and of scratch that they need."""

    instructions: Any
    """A ctypes array of `Instruction`."""
    workspace: int
    scratch: int
    shortest: int
    hashes: Callable[[Tensor], Tensor] | None


class _Workspace:
    """An allocator of workspace offsets. A freed block is reused only for a value of the same size."""

    def __init__(self) -> None:
        self.size = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()  # the last one freed is the likeliest to be in the cache
        self.size += size
        return self.size - size

    def free(self, offset: int, size: int) -> None:
        self._free[size].append(offset)


def scoring_program(graph: Graph) -> Program:
    """A program for the forward pass alone."""
    workspace = _Workspace()
    offsets = _allocate_values(graph, workspace, pinned=set())
    return _program(graph, _forward(graph, offsets, None), workspace)


def decoding_programs(graph: Graph, windows: Sequence[range]) -> list[Program]:
    """A program for each window of positions. They share a workspace, which caches the keys and the values."""
    workspace = _Workspace()
    key_value_cache = {node: workspace.allocate(_size(node)) for node in graph.attended}
    offsets = _allocate_values(graph, workspace, pinned=set(), reserved=key_value_cache)
    return [_program(graph, _forward(graph, offsets, window), workspace) for window in windows]


def training_program(graph: Graph, gradient_offsets: Mapping[Tensor, int]) -> Program:
    """A program for both passes. `gradient_offsets` locates each trainable parameter in the flat gradient buffer."""
    live = _live_nodes(graph, gradient_offsets)
    needing_inputs = [node for node in live if node.operation.backward_needs_inputs]
    pinned = {*graph.readouts, *(source for node in needing_inputs for source in node.inputs)}

    workspace = _Workspace()
    offsets = _allocate_values(graph, workspace, pinned)
    instructions = _forward(graph, offsets, None)
    gradients = _Gradients(workspace, live)
    for readout, instruction in zip(graph.readouts, instructions[len(graph.nodes) :], strict=True):
        instruction.input_gradients[0] = gradients.sink(readout, graph.answers)
    for node, instruction in reversed(list(zip(graph.nodes, instructions, strict=False))):
        if node in live:
            _add_backward(node, instruction, gradients, gradient_offsets)
    # What the forward pass saves must not share memory with any value, so it is allocated last, past all reused memory.
    for node, instruction in zip(graph.nodes, instructions, strict=False):
        if node in live and (saved := node.operation.saved(node.shape)):
            instruction.saved = workspace.size
            workspace.size += saved
    return _program(graph, instructions, workspace)


def _live_nodes(graph: Graph, trained: Mapping[Tensor, int]) -> set[Node]:
    """The nodes that need a gradient: those on a path from a trainable parameter to the loss."""
    after_a_parameter: set[Node] = set()
    for node in graph.nodes:
        trains = any(weight in trained for weight in node.operation.weight_and_bias())
        if node.differentiated and (trains or after_a_parameter.intersection(node.inputs)):
            after_a_parameter.add(node)
    live = after_a_parameter.intersection(graph.readouts)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(after_a_parameter.intersection(node.inputs))
    return live


def _size(node: Node) -> int:
    return len(node.positions) * node.features


def _allocate_values(
    graph: Graph, workspace: _Workspace, pinned: set[Node], reserved: Mapping[Node, int] | None = None
) -> dict[Node, int]:
    """Gives each node's value an offset in the workspace.

    A value's memory is reused after its last reader, unless the node is `pinned`. A `reserved` offset is never shared.
    """
    offsets = dict(reserved or {})
    pinned = {*pinned, *offsets, *graph.readouts}
    readers = Counter(source for node in graph.nodes for source in node.inputs)

    def release_inputs(node: Node) -> None:
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source] and source not in pinned:
                workspace.free(offsets[source], _size(source))

    for node in graph.nodes:
        if node.operation.works_in_place:
            release_inputs(node)
        if node not in offsets:
            offsets[node] = workspace.allocate(_size(node))
        if not node.operation.works_in_place:
            release_inputs(node)
    return offsets


def _view(node: Node, offset: int, positions: range) -> View:
    """The view of some positions of a node's value, which starts at `offset`."""
    if positions == node.positions:
        return View(offset, node.features)
    rows = rows_of(positions, node.positions)
    return View(offset + rows.start * node.features, rows.step * node.features)


def _blank(struct: str, positions: range, features: int) -> Instruction:
    """An instruction for the kernel's struct of this name, with nothing saved and no gradients."""
    instruction = Instruction(CODES[struct], positions.start, positions.step, len(positions), features)
    instruction.saved = ABSENT
    instruction.weight_gradient = ABSENT
    instruction.bias_gradient = ABSENT
    instruction.output_gradient.offset = ABSENT
    return instruction


def _forward(graph: Graph, offsets: Mapping[Node, int], window: range | None) -> list[Instruction]:
    """The instructions of the nodes, followed by those of the readouts. A `window` limits them to its positions."""
    instructions = []
    for node in graph.nodes:
        positions = node.positions if window is None else overlap(node.positions, window)
        if not positions:
            continue
        instruction = _instruction(node, positions)
        instruction.output = _view(node, offsets[node], positions)
        for index, (source, read) in enumerate(zip(node.inputs, node.reads(positions), strict=True)):
            instruction.inputs[index] = _view(source, offsets[source], read)
        instructions.append(instruction)

    answers = graph.answers if window is None else overlap(graph.answers, window)
    for index, readout in enumerate(graph.readouts):
        instruction = _blank(READOUT, answers, readout.features)
        instruction.inputs[0] = _view(readout, offsets[readout], answers)
        instruction.readout = index
        instruction.first_answer = graph.answers.index(answers[0])
        instructions.append(instruction)
    return instructions


def _instruction(node: Node, positions: range) -> Instruction:
    operation = node.operation
    shape = node.shape._replace(positions=positions)
    instruction = _blank(type(operation).__name__, positions, node.features)
    weight, bias = operation.weight_and_bias()
    instruction.weight = None if weight is None else weight.data_ptr()
    instruction.bias = None if bias is None else bias.data_ptr()
    instruction.input_features = shape.input_features
    for field, value in operation.fields(shape).items():
        setattr(instruction, field, value)
    return instruction


class _Gradients:
    """Allocates the gradient of each value when the backward pass first reaches it."""

    def __init__(self, workspace: _Workspace, live: set[Node]) -> None:
        self.workspace = workspace
        self.live = live
        self.offsets: dict[Node, int] = {}

    def sink(self, node: Node, positions: range, adds_only: bool = False) -> Sink:
        """Where the gradient for these positions of a node is written.

        The first gradient to arrive overwrites the memory, and later ones add to it. If the first covers only some
        positions, or `adds_only` is set, the memory is cleared and the first adds too.
        """
        if node not in self.live:
            return Sink(View(ABSENT, 0))
        first = node not in self.offsets
        if first:
            self.offsets[node] = self.workspace.allocate(_size(node))
        view = _view(node, self.offsets[node], positions)
        if first and (positions != node.positions or adds_only):
            return Sink(view, accumulate=True, clear_offset=self.offsets[node], clear_size=_size(node))
        return Sink(view, accumulate=not first)


def _add_backward(
    node: Node, instruction: Instruction, gradients: _Gradients, gradient_offsets: Mapping[Tensor, int]
) -> None:
    """Fills in the fields that an instruction needs for the backward pass."""
    weight, bias = node.operation.weight_and_bias()
    instruction.weight_gradient = ABSENT if weight is None else gradient_offsets.get(weight, ABSENT)
    instruction.bias_gradient = ABSENT if bias is None else gradient_offsets.get(bias, ABSENT)
    offset = gradients.offsets[node]
    instruction.output_gradient = View(offset, node.features)

    if node.operation.works_in_place:
        gradients.workspace.free(offset, _size(node))

    # Attention interleaves the writes of its three gradients, so if two go to the same input, neither may overwrite.
    adds_only = len(node.inputs) == 3 and len(set(node.inputs)) < 3
    for index, (source, read) in enumerate(zip(node.inputs, node.reads(node.positions), strict=True)):
        instruction.input_gradients[index] = gradients.sink(source, read, adds_only)
    if not node.operation.works_in_place:
        gradients.workspace.free(offset, _size(node))


def _program(graph: Graph, instructions: list[Instruction], workspace: _Workspace) -> Program:
    array = (Instruction * len(instructions))(*instructions)
    scratch = max(node.operation.scratch(node.shape) for node in graph.nodes)
    return Program(array, workspace.size, scratch, graph.shortest, graph.hashes)
