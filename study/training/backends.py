"""A trial's back end, and the exercise on which a fast one must give the reference's results."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.carry import Carry
from models.fast.choice import choose_backend
from models.fast.compiled import Compiled
from models.fast.cuda_graphs import CudaGraphs, leave_the_default_stream
from models.fast.onednn import OneDnn, suits_onednn
from models.fast.pruned import Pruned
from models.fast.tracing import Signature
from models.loop import Run
from models.looped import outputs_of
from search_spaces.spec.trial import TrialConfig
from study.training.steps.optimizer import make_optimizer
from study.training.steps.segments import new_carry
from study.training.steps.targets import training_targets
from tasks.batch import Batch

_EXAMPLES_ON_A_CPU = 5
_MOST_UNROLLS = 3  # of the same blocks: more would only pile up rounding errors
_TOKENS_WRITTEN = 2
_RATE = 0.01
# Compiling takes about a minute, so it is for trials that take a fast card five or more.
_STEPS_THAT_REPAY_COMPILING = 300_000
_FLOPS_THAT_REPAY_COMPILING = 1e16
_FLOPS_OF_A_CALL = 2e8  # what a CPU could do in the time that a call of a small network spends in Python
_FLOPS_THAT_REPAY_A_PROOF = 1e9


def training_backend(model: nn.Module, config: TrialConfig, wanted: str, precision: torch.dtype) -> Backend:
    """On a card, its steps are captured, unless the reference or `torch` is asked for by name."""
    is_captured = next(model.parameters()).is_cuda and wanted not in (Backend.name, Pruned.name)
    if is_captured:
        leave_the_default_stream()
    backend = backend_for(
        model, config, Compiled.name if wanted == "auto" and repays_compiling(config) else wanted, precision
    )
    if is_captured:
        backend.recorder = CudaGraphs
    return backend


def repays_compiling(config: TrialConfig) -> bool:
    return config.steps >= _STEPS_THAT_REPAY_COMPILING or config.flops >= _FLOPS_THAT_REPAY_COMPILING


def backend_for(model: nn.Module, config: TrialConfig, wanted: str, precision: torch.dtype = torch.float32) -> Backend:
    """The back end that training would take, proven on all that a trial asks of it."""
    return _proven_backend(
        reference_backend(model, config, precision), config, wanted, config.train.batch_size, _exercise
    )


def scoring_backend(model: nn.Module, config: TrialConfig, examples: int, new_tokens: int = 1) -> Backend:
    """A back end that answers so many examples, each with a whole forward pass for each of its `new_tokens`.

    For little work it is the reference, as a fast path would take longer to prove itself.
    """
    reference = reference_backend(model, config)
    calls = new_tokens * (config.layout.answers if config.layout.feeds_back else 1)
    flops = (
        new_tokens * examples * config.forward_flops(config.example(1), Run(config.model.most_unrolls(config.layout)))
    )
    if flops + calls * _FLOPS_OF_A_CALL < _FLOPS_THAT_REPAY_A_PROOF:
        return reference
    return _proven_backend(reference, config, "auto", examples, _exercise_scoring)


def _proven_backend(
    reference: Backend, config: TrialConfig, wanted: str, examples: int, exercise: Callable[..., list[list[Tensor]]]
) -> Backend:
    if config.model.is_pretrained:  # the other fast paths do not know the library's layers
        takes_onednn = wanted != Backend.name and suits_onednn(reference)
        return OneDnn(reference.network).set_up_as(reference) if takes_onednn else reference
    # A GPU's code is compiled for one size of batch, and then serves in training too.
    batch = _batch(config, _EXAMPLES_ON_A_CPU if reference.device.type == "cpu" else examples).to(reference.device)
    longest = Run.of(config.model.most_unrolls(config.layout), config.dense or config.model.loop.halts)
    return choose_backend(reference, Signature.of(batch, longest), examples, partial(exercise, config, batch), wanted)


def reference_backend(model: nn.Module, config: TrialConfig, precision: torch.dtype = torch.float32) -> Backend:
    backend = Backend(model, precision)
    backend.micro_batch = config.train.micro_batch
    if config.train.segments > 1:
        backend.segment = config.model.most_unrolls(config.layout)
    return backend


def _batch(config: TrialConfig, examples: int) -> Batch:
    return replace(config.example(examples), difficulty=torch.full([examples], config.task.levels().start))


def _unrolls_of_the_proof(config: TrialConfig) -> int:
    unrolls = config.model.most_unrolls(config.layout)
    return min(_MOST_UNROLLS, unrolls) if getattr(config.model, "tied", True) else unrolls


def _exercise_scoring(config: TrialConfig, batch: Batch, backend: Backend) -> list[list[Tensor]]:
    """The logits of scoring, and those of the first tokens that decoding writes."""
    unrolls = _unrolls_of_the_proof(config)
    logits = [backend.logits(batch, unrolls)]
    if config.layout.feeds_back:
        decode = backend.decoder(batch, unrolls)
        logits += [decode(place).clone() for place in range(min(_TOKENS_WRITTEN, batch.answers))]
    return [logits]


def _exercise(config: TrialConfig, batch: Batch, backend: Backend) -> list[list[Tensor]]:
    """The results of scoring, a step's loss and gradients, and the optimizer's update."""
    [logits] = _exercise_scoring(config, batch, backend)
    unrolls = _unrolls_of_the_proof(config)
    weights: list[Tensor] = [weight for weight in backend.network.parameters() if weight.requires_grad]
    run = config.passes(unrolls)[-1].run
    carry = _in_mid_course(backend, config, batch) if config.train.segments > 1 else None
    loss, gradients, _ = backend.differentiator(weights)(batch, run, training_targets(batch, config, run), carry)
    carried = [[tensor] for tensor in (carry.x, carry.last_outputs) if tensor is not None] if carry else []
    found = [logits, [loss], [gradient.clone() for gradient in gradients], *carried]
    if config.train.has_a_plugins_optimizer:  # which every back end leaves to torch
        return found

    # The first update has the size of the rate even where a gradient is mere rounding. So the weights stand for them.
    before = [weight.detach().clone() for weight in weights]
    make_optimizer(backend, config.train).step([weight.clone() for weight in before], _RATE)
    return [*found, [weight.detach() - old for weight, old in zip(weights, before, strict=True)]]


def _in_mid_course(backend: Backend, config: TrialConfig, batch: Batch) -> Carry:
    """Every other example is in a later segment."""
    carry = new_carry(backend, config, batch)
    with torch.no_grad():
        outputs_of(backend.network, batch, Run(1), carry)
    carry.fresh[::2] = False
    return carry
