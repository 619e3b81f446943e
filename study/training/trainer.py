"""Trains one trial, from one evaluation to the next."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from fractions import Fraction

import torch

from search_spaces.slices import slices
from search_spaces.trial import TrialConfig
from study.training.checkpoint import Checkpoint, Header, build_model
from study.training.evaluation import Examiner
from study.training.loss import loss_and_gradients, rows_at_once
from study.training.optimizer import Optimizer, learning_rate
from study.training.report import Assignment, Report, Score
from tasks.draws import Draws, Split, key

# Clipping and layer norm keep most blow-ups finite, so a loss this many times that of guessing counts too.
_DIVERGED = 100


class Trainer:
    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        self.assignment, self.device = assignment, device
        self.config = TrialConfig.model_validate(assignment.config)
        self.model = build_model(self.config, assignment.seed).to(device)
        self.optimizer = Optimizer(self.model, self.config.train)
        self.step = self.flops = self._evaluated_step = 0
        self._loss_sum = torch.zeros((), device=device)  # since the last evaluation
        self._sound = self._copy_weights()  # as they were at the last evaluation, in case of divergence

        # Evaluations and rungs fall on whole units of the budget, so that none drifts or is skipped.
        times = assignment.exam.times
        self._rungs = [self._units(rung) for rung in assignment.asha.rungs()] if assignment.asha else []
        self._marks = sorted({*self._rungs, *(self._units(Fraction(i + 1, times)) for i in range(times))})

    @property
    def spent(self) -> int:
        """In the budget's unit: steps or FLOPs."""
        return self.step if self.config.budget.steps else self.flops

    @property
    def progress(self) -> float:
        return min(1.0, self.spent / self.config.budget.amount)

    def advance(self, interrupt: Callable[[], bool] = lambda: False) -> Report:
        """Trains up to the next evaluation and makes it, unless `interrupt` is true after some step."""
        before = self.spent
        mark = self._marks[bisect_right(self._marks, before)]
        while True:
            self.train_step()
            if self.spent >= mark:
                return self._evaluate(tuple(i for i, at in enumerate(self._rungs) if before < at <= self.spent))
            if interrupt():
                return self.position()

    def position(self) -> Report:
        return Report(self.step, self.flops, self.progress)

    def run(self) -> Iterator[Report]:
        """The report of each evaluation, to the trial's end."""
        while not (report := self.advance()).outcome:
            yield report
        yield report

    def train_step(self) -> None:
        """One update. It reads no value back from the device."""
        config, seed = self.config, self.assignment.seed
        levels = config.levels_at(self.progress)
        if config.model.loop.kind == "aligned":  # the examples of a batch share their unroll count
            level = levels[key(seed, "level", self.step) % len(levels)]
            levels = range(level, level + 1)
        counts = config.model.loop.counts(levels.start)
        unrolls = counts[key(seed, "unrolls", self.step) % len(counts)]

        draws = Draws.at(seed, "train", self.step, config.train.batch_size, self.device)
        batch = config.task.encode(config.task.draw(draws, levels), config.layout, levels)
        rows = rows_at_once(config.train.batch_size, config.layout.length, self.device)
        loss, gradients = loss_and_gradients(
            self.model,
            self.optimizer.parameters.values(),
            batch,
            unrolls,
            config.train.dense_supervision,
            rows,
        )
        before = self.progress
        self.step += 1
        self.flops += config.step_flops(unrolls)
        self.optimizer.step(gradients, learning_rate(config.train, before, self.progress))
        self._loss_sum += loss

    def checkpoint(self) -> Checkpoint:
        header = Header(self.assignment.config, self.assignment.seed, self.step, self.flops, self._evaluated_step)
        parts = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state,
            "trainer": {"loss_sum": self._loss_sum},
        }
        if self.step != self._evaluated_step:
            parts["sound"] = self._sound
        return Checkpoint(header, parts)

    def restore(self, checkpoint: Checkpoint) -> None:
        header, parts = checkpoint.header, checkpoint.parts
        self.step, self.flops, self._evaluated_step = header.step, header.flops, header.evaluated_step
        self.model.load_state_dict(parts["model"])
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(parts["optimizer"][name])
        self._loss_sum.copy_(parts["trainer"]["loss_sum"])
        self._sound = parts.get("sound") or self._copy_weights()

    def _evaluate(self, rungs: tuple[int, ...]) -> Report:
        loss = float(self._loss_sum) / (self.step - self._evaluated_step)
        self._loss_sum.zero_()
        self._evaluated_step = self.step
        healthy = loss < _DIVERGED * math.log(self.config.layout.classes)  # false of NaN too
        metrics = {name: score.value for name, score in self._score("val").items()} if healthy else {}
        diverged = not {"val/loss", self.assignment.objective or "val/loss"} <= metrics.keys()
        if diverged:
            self.model.load_state_dict(self._sound)
            metrics, rungs = {}, ()
        else:
            self._sound = self._copy_weights()
            metrics["train/loss"] = loss

        ended = diverged or self.spent >= self.config.budget.amount
        scores = self._score("test") if ended and not self.assignment.objective else {}
        return Report(
            self.step,
            self.flops,
            self.progress,
            metrics=metrics | {name: score.value for name, score in scores.items()},
            rungs=rungs,
            scores=scores,
            outcome="diverged" if diverged else "completed" if ended else None,
            needs_checkpoint=ended or bool(rungs),
        )

    def _score(self, split: Split) -> dict[str, Score]:
        exam = self.assignment.exam
        return Examiner(self.model, self.config, exam.seed).scores(slices(self.config.task, exam, split), split)

    def _units(self, share: Fraction) -> int:
        return math.ceil(share * self.config.budget.amount)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
