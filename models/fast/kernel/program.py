"""Turns a graph into the kernel's instructions, and gives each value a place in one group's workspace.

Sizes and offsets count vectors, so a program is the same for every instruction set. Places are reused as soon as
they are free, which keeps a step in the cache.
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
    instructions: Any
    """A ctypes array."""
    workspace: int
    scratch: int
    shortest: int
    hashes: Callable[[Tensor], Tensor] | None


class _Workspace:
    def __init__(self) -> None:
        self.size = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()  # the last one freed is the likeliest to be in the cache
        self.size += size
        return self.size - size

    def give_back(self, offset: int, size: int) -> None:
        self._free[size].append(offset)


def scoring_program(graph: Graph) -> Program:
    workspace = _Workspace()
    places = _place_values(graph, workspace, kept=set())
    return _program(graph, _forward(graph, places, None), workspace)


def decoding_programs(graph: Graph, windows: Sequence[range]) -> list[Program]:
    """One for each window of positions, all in one workspace. The keys and values of earlier windows stay there."""
    workspace = _Workspace()
    places = _place_values(graph, workspace, set(), {node: workspace.take(_size(node)) for node in graph.attended})
    return [_program(graph, _forward(graph, places, window), workspace) for window in windows]


def training_program(graph: Graph, gradient_offsets: Mapping[Tensor, int]) -> Program:
    """`gradient_offsets` says where the gradient of each parameter that trains goes."""
    live = _with_gradients(graph, gradient_offsets)
    read_backwards = [node for node in live if node.operation.reads_inputs_backwards]
    kept = {*graph.readouts, *(source for node in read_backwards for source in node.inputs)}

    workspace = _Workspace()
    places = _place_values(graph, workspace, kept)
    instructions = _forward(graph, places, None)
    gradients = _Gradients(workspace, live)
    for readout, instruction in zip(graph.readouts, instructions[len(graph.nodes) :], strict=True):
        instruction.input_gradients[0] = gradients.sink(readout, graph.answers)
    for node, instruction in reversed(list(zip(graph.nodes, instructions, strict=False))):
        if node in live:
            _add_backward(node, instruction, gradients, gradient_offsets)
    # No value of the forward pass may lie where something is saved, so these places come last and are new.
    for node, instruction in zip(graph.nodes, instructions, strict=False):
        if node in live and (saved := node.operation.saved(node.shape)):
            instruction.saved = workspace.size
            workspace.size += saved
    return _program(graph, instructions, workspace)


def _with_gradients(graph: Graph, trained: Mapping[Tensor, int]) -> set[Node]:
    """The nodes on a way from a parameter that trains to the loss."""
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


def _place_values(
    graph: Graph, workspace: _Workspace, kept: set[Node], reserved: Mapping[Node, int] | None = None
) -> dict[Node, int]:
    """A value's place is reused after its last reader, unless it is `kept`. A `reserved` place is its alone."""
    places = dict(reserved or {})
    kept = {*kept, *places, *graph.readouts}
    readers = Counter(source for node in graph.nodes for source in node.inputs)

    def release_inputs(node: Node) -> None:
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source] and source not in kept:
                workspace.give_back(places[source], _size(source))

    for node in graph.nodes:
        if node.operation.works_in_place:
            release_inputs(node)
        if node not in places:
            places[node] = workspace.take(_size(node))
        if not node.operation.works_in_place:
            release_inputs(node)
    return places


def _view(node: Node, offset: int, positions: range) -> View:
    if positions == node.positions:
        return View(offset, node.features)
    rows = rows_of(positions, node.positions)
    return View(offset + rows.start * node.features, rows.step * node.features)


def _blank(struct: str, positions: range, features: int) -> Instruction:
    instruction = Instruction(CODES[struct], positions.start, positions.step, len(positions), features)
    instruction.saved = ABSENT
    instruction.weight_gradient = ABSENT
    instruction.bias_gradient = ABSENT
    instruction.output_gradient.offset = ABSENT
    return instruction


def _forward(graph: Graph, places: Mapping[Node, int], window: range | None) -> list[Instruction]:
    """The nodes' instructions, and then the readouts'. With a window, only those of its positions."""
    instructions = []
    for node in graph.nodes:
        positions = node.positions if window is None else overlap(node.positions, window)
        if not positions:
            continue
        instruction = _instruction(node, positions)
        instruction.output = _view(node, places[node], positions)
        for index, (source, read) in enumerate(zip(node.inputs, node.reads(positions), strict=True)):
            instruction.inputs[index] = _view(source, places[source], read)
        instructions.append(instruction)

    answers = graph.answers if window is None else overlap(graph.answers, window)
    for index, readout in enumerate(graph.readouts):
        instruction = _blank(READOUT, answers, readout.features)
        instruction.inputs[0] = _view(readout, places[readout], answers)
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
    """The places of the values' gradients, as the backward pass comes to them."""

    def __init__(self, workspace: _Workspace, live: set[Node]) -> None:
        self.workspace = workspace
        self.live = live
        self.places: dict[Node, int] = {}

    def sink(self, node: Node, positions: range, adds_only: bool = False) -> Sink:
        """Where a gradient for these positions of a node goes. With `adds_only`, its sender never overwrites."""
        if node not in self.live:
            return Sink(View(ABSENT, 0))
        first = node not in self.places
        if first:
            self.places[node] = self.workspace.take(_size(node))
        view = _view(node, self.places[node], positions)
        if first and (positions != node.positions or adds_only):
            return Sink(view, True, self.places[node], _size(node))
        return Sink(view, not first)


def _add_backward(
    node: Node, instruction: Instruction, gradients: _Gradients, gradient_offsets: Mapping[Tensor, int]
) -> None:
    weight, bias = node.operation.weight_and_bias()
    instruction.weight_gradient = ABSENT if weight is None else gradient_offsets.get(weight, ABSENT)
    instruction.bias_gradient = ABSENT if bias is None else gradient_offsets.get(bias, ABSENT)
    place = gradients.places[node]
    instruction.output_gradient = View(place, node.features)

    if node.operation.works_in_place:
        gradients.workspace.give_back(place, _size(node))

    # Attention sends its three gradients in turns, so where two go to one input, neither can be the one to overwrite.
    adds_only = len(node.inputs) == 3 and len(set(node.inputs)) < 3
    for index, (source, read) in enumerate(zip(node.inputs, node.reads(node.positions), strict=True)):
        instruction.input_gradients[index] = gradients.sink(source, read, adds_only)
    if not node.operation.works_in_place:
        gradients.workspace.give_back(place, _size(node))


def _program(graph: Graph, instructions: list[Instruction], workspace: _Workspace) -> Program:
    array = (Instruction * len(instructions))(*instructions)
    scratch = max(node.operation.scratch(node.shape) for node in graph.nodes)
    return Program(array, workspace.size, scratch, graph.shortest, graph.hashes)
