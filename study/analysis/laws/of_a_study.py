"""Fits a scaling law to a study's confirm trials, and checks what could make that fit misleading."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple, get_args

import numpy as np

from search_spaces.spec.examples import data_of, examples_of
from search_spaces.spec.laws import LawName
from search_spaces.spec.metrics import LOSS, UNROLLS, on_test
from search_spaces.spec.trial import TrialConfig
from study.analysis.laws.fitting import Fit, fit
from study.analysis.laws.runs import Runs, numbered
from study.analysis.results import Results
from study.record.entries import Trial
from tasks.errors import BadInput


class Size(NamedTuple):
    """The size of a trial's model, in the terms of the laws. A field is None if the trial's config does not give it."""

    parameters_once: int | None = None
    """The parameters outside the loop, without the embeddings and the head."""
    parameters_looped: int | None = None
    unrolls: float | None = None
    """The passes through the same weights when the model is scored. An untied loop has 1."""
    length: int | None = None
    """The tokens in one example, including padding."""


class Sizes:
    """Computes the trials' sizes, with a cache for trials that share a model and a task."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._cache: dict[str, Size] = {}

    def of(self, trial: Trial) -> Size:
        key = json.dumps([*map(trial.config.get, ("plugin", "model", "task")), trial.settings.get("train.segments")])
        if key not in self._cache:
            self._cache[key] = Size()
            with suppress(ValueError):  # The trial's plug-in may not be allowed to run here.
                self._cache[key] = _size_of(self._results.config(trial))
        size = self._cache[key]
        if (used := trial.scores.get(on_test(UNROLLS))) and trial.settings.get("model.tied", True):
            return size._replace(unrolls=used.value)
        return size

    def tokens(self, trial: Trial) -> int | None:
        """The number of tokens that the trial trained on, including padding, or None if that is unknown.

        With `train.refill`, an example leaves its batch when it is solved, and no trial counts how often that was.
        """
        length = self.of(trial).length
        return None if length is None or trial.settings.get("train.refill") else _training_examples(trial) * length


def _size_of(config: TrialConfig) -> Size:
    counts = [config.scored_unrolls(level) for level in config.task.levels()]
    unrolls = fmean(counts) if getattr(config.model, "tied", True) else 1.0
    if "looped" not in config.model.parts():
        return Size(unrolls=unrolls, length=config.layout.length)
    looped = config.parameters_in(["looped"])
    once = config.parameters - config.parameters_in(["embeddings", "looped", "head"])
    return Size(once, looped, unrolls, config.layout.length)


def _training_examples(trial: Trial) -> int:
    """The number of examples that the trial trained on. A batch lasts for `train.segments` steps."""
    return int(math.ceil(trial.steps / trial.settings.get("train.segments", 1)) * trial.settings["train.batch_size"])


def fitted_metric(results: Results) -> str:
    """The metric that a law is fitted to: the verdict's if that is a kind of loss, and else `test/loss`."""
    measure = results.study.verdict_metric.measure
    is_a_loss = measure.better == "lower" and (measure.has_shortcuts or results.metric.endswith(LOSS))
    return results.metric if is_a_loss else on_test(LOSS)


def fitted_trials(results: Results) -> list[Trial]:
    """The trials that a law is fitted to: the valid confirm trials that trained to their end.

    Search trials are left out, because they may have been stopped early or selected for their score.
    """
    metric = fitted_metric(results)
    confirming = (trial for row in results.all_standings.values() for trial in row.confirm)
    return [trial for trial in confirming if trial.outcome == "completed" and trial.steps and metric in trial.scores]


def runs_of_a_study(results: Results, law: LawName) -> Runs:
    """The study's `fitted_trials` as runs for this law. Raises BadInput if they lack what the law needs."""
    trials = fitted_trials(results)
    metric = fitted_metric(results)
    if not trials:
        raise BadInput("No confirm trial has trained to its end, and a law is fitted to those.")
    sizes = Sizes(results)
    for trial in trials:
        if not trial.scores[metric].value > 0:
            raise BadInput(
                f"A law needs positive losses, and {trial.id} has a {metric} of {trial.scores[metric].value:g}."
            )
        if law != "compute" and sizes.tokens(trial) is None:
            results.config(trial)  # This raises the error that explains why the size is unknown.
            raise BadInput(
                f"The law {law} needs the tokens that were trained on, which train.refill leaves unknown in "
                f"{trial.arm}. Fit the law compute."
            )
        if law == "depth" and sizes.of(trial).parameters_looped is None:
            raise BadInput(f"The law depth needs a model with a part named looped, which {trial.arm} lacks.")
    contenders = [results.contenders[trial.arm] for trial in trials]
    model_sizes = [sizes.of(trial) if law == "depth" else Size(trial.parameters, 0, 1) for trial in trials]
    return Runs(
        family=np.array([contender.family for contender in contenders], dtype=str),
        loss=np.array([trial.scores[metric].value for trial in trials]),
        flops=np.array([trial.flops for trial in trials]),
        tokens=np.array([sizes.tokens(trial) or 1 for trial in trials], dtype=float),
        parameters_once=np.array([size.parameters_once for size in model_sizes], dtype=float),
        parameters_looped=np.array([size.parameters_looped for size in model_sizes], dtype=float),
        unrolls=np.array([size.unrolls for size in model_sizes], dtype=float),
        cell=numbered([trial.arm if law == "compute" else (trial.arm, trial.parameters) for trial in trials]),
        budget=np.array([contender.share if results.space.ladder else 0 for contender in contenders]),
    )


def fit_of_a_study(results: Results, law: LawName | None = None, baseline: str | None = None) -> Fit:
    """Fits a law to the study. `law` and `baseline` default to the space's. Raises BadInput if there is no fit."""
    law = law or results.space.fit
    if law not in get_args(LawName):
        problem = f"There is no law {law}" if law else "The study's space has no fit"
        raise BadInput(f"{problem}. Name one of the laws {', '.join(get_args(LawName))}.")
    assert law
    return fit(law, runs_of_a_study(results, law), baseline or results.space.confirm.baseline)


class Edge(NamedTuple):
    """In `times` of the `groups`, the best size was at this `end` of the sizes tried: "smallest" or "largest"."""

    end: str
    times: int
    groups: int
    """The number of groups that tried several sizes. A group is one budget with one unroll count or one family."""


def best_sizes_at_an_edge(results: Results, law: LawName, runs: Runs) -> Iterator[Edge]:
    """How often the best size was the smallest or the largest that was tried at its budget."""
    losses: dict[object, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))  # by group, then by size
    tried: dict[object, set[int]] = defaultdict(set)
    for index, trial in enumerate(fitted_trials(results)):
        group = (runs.budget[index], runs.family[index] if law == "compute" else runs.unrolls[index])
        losses[group][trial.parameters].append(runs.loss[index])
        tried[group] |= {other.parameters for other in (trial, *results.all_standings[trial.arm].search)}
    best = {
        group: min(by_size, key=lambda size: fmean(by_size[size]))
        for group, by_size in losses.items()
        if len(tried[group]) > 1
    }
    for end, extreme in (("smallest", min), ("largest", max)):
        if count := sum(size == extreme(tried[group]) for group, size in best.items()):
            yield Edge(end, count, len(best))


def passes_through_the_data(results: Results) -> list[float]:
    """The number of epochs that each fitted run made over its training set, or 0 if its examples are always new."""
    passes = []
    for trial in fitted_trials(results):
        config = results.config(trial)
        data = data_of(config.task, "train", results.space.eval, config.train.data)
        available = len(examples_of(config.task, data, results.snapshot.files)) if data else config.train.examples
        # A text has an example at every token, so each one that is drawn uses up a whole window of them.
        used = _training_examples(trial) * (1 if config.task.has_identity else config.layout.length)
        passes.append(used / available if available else 0)
    return passes
