"""Chooses a trial's back end, and defines the exercise on which a fast one must match the reference."""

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

# The size of the exercise.
_EXAMPLES_ON_A_CPU = 5
_MOST_UNROLLS = 3  # with tied weights, more would only pile up rounding errors
_TOKENS_WRITTEN = 2
_RATE = 0.01

# Compiling takes about a minute, so it is for trials that take five minutes or more on a fast GPU.
_STEPS_THAT_REPAY_COMPILING = 300_000
_FLOPS_THAT_REPAY_COMPILING = 1e16
_FLOPS_OF_A_CALL = 2e8  # what a CPU could do in the time that a call of a small network spends in Python
_FLOPS_THAT_REPAY_A_PROOF = 1e9


def training_backend(model: nn.Module, config: TrialConfig, wanted: str, precision: torch.dtype) -> Backend:
    """The back end that trains a trial. `wanted` is `auto` or a back end's name.

    On a GPU, steps are captured as CUDA graphs, unless `reference` or `torch` is asked for by name.
    """
    is_captured = next(model.parameters()).is_cuda and wanted not in (Backend.name, Pruned.name)
    if is_captured:
        leave_the_default_stream()
    if wanted == "auto" and repays_compiling(config):
        wanted = Compiled.name
    backend = backend_for(model, config, wanted, precision)
    if is_captured:
        backend.recorder = CudaGraphs
    return backend


def repays_compiling(config: TrialConfig) -> bool:
    return config.steps >= _STEPS_THAT_REPAY_COMPILING or config.flops >= _FLOPS_THAT_REPAY_COMPILING


def backend_for(model: nn.Module, config: TrialConfig, wanted: str, precision: torch.dtype = torch.float32) -> Backend:
    """The fastest back end that matches the reference in scoring, decoding, gradients and the optimizer's update."""
    reference = reference_backend(model, config, precision)
    examples = config.train.batch_size
    # A GPU's code is compiled for one batch size. With the real size here, it need not be compiled again.
    sample = _easiest_batch(config, _EXAMPLES_ON_A_CPU if reference.device.type == "cpu" else examples)
    return _proven_backend(reference, config, wanted, sample, examples, _exercise_training)


def scoring_backend(model: nn.Module, config: TrialConfig, like: Batch, examples: int, new_tokens: int = 1) -> Backend:
    """A back end for inference on this many examples, each of which takes a forward pass for each of `new_tokens`.

    `like` holds some of the examples, on which a fast path is proven. A small job gets the reference, as the proof
    would take longer than the job itself.
    """
    reference = reference_backend(model, config)
    layout = config.layout
    calls = new_tokens * (like.answers if layout.feeds_back else 1)
    flops_of_a_pass = 2 * config.parameters * like.tokens.shape[1] * config.model.most_unrolls(layout)  # roughly
    work = new_tokens * examples * flops_of_a_pass + calls * _FLOPS_OF_A_CALL
    if work < _FLOPS_THAT_REPAY_A_PROOF:
        return reference
    return _proven_backend(reference, config, "auto", like.rows(slice(_EXAMPLES_ON_A_CPU)), examples, _exercise_scoring)


def _proven_backend(
    reference: Backend,
    config: TrialConfig,
    wanted: str,
    sample: Batch,
    examples: int,
    exercise: Callable[..., list[list[Tensor]]],
) -> Backend:
    """The fastest back end for batches of `examples` that gives the reference's results on the batch `sample`."""
    if config.model.is_pretrained:  # the other fast paths do not know the layers of `transformers`
        takes_onednn = wanted != Backend.name and suits_onednn(reference)
        return OneDnn(reference.network).set_up_as(reference) if takes_onednn else reference
    batch = sample.to(reference.device)
    longest = Run.of(config.model.most_unrolls(config.layout), config.dense or config.model.loop.halts)
    return choose_backend(reference, Signature.of(batch, longest), examples, partial(exercise, config, batch), wanted)


def reference_backend(model: nn.Module, config: TrialConfig, precision: torch.dtype = torch.float32) -> Backend:
    """The back end that calls the network as it is written, in plain torch."""
    backend = Backend(model, precision)
    backend.micro_batch = config.train.micro_batch
    if config.train.segments > 1:
        backend.segment = config.model.most_unrolls(config.layout)
    return backend


def _easiest_batch(config: TrialConfig, examples: int) -> Batch:
    return replace(config.example(examples), difficulty=torch.full([examples], config.task.levels().start))


def _unrolls_of_the_proof(config: TrialConfig) -> int:
    unrolls = config.model.most_unrolls(config.layout)
    return min(_MOST_UNROLLS, unrolls) if getattr(config.model, "tied", True) else unrolls


def _exercise_scoring(config: TrialConfig, batch: Batch, backend: Backend) -> list[list[Tensor]]:
    """The logits of a whole forward pass, and the logits of the first few tokens of decoding."""
    unrolls = _unrolls_of_the_proof(config)
    logits = [backend.logits(batch, unrolls)]
    if config.layout.feeds_back:
        decode = backend.decoder(batch, unrolls)
        logits += [decode(place).clone() for place in range(min(_TOKENS_WRITTEN, batch.answers))]
    return [logits]


def _exercise_training(config: TrialConfig, batch: Batch, backend: Backend) -> list[list[Tensor]]:
    """The logits of scoring, one step's loss and gradients, and the optimizer's update."""
    [logits] = _exercise_scoring(config, batch, backend)
    unrolls = _unrolls_of_the_proof(config)
    weights: list[Tensor] = [weight for weight in backend.network.parameters() if weight.requires_grad]
    run = config.passes(unrolls)[-1].run
    carry = _half_fresh_carry(backend, config, batch) if config.train.segments > 1 else None
    differentiate = backend.differentiator(weights)
    loss, gradients, _ = differentiate(batch, run, training_targets(batch, config, run), carry)
    carried = [[tensor] for tensor in (carry.x, carry.last_outputs) if tensor is not None] if carry else []
    results = [logits, [loss], [gradient.clone() for gradient in gradients], *carried]
    if config.train.has_a_plugins_optimizer:  # every back end runs such an optimizer in plain torch
        return results

    # An optimizer's first update is as large as the learning rate, even where a gradient is only rounding error.
    # Two back ends would disagree there, so the optimizer is given the weights in place of the gradients.
    before = [weight.detach().clone() for weight in weights]
    make_optimizer(backend, config.train).step([weight.clone() for weight in before], _RATE)
    update = [weight.detach() - old for weight, old in zip(weights, before, strict=True)]
    return [*results, update]


def _half_fresh_carry(backend: Backend, config: TrialConfig, batch: Batch) -> Carry:
    """A carry in which every other example continues from an earlier segment, and the rest start afresh."""
    carry = new_carry(backend, config, batch)
    with torch.no_grad():
        outputs_of(backend.network, batch, Run(1), carry)
    carry.fresh[::2] = False
    return carry
