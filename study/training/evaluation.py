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
from study.training.decoding import answer, sample
from study.training.report import Score
from tasks.base import IGNORE, Answers, Batch
from tasks.draws import Draws, Split, key

_MOST_ROWS = 1024


class Sheet(NamedTuple):
    """Problems of one difficulty, so that an aligned loop can answer them together."""

    levels: range
    problems: Any
    batch: Batch
    numbers: Tensor

    def score(self, part: Slice, answers: Answers) -> dict[str, Tensor]:
        return part.task.score(self.problems, self.batch.targets, answers, self.levels)


def sheets(part: Slice, config: TrialConfig, seed: int, split: Split) -> Iterator[Sheet]:
    """A slice's examples, spread evenly over its difficulties. They depend on no model and no device."""
    levels = part.task.levels()
    for offset, level in enumerate(levels[: part.examples]):
        one = range(level, level + 1)
        for examples in torch.arange(offset, part.examples, len(levels)).split(_MOST_ROWS):
            problems = part.task.draw(Draws(seed, split, examples), one)
            yield Sheet(one, problems, part.task.encode(problems, config.layout, one), examples)


def file_sheets(part: Slice, config: TrialConfig, by_level: dict[int, Any]) -> Iterator[Sheet]:
    """The same of a file's examples."""
    start = 0
    for level, problems in by_level.items():
        for fields in zip(*(field.split(_MOST_ROWS) for field in problems), strict=True):
            one, some, end = range(level, level + 1), type(problems)(*fields), start + len(fields[0])
            yield Sheet(one, some, part.task.encode(some, config.layout, one), torch.arange(start, end))
            start = end


def score_of(values: Tensor) -> Score:
    return Score(float(values.double().mean()), len(values), float(values.double().std(correction=0)))


def over_samples(right: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """From whether each of [examples, samples] is right, and their tokens [examples, samples, answers].

    The repeat rate is the share of an example's wrong answers, after the first, that it has given before.
    """
    wrong = right < 1
    repeated = (tokens[:, :, None] == tokens[:, None]).all(-1).tril(-1).any(-1) & wrong
    return {
        "accuracy": right.mean(1),
        f"within_{right.shape[1]}/accuracy": right.amax(1),
        "repeat_rate": repeated.sum(1) / (wrong.sum(1) - 1).clamp(min=0),
    }


def _pooled(values: Iterable[dict[str, Tensor]]) -> dict[str, Score]:
    """Each measure's score over all the sheets. One that is not finite is left out."""
    parts = defaultdict(list)
    for sheet in values:
        for measure, value in sheet.items():
            parts[measure].append(value if measure == "loss" else value[~value.isnan()])
    joined = {measure: torch.cat(values).double() for measure, values in parts.items()}
    return {measure: score_of(value) for measure, value in joined.items() if math.isfinite(value.mean())}


class Examiner:
    """Scores one model on slices."""

    def __init__(self, model: nn.Module, config: TrialConfig, seed: int) -> None:
        self.model, self.config, self.seed = model, config, seed

    def scores(self, parts: list[Slice], split: Split) -> dict[str, Score]:
        """Every metric of the slices. Test scores come with their best shortcut."""
        return {
            name: score
            for part in parts
            for name, score in self.marks(part, list(sheets(part, self.config, self.seed, split)), split).items()
        }

    def marks(self, part: Slice, exam: list[Sheet], split: Split) -> dict[str, Score]:
        """The same for one slice, on these examples."""
        by_unrolls, found = self.sit(part, exam, split), {}
        if split == "test" and len(part.unrolls) > 1:
            by_unrolls["best_unrolls"] = self._at_best_unrolls(part, by_unrolls)
        shortcuts = self.best_shortcuts(part, exam) if split == "test" else {}
        for suffix, scores in by_unrolls.items():
            for measure, score in scores.items():
                value, name = shortcuts.get(measure, (None, None))
                found[part.metric(split, measure, suffix)] = replace(score, shortcut=value, shortcut_name=name)
        return found

    def sit(self, part: Slice, exam: list[Sheet], split: Split) -> dict[str, dict[str, Score]]:
        """The scores by measure, under the name of each unroll count, or under "" for the model's own."""
        suffixes = [f"unrolls_{count}" for count in part.unrolls] or [""]
        values = defaultdict(list)
        self.model.eval()
        for sheet in exam:
            unrolls = part.unrolls or (self.config.model.loop.scored(sheet.levels.start),)
            if part.temperature is None:
                found = [
                    {"loss": loss, **sheet.score(part, answers)}
                    for answers, loss in answer(self.model, self.config.layout, sheet.batch, unrolls)
                ]
            else:
                found = [self._sampled(part, sheet, split, count) for count in unrolls]
            for suffix, measures in zip(suffixes, found, strict=True):
                values[suffix].append(measures)
        self.model.train()
        return {suffix: _pooled(found) for suffix, found in values.items()}

    def _sampled(self, part: Slice, sheet: Sheet, split: Split, unrolls: int) -> dict[str, Tensor]:
        draws, batch = Draws(key(self.seed, "sampling"), split, sheet.numbers), sheet.batch
        written = [
            sample(self.model, self.config.layout, batch, unrolls, part.temperature or 0, draws.uniform(batch.answers))
            for _ in range(part.samples)
        ]
        right = torch.stack([sheet.score(part, Answers(tokens))["accuracy"] for tokens in written], dim=1)
        return over_samples(right, torch.stack(written, dim=1).masked_fill(batch.targets[:, None] == IGNORE, 0))

    def best_shortcuts(self, part: Slice, exam: list[Sheet]) -> dict[str, tuple[float, str]]:
        """For each measure of accuracy, the highest score of a shortcut, and its name."""
        values = defaultdict(list)
        for sheet in exam:
            for name, answers in part.task.shortcuts(sheet.problems, part.task.levels(), self.config.trained).items():
                values[name].append(sheet.score(part, answers))
        best: dict[str, tuple[float, str]] = {}
        for name, found in values.items():
            for measure, score in _pooled(found).items():
                if measure.endswith("accuracy") and score.value > best.get(measure, (-1,))[0]:
                    best[measure] = (score.value, name)
        if part.temperature is not None and "accuracy" in best:  # as if the shortcut guessed afresh each time
            value, name = best["accuracy"]
            best[f"within_{part.samples}/accuracy"] = (1 - (1 - value) ** part.samples, f"{name}_each_time")
        return best

    def _at_best_unrolls(self, part: Slice, test: dict[str, dict[str, Score]]) -> dict[str, Score]:
        """The test scores at the unroll counts that did best on the validation split."""
        val = self.sit(part, list(sheets(part, self.config, self.seed, "val")), "val")
        best: dict[str, tuple[float, Score]] = {}
        for suffix, scores in val.items():  # a measure that applies to no example is missing at that count
            for measure, score in scores.items():
                better = measure not in best or score.value > best[measure][0]
                if better and measure.endswith("accuracy") and measure in test[suffix]:
                    best[measure] = score.value, test[suffix][measure]
        return {measure: score for measure, (_, score) in best.items()}
