"""Scores a model, and the shortcuts, on the examples of a split."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from search_spaces.slices import Slice
from search_spaces.trial import TrialConfig
from study.training.device import autocast
from study.training.loss import cross_entropy, rows_at_once
from study.training.report import Score
from tasks.base import IGNORE, Answers, Batch
from tasks.draws import Draws, Split

_MOST_ROWS = 1024


class Sheet(NamedTuple):
    """Problems of one difficulty, so that an aligned loop can answer them together."""

    levels: range
    problems: Any
    batch: Batch


def sheets(part: Slice, config: TrialConfig, seed: int, split: Split) -> Iterator[Sheet]:
    """A slice's examples, spread evenly over its difficulties. They depend on no model and no device."""
    levels = part.task.levels()
    for offset, level in enumerate(levels[: part.examples]):
        one = range(level, level + 1)
        for examples in torch.arange(offset, part.examples, len(levels)).split(_MOST_ROWS):
            problems = part.task.draw(Draws(seed, split, examples), one)
            yield Sheet(one, problems, part.task.encode(problems, config.layout, one))


@torch.no_grad()
def answer(model: nn.Module, batch: Batch, unrolls: tuple[int, ...]) -> list[tuple[Answers, Tensor]]:
    """For each unroll count, the model's answers and each example's loss, on the CPU."""
    device = next(model.parameters()).device
    rows = rows_at_once(len(batch.tokens), batch.tokens.shape[1], device)
    guesses, losses = [], []
    for start in range(0, len(batch.tokens), rows):
        piece = batch.rows(start, start + rows).to(device)
        with autocast(device):  # one long run passes through every shorter one
            logits = model(piece, max(unrolls), len(unrolls) > 1)
        if len(unrolls) > 1:
            logits = logits[[count - 1 for count in unrolls]]
        loss = cross_entropy(logits, piece.targets.expand(len(unrolls), -1, -1))
        losses.append(loss.sum(-1) / (piece.targets != IGNORE).sum(-1))
        guesses.append(logits.argmax(-1))
    return list(zip(map(Answers, torch.cat(guesses, 1).cpu()), torch.cat(losses, 1).cpu(), strict=True))


def _pooled(values: Iterable[dict[str, Tensor]]) -> dict[str, Score]:
    """Each measure's score over all the sheets. One that is not finite is left out."""
    parts = defaultdict(list)
    for sheet in values:
        for measure, value in sheet.items():
            parts[measure].append(value if measure == "loss" else value[~value.isnan()])
    joined = {measure: torch.cat(values).double() for measure, values in parts.items()}
    return {
        measure: Score(float(value.mean()), len(value), float(value.std(correction=0)))
        for measure, value in joined.items()
        if math.isfinite(value.mean())
    }


class Examiner:
    """Scores one model on slices."""

    def __init__(self, model: nn.Module, config: TrialConfig, seed: int) -> None:
        self.model, self.config, self.seed = model, config, seed

    def scores(self, parts: list[Slice], split: Split) -> dict[str, Score]:
        """Every metric of the slices. Test scores come with their best shortcut."""
        found = {}
        for part in parts:
            exam = list(sheets(part, self.config, self.seed, split))
            by_unrolls = self.sit(part, exam)
            if split == "test" and len(part.unrolls) > 1:
                by_unrolls["best_unrolls"] = self._at_best_unrolls(part, by_unrolls)
            shortcuts = self.best_shortcuts(part, exam) if split == "test" else {}
            for suffix, scores in by_unrolls.items():
                for measure, score in scores.items():
                    value, name = shortcuts.get(measure, (None, None))
                    found[part.metric(split, measure, suffix)] = replace(score, shortcut=value, shortcut_name=name)
        return found

    def sit(self, part: Slice, exam: list[Sheet]) -> dict[str, dict[str, Score]]:
        """The scores by measure, under the name of each unroll count, or under "" for the model's own."""
        suffixes = [f"unrolls_{count}" for count in part.unrolls] or [""]
        values = defaultdict(list)
        self.model.eval()
        for levels, problems, batch in exam:
            unrolls = part.unrolls or (self.config.model.loop.counts(levels.start)[-1],)
            for suffix, (answers, loss) in zip(suffixes, answer(self.model, batch, unrolls), strict=True):
                values[suffix].append({"loss": loss, **part.task.score(problems, batch.targets, answers, levels)})
        self.model.train()
        return {suffix: _pooled(found) for suffix, found in values.items()}

    def best_shortcuts(self, part: Slice, exam: list[Sheet]) -> dict[str, tuple[float, str]]:
        """For each measure of accuracy, the highest score of a shortcut, and its name."""
        values = defaultdict(list)
        for levels, problems, batch in exam:
            for name, answers in part.task.shortcuts(problems, part.task.levels(), self.config.layout).items():
                values[name].append(part.task.score(problems, batch.targets, answers, levels))
        best: dict[str, tuple[float, str]] = {}
        for name, found in values.items():
            for measure, score in _pooled(found).items():
                if measure.endswith("accuracy") and score.value > best.get(measure, (-1,))[0]:
                    best[measure] = (score.value, name)
        return best

    def _at_best_unrolls(self, part: Slice, test: dict[str, dict[str, Score]]) -> dict[str, Score]:
        """The test scores at the unroll counts that did best on the validation split."""
        val = self.sit(part, list(sheets(part, self.config, self.seed, "val")))
        shared = [name for name in next(iter(val.values())) if name in next(iter(test.values()))]
        return {
            measure: test[max(val, key=lambda suffix: val[suffix][measure].value)][measure]
            for measure in shared
            if measure.endswith("accuracy")
        }
