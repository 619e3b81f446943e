"""The one place that picks a back end."""

import os

import torch

from models.backend import Backend
from models.fast.compiled import Compiled
from models.fast.kernel.backend import Kernel
from models.fast.kernel.build import library_or_advice
from models.fast.kernel.estimate import kernel_is_faster
from models.fast.proof import Exercise, Proof
from models.fast.pruned import Pruned
from models.fast.stand_ins import Unsupported
from models.fast.tracing import Graphs, Signature


def choose_backend(
    reference: Backend, largest: Signature, examples: int, exercise: Exercise, wanted: str = "auto"
) -> Backend:
    """The fastest back end that can run the network and that reproduces the reference's results on it.

    `largest` is the step with the most unrolls, and `examples` is the size of its batch. `wanted` is `auto` or the name
    of a back end. If that back end is not available here, the next best is used. `auto` never picks `compiled`.
    """
    if wanted == Backend.name:
        return reference
    graphs = Graphs(reference.network)
    try:
        graphs[largest]
    except Unsupported as why:
        if reference.device.type == "cpu":  # on a GPU, CUDA graphs speed up any network
            reference.notice = (
                f"A network runs in plain torch, which is several times slower than our fast paths, as {why}."
            )
        return reference

    reasons: list[str] = []
    candidates: list[Backend] = [Pruned(reference.network, reference.precision, graphs)]
    if wanted == Compiled.name and reference.device.type == "cuda":
        if os.environ.get("TORCH_COMPILE_DISABLE") != "1":  # torch's own switch for compilation
            candidates.insert(0, Compiled(reference.network, reference.precision))
    elif wanted != Pruned.name and reference.device.type == "cpu":
        library, advice = library_or_advice()
        if library is None:
            reasons.append(f"Training runs in torch, which is several times slower than our CPU kernel. {advice}")
        elif reference.precision == torch.float32 or library.has_bfloat16:
            lanes, threads = library.lanes, torch.get_num_threads()
            if wanted == Kernel.name or kernel_is_faster(reference.network, graphs[largest], examples, lanes, threads):
                candidates.insert(0, Kernel(reference.network, library, graphs, reference.precision))

    chosen = _first_proven(candidates, reference, Proof(reference, exercise), reasons)
    chosen.notice = " ".join(filter(None, [*reasons, chosen.notice]))
    return chosen


def _first_proven(candidates: list[Backend], reference: Backend, proof: Proof, reasons: list[str]) -> Backend:
    """The first candidate that gives the reference's results, or else the reference. Each failure adds a reason."""
    for backend in candidates:
        if proof.holds_for(backend.set_up_as(reference)):
            return backend
        advice = " If that is its compiler's fault, name another in CXX." if isinstance(backend, Kernel) else ""
        reasons.append(
            f"The back end {backend.name} gives wrong results for a network, which trains without it.{advice}"
        )
    return reference
