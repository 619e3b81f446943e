"""The report's opening: the answer in plain words, and what a reader must know before quoting it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from search_spaces.spec.metrics import DONOR_FLOPS, on_test
from search_spaces.spec.slices import slices
from study.analysis.formats import plural
from study.analysis.results import Results
from study.analysis.statistics import Verdict
from study.record.entries import Trial
from study.record.standings import brief

_UNDERTRAINED = 5  # An arm may be undertrained if the leader saw this many times its examples.
_UNEQUAL_FLOPS = 1.1


def listed(names: Iterable[str], most: int = 8) -> str:
    """Such as `a, b and c`. A long list ends with the number of names that are left out."""
    items = list(names)
    if len(items) > most:
        shown = items[: most - 1]
        items = [*shown, f"{len(items) - len(shown)} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def answer(results: Results) -> list[str]:
    if not results.headline:
        return ["There is no answer yet: no arm has finished a confirm trial."]
    if not results.verdicts:
        return [_leader_score(results)]
    return [" ".join(_claims(results.verdicts)), _leader_score(results)]


def _leader_score(results: Results) -> str:
    leader = results.headline[0]
    seeds = plural(len(leader.estimate.values), "fresh seed")
    opening = "has the best mean" if len(results.headline) > 1 else "scores a mean"
    text = f"{leader.arm} {opening} {results.metric}: {leader} over {seeds}."
    if leader.shortcut is not None:
        text += f" The best shortcut, {leader.shortcut_name}, scores {leader.shortcut:.3f}."
    return text


def _claims(verdicts: list[Verdict]) -> Iterator[str]:
    """One sentence for each group of arms that have the same verdict."""
    reference = verdicts[0].reference
    ahead = [verdict.arm for verdict in verdicts if verdict.clear and verdict.better]
    if ahead:
        verb = "beats" if len(ahead) == 1 else "beat"
        yield f"{listed(ahead)} {verb} {reference}."

    behind = [verdict.arm for verdict in verdicts if verdict.clear and not verdict.better]
    if behind:
        yield f"{reference} beats {listed(behind)}."

    unclear = [verdict.arm for verdict in verdicts if verdict.p is not None and not verdict.clear]
    if unclear:
        others = f"each of {listed(unclear)}" if len(unclear) > 1 else unclear[0]
        yield f"There is no clear difference between {reference} and {others}."

    untested = defaultdict(list)
    for verdict in verdicts:
        if verdict.p is None:
            untested[verdict.obstacle].append(verdict.arm)
    for obstacle, arms in untested.items():
        yield f"There is no verdict on {listed(arms)}: {obstacle}."


def caveats(results: Results) -> Iterator[str]:
    scored = {row.arm: results.standings[row.arm].scored for row in results.headline}
    yield from _missing_results(results, scored)
    yield from _doubtful_scores(results, scored)
    if scored:
        yield from _unequal_terms(results, {arm: trials[0] for arm, trials in scored.items()})
    yield from results.study.guesses()
    yield from results.space.notes


def _missing_results(results: Results, scored: dict[str, list[Trial]]) -> Iterator[str]:
    state = results.snapshot.state
    if state != "finished":
        phrases = {"running": "is still running", "failed": "ended in a failure"}
        yield f"The study {phrases.get(state, 'is unfinished')}, so these figures can change."

    missing = [arm for arm in results.space.arms if arm not in scored]
    if scored and missing:
        yield f"There is no test score for {listed(missing)}."

    seeds = results.space.confirm.seeds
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
            "scores. Adding seeds until a difference shows makes the p-values too small."
        )
    if any(trial.superseded and trial.scores for trial in results.trials):
        yield "The search went on after a first look at the test scores, and found a new winner."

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


def _unequal_terms(results: Results, winners: dict[str, Trial]) -> Iterator[str]:
    """The ways in which the winners did not compete on equal terms."""
    aligned = [arm for arm, trial in winners.items() if _is_told_difficulty(results, trial)]
    if aligned:
        yield (
            f"In {listed(aligned)} the model is told each problem's difficulty (such as the hop count k) "
            "through its unroll count. It does not have to work out when to stop."
        )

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

    differing = results.exam_differences
    if differing:
        yield f"The arms differ in {listed(differing)}, so they are not scored on the same problems."


def _first_beaten(results: Results, leader: str) -> str | None:
    for verdict in results.verdicts:
        if verdict.clear and leader in (verdict.arm, verdict.reference):
            return verdict.reference if verdict.better else verdict.arm
    return None


def what_did_it(results: Results) -> str:
    """How the leader's configuration differs from that of the first arm that it is clearly ahead of."""
    if not results.headline:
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
    for path, value in ours.items():
        # A setting that has no effect in the other arm is as good as off there.
        if path != "stages" and theirs.get(path, False) != value:
            differences.append(brief({path: value}))
    if not differences:
        return ""
    return f"What sets {leader} apart from {beaten}: {', '.join(differences)}."
