"""Trains one trial, from one evaluation to the next."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from fractions import Fraction

import torch

from search_spaces.schema import share
from search_spaces.slices import slices
from search_spaces.trial import TrialConfig
from study.training.checkpoint import Checkpoint, Header, build_model
from study.training.compiled import accelerated
from study.training.device import seed_noise
from study.training.loss import rows_at_once
from study.training.optimizer import Optimizer, learning_rate
from study.training.report import Assignment, Report, Score
from study.training.stream import Stream
from study.training.surgery import Lender, Surgeon
from study.training.testing import Tester
from tasks.draws import key

# Clipping and layer norm keep most blow-ups finite, so a loss this many times that of guessing counts too.
_DIVERGED = 100


class Trainer:
    def __init__(self, assignment: Assignment, device: torch.device, lender: Lender | None = None) -> None:
        self.assignment, self.device = assignment, device
        self.config = TrialConfig.model_validate(assignment.config)
        self.model = build_model(self.config, assignment.seed).to(device)
        self.surgeon = Surgeon(self.model, self.config, assignment.seed, lender)
        self.surgeon.operate(0)
        self.surgeon.keep(-1, 0)
        self.optimizer = Optimizer(self.model, self.config.train)
        self.stream = Stream(self.config, assignment.seed, device)
        self.tester = Tester(self.model, self.config, assignment)
        self.gradients = accelerated(self.model, device)
        self.step = self.flops = self.optimizer_flops = self._evaluated_step = self._stage_start = self._begun = 0
        self._loss_sum = torch.zeros((), device=device)  # since the last evaluation
        self._sound = self._copy_weights()  # as they were at the last evaluation, in case of divergence

        units, times = self.config.budget.units, assignment.exam.times
        self._rungs = [units(rung) for rung in assignment.asha.rungs()] if assignment.asha else []
        self._ends = [units(end) for end in self.config.stage_ends]
        self._lends = {at: units(share(at)) for at in assignment.lends}
        evenly = (units(Fraction(i + 1, times)) for i in range(times))
        self._marks = sorted({*self._rungs, *self._ends, *self._lends.values(), *evenly})

    @property
    def spent(self) -> int:
        """In the budget's unit: steps or FLOPs."""
        return self.step if self.config.budget.steps else self.flops

    @property
    def progress(self) -> float:
        return min(1.0, self.spent / self.config.budget.amount)

    @property
    def stage(self) -> int:
        """The one that the next step belongs to."""
        return min(bisect_right(self._ends, self.spent), len(self._ends) - 1)

    def _stage_progress(self, stage: int) -> float:
        """The rate and the curriculum start again with each stage, so that stages are trained alike."""
        start = self._ends[stage - 1] if stage else 0
        return min(1.0, (self.spent - start) / max(1, self._ends[stage] - start))

    def advance(self, interrupt: Callable[[], bool] = lambda: False) -> Report:
        """Trains up to the next evaluation and makes it, unless `interrupt` is true after some step."""
        before, stage = self.spent, self.stage
        mark = self._marks[bisect_right(self._marks, before)]
        while True:
            self.train_step()
            if self.spent >= mark:
                return self._evaluate(stage, before)
            if interrupt():
                return self.position()

    def position(self) -> Report:
        return Report(self.step, self.flops, self.progress, self.stage)

    def run(self) -> Iterator[Report]:
        """The report of each evaluation, to the trial's end."""
        while not (report := self.advance()).outcome:
            yield report
        yield report

    def train_step(self) -> None:
        """One update. It reads no value back from the device."""
        config, seed, stage = self.config, self.assignment.seed, self.stage
        while self._begun < stage:  # not at the end of the stage before, whose last checkpoint is still its own
            self._begun += 1
            if self.surgeon.operate(self._begun):
                self.optimizer = Optimizer(self.model, config.train)
        spent, before = self.spent, self._stage_progress(stage)
        levels = config.levels_at(self.stream.tasks[stage], before)
        if config.model.loop.kind == "aligned":  # the examples of a batch share their unroll count
            level = levels[key(seed, "level", self.step) % len(levels)]
            levels = range(level, level + 1)
        counts = config.model.loop.counts(levels.start)
        unrolls = counts[key(seed, "unrolls", self.step) % len(counts)]

        batch = self.stream.batch(stage, self.step - self._stage_start, levels)
        flops = config.step_flops(unrolls, stage)
        rows = rows_at_once(config.train.batch_size, config.layout.length, self.device, flops)
        seed_noise(self.device, key(seed, "network", self.step))
        loss, gradients = self.gradients(
            self.optimizer.parameters.values(), batch, unrolls, config.dense, rows, config.layout.ahead
        )
        self.step += 1
        self.flops += flops
        self.optimizer_flops += self.optimizer.flops
        self.optimizer.step(gradients, learning_rate(config.train, before, self._stage_progress(stage)))
        self._loss_sum += loss
        self.surgeon.keep(spent, self.spent)
        if self.stage != stage:
            self._stage_start = self.step

    def checkpoint(self) -> Checkpoint:
        header = Header(
            self.assignment.config,
            self.assignment.seed,
            self.step,
            self.flops,
            self._evaluated_step,
            self._stage_start,
            self.tester.history,
            self.tester.curve,
            self._begun,
            self.optimizer_flops,
            self.surgeon.donors,
        )
        parts = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state,
            "trainer": {"loss_sum": self._loss_sum},
            "kept": self.surgeon.kept,
        }
        if self.step != self._evaluated_step:
            parts["sound"] = self._sound
        return Checkpoint(header, parts)

    def restore(self, checkpoint: Checkpoint) -> None:
        header, parts = checkpoint.header, checkpoint.parts
        self.step, self.flops, self._evaluated_step = header.step, header.flops, header.evaluated_step
        self._stage_start, self._begun, self.optimizer_flops = header.stage_start, header.stage, header.optimizer_flops
        self.surgeon.kept, self.surgeon.donors = parts.get("kept", {}), header.donors
        self.surgeon.freeze(self._begun)
        self.optimizer = Optimizer(self.model, self.config.train)
        self.tester.curve = header.curve
        self.tester.history = [
            (stage, {name: [Score(**score) for score in scores] for name, scores in row.items()})
            for stage, row in header.history
        ]
        self.model.load_state_dict(parts["model"])
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(parts["optimizer"][name])
        self._loss_sum.copy_(parts["trainer"]["loss_sum"])
        self._sound = parts.get("sound") or self._copy_weights()

    def _evaluate(self, stage: int, before: int) -> Report:
        """`before` is what was spent when this stretch of training began."""
        rungs = tuple(number for number, at in enumerate(self._rungs) if before < at <= self.spent)
        loss = float(self._loss_sum) / (self.step - self._evaluated_step)
        self._loss_sum.zero_()
        self._evaluated_step = self.step
        healthy = loss < _DIVERGED * math.log(self.config.layout.classes)  # false of NaN too
        metrics = {name: score.value for name, score in self.validate().items()} if healthy else {}
        diverged = not {"val/loss", self.assignment.objective or "val/loss"} <= metrics.keys()
        if diverged:
            self.model.load_state_dict(self._sound)
            metrics, rungs = {}, ()
        else:
            self._sound = self._copy_weights()
            metrics["train/loss"] = loss

        ended = diverged or self.spent >= self.config.budget.amount
        scores = {} if self.assignment.objective else self._test(stage, ended, diverged)
        # A donor that diverged lends its last sound weights for the points that it did not reach.
        lends = tuple(at for at, units in self._lends.items() if before < units and (units <= self.spent or ended))
        return Report(
            self.step,
            self.flops,
            self.progress,
            stage,
            metrics=metrics | {name: score.value for name, score in scores.items()},
            rungs=rungs,
            scores=scores if ended else {},
            outcome="diverged" if diverged else "completed" if ended else None,
            needs_checkpoint=ended or bool(rungs or lends) or self.stage != stage,
            lends=lends,
        )

    def _test(self, stage: int, ended: bool, diverged: bool) -> dict[str, Score]:
        number = bisect_right(self._marks, self.spent)
        scores = self.tester.scores(stage, self.step, self.flops, number, ended, diverged)
        costs = map(sum, zip(*self.surgeon.donors.values(), strict=True)) if ended else ()
        return scores | {
            f"test/donor_{unit}": Score(cost, 1, 0) for unit, cost in zip(("steps", "flops"), costs, strict=False)
        }

    def validate(self) -> dict[str, Score]:
        return self.tester.examiner.scores(slices(self.config.task, self.assignment.exam, "val"), "val")

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
