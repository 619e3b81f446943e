"""The CPU kernel as a back end. It runs any step that has a graph, and leaves the others to the reference."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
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
from models.fast.stand_ins import Unsupported
from models.fast.tracing import Graphs, Signature
from models.loop import Run
from models.loss import Objective, Targets

_ALIGNMENT = 16  # floats
# If the loss is computed in torch, a batch whose activations fit in this many vectors caches them for the backward
# pass. A larger batch runs the forward pass again.
_MOST_CACHED_VECTORS = 2**19  # 32 MB, with AVX-512
_FIRST_HALTING_UNROLLS = 4  # the length of the first attempt at a loop that may end early


class _Buffer:
    """Memory for SIMD vectors that grows on demand. Its contents are lost when it grows."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._floats = torch.empty(0)

    def address(self, vectors: int) -> int:
        if self._floats.shape[0] < vectors * self._lanes:
            self._floats = torch.empty(0)  # frees the old memory before the new is allocated
            self._floats = torch.empty(vectors * self._lanes, dtype=torch.float32)
        return self._floats.data_ptr()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _dense(tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """The tensor as a contiguous one of exactly this type and shape, because the kernel reads raw memory."""
    if tensor is None or (tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        return tensor
    return tensor.to(dtype).expand(shape).contiguous()


class _RawInputs(NamedTuple):
    """A program with its inputs as dense tensors. It must outlive its calls, which point into those tensors."""

    program: Program
    inputs: Inputs
    tokens: Tensor
    positions: Tensor | None
    hashes: Tensor | None
    values: Tensor | None

    @classmethod
    def of(cls, program: Program, inputs: Inputs) -> "_RawInputs":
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
            shortest=self.program.shortest,
            **fields,
        )


class Prepared(NamedTuple):
    """A training `Call` on many examples, from which each step takes some rows as its batch."""

    address: int
    kept_alive: object


class Kernel(Backend):
    name = "kernel"

    def __init__(
        self, network: nn.Module, library: Library, graphs: Graphs | None = None, precision: torch.dtype = torch.float32
    ) -> None:
        super().__init__(network, precision)
        self.graphs = graphs or Graphs(network)
        self.library = library
        self.threads = torch.get_num_threads()
        self._workspaces = [_Buffer(library.lanes) for _ in range(self.threads)]
        self._scratches = [_Buffer(library.lanes) for _ in range(self.threads)]
        self._persistent_workspace = _Buffer(library.lanes)
        self._thread_pool = ThreadPoolExecutor(self.threads, initializer=torch.set_flush_denormal, initargs=(True,))
        self._scoring_program = cache(scoring_program)
        self._decoding_programs = cache(decoding_programs)

    def differentiator(self, parameters: list[Tensor]) -> Differentiate:
        return KernelDifferentiator(self, parameters, without_a_graph=super().differentiator(parameters))

    def logits(
        self, inputs: Examples, unrolls: int, every_unroll: bool = False, needed_answers: Tensor | None = None
    ) -> Tensor:
        graph = self.graphs.of(Signature.of(inputs, self.scoring_run(unrolls, every_unroll)))
        if graph is None:
            return super().logits(inputs, unrolls, every_unroll)
        needed_answers = _dense(needed_answers, torch.int64, inputs.tokens.shape[:1])
        return self.outputs(graph, inputs, needed_answers=_address(needed_answers))

    def outputs(self, graph: Graph, inputs: Inputs, program: Program | None = None, **fields: Any) -> Tensor:
        """Runs only the forward pass, and returns [readouts, examples, answers, outputs]. `fields` go to the Call."""
        shape = (len(graph.readouts), len(inputs.tokens), inputs.answers, graph.readouts[0].features)
        allocate = torch.zeros if fields.get("needed_answers") else torch.empty  # skipped answers are never written
        logits = allocate(shape, dtype=torch.float32)
        call_fields = {"logits": logits.data_ptr(), **fields}
        self.run(program or self._scoring_program(graph), inputs, [call_fields] * self.threads)
        return logits

    def decoder(self, inputs: Examples, unrolls: int) -> Decode:
        """Decodes with a key-value cache. The decoder is valid until the next one is made, which reuses its memory."""
        graph = self.graphs.of(Signature.of(inputs, self.scoring_run(unrolls)))
        if graph is None:
            return super().decoder(inputs, unrolls)
        windows = tuple(new_positions(inputs, answer) for answer in range(inputs.answers))
        programs = self._decoding_programs(graph, windows)
        logits = torch.empty(len(inputs.tokens), inputs.answers, graph.readouts[0].features, dtype=torch.float32)
        call_fields = {"logits": logits.data_ptr(), **self.workspace_for_each_group(programs[0], inputs)}

        def decode(answer: int) -> Tensor:
            self.run(programs[answer], inputs, [call_fields] * self.threads)
            return logits[:, answer]

        return decode

    def groups(self, inputs: Inputs) -> int:
        """The number of groups in a batch. A group has one example for each lane of a vector."""
        return -(-len(inputs.tokens) // self.library.lanes)

    def workspace_for_each_group(self, program: Program, inputs: Inputs) -> dict[str, Any]:
        """The `Call` fields that give each group its own workspace, so that activations persist between calls.

        The workspaces are valid until this method is called again.
        """
        address = self._persistent_workspace.address(self.groups(inputs) * program.workspace)
        return {"workspace": address, "workspace_stride": program.workspace}

    def run(self, program: Program, inputs: Inputs, by_thread: Sequence[dict[str, Any]]) -> list[Call]:
        """Runs a program with the batch split among the threads. `by_thread` has extra fields for each one's `Call`."""
        examples = len(inputs.tokens)
        raw_inputs = _RawInputs.of(program, inputs)
        lanes = self.library.lanes
        share = lanes * -(-examples // (lanes * self.threads))
        calls = []
        for thread, first in enumerate(range(0, examples, share)):
            workspace, scratch = self.memory(program.workspace, program.scratch, thread)
            fields = {"workspace": workspace, "scratch": scratch, **by_thread[thread]}
            calls.append(raw_inputs.call(first_example=first, last_example=min(first + share, examples), **fields))
        futures = [self._thread_pool.submit(self.library.run, call) for call in calls[1:]]
        try:
            self.library.run(calls[0])
        finally:
            for future in futures:
                future.result()
        if any(call.out_of_range for call in calls):
            raise IndexError(OUT_OF_RANGE)
        return calls

    def memory(self, workspace: int, scratch: int, thread: int = 0) -> tuple[int, int]:
        """The addresses of a thread's workspace and scratch, with at least these numbers of vectors.

        They are valid until larger sizes are requested.
        """
        return self._workspaces[thread].address(workspace), self._scratches[thread].address(scratch)


def _kernel_computes_the_loss(targets: Targets) -> bool:
    """Whether the kernel computes the loss on these targets itself."""
    return targets.is_cross_entropy and targets.wrap is None


def _target_fields(program: Program, inputs: Inputs, targets: Targets) -> tuple[dict[str, Any], object]:
    """The fields of a Call that describe the targets, and the tensors that they point to."""
    shape = (inputs.tokens.shape[0], inputs.answers)
    readouts = program.instructions[-1].readout + 1
    classes = _dense(targets.by_readout, torch.int64, (*shape, readouts))
    weights = _dense(targets.weights, torch.float32, shape)
    fields = {"targets": classes.data_ptr(), "weights": _address(weights), "readouts": readouts}
    return fields | {"ahead": targets.ahead}, (classes, weights)


def _carry_fields(carry: Carry | None) -> dict[str, Any]:
    """The `Call` fields that point to a carry.

    The kernel writes into these tensors, so `_dense` must not copy them. Their shapes come from the network itself.
    """
    if carry is None:
        return {}
    return {"fresh": _address(carry.fresh), "carried": _address(carry.x), "last_logits": _address(carry.last_outputs)}


class KernelDifferentiator:
    """Computes a step's loss and gradients in the kernel. The gradients are the same tensors at every step."""

    def __init__(self, kernel: Kernel, parameters: list[Tensor], without_a_graph: Differentiate) -> None:
        self._kernel = kernel
        self._without_a_graph = without_a_graph
        self._precision: dict[str, Any] = {"bfloat16": kernel.precision == torch.bfloat16}
        self._programs: dict[Graph, Program] = {}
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
        def graph_of(run: Run) -> Graph:
            return self._kernel.graphs[Signature.of(inputs, run, carry)]

        with suppress(Unsupported):  # Unsupported is raised before anything has been changed
            if not _kernel_computes_the_loss(targets):
                return self._with_the_loss_in_torch(graph_of, inputs, run, targets.objective(), carry)
            program = self._program(graph_of(run))
            fields, _kept_alive = _target_fields(program, inputs, targets)
            calls = self._differentiate(program, inputs, fields | _carry_fields(carry))
            return Differentiated(torch.scalar_tensor(sum(call.loss for call in calls)), self.gradients, run)
        return self._without_a_graph(inputs, run, targets, carry)

    def prepare(self, inputs: Examples, run: Run, targets: Targets) -> Prepared | None:
        """A training call on all of these examples, or None if the run has no graph."""
        graph = self._kernel.graphs.of(Signature.of(inputs, run))
        if graph is None:
            return None
        program = self._program(graph)
        raw_inputs = _RawInputs.of(program, inputs)
        fields, tensors = _target_fields(program, inputs, targets)
        gradients = self._by_thread[0]
        call = raw_inputs.call(
            gradients=gradients.data_ptr(), gradient_count=len(gradients), **self._precision, **fields
        )
        return Prepared(ctypes.addressof(call), (call, raw_inputs, tensors))

    def memory(self) -> tuple[int, int]:
        """The addresses of a workspace and a scratch that are large enough for every prepared call."""
        programs = self._programs.values()
        return self._kernel.memory(max(each.workspace for each in programs), max(each.scratch for each in programs))

    def _with_the_loss_in_torch(
        self, graph_of: Callable[[Run], Graph], inputs: Examples, run: Run, objective: Objective, carry: Carry | None
    ) -> Differentiated:
        """Runs the forward and the backward pass in the kernel, and differentiates the loss between them in torch."""
        fields = {"readouts": run.readouts, **_carry_fields(carry)}
        program = None if objective.may_end_early else self._program(graph_of(run))
        if program and program.workspace * self._kernel.groups(inputs) <= _MOST_CACHED_VECTORS and carry is None:
            fields |= self._kernel.workspace_for_each_group(program, inputs)
            outputs = self._kernel.outputs(graph_of(run), inputs, program, **fields, **self._precision)
            fields["skips_forward"] = True
        else:
            outputs = self._outputs_until_settled(graph_of, inputs, run, objective, carry)
            run = run.with_only(len(outputs))
            program = self._program(graph_of(run))
        outputs.requires_grad_()
        with torch.enable_grad():
            loss = objective(outputs)
        logit_gradients = _dense(torch.autograd.grad(loss, outputs)[0], torch.float32, outputs.shape)
        self._differentiate(
            program, inputs, fields | {"logit_gradients": logit_gradients.data_ptr(), "readouts": run.readouts}
        )
        return Differentiated(loss.detach(), self.gradients, run)

    def _outputs_until_settled(
        self, graph_of: Callable[[Run], Graph], inputs: Examples, run: Run, objective: Objective, carry: Carry | None
    ) -> Tensor:
        """The readouts that the loss depends on.

        A loop that may end early is run again with twice the unrolls, until the objective is settled. These counts do
        not depend on earlier steps, so a resumed trial has the same rounding as an uninterrupted one.
        """
        readouts = _FIRST_HALTING_UNROLLS if objective.may_end_early else run.readouts
        while True:
            is_the_full_run = 3 * readouts > 2 * run.readouts  # above two thirds, a shorter attempt saves little
            own_carry = carry and carry.with_each(torch.clone)  # the training pass needs the carry unchanged
            graph = graph_of(run if is_the_full_run else run.with_only(readouts))
            outputs = self._kernel.outputs(graph, inputs, **_carry_fields(own_carry), **self._precision)
            if is_the_full_run or objective.is_settled_by(list(outputs)):
                return objective.needed(outputs)
            readouts *= 2

    def _program(self, graph: Graph) -> Program:
        if graph not in self._programs:
            self._programs[graph] = training_program(graph, self._offsets)
        return self._programs[graph]

    def _differentiate(self, program: Program, inputs: Inputs, fields: dict[str, Any]) -> list[Call]:
        """Runs a training program on all threads, and sums their gradients into `self.gradients`."""
        fields = fields | self._precision
        by_thread = [{**fields, "gradients": own.data_ptr(), "gradient_count": own.shape[0]} for own in self._by_thread]
        calls = self._kernel.run(program, inputs, by_thread)
        for others in self._by_thread[1 : len(calls)]:  # a fixed order of summation keeps a trial reproducible
            self._by_thread[0] += others
        return calls
