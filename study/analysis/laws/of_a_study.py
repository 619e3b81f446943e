"""The runs of a study, and what a reader of their fit must know."""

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
    """A trial's model as the laws see it. What its config cannot tell is None."""

    parameters_once: int | None = None
    """Those outside the loop, without the embeddings and the head."""
    parameters_looped: int | None = None
    unrolls: float | None = None
    """The passes through the same weights when it is scored. An untied loop has 1."""
    length: int | None = None


class Sizes:
    """Finds each trial's size, once for all that have the same model and task."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._known: dict[str, Size] = {}

    def of(self, trial: Trial) -> Size:
        key = json.dumps([*map(trial.config.get, ("plugin", "model", "task")), trial.settings.get("train.segments")])
        if key not in self._known:
            self._known[key] = Size()
            with suppress(ValueError):  # its plug-in may not run here
                self._known[key] = _size_of(self._results.config(trial))
        size = self._known[key]
        if (used := trial.scores.get(on_test(UNROLLS))) and trial.settings.get("model.tied", True):
            return size._replace(unrolls=used.value)
        return size

    def tokens(self, trial: Trial) -> int | None:
        """The positions of all the examples that it has trained on."""
        length = self.of(trial).length
        return None if length is None else _examples(trial) * length


def _size_of(config: TrialConfig) -> Size:
    counts = [config.scored_unrolls(level) for level in config.task.levels()]
    unrolls = fmean(counts) if getattr(config.model, "tied", True) else 1.0
    if "looped" not in config.model.parts():
        return Size(unrolls=unrolls, length=config.layout.length)
    looped = config.parameters_in(["looped"])
    once = config.parameters - config.parameters_in(["embeddings", "looped", "head"])
    return Size(once, looped, unrolls, config.layout.length)


def _examples(trial: Trial) -> int:
    """An example stays for all its segments."""
    return int(math.ceil(trial.steps / trial.settings.get("train.segments", 1)) * trial.settings["train.batch_size"])


def fitted_metric(results: Results) -> str:
    """The verdict's metric if that is a kind of loss, and else the loss on the default test slice."""
    measure = results.study.verdict_metric.measure
    is_a_loss = measure.better == "lower" and (measure.has_shortcuts or results.metric.endswith(LOSS))
    return results.metric if is_a_loss else on_test(LOSS)


def fitted_trials(results: Results) -> list[Trial]:
    """The confirm trials that count and trained to their end. A search trial may have been stopped or picked."""
    metric = fitted_metric(results)
    confirming = (trial for row in results.all_standings.values() for trial in row.confirm)
    return [trial for trial in confirming if trial.outcome == "completed" and trial.steps and metric in trial.scores]


def runs_of_a_study(results: Results, law: LawName) -> Runs:
    """Raises BadInput if its trials lack what the law needs."""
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
            results.config(trial)  # which says why
        if law == "depth" and sizes.of(trial).parameters_looped is None:
            raise BadInput(f"The law depth needs a model with a part named looped, which {trial.arm} lacks.")
    contenders = [results.contenders[trial.arm] for trial in trials]
    in_parts = [sizes.of(trial) if law == "depth" else Size(trial.parameters, 0, 1) for trial in trials]
    return Runs(
        family=np.array([contender.family for contender in contenders], dtype=str),
        loss=np.array([trial.scores[metric].value for trial in trials]),
        flops=np.array([trial.flops for trial in trials]),
        tokens=np.array([sizes.tokens(trial) or 1 for trial in trials], dtype=float),
        parameters_once=np.array([size.parameters_once for size in in_parts], dtype=float),
        parameters_looped=np.array([size.parameters_looped for size in in_parts], dtype=float),
        unrolls=np.array([size.unrolls for size in in_parts], dtype=float),
        cell=numbered([trial.arm if law == "compute" else (trial.arm, trial.parameters) for trial in trials]),
        budget=np.array([contender.share if results.space.ladder else 0 for contender in contenders]),
    )


def fit_of_a_study(results: Results, law: LawName | None = None, baseline: str | None = None) -> Fit:
    """By default, of the law that its space names and against its baseline. Raises BadInput if there is no fit."""
    law = law or results.space.fit
    if law not in get_args(LawName):
        problem = f"There is no law {law}" if law else "The study's space has no fit"
        raise BadInput(f"{problem}. Name one of the laws {', '.join(get_args(LawName))}.")
    assert law
    return fit(law, runs_of_a_study(results, law), baseline or results.space.confirm.baseline)


class Edge(NamedTuple):
    end: str
    times: int
    groups: int
    """The groups of runs within which sizes compete: by budget, and by unroll count or by family."""


def best_sizes_at_an_edge(results: Results, law: LawName, runs: Runs) -> Iterator[Edge]:
    """How often the best size was the smallest or the largest that was tried at its budget."""
    losses: dict[object, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    tried: dict[object, set[int]] = defaultdict(set)
    for place, trial in enumerate(fitted_trials(results)):
        group = (runs.budget[place], runs.family[place] if law == "compute" else runs.unrolls[place])
        losses[group][trial.parameters].append(runs.loss[place])
        tried[group] |= {each.parameters for each in (trial, *results.all_standings[trial.arm].search)}
    best = {
        group: min(own, key=lambda size: fmean(own[size])) for group, own in losses.items() if len(tried[group]) > 1
    }
    for end, extreme in (("smallest", min), ("largest", max)):
        if count := sum(size == extreme(tried[group]) for group, size in best.items()):
            yield Edge(end, count, len(best))


def passes_through_the_data(results: Results) -> list[float]:
    """For each fitted run, how often it went through its training set. Fresh examples count as 0."""
    passes = []
    for trial in fitted_trials(results):
        config = results.config(trial)
        data = data_of(config.task, "train", results.space.eval, config.train.data)
        available = len(examples_of(config.task, data, results.snapshot.files)) if data else config.train.examples
        # A text has an example at every token, so each one that is drawn uses up a whole window of them.
        used = _examples(trial) * (1 if config.task.has_identity else config.layout.length)
        passes.append(used / available if available else 0)
    return passes
