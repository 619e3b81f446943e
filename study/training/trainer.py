"""Trains one trial, from one evaluation to the next."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from fractions import Fraction

import torch

from search_spaces.slices import slices, stage_slices
from search_spaces.trial import TrialConfig
from study.training.checkpoint import Checkpoint, Header, build_model
from study.training.continual import Row, continual_scores
from study.training.evaluation import Examiner
from study.training.loss import loss_and_gradients, rows_at_once
from study.training.optimizer import Optimizer, learning_rate
from study.training.report import Assignment, Report, Score
from study.training.stream import Stream
from tasks.draws import Split, key

# Clipping and layer norm keep most blow-ups finite, so a loss this many times that of guessing counts too.
_DIVERGED = 100


class Trainer:
    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        self.assignment, self.device = assignment, device
        self.config = TrialConfig.model_validate(assignment.config)
        self.model = build_model(self.config, assignment.seed).to(device)
        self.optimizer = Optimizer(self.model, self.config.train)
        self.stream = Stream(self.config, assignment.seed, device)
        self.step = self.flops = self._evaluated_step = self._stage_start = 0
        self._history: list[tuple[int, Row]] = []
        self._loss_sum = torch.zeros((), device=device)  # since the last evaluation
        self._sound = self._copy_weights()  # as they were at the last evaluation, in case of divergence

        # Evaluations and rungs fall on whole units of the budget, so that none drifts or is skipped.
        times = assignment.exam.times
        self._rungs = [self._units(rung) for rung in assignment.asha.rungs()] if assignment.asha else []
        self._ends = [self._units(end) for end in self.config.stage_ends]
        self._marks = sorted({*self._rungs, *self._ends, *(self._units(Fraction(i + 1, times)) for i in range(times))})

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
                return self._evaluate(stage, tuple(i for i, at in enumerate(self._rungs) if before < at <= self.spent))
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
        before = self._stage_progress(stage)
        levels = config.levels_at(self.stream.tasks[stage], before)
        if config.model.loop.kind == "aligned":  # the examples of a batch share their unroll count
            level = levels[key(seed, "level", self.step) % len(levels)]
            levels = range(level, level + 1)
        counts = config.model.loop.counts(levels.start)
        unrolls = counts[key(seed, "unrolls", self.step) % len(counts)]

        batch = self.stream.batch(stage, self.step - self._stage_start, levels)
        rows = rows_at_once(config.train.batch_size, config.layout.length, self.device)
        loss, gradients = loss_and_gradients(
            self.model,
            self.optimizer.parameters.values(),
            batch,
            unrolls,
            config.train.dense_supervision,
            rows,
        )
        self.step += 1
        self.flops += config.step_flops(unrolls)
        self.optimizer.step(gradients, learning_rate(config.train, before, self._stage_progress(stage)))
        self._loss_sum += loss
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
            self._history,
        )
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
        self._stage_start = header.stage_start
        self._history = [
            (stage, {name: [Score(**score) for score in scores] for name, scores in row.items()})
            for stage, row in header.history
        ]
        self.model.load_state_dict(parts["model"])
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(parts["optimizer"][name])
        self._loss_sum.copy_(parts["trainer"]["loss_sum"])
        self._sound = parts.get("sound") or self._copy_weights()

    def _evaluate(self, stage: int, rungs: tuple[int, ...]) -> Report:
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
        scores = {} if self.assignment.objective else self._test(stage, ended)
        return Report(
            self.step,
            self.flops,
            self.progress,
            stage,
            metrics=metrics | {name: score.value for name, score in scores.items()},
            rungs=rungs,
            scores=scores if ended else {},
            outcome="diverged" if diverged else "completed" if ended else None,
            needs_checkpoint=ended or bool(rungs) or self.stage != stage,
        )

    def _test(self, stage: int, ended: bool) -> dict[str, Score]:
        """A confirm trial's test scores: on each stage's task at every evaluation, and all others at the end."""
        exam, scores = self.assignment.exam, {}
        if parts := stage_slices(self.config, exam, self.assignment.seed):
            scores = Examiner(self.model, self.config, exam.seed).scores(parts, "test")
            row = {
                name: [scores[part.metric("test", part.task.continual_measures().get(name, measure))] for part in parts]
                for name, measure in self.config.task.continual_measures().items()
            }
            self._history.append((stage, row))
            scores |= continual_scores(self._history) if ended else {}
        return self._score("test") | scores if ended else scores

    def _score(self, split: Split) -> dict[str, Score]:
        exam = self.assignment.exam
        return Examiner(self.model, self.config, exam.seed).scores(slices(self.config.task, exam, split), split)

    def _units(self, share: Fraction) -> int:
        return math.ceil(share * self.config.budget.amount)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
