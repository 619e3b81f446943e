"""A study's results, read once from its ledger for the tables, the figures and the terminal."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from torch import nn

from search_spaces.spec.paths import nest
from search_spaces.spec.plugins import check_may_run, used_in
from search_spaces.spec.sections import task_of
from search_spaces.spec.slices import Slice, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.trust import Untrusted
from study.analysis.runs import Runs, Summary
from study.analysis.scaling import Cost, costs_by_family
from study.record.entries import Trial
from study.record.folder import Folder
from study.record.ledger import Evaluation
from study.record.standings import standings
from study.training.checkpoint import Checkpoint
from tasks.base import Task


class Results:
    """A study's trials, curves and summaries.

    `standings`, `summaries` and `headline` cover the arms at the full budget, which are named as their families.
    """

    def __init__(self, folder: Folder, running: bool | None = None) -> None:
        self.folder = folder
        self.snapshot = folder.snapshot(running)
        self.study = self.snapshot.study
        self.trials = self.snapshot.trials
        self.space = self.study.space
        self.metric = self.space.confirm.metric
        self.contenders = self.study.contenders
        self.all_standings = {row.arm: row for row in standings(self.study, self.trials)}
        self.standings = {arm: self.all_standings[arm] for arm in self.space.arms}
        self.curves: dict[str, list[Evaluation]] = defaultdict(list)
        with folder.ledger() as ledger:
            self.run_ids = ledger.run_ids()
            for evaluation in ledger.evaluations():
                self.curves[evaluation.trial].append(evaluation)

    @property
    def shares(self) -> list[float]:
        """The shares of the budget, from the smallest. One beyond the ladder counts once a repeat has gone there."""
        return sorted({1.0, *self.space.ladder, *(row.share for row in self.all_standings.values() if row.planned)})

    @property
    def troubled(self) -> list[Trial]:
        """The trials that failed or diverged."""
        return [trial for trial in self.trials if trial.outcome in ("failed", "diverged")]

    def load_model(self, trial: Trial, step: int | None = None) -> tuple[nn.Module, TrialConfig]:
        """A trial's network at a step, or at its last. Raises BadInput or OSError if the checkpoint is missing."""
        return Checkpoint.from_bytes(self.folder.checkpoint(self.study, trial, step)).load_model(self.snapshot.files)

    def config(self, trial: Trial) -> TrialConfig:
        return TrialConfig.of(trial.config, self.snapshot.files)

    def hardest_trained(self, arm: str) -> int:
        """The greatest difficulty that a scored arm's winner or its donors trained on."""
        return self.winner(arm).hardest or 0

    def curve(self, trial: Trial, metric: str) -> list[tuple[int, float]]:
        """A trial's values of a metric, as (step, value)."""
        return [(point.step, point.metrics[metric]) for point in self.curves[trial.id] if metric in point.metrics]

    def winner(self, arm: str) -> Trial:
        """The confirm trial that stands for an arm. The arm must have a score."""
        trial = self.all_standings[arm].winner
        assert trial
        return trial

    def winners(self, kind: str) -> dict[str, Trial]:
        """The winner of each scored arm that has this kind of task."""
        scored = {arm: self.winner(arm) for arm, row in self.standings.items() if row.scored}
        return {arm: trial for arm, trial in scored.items() if trial.settings["task.kind"] == kind}

    def problems(self, arm: str) -> dict[str, Any]:
        """The task settings that decide which problems a scored arm is asked."""
        trial = self.all_standings[arm].winner or self.behind[arm].trials[0]
        try:
            task = self.task_of(trial)
        except Untrusted:
            shown = self.study.presentation.get(trial.config["task"]["kind"], [])
            settings = nest(trial.settings)["task"] | self.space.eval.task
            return {name: value for name, value in settings.items() if name not in shown}
        task = task.changed(self.space.eval.task)
        return task.model_dump(exclude={*task.presentation, *task.idle_settings()})

    def test_slices(self, arm: str) -> list[Slice]:
        """The test slices of an arm. The arm must have a score."""
        return slices(self.task(arm), self.space.eval, "test")

    def task(self, arm: str) -> Task:
        return self.task_of(self.winner(arm))

    def task_of(self, trial: Trial) -> Task:
        return task_of(trial.config, self.snapshot.files)

    def splits(self, trial: Trial) -> Splits:
        return Splits(self.config(trial), self.space.eval, self.snapshot.files)

    @cached_property
    def untrusted(self) -> list[str]:
        """For each plug-in that may not run, a message that says how to allow it."""
        remedies = []
        for plugin in used_in(self.space):
            try:
                check_may_run(plugin, self.snapshot.files)
            except Untrusted as error:
                remedies.append(str(error))
        return remedies

    def runs(self, arm: str) -> Runs:
        row = self.all_standings[arm]
        return Runs(arm, self.contenders[arm].family, list(row.units.values()), row.search, row.repeated, row.exact)

    @cached_property
    def costs(self) -> dict[str, list[Cost]]:
        """The FLOPs that each repeat takes to reach the target, for the families that have any such cost."""
        return {family: costs for family, costs in costs_by_family(self.study, self.trials).items() if costs}

    @cached_property
    def behind(self) -> dict[str, Runs]:
        """Each family's runs behind the answer.

        Where costs are compared, those are each repeat's at the budget at which it first reaches the target, or at its
        last one. Otherwise they are the runs at the full budget.
        """
        if len(self.costs) < 2:
            return {family: self.runs(family) for family, row in self.standings.items() if row.scored}
        found = {}
        for family, costs in self.costs.items():
            units = [list(cost.trials) for cost in costs]
            searches = {(trial.arm, trial.search) for unit in units for trial in unit}
            rows = [self.all_standings[arm] for arm in dict.fromkeys(unit[0].arm for unit in units)]
            search = [trial for row in rows for trial in row.search if (trial.arm, trial.search) in searches]
            found[family] = Runs(family, family, units, search, rows[0].repeated)
        return found

    def summary(self, arm: str, metric: str) -> Summary | None:
        """An arm's summary of a metric, or None if it has no such score. The arm may be at any budget."""
        return self.runs(arm).summary(self.study.metric(metric))

    def summaries_of(self, arm: str) -> list[Summary]:
        """An arm's summary of each metric that it has."""
        metrics = dict.fromkeys(metric for trial in self.all_standings[arm].scored for metric in trial.scores)
        return [row for metric in metrics if (row := self.summary(arm, metric))]

    @cached_property
    def summaries(self) -> dict[str, dict[str, Summary]]:
        """The summaries at the full budget, by metric and then by arm."""
        found: dict[str, dict[str, Summary]] = defaultdict(dict)
        for arm in self.standings:
            for row in self.summaries_of(arm):
                found[row.metric][arm] = row
        return dict(found)

    @cached_property
    def headline(self) -> list[Summary]:
        """Each arm's summary of the metric that verdicts rest on, the best first."""
        rows = self.summaries.get(self.metric, {}).values()
        return sorted(rows, key=lambda row: row.measure.cost(row.estimate.mean))
