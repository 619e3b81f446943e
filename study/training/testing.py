"""What a confirm trial is asked on the test split, at each evaluation and at its end."""

import itertools
from collections.abc import Sequence

from torch import nn

from models.encoder_decoder import EncoderDecoder
from search_spaces.slices import slices, stage_slices
from search_spaces.trial import TrialConfig
from study.training.continual import Row, continual_scores
from study.training.evaluation import Examiner
from study.training.probes import Prober
from study.training.report import Assignment, Score


def time_to(threshold: float, curve: Sequence[Sequence[float]], end: Sequence[float]) -> dict[str, float]:
    """When a curve of (step, FLOPs, value) first reaches the threshold, by a straight line between evaluations.

    One that never does counts as `end`, which is less than the truth, and `threshold_reached` says so.
    """
    at, reached = end, False
    for before, after in itertools.pairwise([(0.0, 0.0, 0.0), *curve]):
        if reached := after[2] >= threshold:
            part = (threshold - before[2]) / (after[2] - before[2])
            at = [low + part * (high - low) for low, high in zip(before[:2], after[:2], strict=True)]
            break
    return {"steps_to_threshold": at[0], "flops_to_threshold": at[1], "threshold_reached": float(reached)}


class Tester:
    def __init__(self, model: nn.Module, config: TrialConfig, assignment: Assignment) -> None:
        self.config, self.exam, self.seed = config, assignment.exam, assignment.seed
        self.examiner = Examiner(model, config, self.exam.seed)
        probed = assignment.probed and isinstance(model, EncoderDecoder)
        self.prober = Prober(model, config, self.exam, self.seed) if probed else None  # type: ignore[arg-type]
        self.history: list[tuple[int, Row]] = []
        """The scores that the continual metrics are made from."""
        self.curve: list[list[float]] = []
        """The step, the FLOPs and the threshold's metric at each evaluation."""

    def scores(
        self, stage: int, step: int, flops: int, number: int, ended: bool, diverged: bool = False
    ) -> dict[str, Score]:
        """`number` counts the evaluations from 1. Probes run at the powers of 2, as early times matter most."""
        probing = self.prober and (ended or number.bit_count() == 1)
        parts, threshold = slices(self.config.task, self.exam, "test"), self.exam.threshold
        scores = self.examiner.scores(parts if ended else parts[: bool(threshold or probing)], "test")
        if threshold:
            self.curve.append([step, flops, scores[threshold.metric].value if threshold.metric in scores else 0])
            whole = (self.config.steps, self.config.flops) if diverged else (step, flops)
            times = time_to(threshold.value, self.curve, whole) if ended else {}
            scores |= {f"test/{name}": Score(value, 1, 0) for name, value in times.items()}
        return (
            scores | self._continual(stage, ended, diverged) | (self.prober.scores() if self.prober and probing else {})
        )

    def _continual(self, stage: int, ended: bool, diverged: bool) -> dict[str, Score]:
        if not (parts := stage_slices(self.config, self.exam, self.seed)):
            return {}
        scores = self.examiner.scores(parts, "test")
        row = {
            name: [scores[part.metric("test", part.task.continual_measures().get(name, measure))] for part in parts]
            for name, measure in self.config.task.continual_measures().items()
        }
        self.history.append((stage, row))
        return scores | (continual_scores(self.history, diverged) if ended else {})
