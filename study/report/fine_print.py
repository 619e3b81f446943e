"""What a reader must know before quoting a study's answer."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from search_spaces.spec.metrics import DONOR_FLOPS, VALIDATION_LOSS, on_test
from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.trust import Untrusted
from study.analysis.caveats import explain, too_few_units
from study.analysis.findings import Findings
from study.analysis.formats import listed
from study.analysis.results import Results
from study.analysis.statistics import clopper_pearson
from study.analysis.verdicts import Verdict
from study.analysis.widths import asked_of, widths
from study.record.entries import Trial
from study.record.schedule import Schedule
from study.record.standings import Standing
from study.training.overlap import overlap

_UNDERTRAINED = 5  # An arm may be undertrained if the leader saw this many times its examples.
_UNEQUAL_FLOPS = 1.1


def caveats(results: Results) -> Iterator[str]:
    scored = {arm: row.scored for arm, row in results.standings.items() if row.scored}
    yield from _missing_results(results, scored)
    yield from left_out(results)
    yield from _trained_on_the_test(results, scored)
    yield from verdict_caveats(Findings(results))
    yield from _doubtful_scores(results, scored)
    if results.headline:
        yield from _unequal_terms(results, {arm: results.winner(arm) for arm in scored})
    later = [change for version in results.study.earlier if version.after_a_look for change in version.changes]
    if later:
        yield f"After a first look at the test scores: {'; '.join(later)}."
    yield from results.study.data_notes
    yield from results.space.notes


def left_out(results: Results) -> list[str]:
    return [f"The report leaves out some sections and caveats. {remedy}" for remedy in results.untrusted]


def _trained_on_the_test(results: Results, scored: dict[str, list[Trial]]) -> Iterator[str]:
    """Of a study whose splits are only streams."""
    if results.space.eval.splits == "held_out":
        return
    found = {}
    for trials in scored.values():
        with suppress(Untrusted):
            splits = results.splits(trials[0])
            default = slices(splits.config.task, splits.evaluation, "test")[0]
            found[trials[0].id] = overlap(splits, trials[0].seed, trials[0].steps, default, splits)
    if found:
        most = max(found, key=lambda trial: found[trial].shared)
        yield (
            f"This study does not hold its test examples out (eval.splits is streams). "
            f"{most} trained on {found[most]}, which is the most of any arm's first seed."
        )


def verdict_caveats(findings: Findings) -> list[str]:
    """Those of the multipliers, of the comparisons at the full budget, and of the directions that they rest on."""
    results = findings.results
    comparisons = [comparison for comparison in findings.comparisons if comparison.share == 1]
    texts = too_few_units(results.study)
    texts += _unsettled(results)
    texts += explain(findings.own_caveats)
    at_full_budget = [caveat for comparison in comparisons for caveat in comparison.caveats]
    others = explain(caveat for caveat in at_full_budget if caveat not in findings.own_caveats)
    texts += [f"At the full budget: {text}" for text in others]
    for verdict in findings.verdicts:
        if verdict.finding == "equivalent":
            texts += _limits_of_equivalence(results, verdict)
    return list(dict.fromkeys([*texts, *results.study.guesses(), *_undefined_objectives(results)]))


def _unsettled(results: Results) -> Iterator[str]:
    study = results.study
    for aim, asked in asked_of(study).items() if results.snapshot.state == "finished" else ():
        wide = [" against ".join(each.pair) for each in widths(study, results.trials, aim) if each.now > asked]
        if wide:
            yield (
                f"The study stopped at search.max_repeats, before confirm.{aim} was reached for {listed(wide)}. "
                "Raise that limit. If the test set's error is what remains, start anew with more eval.examples."
            )


def _undefined_objectives(results: Results) -> Iterator[str]:
    def has_one(row: Standing) -> bool:
        return any(trial.outcome == "completed" and trial.objective is None for trial in row.search)

    if arms := [arm for arm, row in results.all_standings.items() if has_one(row)]:
        yield (
            f"{results.space.objective.metric} was undefined at the end of a trial in {listed(arms)}. "
            f"Each search with such a trial picked its winner by {VALIDATION_LOSS}."
        )


def _limits_of_equivalence(results: Results, verdict: Verdict) -> list[str]:
    runs = min(len(results.standings[arm].units) for arm in (verdict.arm, verdict.reference))
    _, most_failing = clopper_pearson(0, runs)
    return [
        f"Equivalence is of the typical run: {runs} runs cannot exclude a design that fails in "
        f"{most_failing:.0%} of its runs. More seeds, or more search.repeats where there is a search, lower that."
    ]


def _missing_results(results: Results, scored: dict[str, list[Trial]]) -> Iterator[str]:
    state = results.snapshot.state
    if state != "finished":
        phrases = {"running": "is still running", "failed": "ended in a failure"}
        yield f"The study {phrases.get(state, 'is unfinished')}, so these figures can change."

    missing = [arm for arm in results.space.arms if arm not in scored]
    if scored and missing:
        yield f"There is no test score for {listed(missing)}."

    undefined = [arm for arm in scored if results.summary(arm, results.metric) is None]
    if undefined:
        yield f"{results.metric} is undefined or not finite in every run of {listed(undefined)}."

    schedule = Schedule(results.study, results.trials)
    seeds = {arm: len(schedule.unselected[arm]) for arm in scored}
    short = [f"{arm} ({len(trials)} of {seeds[arm]})" for arm, trials in scored.items() if len(trials) < seeds[arm]]
    short += dict.fromkeys(climb.waits_at for own in schedule.climbs.values() for climb in own if climb.waits_at)
    if short and state == "finished":
        yield f"Fewer seeds than planned, as a trial or its donor failed: {listed(short)}. A new launch tries again."


def _doubtful_scores(results: Results, scored: dict[str, list[Trial]]) -> Iterator[str]:
    lucky = [row.arm for row in results.headline if row.can_be_judged and not row.clears_shortcut]
    if lucky:
        yield f"Not clearly better than the best shortcut, and so no evidence of learning the task: {listed(lucky)}."

    if any(not row.can_be_judged for row in results.headline):
        yield f"A shortcut solves the examples of {results.metric}, so it cannot show that a model does the task."

    counted = [trial for trials in scored.values() for trial in trials]
    if any(trial.late for trial in counted):
        yield (
            f"Seeds beyond the first {results.study.seeds_at_first_look} were added after a first look at the test "
            "scores. The p-values are corrected for that, and the intervals are not."
        )

    diverged = [trial.id for trial in counted if trial.outcome == "diverged"]
    if diverged:
        yield f"Diverged, and counted at the last finite weights: {listed(diverged)}."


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


def _help_given(config: TrialConfig) -> list[str]:
    supervised = config.model.loop.halts and config.model.loop.rule == "supervised"
    return [*(["is taught when to halt"] if supervised else []), *config.task.help_given()]


def _unequal_terms(results: Results, winners: dict[str, Trial]) -> Iterator[str]:
    """The ways in which the winners did not compete on equal terms."""
    aligned = [arm for arm, trial in winners.items() if _is_told_difficulty(results, trial)]
    if aligned:
        yield (
            f"In {listed(aligned)} the model is told each problem's difficulty (such as the hop count k) "
            "through its unroll count. It does not have to work out when to stop."
        )

    helped = defaultdict(list)
    for arm, trial in winners.items():
        with suppress(Untrusted):
            for given in _help_given(results.config(trial)):
                helped[given].append(arm)
    for given, arms in helped.items():
        yield f"In {listed(arms)} the model {given}."

    flops = [trial.budget_flops for trial in winners.values()]
    if max(flops) > _UNEQUAL_FLOPS * min(flops):
        yield f"The arms' training FLOPs differ, from {min(flops):.2e} to {max(flops):.2e} a trial."

    borrowers = [arm for arm, trial in winners.items() if on_test(DONOR_FLOPS) in trial.scores]
    if borrowers:
        yield f"The FLOPs that went into borrowed weights are outside the budget of {listed(borrowers)}."

    examples = {arm: trial.steps * trial.settings["train.batch_size"] for arm, trial in winners.items()}
    leader = results.headline[0].arm
    undertrained = [f"{arm} ({count:,})" for arm, count in examples.items() if count * _UNDERTRAINED < examples[leader]]
    if undertrained:
        yield (
            f"The budget bought {leader} {examples[leader]:,} training examples, and far fewer for "
            f"{listed(undertrained)}. That may leave them undertrained: their scores show what this budget buys, "
            "not the best that they can do."
        )

    problems = [results.problems(arm) for arm in winners]
    names = dict.fromkeys(name for own in problems for name in own)
    differing = [f"task.{name}" for name in names if any(own.get(name) != problems[0].get(name) for own in problems)]
    if differing:
        yield f"The arms differ in {listed(differing)}, so they are not scored on the same problems."
