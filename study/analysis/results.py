"""A study's results, read once from its ledger for the tables, the figures and the terminal."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from search_spaces.spec.metrics import Metric
from search_spaces.spec.trial import TrialConfig
from study.analysis.formats import form_for
from study.analysis.statistics import Estimate, Verdict, ranking, verdicts
from study.record.entries import Trial
from study.record.folder import Folder
from study.record.ledger import Evaluation
from study.record.standings import standings
from tasks.measures import Measure


@dataclass(frozen=True)
class Summary:
    """One metric of one arm, over the confirm seeds of its winner."""

    arm: str
    metric: str
    measure: Measure
    estimate: Estimate
    shortcut: float | None
    shortcut_name: str | None

    @property
    def clears_shortcut(self) -> bool:
        """Whether the whole interval is better than the best shortcut."""
        if self.shortcut is None:
            return True
        worst = max(map(self.measure.cost, self.estimate.interval or self.estimate.sampling))
        return worst < self.measure.cost(self.shortcut)

    def __str__(self) -> str:
        interval, form = self.estimate.interval, form_for(self.estimate.mean)
        spread = f"[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "(one seed, no interval)"
        return f"{self.estimate.mean:{form}} {spread}"


def _summarize(arm: str, metric: Metric, trials: list[Trial]) -> Summary:
    scores = [trial.scores[metric.name] for trial in trials if metric.name in trial.scores]
    shortcuts = [score.shortcut for score in scores if score.shortcut is not None]
    name = max(scores, key=lambda score: score.shortcut or 0).shortcut_name
    return Summary(
        arm,
        metric.name,
        metric.measure,
        Estimate.of(metric.measure, scores),
        fmean(shortcuts) if shortcuts else None,
        name,
    )


class Results:
    def __init__(self, folder: Folder, running: bool | None = None) -> None:
        self.folder, self.snapshot = folder, folder.snapshot(running)
        self.study, self.trials = self.snapshot.study, self.snapshot.trials
        self.space, self.metric = self.study.space, self.study.space.confirm.metric
        self.standings = {row.arm: row for row in standings(self.study, self.trials)}
        self.curves: dict[str, list[Evaluation]] = defaultdict(list)
        with folder.ledger() as ledger:
            self.run_ids = ledger.run_ids()
            for evaluation in ledger.evaluations():
                self.curves[evaluation.trial].append(evaluation)

    def config(self, trial: Trial) -> TrialConfig:
        return TrialConfig.of(trial.config, self.snapshot.files)

    def curve(self, trial: Trial, metric: str) -> list[tuple[int, float]]:
        """The metric by step."""
        return [(point.step, point.metrics[metric]) for point in self.curves[trial.id] if metric in point.metrics]

    def winners(self, kind: str) -> dict[str, Trial]:
        """The first scored trial of each arm that has this kind of task."""
        scored = {arm: row.scored[0] for arm, row in self.standings.items() if row.scored}
        return {arm: trial for arm, trial in scored.items() if trial.settings["task.kind"] == kind}

    def exam(self, arm: str) -> dict[str, Any]:
        """The task settings that decide which problems a scored arm is asked."""
        task = self.config(self.standings[arm].scored[0]).task.changed(self.space.eval.task)
        return task.model_dump(exclude={*task.presentation, *task.idle_settings()})

    @cached_property
    def summaries(self) -> dict[str, dict[str, Summary]]:
        """By metric, then by arm."""
        found: dict[str, dict[str, Summary]] = defaultdict(dict)
        for arm, row in self.standings.items():
            for metric in dict.fromkeys(metric for trial in row.scored for metric in trial.scores):
                found[metric][arm] = _summarize(arm, self.study.metric(metric), row.scored)
        return dict(found)

    @cached_property
    def headline(self) -> list[Summary]:
        """Each scored arm on the metric that verdicts rest on, the leader first."""
        rows = self.summaries.get(self.metric, {})
        estimates = {arm: row.estimate for arm, row in rows.items()}
        return [rows[arm] for arm in ranking(estimates, self.study.verdict_metric.measure.better == "lower")]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        estimates = {row.arm: row.estimate for row in self.headline}
        found = verdicts(estimates, self.space.confirm.baseline, self.study.verdict_metric.measure.better == "lower")
        return [self._unless_cut_short(verdict) for verdict in found]

    def _unless_cut_short(self, verdict: Verdict) -> Verdict:
        """A run that misses the threshold counts as its budget, so a smaller budget must not pass for speed."""
        if not verdict.clear or not self.metric.endswith("_to_threshold"):
            return verdict
        ahead, behind = (verdict.arm, verdict.reference)[:: 1 if verdict.better else -1]
        unit = self.metric.removeprefix("test/").partition("_")[0]
        own, other = (getattr(self.config(self.standings[arm].scored[0]), unit) for arm in (ahead, behind))
        missed = any(not trial.scores["test/threshold_reached"].value for trial in self.standings[ahead].scored)
        reason = f"{ahead} has seeds that miss the threshold, and the smaller budget in {unit}"
        return replace(verdict, p=None, withheld=reason) if missed and own < other else verdict

    @cached_property
    def exam_differences(self) -> list[str]:
        """The task settings in which the scored arms' exams differ."""
        exams = [self.exam(row.arm) for row in self.headline]
        names = dict.fromkeys(name for exam in exams for name in exam)
        return [f"task.{name}" for name in names if any(exam.get(name) != exams[0].get(name) for exam in exams)]
