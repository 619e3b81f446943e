"""What can be read from an encoder, and what the decoder loses when that is erased.

A probe is fitted on training examples and scored on test examples, from the mean of a layer over positions.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from models.encoder_decoder import EncoderDecoder
from search_spaces.schema import Eval
from search_spaces.slices import slices
from search_spaces.trial import TrialConfig
from study.training.checkpoint import build_model
from study.training.evaluation import Examiner, score_of, sheets
from study.training.optimizer import adamw_step
from study.training.report import Score
from tasks.draws import Split

_MOST_EXAMPLES = 2048
_RIDGE = 1e-3
_HIDDEN, _STEPS, _ROWS, _RATE = 64, 300, 128, 0.01

Labels = dict[str, Tensor]


def _whitening(states: Tensor) -> tuple[Tensor, Tensor]:
    """For [layers, examples, width]: the mean, and the matrix that makes the directions alike in variance."""
    mean = states.mean(1, keepdim=True)
    variances, directions = torch.linalg.eigh(((states - mean).mT @ (states - mean)).double() / states.shape[1])
    floor = _RIDGE * variances.mean(-1, keepdim=True) + 1e-12
    return mean, (directions * (variances.clamp(min=0) + floor).rsqrt()[:, None]).float()


def _linear(white: Tensor, wanted: Tensor) -> Tensor:
    """Ridge regression, which on whitened states is one product. Returns [layers, width, classes]."""
    return white.mT @ (wanted - wanted.mean(0)) / len(wanted)


def _nonlinear(white: Tensor, labels: Labels, sizes: list[int], asked: Tensor) -> Tensor:
    """Trains one hidden layer for each of the encoder's, and returns their logits on `asked`."""
    generator, (layers, examples, width) = torch.Generator().manual_seed(0), white.shape
    shapes = [(width, _HIDDEN), (1, _HIDDEN), (_HIDDEN, sum(sizes)), (1, sum(sizes))]
    weights = [(0.1 * torch.randn(layers, *shape, generator=generator)).requires_grad_() for shape in shapes]
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    steps = [torch.zeros(()) for _ in weights]

    def logits(x: Tensor) -> Tensor:
        return (x @ weights[0] + weights[1]).relu() @ weights[2] + weights[3]

    for step, rows in enumerate(torch.randint(examples, (_STEPS, _ROWS), generator=generator)):
        parts = zip(logits(white[:, rows]).split(sizes, -1), labels.values(), strict=True)
        loss = torch.stack([F.cross_entropy(part.mT, right[rows].expand(layers, -1)) for part, right in parts]).sum()
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, weights)]
        adamw_step(weights, gradients, (means, squares, steps), _RATE * (1 - step / _STEPS), decay=0.1)
    return logits(asked).detach()


def probe(fit: tuple[Tensor, Labels], test: tuple[Tensor, Labels]) -> dict[str, Score]:
    """Accuracy by `FEATURE.layer_N.KIND`, from states [layers, examples, width] and their labels."""
    (states, labels), (mean, matrix) = fit, _whitening(fit[0])
    white, asked = (states - mean) @ matrix, (test[0] - mean) @ matrix
    wanted = [F.one_hot(right).float() for right in labels.values()]
    sizes, joined = [each.shape[1] for each in wanted], torch.cat(wanted, dim=1)
    logits = {
        "linear": asked @ _linear(white, joined) + joined.mean(0),
        "nonlinear": _nonlinear(white, labels, sizes, asked),
    }
    return {
        f"{name}.layer_{layer}.{kind}": score_of(guesses == test[1][name])
        for kind, found in logits.items()
        for name, part in zip(labels, found.split(sizes, -1), strict=True)
        for layer, guesses in enumerate(part.argmax(-1))
    }


class Prober:
    def __init__(self, model: EncoderDecoder, config: TrialConfig, exam: Eval, seed: int) -> None:
        self.model, self.config, self.exam, self.seed = model, config, exam, seed
        self.part = slices(config.task, exam, "test")[0]

    def scores(self) -> dict[str, Score]:
        """Each probe, beside the same on the untrained encoder, and the accuracy after each erasure."""
        fit, found = self._states(self.model, "train"), {}
        for name, score in probe(fit, self._states(self.model, "test")).items():
            control = found[f"test/probe.{name}.untrained/accuracy"] = self._untrained[name]
            found[f"test/probe.{name}/accuracy"] = replace(
                score, shortcut=control.value, shortcut_name="untrained_encoder"
            )
        (feature, labels), last = next(iter(fit[1].items())), fit[0][-1:]
        mean, matrix = _whitening(last)
        probed = _linear((last - mean) @ matrix, (labels == labels.max()).float()[:, None]).flatten()
        chance = torch.randn(len(probed), generator=torch.Generator().manual_seed(self.seed))
        # Both are directions of the whitened states. In the raw ones a probe's direction has little variance,
        # so that erasing it would remove less than erasing a random one.
        for name, direction in {feature: probed, "random": chance}.items():
            unit = F.normalize(direction, dim=0)
            read, write = matrix[0] @ unit, torch.linalg.solve(matrix[0].T, unit)
            found[f"test/erased_{name}/accuracy"] = self._erased(mean.flatten(), read, write)
        return found

    @cached_property
    def _untrained(self) -> dict[str, Score]:
        model = build_model(self.config, self.seed).to(self.model.encoder.tokens.weight.device)
        assert isinstance(model, EncoderDecoder)
        return probe(self._states(model, "train"), self._states(model, "test"))

    @torch.no_grad()
    def _states(self, model: EncoderDecoder, split: Split) -> tuple[Tensor, Labels]:
        part = replace(self.part, examples=min(self.part.examples, _MOST_EXAMPLES))
        exam, device = list(sheets(part, self.config, self.exam.seed, split)), model.encoder.tokens.weight.device
        unrolls, features = (
            self.config.model.most_unrolls(self.config.layout),
            [part.task.features(s.problems) for s in exam],
        )
        states = [model.layers(sheet.batch.tokens.to(device), unrolls).mean(1).cpu() for sheet in exam]
        return torch.cat(states, dim=1), {name: torch.cat([own[name] for own in features]) for name in features[0]}

    def _erased(self, mean: Tensor, read: Tensor, write: Tensor) -> Score:
        """With the encoder's output moved along `write`, until `read` finds the mean in what a probe sees."""

        def erase(states: Tensor) -> Tensor:
            return states - ((states.mean(0) - mean.to(states)) @ read.to(states))[..., None] * write.to(states)

        before, self.model.edit = self.model.edit, erase
        try:
            return Examiner(self.model, self.config, self.exam.seed).scores([self.part], "test")["test/accuracy"]
        finally:
            self.model.edit = before
