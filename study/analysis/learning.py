"""Whether runs have learned their task, judged on the verdict's metric, and whether that carries over to the test."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from search_spaces.spec.metrics import measure_name, metric_name
from search_spaces.spec.slices import slices, slices_by_metric
from search_spaces.spec.trust import Untrusted
from study.analysis.results import Results
from study.analysis.runs import Runs, Summary
from study.analysis.slices import is_beyond_training
from study.analysis.statistics import Estimate, clopper_pearson
from study.record.entries import Trial
from study.training.interface import Score
from study.training.scoring.eval_batches import eval_batches, levels_of
from study.training.scoring.shortcuts import best_shortcuts
from tasks.measures import Measure


class Learned(NamedTuple):
    """How many of a family's runs clearly beat the best shortcut."""

    learners: int
    runs: int

    def __str__(self) -> str:
        low, high = clopper_pearson(self.learners, self.runs)
        return f"{self.learners} of {self.runs} [{low:.0%}, {high:.0%}]"


def is_beyond(score: Score, shortcut: float, measure: Measure) -> bool:
    """Whether the score's whole interval is better than the whole interval of the shortcut's score.

    The shortcut's score has a sampling error too, so a model that only guesses can be well above that score by chance.
    """
    model_interval = Estimate.of(measure, [[score]]).sampling
    shortcut_interval = Estimate.of(measure, [[replace(score, value=shortcut)]]).sampling
    return max(map(measure.cost, model_interval)) < min(map(measure.cost, shortcut_interval))


def learned(results: Results, runs: Runs) -> Learned | None:
    """Counts the runs that clearly beat the best shortcut. If searches are repeated, each search counts as one run.

    Returns None if there is no shortcut, if a shortcut solves the task, or if the runs are deterministic.
    """
    summary = runs.summary(results.study.verdict_metric)
    if summary is None or summary.shortcut is None or not summary.can_be_judged or runs.exact:
        return None
    scores = [trial.scores[summary.metric] for trial in runs.trials if summary.metric in trial.scores]
    typical = replace(scores[0], examples=summary.examples, deviation=max(score.deviation for score in scores))
    values = summary.estimate.values
    count = sum(is_beyond(replace(typical, value=value), summary.shortcut, summary.measure) for value in values)
    return Learned(count, len(values))


def on_validation(results: Results, runs: Runs) -> Summary | None:
    """The runs' score on the validation split, in the verdict's measure, if the test goes beyond the training data.

    The test does so if it has its own file, or harder or longer problems. Returns None otherwise, and also if the
    task's plug-in is not trusted.
    """
    with suppress(Untrusted):
        return _on_validation(results, runs)
    return None


def _on_validation(results: Results, runs: Runs) -> Summary | None:
    first = runs.trials[0]
    measure = measure_name(results.metric)
    metric = results.study.metric(metric_name("val", measure))
    if not all(results.curve(trial, metric.name) for trial in runs.trials):
        return None
    splits = results.splits(first)
    tested = slices_by_metric(splits.config, results.space.eval, "test").get(results.metric)
    validation = slices(splits.config.task, results.space.eval, "val")[0]
    if tested is None or not is_beyond_training(results, first, tested):
        return None
    if is_beyond_training(results, first, validation) and validation.task != splits.config.task:
        return None  # Validation is beyond training too, so it says no more about the trained range than the test.
    batches = eval_batches(validation, splits, "val")
    shortcut = best_shortcuts(validation, "val", batches, splits, splits.config.trained).get(measure)
    examples = sum(
        len(level.numbers) for level in levels_of(validation, splits, "val") if not level.excluded_from_total
    )

    def with_validation_score(trial: Trial) -> Trial:
        """A copy of the trial whose only score is its last one on the validation split."""
        _, value = results.curve(trial, metric.name)[-1]
        deviation = math.sqrt(value * (1 - value)) if metric.measure.bounds == (0, 1) else 0
        score = Score(value, examples, deviation, *(shortcut or ()))
        return trial.model_copy(update={"scores": {metric.name: score}})

    units = [list(map(with_validation_score, unit)) for unit in runs.units]
    return replace(runs, units=units).summary(metric)
