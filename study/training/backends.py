"""A trial's back end, and the exercise on which a fast one must give the reference's results."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from models.backend import Backend
from models.carry import Carry
from models.fast.choice import choose_backend
from models.fast.compiled import Compiled
from models.fast.cuda_graphs import CudaGraphs, leave_the_default_stream
from models.fast.pruned import Pruned
from models.fast.tracing import Signature
from models.loop import Run
from search_spaces.spec.trial import TrialConfig
from study.training.steps.optimizer import make_optimizer
from study.training.steps.segments import Resumed, new_carry
from study.training.steps.step import training_aim
from tasks.batch import Batch
from tasks.draws import Draws

_EXAMPLES_ON_A_CPU = 5
_MOST_UNROLLS = 3  # of the same blocks: more would only pile up rounding errors
_TOKENS_WRITTEN = 2
_RATE = 0.01
# Compiling takes about a minute, so it is for trials that take a fast card five or more.
_STEPS_THAT_REPAY_COMPILING = 300_000
_FLOPS_THAT_REPAY_COMPILING = 1e16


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
    device = next(model.parameters()).device
    # A GPU's code is compiled for one size of batch, and then serves in training too.
    batch = _batch(config, _EXAMPLES_ON_A_CPU if device.type == "cpu" else config.train.batch_size).to(device)
    longest = Run.of(config.model.most_unrolls(config.layout), config.dense or config.model.loop.halts)
    return choose_backend(model, Signature.of(batch, longest), partial(_exercise, config, batch), precision, wanted)


def _batch(config: TrialConfig, examples: int) -> Batch:
    levels = config.task.levels()[:1]
    batch = config.task.encode(config.task.draw(Draws.at(0, "train", 0, examples), levels), config.layout, levels)
    return replace(batch, difficulty=torch.full([examples], levels.start))


def _exercise(config: TrialConfig, batch: Batch, backend: Backend) -> list[list[Tensor]]:
    """Scoring, decoding, a step's loss and gradients, and the optimizer's update."""
    unrolls = config.model.most_unrolls(config.layout)
    if getattr(config.model, "tied", True):
        unrolls = min(_MOST_UNROLLS, unrolls)
    logits = [backend.logits(batch, unrolls)]
    if config.layout.feeds_back:
        decode = backend.decoder(batch, unrolls)
        logits += [decode(place).clone() for place in range(min(_TOKENS_WRITTEN, batch.answers))]

    optimizer = make_optimizer(backend, config.train)
    weights = list(optimizer.parameters.values())
    run = config.passes(unrolls)[-1].run
    carry = _in_mid_course(backend, config, batch) if config.train.segments > 1 else None
    inputs = Resumed(**vars(batch), carry=carry)
    loss, gradients, _ = backend.differentiator(weights)(inputs, run, training_aim(batch, config, run))
    carried = [[tensor] for tensor in (carry.x, carry.logits) if tensor is not None] if carry else []
    found = [logits, [loss], [gradient.clone() for gradient in gradients], *carried]

    # The first update has the size of the rate even where a gradient is mere rounding. So the weights stand for them.
    before = [weight.detach().clone() for weight in weights]
    optimizer.step([weight.clone() for weight in before], _RATE)
    return [*found, [weight.detach() - old for weight, old in zip(weights, before, strict=True)]]


def _in_mid_course(backend: Backend, config: TrialConfig, batch: Batch) -> Carry:
    """Every other example is in a later segment."""
    carry = new_carry(backend, config, batch)
    with torch.no_grad():
        backend.forward(Resumed(**vars(batch), carry=carry), Run(1))
    carry.fresh[::2] = False
    return carry
