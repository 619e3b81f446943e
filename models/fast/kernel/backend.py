"""The kernel as a back end. It supports, in float32 on a CPU, every network that has a graph."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.backend import Backend, Decode, Differentiate, Differentiated, Examples, new_positions
from models.base import Inputs
from models.carry import Carry
from models.fast.graph import Graph
from models.fast.kernel.build import Library
from models.fast.kernel.instruction import OUT_OF_RANGE, Call
from models.fast.kernel.program import Program, decoding_programs, scoring_program, training_program
from models.fast.tracing import Graphs, Signature
from models.loop import Run
from models.loss import Targets

# A group keeps every attention weight of a vector's worth of examples, however small the batch is.
_MOST_WORKSPACE_VECTORS = 2**24  # 1 GB, with AVX-512
# From here on torch's own products are as fast, and its threads share a small batch better.
_MOST_WIDTH = 512
_ALIGNMENT = 16  # floats


def suits_the_kernel(network: nn.Module, graph: Graph) -> bool:
    """`graph` is that of the largest training step."""
    width = graph.readouts[0].inputs[0].features
    workspace = training_program(graph, dict.fromkeys(network.parameters(), 0)).workspace
    return width <= _MOST_WIDTH and workspace <= _MOST_WORKSPACE_VECTORS


class _Memory:
    """Vectors that grow as needed, and keep nothing from one call to the next."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._floats = torch.empty(0)

    def address(self, vectors: int) -> int:
        if self._floats.shape[0] < vectors * self._lanes:
            self._floats = torch.empty(0)  # frees the old before taking the new
            self._floats = torch.empty(vectors * self._lanes, dtype=torch.float32)
        return self._floats.data_ptr()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _dense(tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """The kernel reads raw memory, so it gets exactly this type and shape."""
    if tensor is None or (tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        return tensor
    return tensor.to(dtype).expand(shape).contiguous()


class _Read(NamedTuple):
    """A program's inputs as the kernel reads them. It must outlive the calls that it makes."""

    program: Program
    inputs: Inputs
    tokens: Tensor
    positions: Tensor | None
    hashes: Tensor | None
    values: Tensor | None

    @classmethod
    def of(cls, program: Program, inputs: Inputs) -> "_Read":
        shape = inputs.tokens.shape
        tokens = _dense(inputs.tokens, torch.int64, shape)
        positions = _dense(inputs.positions, torch.int64, shape[:2])
        hashes = _dense(program.hashes(tokens) if program.hashes else None, torch.int64, shape[:2])
        values = None if inputs.values is None else _dense(inputs.values, torch.float32, inputs.values.shape)
        return cls(program, inputs, tokens, positions, hashes, values)

    def call(self, **fields: Any) -> Call:
        shape = self.tokens.shape
        return Call(
            instructions=ctypes.addressof(self.program.instructions),
            instruction_count=len(self.program.instructions),
            examples=shape[0],
            length=shape[1],
            fields=shape[2] if len(shape) == 3 else 1,
            channels=0 if self.values is None else self.values.shape[2],
            answers=self.inputs.answers,
            tokens=self.tokens.data_ptr(),
            positions=_address(self.positions),
            hashes=_address(self.hashes),
            values=_address(self.values),
            **fields,
        )


class Prepared(NamedTuple):
    """A training call on many examples, of which each step takes some rows."""

    address: int
    kept_alive: object


class Kernel(Backend):
    name = "kernel"

    def __init__(self, network: nn.Module, library: Library, graphs: Graphs | None = None) -> None:
        super().__init__(network)
        self.graphs = graphs or Graphs(network)
        self.library = library
        self.threads = torch.get_num_threads()
        self._workspaces = [_Memory(library.lanes) for _ in range(self.threads)]
        self._scratches = [_Memory(library.lanes) for _ in range(self.threads)]
        self._decoding_workspace = _Memory(library.lanes)
        self._helpers = ThreadPoolExecutor(self.threads, initializer=torch.set_flush_denormal, initargs=(True,))
        self._scoring: dict[Signature, tuple[Program, tuple[int, int]]] = {}
        self._decoding: dict[Signature, tuple[list[Program], tuple[int, int]]] = {}

    def differentiator(self, parameters: list[Tensor]) -> Differentiate:
        return KernelDifferentiator(self, parameters)

    def logits(self, inputs: Examples, unrolls: int, every_unroll: bool = False) -> Tensor:
        run = self.scoring_run(unrolls, every_unroll)
        if self.graphs.of(Signature.of(inputs, run)) is None:
            return super().logits(inputs, unrolls, every_unroll)
        return self.outputs(inputs, run)

    def outputs(self, inputs: Inputs, run: Run, carry: Carry | None = None) -> Tensor:
        """The forward pass alone: [readouts, examples, answers, outputs]."""
        signature = Signature.of(inputs, run, carry)
        if signature not in self._scoring:
            graph = self.graphs[signature]
            self._scoring[signature] = (scoring_program(graph), _readouts_and_outputs(graph))
        program, (readouts, outputs) = self._scoring[signature]
        logits = torch.empty(readouts, len(inputs.tokens), inputs.answers, outputs, dtype=torch.float32)
        self.run(program, inputs, [{"logits": logits.data_ptr(), **_carry_fields(carry)}] * self.threads)
        return logits

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """It serves until the next one is made, which takes its memory over."""
        signature = Signature.of(inputs, self.scoring_run(unrolls))
        if signature not in self._decoding:
            if (graph := self.graphs.of(signature)) is None:
                return super().decoder(inputs, unrolls)
            windows = [new_positions(inputs, answer) for answer in range(inputs.answers)]
            self._decoding[signature] = (decoding_programs(graph, windows), _readouts_and_outputs(graph))
        programs, (_, outputs) = self._decoding[signature]
        logits = torch.empty(len(inputs.tokens), inputs.answers, outputs, dtype=torch.float32)
        stride = programs[0].workspace
        groups = -(-len(inputs.tokens) // self.library.lanes)
        workspace = self._decoding_workspace.address(groups * stride)
        own = {"logits": logits.data_ptr(), "workspace": workspace, "workspace_stride": stride}

        def decode(answer: int) -> Tensor:
            self.run(programs[answer], inputs, [own] * self.threads)
            return logits[:, answer]

        return decode

    def run(self, program: Program, inputs: Inputs, by_thread: Sequence[dict[str, Any]]) -> list[Call]:
        """Shares the batch among the threads. `by_thread` has the fields of each one's Call that the caller sets."""
        examples = len(inputs.tokens)
        read = _Read.of(program, inputs)
        lanes = self.library.lanes
        share = lanes * -(-examples // (lanes * self.threads))
        calls = []
        for thread, first in enumerate(range(0, examples, share)):
            workspace, scratch = self.memory(program.workspace, program.scratch, thread)
            fields = {"workspace": workspace, "scratch": scratch, **by_thread[thread]}
            calls.append(read.call(first_example=first, last_example=min(first + share, examples), **fields))
        helped = [self._helpers.submit(self.library.run, call) for call in calls[1:]]
        try:
            self.library.run(calls[0])
        finally:
            for helper in helped:
                helper.result()
        if any(call.out_of_range for call in calls):
            raise IndexError(OUT_OF_RANGE)
        return calls

    def memory(self, workspace: int, scratch: int, thread: int = 0) -> tuple[int, int]:
        """The addresses of so many vectors of each. They hold until more is asked for."""
        return self._workspaces[thread].address(workspace), self._scratches[thread].address(scratch)


def _has_the_loss(targets: Targets) -> bool:
    """Whether the kernel computes the loss on these targets itself."""
    return targets.is_cross_entropy and targets.wrap is None


def _readouts_and_outputs(graph: Graph) -> tuple[int, int]:
    return len(graph.readouts), graph.readouts[0].features


def _target_fields(program: Program, inputs: Inputs, targets: Targets) -> tuple[dict[str, Any], object]:
    """Those of a Call, and the tensors that they point to."""
    shape = (inputs.tokens.shape[0], inputs.answers)
    readouts = program.instructions[-1].readout + 1
    classes = _dense(targets.by_readout, torch.int64, (*shape, readouts))
    weights = _dense(targets.weights, torch.float32, shape)
    fields = {"targets": classes.data_ptr(), "weights": _address(weights), "readouts": readouts}
    return fields | {"ahead": targets.ahead}, (classes, weights)


def _carry_fields(carry: Carry | None) -> dict[str, Any]:
    """The kernel writes into these tensors, so it cannot take copies. The network itself gave them their shapes."""
    if carry is None:
        return {}
    return {"fresh": _address(carry.fresh), "carried": _address(carry.x), "last_logits": _address(carry.last_outputs)}


class KernelDifferentiator:
    """Its gradients are the same tensors at every step. It works a few examples at a time, so it needs no pieces."""

    def __init__(self, kernel: Kernel, parameters: list[Tensor]) -> None:
        self._kernel = kernel
        self._programs: dict[Signature, Program] = {}
        self._offsets: dict[Tensor, int] = {}
        size = 0
        for parameter in parameters:
            self._offsets[parameter] = size
            size += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
        self._by_thread = [torch.zeros(size, dtype=torch.float32) for _ in range(kernel.threads)]
        self.gradients = [
            self._by_thread[0][offset : offset + parameter.numel()].view(parameter.shape)
            for parameter, offset in self._offsets.items()
        ]

    def __call__(self, inputs: Examples, run: Run, targets: Targets, carry: Carry | None = None) -> Differentiated:
        if not _has_the_loss(targets):
            return self._with_the_loss_in_torch(inputs, run, targets, carry)
        program = self._program(inputs, run, carry)
        fields, _kept_alive = _target_fields(program, inputs, targets)
        calls = self._both_passes(program, inputs, fields | _carry_fields(carry))
        return Differentiated(torch.scalar_tensor(sum(call.loss for call in calls)), self.gradients, run)

    def prepare(self, inputs: Examples, run: Run, targets: Targets) -> Prepared:
        program = self._program(inputs, run)
        read = _Read.of(program, inputs)
        fields, tensors = _target_fields(program, inputs, targets)
        call = read.call(gradients=self._by_thread[0].data_ptr(), gradient_count=len(self._by_thread[0]), **fields)
        return Prepared(ctypes.addressof(call), (call, read, tensors))

    def memory(self) -> tuple[int, int]:
        """The addresses of a workspace and a scratch that suit every call that was prepared."""
        programs = self._programs.values()
        return self._kernel.memory(max(each.workspace for each in programs), max(each.scratch for each in programs))

    def _with_the_loss_in_torch(
        self, inputs: Examples, run: Run, targets: Targets, carry: Carry | None
    ) -> Differentiated:
        """The kernel keeps nothing between calls, so the forward pass runs twice. The first has a copy of the carry."""
        objective = targets.objective()
        outputs = self._kernel.outputs(inputs, run, carry and carry.with_each(torch.clone))
        outputs = objective.needed(outputs).requires_grad_()
        with torch.enable_grad():
            loss = objective(outputs)
        slopes = _dense(torch.autograd.grad(loss, outputs)[0], torch.float32, outputs.shape)
        run = run.with_only(len(outputs))
        fields = {"logit_gradients": slopes.data_ptr(), "readouts": run.readouts, **_carry_fields(carry)}
        self._both_passes(self._program(inputs, run, carry), inputs, fields)
        return Differentiated(loss.detach(), self.gradients, run)

    def _program(self, inputs: Inputs, run: Run, carry: Carry | None = None) -> Program:
        signature = Signature.of(inputs, run, carry)
        if signature not in self._programs:
            self._programs[signature] = training_program(self._kernel.graphs[signature], self._offsets)
        return self._programs[signature]

    def _both_passes(self, program: Program, inputs: Inputs, fields: dict[str, Any]) -> list[Call]:
        by_thread = [{**fields, "gradients": own.data_ptr(), "gradient_count": own.shape[0]} for own in self._by_thread]
        calls = self._kernel.run(program, inputs, by_thread)
        for others in self._by_thread[1 : len(calls)]:  # always in this order, so that a trial repeats exactly
            self._by_thread[0] += others
        return calls
