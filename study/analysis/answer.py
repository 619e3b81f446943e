"""The report's opening: the answer in plain words, and what a reader must know before quoting it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from search_spaces.spec.metrics import DONOR_FLOPS, VALIDATION_LOSS, on_test
from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from study.analysis.caveats import explain, too_few_units
from study.analysis.findings import Findings
from study.analysis.formats import listed, plural
from study.analysis.results import Results
from study.analysis.statistics import clopper_pearson
from study.analysis.verdicts import Verdict
from study.record.entries import Trial
from study.record.standings import Standing, brief

_UNDERTRAINED = 5  # An arm may be undertrained if the leader saw this many times its examples.
_UNEQUAL_FLOPS = 1.1


class _Claim(NamedTuple):
    text: str
    is_finding: bool


def answer(results: Results) -> list[str]:
    """The first paragraph is one sentence, on the multipliers or, without a target, on the full budget."""
    findings = Findings(results)
    if not findings.verdicts and not results.headline:
        if any(row.scored for row in results.standings.values()):
            return [f"There is no answer: {results.metric} is undefined or not finite in every run."]
        where = " at the full budget" if results.space.ladder else ""
        return [f"There is no answer yet: no arm has finished a confirm trial{where}."]
    at_full_budget = list(_claims(findings.verdicts))
    costs = [_Claim(str(row), row.finding in ("better", "worse")) for row in findings.multipliers]
    leading = costs or at_full_budget
    found = [claim for claim in leading if claim.is_finding] or leading
    paragraphs = [_sentence(found), _sentence([claim for claim in leading if claim not in found])]
    if costs and at_full_budget:
        paragraphs.append(_sentence(at_full_budget, opening="At the full budget, "))
    if results.headline:
        paragraphs.append(_leader_score(results))
    return [paragraph for paragraph in paragraphs if paragraph]


def _sentence(claims: list[_Claim], opening: str = "") -> str:
    """An arm's name keeps its case."""
    if not claims:
        return ""
    clauses = (f"there is {claim.text}" if claim.text.startswith("no ") else claim.text for claim in claims)
    return re.sub("^there is", "There is", f"{opening}{'; '.join(clauses)}.")


def _leader_score(results: Results) -> str:
    leader = results.headline[0]
    seeds = plural(leader.seeds, "fresh seed")
    if results.standings[leader.arm].repeated:
        seeds += f" from {len(leader.estimate.values)} independent searches"
    opening = "has the best mean" if len(results.headline) > 1 else "scores a mean"
    text = f"{leader.arm} {opening} {results.metric}: {leader} over {seeds}."
    if leader.shortcut is not None:
        text += f" The best shortcut, {leader.shortcut_name}, scores {leader.shortcut:.3f}."
    return text


def _claims(verdicts: list[Verdict]) -> Iterator[_Claim]:
    by_reference = defaultdict(list)
    for verdict in verdicts:
        by_reference[verdict.reference].append(verdict)
    for reference, own in by_reference.items():
        yield from _claims_about(reference, own)


def _claims_about(reference: str, verdicts: list[Verdict]) -> Iterator[_Claim]:
    """One for each group of arms that have the same verdict."""
    ahead = [verdict.arm for verdict in verdicts if verdict.clear and verdict.better]
    if ahead:
        verb = "beats" if len(ahead) == 1 else "beat"
        yield _Claim(f"{listed(ahead)} {verb} {reference}", True)

    behind = [verdict.arm for verdict in verdicts if verdict.clear and not verdict.better]
    if behind:
        yield _Claim(f"{reference} beats {listed(behind)}", True)

    equivalent = [verdict for verdict in verdicts if verdict.finding == "equivalent"]
    if equivalent:
        names = listed(verdict.arm for verdict in equivalent)
        verb = "is" if len(equivalent) == 1 else "are"
        yield _Claim(f"{names} {verb} equivalent to {reference}, within {equivalent[0].equivalent_within:g}", True)

    unclear = [verdict.arm for verdict in verdicts if verdict.finding == "unclear"]
    if unclear:
        others = f"each of {listed(unclear)}" if len(unclear) > 1 else unclear[0]
        yield _Claim(f"no clear difference between {reference} and {others}", False)

    untested = defaultdict(list)
    for verdict in verdicts:
        if verdict.p is None:
            untested[verdict.obstacle].append(verdict.arm)
    for obstacle, arms in untested.items():
        yield _Claim(f"no verdict on {listed(arms)}: {obstacle}", False)


def caveats(results: Results) -> Iterator[str]:
    scored = {arm: row.scored for arm, row in results.standings.items() if row.scored}
    yield from _missing_results(results, scored)
    yield from verdict_caveats(Findings(results))
    yield from _doubtful_scores(results, scored)
    if results.headline:
        yield from _unequal_terms(results, {arm: trials[0] for arm, trials in scored.items()})
    later = [change for version in results.study.earlier if version.after_a_look for change in version.changes]
    if later:
        yield f"After a first look at the test scores: {'; '.join(later)}."
    yield from results.study.data_notes
    yield from results.space.notes


def verdict_caveats(findings: Findings) -> list[str]:
    """Those of the comparisons at the full budget, and of the directions that the study rests on."""
    results = findings.results
    comparisons = [comparison for comparison in findings.comparisons if comparison.share == 1]
    texts = too_few_units(results.study)
    texts += explain(caveat for comparison in comparisons for caveat in comparison.caveats)
    for verdict in findings.verdicts:
        if verdict.finding == "equivalent":
            texts += _limits_of_equivalence(results, verdict)
    return list(dict.fromkeys([*texts, *results.study.guesses(), *_undefined_objectives(results)]))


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
        f"Equivalence is of the runs that were seen: {runs} runs cannot exclude a design that fails in "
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

    seeds = len(results.study.confirm_plan)
    short = [f"{arm} ({len(trials)})" for arm, trials in scored.items() if len(trials) < seeds]
    if short and state == "finished":
        yield f"Fewer than {seeds} seeds, as a trial or its donor failed: {listed(short)}. A new launch tries again."


def _doubtful_scores(results: Results, scored: dict[str, list[Trial]]) -> Iterator[str]:
    lucky = [row.arm for row in results.headline if not row.clears_shortcut]
    if lucky:
        yield f"Not clearly above the best shortcut, and so no evidence of learning the task: {listed(lucky)}."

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
    config = results.config(trial)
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


def _first_beaten(results: Results, leader: str) -> str | None:
    for verdict in Findings(results).verdicts:
        if verdict.clear and leader in (verdict.arm, verdict.reference):
            return verdict.reference if verdict.better else verdict.arm
    return None


def what_did_it(results: Results) -> str:
    """How the leader's configuration differs from that of the first arm that it is clearly ahead of."""
    if not results.headline or results.space.search.repeats > 1:  # then each search has its own winner
        return ""
    leader = results.headline[0].arm
    beaten = _first_beaten(results, leader)
    if beaten is None:
        return ""
    ours = results.standings[leader].scored[0].settings
    theirs = results.standings[beaten].scored[0].settings
    differences = []
    if ours.get("stages") != theirs.get("stages"):
        differences.append("its stages")
    # A setting that has no effect in an arm is as good as off there.
    switched_off = {path: False for path, value in theirs.items() if value is True}
    for path, value in (switched_off | ours).items():
        if path != "stages" and theirs.get(path, False) != value:
            differences.append(brief({path: value}))
    if not differences:
        return ""
    return f"What sets {leader} apart from {beaten}: {', '.join(differences)}."
