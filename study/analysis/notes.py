"""What a reader must know before quoting a study's answer."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from models.loop import Run
from search_spaces.spec.metrics import DONOR_FLOPS, UNROLLS, on_test
from search_spaces.spec.model_kinds import PretrainedConfig
from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.trust import Untrusted
from study.analysis.finding import Finding, Part
from study.analysis.results import Results
from study.record.entries import Trial
from study.record.schedule import Schedule
from study.training.overlap import overlap

_UNDERTRAINED = 5  # An arm may be undertrained if the leader saw this many times its examples.
_UNEQUAL_FLOPS = 1.1  # Budgets that differ by more than this factor get a note.

note = partial(Finding, Part.NOTE)


def notes(results: Results) -> Iterator[Finding]:
    """All notes on a study. A few findings that turn up in the same checks belong to other parts of the report."""
    scored = {arm: row.scored for arm, row in results.standings.items() if row.scored}
    yield from (Finding(Part.STATE, "untrusted", remedy=remedy) for remedy in results.untrusted)
    yield from _missing_results(results, scored)
    yield from _trained_on_the_test(results, scored)
    yield from _doubtful_trials(results)
    if results.headline:
        winners = {arm: results.winner(arm) for arm in scored}
        yield from _help_given(results, winners)
        yield from _unequal_terms(results, winners)
        with suppress(Untrusted):
            yield from _pretrained_models(results, winners)
    changes = [change for version in results.study.earlier if version.after_a_look for change in version.changes]
    if changes:
        yield note("changed_after_look", changes=changes)
    for text in (*results.study.guesses(), *results.study.data_notes, *results.space.notes):
        yield note("text", text=text)


def _missing_results(results: Results, scored: dict[str, list[Trial]]) -> Iterator[Finding]:
    """Findings on arms without a score, or with fewer seeds than planned. `scored` has each scored arm's trials."""
    if scored and (missing := [arm for arm in results.space.arms if arm not in scored]):
        yield note("no_score", families=missing)
    if undefined := [arm for arm in scored if results.summary(arm, results.metric) is None]:
        yield note("undefined_in", metric=results.metric, families=undefined)

    schedule = Schedule(results.study, results.trials)
    seeds = {arm: len(schedule.unselected[arm]) for arm in scored}
    short = [f"{arm} ({len(trials)} of {seeds[arm]})" for arm, trials in scored.items() if len(trials) < seeds[arm]]
    climbs = [climb for family_climbs in schedule.climbs.values() for climb in family_climbs]
    short += dict.fromkeys(climb.waits_at for climb in climbs if climb.waits_at)
    if short and results.snapshot.state == "finished":
        yield Finding(Part.CAVEAT, "fewer_seeds", arms=short)


def _trained_on_the_test(results: Results, scored: dict[str, list[Trial]]) -> Iterator[Finding]:
    """With `eval.splits: streams`, says how many test examples were trained on, at worst, by an arm's first seed."""
    if results.space.eval.splits == "held_out":
        return
    overlaps = {}
    for first, *_ in scored.values():
        with suppress(Untrusted):
            splits = results.splits(first)
            default = slices(splits.config.task, splits.evaluation, "test")[0]
            overlaps[first.id] = overlap(splits, first.seed, first.steps, default, splits)
    if overlaps:
        worst = max(overlaps, key=lambda trial: overlaps[trial].shared)
        yield note("not_held_out", trial=worst, overlap=overlaps[worst])


def _doubtful_trials(results: Results) -> Iterator[Finding]:
    """Notes on seeds added after a look, on diverged runs, and on search trials whose objective is undefined."""
    counted = [trial for runs in results.behind.values() for trial in runs.trials]
    if any(trial.late for trial in counted):
        yield note("late_seeds", seeds=results.study.seeds_at_first_look)
    if diverged := [trial.id for trial in counted if trial.outcome == "diverged"]:
        yield note("diverged", trials=diverged)
    searched = (trial for row in results.all_standings.values() for trial in row.search)
    undefined = (trial for trial in searched if trial.outcome == "completed" and trial.objective is None)
    if arms := dict.fromkeys(trial.arm for trial in undefined):
        yield note("undefined_objective", metric=results.space.objective.metric, arms=list(arms))


def _is_told_difficulty(results: Results, trial: Trial) -> bool:
    """Whether the unroll count follows the problem's difficulty, and that difficulty varies."""
    if trial.settings.get("model.loop.kind") != "aligned":
        return False
    try:
        config = results.config(trial)
    except Untrusted:
        return True
    test_tasks = [part.task for part in slices(config.task, results.space.eval, "test")]
    levels = {level for task in [*config.stage_tasks(), *test_tasks] for level in task.levels()}
    return len(levels) > 1


def _help_in_training(config: TrialConfig) -> list[str]:
    """The kinds of help that a model gets, each as a phrase that continues "the model ..."."""
    supervised = config.model.loop.halts and config.model.loop.rule == "supervised"
    return [*(["is taught when to halt"] if supervised else []), *config.task.help_given()]


def _help_given(results: Results, winners: dict[str, Trial]) -> Iterator[Finding]:
    """Notes on the arms whose models are told the difficulty or get other help."""
    if aligned := [arm for arm, trial in winners.items() if _is_told_difficulty(results, trial)]:
        yield note("told_difficulty", families=aligned)
    helped = defaultdict(list)
    for arm, trial in winners.items():
        with suppress(Untrusted):
            for given in _help_in_training(results.config(trial)):
                helped[given].append(arm)
    for given, arms in helped.items():
        yield note("helped", families=arms, help=given)


def _pretrained_models(results: Results, winners: dict[str, Trial]) -> Iterator[Finding]:
    """Says that a pretrained model may have seen the test, and how much more than the original its loop costs."""
    for family, trial in winners.items():
        if "model.source" not in trial.settings:
            continue
        config = results.config(trial)
        if not isinstance(config.model, PretrainedConfig):
            continue
        yield note("may_have_seen_the_test", source=config.model.source.model_name)
        ratios = [_flops_relative_to_source(results.config(run), run) for run in results.runs(family).trials]
        if max(ratios) > 1:
            yield Finding(Part.BESIDE, "dearer_than_its_source", family=family, ratio=fmean(ratios))


def _flops_relative_to_source(config: TrialConfig, trial: Trial) -> float:
    """The FLOPs of the trial's forward pass as it is scored, divided by those of the model as it was published."""
    model: Any = config.model
    unrolls: float = config.scored_unrolls(config.layout.hardest)
    if used := trial.scores.get(on_test(UNROLLS)):  # a halting loop's mean count
        unrolls = used.value
    # FLOPs are linear in the unroll count, which may be fractional here.
    at_one, at_two = (model.run_flops(config.layout, Run.of(count, model.loop.halts), None) for count in (1, 2))
    looped = at_one + (unrolls - 1) * (at_two - at_one)
    published = model.whole().run_flops(replace(config.layout, gates=0), Run(1), None)
    return float(looped / published)


def _unequal_terms(results: Results, winners: dict[str, Trial]) -> Iterator[Finding]:
    """The ways in which the winners at the full budget did not compete on equal terms."""
    flops = [trial.budget_flops for trial in winners.values()]
    if max(flops) > _UNEQUAL_FLOPS * min(flops):
        yield note("unequal_flops", least=min(flops), most=max(flops))
    if borrowers := [arm for arm, trial in winners.items() if on_test(DONOR_FLOPS) in trial.scores]:
        yield note("borrowed_flops", families=borrowers)

    examples = {arm: count for arm, trial in winners.items() if (count := _training_examples(trial))}
    leader = results.headline[0].arm
    for arm, count in examples.items():
        if count * _UNDERTRAINED < examples.get(leader, 0) and not results.space.asks_only_for_a_law:
            yield note("few_examples", family=arm, examples=count, leader=leader, its_examples=examples[leader])

    problems = [results.problems(arm) for arm in winners]
    names = dict.fromkeys(name for task in problems for name in task)
    differing = [f"task.{name}" for name in names if any(task.get(name) != problems[0].get(name) for task in problems)]
    if differing:
        yield note("other_problems", settings=differing)


def _training_examples(trial: Trial) -> int | None:
    """The number of examples that the trial trained on. A batch lasts for `train.segments` steps.

    Returns None with `train.refill`, where some examples leave the batch early and nothing counts them.
    """
    if trial.settings.get("train.refill"):
        return None
    batches = math.ceil(trial.steps / trial.settings.get("train.segments", 1))
    return int(batches * trial.settings["train.batch_size"])
