"""Trains one trial, from one evaluation to the next."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import nn

from models.backend import Backend
from models.loss import losses_of
from search_spaces.spec.metrics import TRAINING_LOSS, VALIDATION_LOSS, metric_name
from search_spaces.spec.schedules import learning_rate
from search_spaces.spec.slices import slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.training.backends import training_backend
from study.training.checkpoint import Checkpoint, TrialState, build_model, load_weights, stored_weights
from study.training.device import training_dtype
from study.training.interface import Assignment, Result, Score
from study.training.scoring.evaluation import Evaluator
from study.training.scoring.scorers import Moment, scorers_for
from study.training.stages import ReadDonor, Stages
from study.training.steps.captured import CapturedUpdates
from study.training.steps.kernel_steps import KernelSteps, kernel_can_take_steps
from study.training.steps.step import Updates
from study.training.steps.stream import Stream
from study.training.timeline import Timeline
from tasks.batch import IGNORE
from tasks.reading.files import Files

# Clipping and layer norm keep most blow-ups finite. So a trial has also diverged if its loss is this many times the
# baseline, which is the loss of a network that outputs only zeros.
_DIVERGENCE_FACTOR = 100
_BASELINE_TARGETS = 32
_LEAST_BASELINE = math.log(2)  # as with two classes. A log-likelihood of real targets can be near 0 by chance
_LAST_FINITE = "sound"  # the name of this part in stored checkpoints


class Trainer:
    """Holds one trial's network, optimizer and data. `advance` trains it, and `checkpoint` and `restore` save it."""

    def __init__(
        self,
        assignment: Assignment,
        device: torch.device,
        files: Files | None = None,
        read_donor: ReadDonor | None = None,
        make_stream: Callable[[Splits, int, torch.device], Stream] = Stream,
        make_backend: Callable[[nn.Module, TrialConfig, str, torch.dtype], Backend] = training_backend,
    ) -> None:
        files = files or Files()
        self.assignment = assignment
        self.device = device
        config = TrialConfig.of(assignment.config, files)
        self.config = config
        splits = Splits(config, assignment.evaluation, files)
        self.state = TrialState(
            assignment.config,
            assignment.seed,
            hardest=config.trained.hardest,
            splits=assignment.evaluation.splits,
            vocabulary_id=config.layout.vocabulary_id,
            scored_files=assignment.evaluation.with_files(),
        )
        self.timeline = Timeline(config, assignment)
        self.stream = make_stream(splits, assignment.seed, device)

        self.model = build_model(config, assignment.seed).to(device)
        precision_name = assignment.precision if config.train.precision == "auto" else config.train.precision
        precision = training_dtype(precision_name, device)
        self.backend = make_backend(self.model, config, assignment.backend or config.train.backend, precision)
        if not config.budget.trains:
            self.model.requires_grad_(False)  # so that no optimizer's state is made
        self.stages = Stages(self.model, config, self.state, files, read_donor)
        self.stages.begin(0)
        self.stages.take_snapshots(0)
        self._loss_sum = torch.zeros((), device=device)  # since the last evaluation
        self._start_learning()

        self.evaluator = Evaluator(self.backend, splits, self.state, assignment.compared)
        self.scorers = scorers_for(assignment, self.evaluator, self.state)
        self._last_finite = self._copy_weights()  # a trial that diverges goes back to its last evaluation's weights

    @property
    def spent(self) -> int:
        """The budget spent so far, in the budget's unit: steps or FLOPs."""
        return self.state.flops if self.config.budget.flops else self.state.step

    def advance(self, interrupt: Callable[[], bool] = lambda: False) -> Result:
        """Trains up to the next evaluation, and evaluates.

        If `interrupt` returns true after a step, training stops there, and the result has no metrics.
        """
        start = self.spent
        # A stage begins only now, so that the last checkpoint of the stage before it has that stage's weights.
        if self.stages.advance_to(self.timeline.stage_at(start)):
            self._start_learning()
        for pause in self.timeline.pauses_after(start):
            while self.spent < pause:
                if self.spent > start and interrupt():
                    self.updates.finish()
                    return self.position()
                self._issue_step()
            self.updates.finish()
            self.stages.take_snapshots(self.spent)
        with self.optimizer.averaged():
            return self._evaluate(start)

    def train_steps(self, count: int = 1) -> None:
        """Takes some steps, with no evaluation.

        Nothing is read back from the device, except the unroll count of a loop that may end early.
        """
        for _ in range(count):
            self._issue_step()
        self.updates.finish()

    def _issue_step(self) -> None:
        """Hands the next step to `updates`, which may defer it until `finish`, and charges it to the budget."""
        state = self.state
        spent = self.spent
        before = self.timeline.stage_progress(state.stage, spent)
        rows, unrolls = self.stream.rows(state.stage, state.stage_start, state.step, before)
        update_flops = self._optimizer_flops if self.config.train.charge_optimizer else 0

        def rate_of(flops: int) -> float:
            cost = 1 if self.config.budget.steps else flops + update_flops
            after = self.timeline.stage_progress(state.stage, spent + cost)
            return learning_rate(self.config.train, before, after)

        state.flops += self.updates.take(rows, unrolls, rate_of) + update_flops
        state.step += 1
        state.optimizer_flops += self._optimizer_flops

    def run(self) -> Iterator[Result]:
        """Trains to the trial's end, and yields the result of each evaluation."""
        while True:
            result = self.advance()
            yield result
            if result.outcome:
                return

    def position(self) -> Result:
        """How far the trial has come, as a result without metrics."""
        return Result(self.state.step, self.state.flops, self._progress(), self.timeline.stage_at(self.spent))

    def validate(self) -> dict[str, Score]:
        with self.optimizer.averaged():
            return self.evaluator.scores(slices(self.config.task, self.assignment.evaluation, "val"), "val")

    def test(self, ended: bool, diverged: bool = False, stage_points: int = 1) -> dict[str, Score]:
        """The test scores that are due now. A search trial has none. `Moment` describes the arguments."""
        moment = Moment(self.timeline.tests_by(self.spent), ended, diverged, stage_points)
        scores: dict[str, Score] = {}
        with self.optimizer.averaged():
            for scorer in self.scorers:
                scores |= scorer(moment) | scores  # if two scorers give the same metric, the first one wins
        return scores

    def checkpoint(self) -> Checkpoint:
        """The trial's whole state. Its part `model` has the weights that are scored.

        With `train.ema` those are the averaged weights, and the part `optimizer` has the raw ones in their place.
        """
        with self.optimizer.averaged():
            parts = {
                "model": self._copy_weights(),
                "optimizer": {name: tensor.clone() for name, tensor in self.optimizer.state.items()},
                "trainer": {"loss_sum": self._loss_sum},
                "kept": self.stages.snapshots,
                "segments": dict(self.learner.state()),
            }
        if self.state.step != self.state.evaluated_step:
            parts[_LAST_FINITE] = self._last_finite
        return Checkpoint(self.state, parts)

    def restore(self, checkpoint: Checkpoint) -> None:
        parts = checkpoint.parts
        vars(self.state).update(copy.deepcopy(vars(checkpoint.state)))  # in place, as the stages and scorers share it
        self.stages.snapshots = parts.get("kept", {})
        self.stages.freeze(self.state.stage)
        self._start_learning()
        with self.optimizer.averaged():
            load_weights(self.model, self.config, parts["model"])
            self.optimizer.restore(parts.get("optimizer", {}))
            self._last_finite = parts.get(_LAST_FINITE) or self._copy_weights()
        if self.learner.slots:
            self.learner.slots.restore(parts.get("segments", {}))
        self._loss_sum.copy_(parts["trainer"]["loss_sum"])

    def _start_learning(self) -> None:
        """Sets up the steps for the parameters that train now, with a fresh optimizer."""
        kind = Updates
        if self.backend.recorder:
            kind = CapturedUpdates
        elif kernel_can_take_steps(self.backend, self.config):
            kind = KernelSteps
        self.updates = kind(self.backend, self.config, self.state, self._loss_sum)
        self.learner = self.updates.learner
        self.optimizer = self.updates.optimizer
        self._optimizer_flops = self.config.optimizer_flops(self.state.stage)

    def _evaluate(self, start: int) -> Result:
        """Scores the network and makes the result. `start` is the budget spent when `advance` was called."""
        metrics = self._finite_metrics()
        diverged = not metrics
        if diverged:
            load_weights(self.model, self.config, self._last_finite)
        else:
            self._last_finite = self._copy_weights()

        ended = diverged or self.spent >= self.timeline.end
        scores = {}
        if ended or self.timeline.tests_by(self.spent) > self.timeline.tests_by(start):
            scores = self.test(ended, diverged, self.timeline.stage_points_between(start, self.spent))
        rungs = () if diverged else self.timeline.rungs_between(start, self.spent)
        # A donor that diverged lends its last finite weights at all the points that it did not reach.
        borrowed_at = self.timeline.borrowings_between(start, self.timeline.end if ended else self.spent)
        stage_ended = self.timeline.stage_at(self.spent) != self.state.stage
        return Result(
            self.state.step,
            self.state.flops,
            self._progress(),
            self.state.stage,
            metrics=metrics | {name: score.value for name, score in scores.items()},
            rungs=rungs,
            scores=scores if ended else {},
            outcome="diverged" if diverged else "completed" if ended else None,
            needs_checkpoint=ended or stage_ended or bool(rungs or borrowed_at),
            borrowed_at=borrowed_at,
            hardest=max(self.state.hardest, self.config.trained.hardest),
        )

    def _finite_metrics(self) -> dict[str, float]:
        """The validation metrics and the training loss, or nothing if the trial has diverged."""
        steps = self.state.step - self.state.evaluated_step
        loss = float(self._loss_sum) / max(1, steps)
        self._loss_sum.zero_()
        self.state.evaluated_step = self.state.step
        if not loss < self._loss_of_divergence:  # written so that NaN counts as diverged
            return {}
        metrics = {name: score.value for name, score in self.validate().items()}
        if VALIDATION_LOSS not in metrics:
            return {}
        module_metrics = {metric_name("train", name): float(value) for name, value in self.backend.metrics.items()}
        finite = {name: value for name, value in module_metrics.items() if math.isfinite(value)}
        return metrics | finite | ({TRAINING_LOSS: loss} if steps else {})

    @cached_property
    def _loss_of_divergence(self) -> float:
        """The mean training loss at which the trial counts as diverged."""
        targets = self.config.example(_BASELINE_TARGETS).targets
        targets = targets[targets != IGNORE][None, -_BASELINE_TARGETS:]  # [1, targets]
        zeros = torch.zeros(*targets.shape, self.config.layout.classes)
        baseline = abs(float(losses_of(self.config.task.loss, zeros, targets).mean()))
        return math.inf if math.isnan(baseline) else _DIVERGENCE_FACTOR * max(baseline, _LEAST_BASELINE)

    def _progress(self) -> float:
        return min(1.0, self.spent / self.timeline.end) if self.timeline.end else 1.0

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in stored_weights(self.model, self.config).items()}
