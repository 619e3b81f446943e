"""Plans how a stored study continues under an edited space. Nothing here writes."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

from search_spaces.spec.ladder import search_name
from search_spaces.spec.schema import Space
from search_spaces.spec.slices import Slice, slices_by_metric
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.changes import Growth, Stored, grow
from search_spaces.validate.space import ValidSpace
from search_spaces.validate.widening import carried
from study.analysis.formats import listed, plural
from study.record.entries import Study, Trial, Version
from study.record.folder import Snapshot
from study.record.schedule import repeats_for
from study.record.standings import standings
from study.record.validity import follow_slices, review
from study.session.data import check_other_slice_files
from tasks.reading.files import Files


@dataclass(frozen=True)
class Plan:
    """The study and the trials that a launch starts from."""

    study: Study
    trials: list[Trial] = field(default_factory=list)
    changed: list[Trial] = field(default_factory=list)
    """The trials that must be written to the ledger again."""
    changes: list[str] = field(default_factory=list)
    """How the space has changed since the last launch, in words."""
    notices: list[str] = field(default_factory=list)

    def counts(self) -> dict[str, int]:
        """How many trials are kept, scored again, set aside and still to train.

        More may be trained: a search that finds a new winner adds that winner's confirm trials.
        """
        table = standings(self.study, self.trials)
        kept = [trial for row in table for trial in row.search + row.confirm if trial.kept]
        return {
            "kept": len(kept),
            "scored_again": sum(bool(trial.unscored) for trial in kept),
            "set_aside": len(self.trials) - sum(len(row.search + row.confirm) for row in table),
            "to_train": sum(row.planned for row in table) - len(kept),
        }

    def summary(self) -> str:
        counts = self.counts()
        text = f"{plural(counts['kept'], 'finished trial')} kept, {counts['scored_again']} to score again, "
        text += f"{counts['set_aside']} set aside, and {counts['to_train']} to train."
        return f"Since the last launch, {'; '.join(self.changes)}. {text}" if self.changes else text


def grown(snapshot: Snapshot, valid: ValidSpace, redo: tuple[str, ...] = ()) -> Plan:
    """The plan for continuing a stored study with the space `valid`. `redo` names the arms to train again."""
    stored = snapshot.study
    family_of = {name: contender.family for name, contender in stored.every_contender.items()}
    trials = [trial.model_copy() for trial in snapshot.trials]
    points = defaultdict(list)
    for trial in trials:
        if trial.redone_in is None:
            points[family_of[trial.arm]].append(trial.point)
    growth = grow(Stored(stored.versions, stored.written, dict(points), snapshot.files), valid, redo)

    with_trials = [family for family in points if family in growth.space.arms and family not in growth.redone]
    if stored.space.eval.test != growth.space.eval.test:
        with_all_files = replace(valid, files=valid.files.including(snapshot.files))
        check_other_slice_files(with_all_files, stored.space.eval, growth.space.eval, with_trials)
    has_test_scores = any(trial.scores or trial.unscored for trial in trials)
    study = _grown_study(stored, growth, valid, has_test_scores)
    for trial in trials:
        family = family_of[trial.arm]
        if trial.redone_in is None and family in growth.redone:
            trial.superseded = True
            trial.redone_in = len(study.earlier)
        if trial.redone_in is None and family in growth.widened:
            trial.point = carried(trial.point, *growth.widened[family]) or {}
    review(study, trials)
    _update_test_scores(study, trials, valid.files.including(snapshot.files))
    added_or_removed = stored.contenders.keys() ^ study.contenders.keys()  # MLflow tags the runs of a removed arm
    changed = [
        trial
        for trial, before in zip(trials, snapshot.trials, strict=True)
        if trial != before or trial.arm in added_or_removed
    ]
    notices = _notices(stored, growth, redo) + _counts_that_cannot_fall(growth.space, valid)
    return Plan(study, trials, changed, growth.changes, notices)


def _grown_study(stored: Study, growth: Growth, valid: ValidSpace, has_test_scores: bool) -> Study:
    """The stored study with the edited space. Edits made after test scores exist are recorded for the report."""
    study = stored.model_copy(update={"space": growth.space, "measures": stored.measures | valid.measures})
    study.presentation = stored.presentation | valid.presentation
    study.written = sorted({*stored.written, *valid.written})
    study.confirm_searches = stored.confirm_plan
    study.further_shares = valid.further_shares
    study.scored_once = valid.scored_once
    study.repeats = {
        aim: {family: count for family, count in counts.items() if family not in growth.redone}
        for aim, counts in stored.repeats.items()
    }
    gains_a_span = study.space.confirm.span and not stored.space.confirm.span
    if gains_a_span:  # the repeats that have run at the full budget stay in the study's tables
        study.repeats["width"] = {family: repeats_for(stored, "width", family) for family in stored.space.arms}
    if growth.changes:
        version = Version(space=stored.space, until=time.time(), changes=growth.changes, after_a_look=has_test_scores)
        version.further_shares = stored.further_shares
        study.earlier = [*stored.earlier, version]
    reopened = {
        search_name(arm, search)
        for arm, contender in study.every_contender.items()
        if contender.family in {*growth.redone, *growth.widened}
        for search in range(len(study.confirm_plan))
    }
    study.exhausted = [name for name in stored.exhausted if name not in reopened]
    if has_test_scores:
        if len(study.confirm_plan) > len(stored.confirm_plan):
            study.seeds_at_first_look = stored.seeds_at_first_look or len(stored.confirm_plan)
        study.question_changed |= growth.other_comparisons
    return study


def _update_test_scores(study: Study, trials: list[Trial], files: Files) -> None:
    """Makes the trials follow an edit of `eval.test`: drops outdated scores, and notes the metrics to score."""
    evaluation = study.space.eval
    cached: dict[str, dict[str, Slice]] = {}

    def slices_of(trial: Trial, entries: list[dict[str, Any]]) -> dict[str, Slice]:
        """The slice behind each of the trial's test metrics, if `eval.test` had these entries."""
        key = f"{trial.config_id} {entries}"
        if key not in cached:
            config = TrialConfig.of(trial.config, files)
            cached[key] = slices_by_metric(config, evaluation.model_copy(update={"test": entries}), "test")
        return cached[key]

    current = study.contenders
    for trial in trials:
        if trial.arm in current and trial.redone_in is None:
            had_the_score = study.space.confirm.metric in trial.scores
            follow_slices(trial, evaluation.test, partial(slices_of, trial))
            study.question_changed |= had_the_score and study.space.confirm.metric not in trial.scores


def _notices(stored: Study, growth: Growth, redo: tuple[str, ...]) -> list[str]:
    """Notices for edits that do less than a user may expect: a wider range without more trials, an idle --redo."""
    notices = []
    trials = stored.space.search.trials_per_arm
    searched = [family for family, (old, _) in growth.widened.items() if old.ranges]
    if searched and growth.space.search.trials_per_arm == trials:
        notices.append(
            f"The earlier trials of {listed(searched)} count in the wider ranges. Once a search has had its {trials}, "
            f"it takes more to explore what is new, as in --trials {2 * trials}."
        )
    if unchanged := [family for family in redo if family not in growth.redone]:
        notices.append(f"--redo has nothing to do for {listed(unchanged)}, whose trials are of today's settings.")
    return notices


def _counts_that_cannot_fall(space: Space, valid: ValidSpace) -> list[str]:
    """A notice for each count that the edited space `valid` lowers, and that the study's `space` keeps."""
    notices = []
    for path in ("search.trials_per_arm", "search.repeats", "confirm.seeds"):
        kept, asked = map(attrgetter(path), (space, valid.space))
        if asked < kept:
            notices.append(f"{path} stays at {kept}, and is not {asked}: a study's counts only rise.")
    return notices
