"""Probes of what an encoder's layers represent, and the decoder's accuracy once a probed feature is erased.

A probe reads a layer's mean over positions. It is fitted on training examples, and scored on test examples.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.inspection import encoder_layers
from models.update_rules import adamw_step
from search_spaces.spec.metrics import ACCURACY, erasure_metric, on_test, probe_metric
from search_spaces.spec.slices import RANDOM_DIRECTION, Slice
from study.training.backends import reference_backend
from study.training.checkpoint import build_model
from study.training.interface import Score
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.evaluation import Evaluator, Scores, score_of
from tasks.draws import Split

_MOST_EXAMPLES = 2048
_RIDGE = 1e-3
# The nonlinear probe, and its training.
_HIDDEN = 64
_STEPS = 300
_BATCH_SIZE = 128
_RATE = 0.01


class Labelled(NamedTuple):
    states: Tensor  # [layers, examples, width]
    labels: dict[str, Tensor]  # each feature's class for each example


class Probe(NamedTuple):
    feature: str
    layer: int
    kind: str


def _whitening(states: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [layers, 1, width] and the whitening matrix [layers, width, width] of [layers, examples, width]."""
    mean = states.mean(1, keepdim=True)
    centered = states - mean
    variances, directions = torch.linalg.eigh((centered.mT @ centered).double() / states.shape[1])
    floor = _RIDGE * variances.mean(-1, keepdim=True) + 1e-12
    return mean, (directions * (variances.clamp(min=0) + floor).rsqrt()[:, None]).float()


def _linear(white: Tensor, targets: Tensor) -> Tensor:
    """The weights of a ridge regression, [layers, width, classes]. On whitened states it is one matrix product."""
    return white.mT @ (targets - targets.mean(0)) / len(targets)


def _nonlinear(white: Tensor, labels: dict[str, Tensor], sizes: list[int], white_test: Tensor) -> Tensor:
    """Trains an MLP with one hidden layer on each layer's states. Returns its logits on `white_test`."""
    generator = torch.Generator().manual_seed(0)
    layers, examples, width = white.shape
    shapes = [(width, _HIDDEN), (1, _HIDDEN), (_HIDDEN, sum(sizes)), (1, sum(sizes))]
    weights = [(0.1 * torch.randn(layers, *shape, generator=generator)).requires_grad_() for shape in shapes]
    means = [torch.zeros_like(weight) for weight in weights]
    squares = [torch.zeros_like(weight) for weight in weights]
    steps = [torch.zeros(()) for _ in weights]

    def logits(x: Tensor) -> Tensor:
        return (x @ weights[0] + weights[1]).relu() @ weights[2] + weights[3]

    for step, rows in enumerate(torch.randint(examples, (_STEPS, _BATCH_SIZE), generator=generator)):
        by_feature = zip(logits(white[:, rows]).split(sizes, -1), labels.values(), strict=True)
        losses = [F.cross_entropy(own.mT, right[rows].expand(layers, -1)) for own, right in by_feature]
        gradients = [each.contiguous() for each in torch.autograd.grad(torch.stack(losses).sum(), weights)]
        adamw_step(weights, gradients, (means, squares, steps), _RATE * (1 - step / _STEPS), 0.1, (0.9, 0.99))
    return logits(white_test).detach()


def probe(fit: Labelled, test: Labelled) -> dict[Probe, Score]:
    """Fits a linear and a nonlinear probe for each feature and layer, and returns each one's test accuracy."""
    mean, matrix = _whitening(fit.states)
    white = (fit.states - mean) @ matrix
    white_test = (test.states - mean) @ matrix
    one_hot = [F.one_hot(right).float() for right in fit.labels.values()]
    sizes = [each.shape[1] for each in one_hot]
    targets = torch.cat(one_hot, dim=1)
    by_kind = {
        "linear": white_test @ _linear(white, targets) + targets.mean(0),
        "nonlinear": _nonlinear(white, fit.labels, sizes, white_test),
    }
    scores = {}
    for kind, logits in by_kind.items():
        for feature, own in zip(fit.labels, logits.split(sizes, -1), strict=True):
            for layer, guesses in enumerate(own.argmax(-1)):
                scores[Probe(feature, layer, kind)] = score_of(guesses == test.labels[feature])
    return scores


class Prober:
    """Probes the encoder of an encoder-decoder, on one slice."""

    def __init__(self, evaluator: Evaluator, part: Slice, seed: int) -> None:
        self.evaluator = evaluator
        self.config = evaluator.config
        self.model: Any = evaluator.backend.network
        self.part = part
        self.seed = seed

    def scores(self) -> Scores:
        """The slice's scores, each probe's accuracy with its control on the untrained encoder, and the erasures."""
        found = self.evaluator.scores([self.part], "test")
        fit = self._labelled(self.model, "train")
        for name, score in probe(fit, self._labelled(self.model, "test")).items():
            control = self._untrained[name]
            found[probe_metric(*name, untrained=True)] = control
            found[probe_metric(*name)] = replace(score, shortcut=control.value, shortcut_name="untrained_encoder")
        return found | self._erasures(fit)

    def _erasures(self, fit: Labelled) -> Scores:
        """The model's accuracy with the first feature's direction erased, and with a random direction erased."""
        feature, labels = next(iter(fit.labels.items()))
        last_layer = fit.states[-1:]
        mean, matrix = _whitening(last_layer)
        probed = _linear((last_layer - mean) @ matrix, (labels == labels.max()).float()[:, None]).flatten()
        random_direction = torch.randn(len(probed), generator=torch.Generator().manual_seed(self.seed))
        # Both are directions of the whitened states. In the raw ones a probe's direction has little variance,
        # so that erasing it would remove less than erasing a random one.
        scores = {}
        for name, direction in {feature: probed, RANDOM_DIRECTION: random_direction}.items():
            unit = F.normalize(direction, dim=0)
            read = matrix[0] @ unit
            write = torch.linalg.solve(matrix[0].T, unit)
            scores[erasure_metric(name)] = self._erased(mean.flatten(), read, write)
        return scores

    @cached_property
    def _untrained(self) -> dict[Probe, Score]:
        """The probes' accuracies on an encoder that has its initial weights."""
        model = build_model(self.config, self.seed).to(self.evaluator.backend.device)
        return probe(self._labelled(model, "train"), self._labelled(model, "test"))

    def _labelled(self, model: Any, split: Split) -> Labelled:
        part = replace(self.part, examples=min(self.part.examples, _MOST_EXAMPLES), data=None)
        unrolls = self.config.model.most_unrolls(self.config.layout)
        states = []
        features = []
        for examples in eval_batches(part, self.evaluator.splits, split):
            batch = examples.batch.to(self.evaluator.backend.device)
            states.append(encoder_layers(model, batch, unrolls).mean(2).cpu())
            features.append(part.task.features(examples.problems))
        labels = {name: torch.cat([own[name] for own in features]) for name in features[0]}
        return Labelled(torch.cat(states, dim=1), labels)

    def _erased(self, mean: Tensor, read: Tensor, write: Tensor) -> Score:
        """The model's accuracy with one direction erased from the encoder's output.

        Each example's output is moved along `write`, until its mean over positions has the same projection on `read` as
        `mean` has.
        """

        def erase(_module: Any, _arguments: Any, states: Tensor) -> Tensor:
            excess = (states.mean(-2, keepdim=True) - mean.to(states)) @ read.to(states)
            return states - excess[..., None] * write.to(states)

        backend = reference_backend(self.model, self.config)  # a fast path runs no hook
        reference = Evaluator(backend, self.evaluator.splits)
        with self.model.encoder.head.register_forward_hook(erase):  # an encoder's head passes its output on
            return reference.scores([self.part], "test")[on_test(ACCURACY)]
