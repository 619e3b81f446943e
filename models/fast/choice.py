"""The one place that picks a back end."""

import os
from collections.abc import Iterator

import torch
from torch import nn

from models.backend import Backend
from models.fast.compiled import Compiled
from models.fast.kernel.backend import Kernel, suits_the_kernel
from models.fast.kernel.build import library_or_advice
from models.fast.known import strange_part
from models.fast.proof import Exercise, Proof
from models.fast.pruned import Pruned
from models.fast.tracing import Graphs, Signature, Unsupported

_SLOWER = "runs in plain torch, which is several times slower than our fast paths"


def choose_backend(reference: Backend, largest: Signature, exercise: Exercise, wanted: str = "auto") -> Backend:
    """The fastest that knows the network, and proves itself on it. `largest` is the step with the most unrolls.

    `wanted` is `auto`, or the name of a back end. One that cannot be had here gives way to the next best.
    `compiled` is taken only by name.
    """
    if wanted == Backend.name:
        return reference
    if strange := strange_part(reference.network):
        if reference.device.type == "cpu":  # a card captures any network's step
            reference.notice = f"A network {_SLOWER}, as {strange}."
        return reference

    proof = Proof(reference, exercise)
    chosen = reference
    reasons: list[str] = []
    for backend in _candidates(reference, largest, wanted, reasons):
        if proof.holds_for(backend.set_up_as(reference)):
            chosen = backend
            break
        advice = " If that is its compiler's fault, name another in CXX." if isinstance(backend, Kernel) else ""
        reasons.append(
            f"The back end {backend.name} gives wrong results for a network, which trains without it.{advice}"
        )
    chosen.notice = " ".join(filter(None, [*reasons, chosen.notice]))
    return chosen


def _candidates(reference: Backend, largest: Signature, wanted: str, reasons: list[str]) -> Iterator[Backend]:
    """The fastest first. It adds to `reasons` why one is passed over, if a user can change that."""
    network = reference.network
    if wanted == Compiled.name and reference.device.type == "cuda":
        if os.environ.get("TORCH_COMPILE_DISABLE") != "1":  # torch's own switch
            yield Compiled(network, reference.precision)
    elif wanted != Pruned.name and reference.device.type == "cpu" and reference.precision == torch.float32:
        yield from _kernel(network, largest, reasons)
    yield Pruned(network, reference.precision)


def _kernel(network: nn.Module, largest: Signature, reasons: list[str]) -> Iterator[Backend]:
    graphs = Graphs(network)
    try:
        graph = graphs[largest]
    except Unsupported as error:
        reasons.append(f"A network {_SLOWER}, as it has {error}.")
        return
    if not suits_the_kernel(network, graph):
        return
    library, advice = library_or_advice()
    if library is None:
        reasons.append(f"Training runs in torch, which is several times slower than our CPU kernel. {advice}")
    else:
        yield Kernel(network, library, graphs)
