"""Findings other than comparisons: on generalization beyond training, on reaching a threshold, on early stopping."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from search_spaces.spec.metrics import STEPS_TO_THRESHOLD, on_test
from search_spaces.spec.trust import Untrusted
from study.analysis import thresholds
from study.analysis.by_task import FINDINGS
from study.analysis.finding import Finding, Part
from study.analysis.results import Results
from study.analysis.settling import whether_loops_settle
from study.analysis.slices import scores_by_slice
from study.record.entries import Trial
from study.record.standings import winner

finding = partial(Finding, Part.FURTHER)


def further(results: Results) -> Iterator[Finding]:
    """All further findings, except those that would need a plug-in that is not trusted."""
    for find in (_beyond_training, whether_loops_settle, _on_the_way_to_the_threshold, _spared_winners, *FINDINGS):
        with suppress(Untrusted):
            yield from find(results)


def _beyond_training(results: Results) -> Iterator[Finding]:
    """Says which families beat the best shortcut on slices beyond their training, in the runs behind the answer."""
    slices = {name: scores for name, scores in scores_by_slice(results).items() if name and scores.untrained_in}
    never_cleared = []
    for family, runs in results.behind.items():
        untrained = {name: scores.by_arm[family] for name, scores in slices.items() if family in scores.untrained_in}
        judged = {name: row for name, row in untrained.items() if row.shortcut is not None and row.can_be_judged}
        if cleared := [name for name, row in judged.items() if row.clears_shortcut]:
            yield finding("beyond_training", family=family, slices=cleared, runs=len(runs.trials), budget=runs.budgets)
        elif judged:
            never_cleared.append(family)
    if never_cleared:
        yield finding("not_beyond_training", families=never_cleared)


def _on_the_way_to_the_threshold(results: Results) -> Iterator[Finding]:
    """Says what limits the times to `eval.threshold`: no plateau, or runs that miss it or start beyond it."""
    threshold = results.space.eval.threshold
    arms = list(results.summaries.get(on_test(STEPS_TO_THRESHOLD), {}))
    if not threshold or not arms:
        return
    baseline = next(iter(thresholds.compared_with_each_reference(results, arms)), None)
    if baseline and thresholds.has_donors(results):
        seeds = len(results.standings[baseline].scored)
        on_a_plateau = thresholds.seeds_with_plateau(results, threshold, baseline)
        if on_a_plateau <= seeds / 2:
            yield finding("no_plateau", family=baseline, count=on_a_plateau, seeds=seeds)
    if short := [arm for arm in arms if thresholds.some_missed(results.standings[arm].scored)]:
        yield finding("threshold_missed", families=short, threshold=threshold.value)
    if early := [arm for arm in arms if thresholds.starts_past_threshold(results, threshold, arm)]:
        yield finding("threshold_at_once", families=early, threshold=threshold.value)


def spared_trials(results: Results) -> list[Trial]:
    """The finished search trials that ASHA would have stopped, but that `asha.spare` let run on."""
    return [trial for row in results.all_standings.values() for trial in row.search if trial.spared and trial.finished]


def rivals_of(results: Results, trial: Trial) -> list[Trial]:
    """All trials of the search that this trial belongs to, including itself."""
    return [other for other in results.all_standings[trial.arm].search if other.search == trial.search]


def _spared_winners(results: Results) -> Iterator[Finding]:
    """Yields a finding if a trial that ASHA would have stopped went on to win its search."""
    objective = results.study.objective
    if won := [trial.id for trial in spared_trials(results) if trial is winner(rivals_of(results, trial), objective)]:
        yield finding("spared_winner", trials=won)
