"""Which trials and scores count: just those that their configuration and seed would give in the study's last space.

A score depends on four things, and each is compared here or before a space is accepted:

- What all trials share, such as the splits and the rungs. A study refuses a space that changes it.
- The trial's configuration. An edit either keeps it in its arm, or has the arm begun again, which `redone_in` records.
- The trials that it builds on: the search that chose it, and its donors. See `review`.
- The slice that it is of. See `follow_slices`.
"""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from search_spaces.spec.ladder import Contender, search_name
from study.record.entries import Study, Trial
from study.record.schedule import searched_paths
from study.record.standings import finalist

Meanings = Callable[[list[dict[str, Any]]], Mapping[str, Any]]
"""Takes the entries of `eval.test`, and gives the slice that each metric is then a score of."""


def review(study: Study, trials: Iterable[Trial], since: str | None = None) -> list[Trial]:
    """Sets each trial's `superseded`, and returns those that change. A search whose trials change is open again.

    `since` names the one arm in which something has happened, if that is known.
    """
    contenders = study.contenders
    by_arm = defaultdict(list)
    by_id = {}
    for trial in trials:
        by_arm[trial.arm].append(trial)
        by_id[trial.id] = trial

    def can_count(trial: Trial) -> bool:
        return trial.redone_in is None and not any(by_id[donor.trial].superseded for donor in trial.donors)

    changed: list[Trial] = []
    for arm in _donors_first(contenders, since):
        is_searched = bool(searched_paths(contenders[arm].at_full_budget))
        possible = list(filter(can_count, by_arm[arm]))
        searching = [trial for trial in possible if trial.phase == "search" and is_searched]
        confirming = _confirm_trials_that_count(study, possible, searching if is_searched else None)
        counting = {trial.id for trial in [*searching, *confirming]}
        for trial in by_arm[arm]:
            superseded = trial.id not in counting
            if trial.superseded != superseded:
                trial.superseded = superseded
                changed.append(trial)

    reopened = {search_name(trial.arm, trial.search) for trial in changed if trial.phase == "search"}
    study.exhausted = [name for name in study.exhausted if name not in reopened]
    return changed


def _donors_first(contenders: Mapping[str, Contender], since: str | None) -> list[str]:
    """The arms with each donor before its borrowers: all of them, or `since` and those that build on it."""
    donors = {name: set(each.donors) for name, each in contenders.items()}
    arms: list[str] = []
    for arm in graphlib.TopologicalSorter(donors).static_order():
        if since in (None, arm) or donors[arm].intersection(arms):
            arms.append(arm)
    return arms


def _confirm_trials_that_count(study: Study, possible: Collection[Trial], searching: list[Trial] | None) -> list[Trial]:
    """For each seed, a trial of the configuration that its search has chosen.

    `searching` are the search trials that count, or None if the arm has no search.
    """
    plan = study.confirm_plan
    by_search = defaultdict(list)
    for trial in searching or ():
        by_search[trial.search].append(trial)
    finalists = {search: finalist(own, study) for search, own in by_search.items()}

    by_seed: dict[int, Trial] = {}
    for trial in sorted(possible, key=lambda trial: trial.superseded):
        # A trial that was set aside counts again only if it has finished and still has a checkpoint.
        is_usable = not trial.superseded or (trial.kept and trial.checkpoints)
        if trial.phase != "confirm" or not is_usable or trial.number in by_seed:
            continue
        chosen = finalists.get(plan[trial.number])
        if searching is None:
            by_seed[trial.number] = trial
        elif chosen and chosen.config_id == trial.config_id:
            by_seed[trial.number] = trial
            trial.search = chosen.search
            trial.point = chosen.point
    return list(by_seed.values())


def follow_slices(trial: Trial, entries: list[dict[str, Any]], meanings: Meanings) -> None:
    """Drops the scores that these entries of `eval.test` would not give, and notes the metrics that the trial lacks."""
    if trial.phase != "confirm" or not trial.kept or trial.scored_on == entries:
        return
    before = meanings(trial.scored_on)
    now = meanings(entries)
    trial.scores = {name: score for name, score in trial.scores.items() if before.get(name) == now.get(name)}
    trial.unscored = [name for name in now if now[name] != before.get(name) or name in trial.unscored]
    trial.scored_on = entries
