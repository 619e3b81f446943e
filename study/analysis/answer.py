"""The report's opening: the answer in plain words, and what a reader must know before quoting it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from search_spaces.spec.slices import slices
from study.analysis.results import Results
from study.record.entries import Trial
from study.record.standings import brief

_UNDERTRAINED = 5
_UNEQUAL_FLOPS = 1.1


def listed(names: Iterable[str], most: int = 8) -> str:
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def answer(results: Results) -> list[str]:
    if not results.headline:
        return ["There is no answer yet: no arm has finished a confirm trial."]
    leader, verdicts = results.headline[0], results.verdicts
    seeds = len(leader.estimate.values)
    opening = "has the best mean" if len(results.headline) > 1 else "scores a mean"
    score = f"{leader.arm} {opening} {results.metric}: {leader} over {seeds} fresh seed{'s' * (seeds > 1)}."
    if leader.shortcut is not None:
        score += f" The best shortcut, {leader.shortcut_name}, scores {leader.shortcut:.3f}."
    if not verdicts:
        return [score]
    reference = verdicts[0].reference
    ahead = [verdict.arm for verdict in verdicts if verdict.clear and verdict.better]
    behind = [verdict.arm for verdict in verdicts if verdict.clear and not verdict.better]
    unclear = [verdict.arm for verdict in verdicts if verdict.p is not None and not verdict.clear]
    untested = defaultdict(list)
    for verdict in (verdict for verdict in verdicts if verdict.p is None):
        untested[verdict.obstacle].append(verdict.arm)
    claims = [
        ahead and f"{listed(ahead)} beat{'s' * (len(ahead) == 1)} {reference}.",
        behind and f"{reference} beats {listed(behind)}.",
        unclear
        and f"There is no clear difference between {reference} and {'each of ' * (len(unclear) > 1)}{listed(unclear)}.",
        *(f"There is no verdict on {listed(arms)}: {obstacle}." for obstacle, arms in untested.items()),
    ]
    return [" ".join(claim for claim in claims if claim), score]


def caveats(results: Results) -> Iterator[str]:
    if results.snapshot.state != "finished":
        state = {"running": "is still running", "failed": "ended in a failure"}.get(
            results.snapshot.state, "is unfinished"
        )
        yield f"The study {state}, so these figures can change."
    trials = {row.arm: results.standings[row.arm].scored for row in results.headline}
    if trials and (missing := [arm for arm in results.space.arms if arm not in trials]):
        yield f"There is no test score for {listed(missing)}."
    seeds = results.space.confirm.seeds
    short = [f"{arm} ({len(own)})" for arm, own in trials.items() if len(own) < seeds]
    if short and results.snapshot.state == "finished":
        yield f"Fewer than {seeds} seeds, as a trial or its donor failed: {listed(short)}. A new launch tries again."
    if lucky := [row.arm for row in results.headline if not row.clears_shortcut]:
        yield f"Not clearly above the best shortcut, and so no evidence of learning the task: {listed(lucky)}."
    if any(trial.late for own in trials.values() for trial in own):
        yield (
            f"Seeds beyond the first {results.study.seeds_at_first_look} were added after a first look at the test "
            "scores. Adding seeds until a difference shows makes the p-values too small."
        )
    if any(trial.superseded and trial.scores for trial in results.trials):
        yield "The search went on after a first look at the test scores, and found a new winner."
    if diverged := [trial.id for own in trials.values() for trial in own if trial.outcome == "diverged"]:
        yield f"Diverged, and counted at the last finite weights: {listed(diverged)}."
    yield from _unlike({arm: own[0] for arm, own in trials.items()}, results)
    yield from results.study.guesses()
    yield from results.space.notes


def _told_difficulty(trial: Trial, results: Results) -> bool:
    if trial.settings.get("model.loop.kind") != "aligned":
        return False
    config = results.config(trial)
    tasks = [*config.stage_tasks(), *(part.task for part in slices(config.task, results.space.eval, "test"))]
    return len({level for task in tasks for level in task.levels()}) > 1


def _unlike(trials: dict[str, Trial], results: Results) -> Iterator[str]:
    """The ways in which the winners did not compete on equal terms."""
    if not trials:
        return
    if aligned := [arm for arm, trial in trials.items() if _told_difficulty(trial, results)]:
        yield (
            f"In {listed(aligned)} the model is told each problem's difficulty (such as the hop count k) "
            "through its unroll count. It does not have to work out when to stop."
        )
    flops = [trial.budget_flops for trial in trials.values()]
    if max(flops) > _UNEQUAL_FLOPS * min(flops):
        yield f"The arms' training FLOPs differ, from {min(flops):.2e} to {max(flops):.2e} a trial."
    if takers := [arm for arm, trial in trials.items() if "test/donor_flops" in trial.scores]:
        yield f"The FLOPs that went into borrowed weights are outside the budget of {listed(takers)}."
    seen = {arm: trial.steps * trial.settings["train.batch_size"] for arm, trial in trials.items()}
    leader = next(iter(trials))
    if starved := [f"{arm} ({count:,})" for arm, count in seen.items() if count * _UNDERTRAINED < seen[leader]]:
        yield (
            f"The budget bought {leader} {seen[leader]:,} training examples, and far fewer for {listed(starved)}. "
            "That may leave them undertrained: their scores show what this budget buys, not the best that they can do."
        )
    if differing := results.exam_differences:
        yield f"The arms differ in {listed(differing)}, so they are not scored on the same problems."


def what_did_it(results: Results) -> str:
    """How the leader's configuration differs from those of the arms that it is clearly ahead of."""
    leader = results.headline[0].arm if results.headline else None
    beaten = [
        v.reference if v.better else v.arm for v in results.verdicts if v.clear and leader in (v.arm, v.reference)
    ]
    if leader is None or not beaten:
        return ""
    ours, theirs = (results.standings[arm].scored[0].settings for arm in (leader, beaten[0]))
    differences = ["its stages"] * (ours.get("stages") != theirs.get("stages"))
    differences += [  # a setting that has no effect in the other arm is as good as off there
        brief({path: value}) for path, value in ours.items() if path != "stages" and theirs.get(path, False) != value
    ]
    return f"What sets {leader} apart from {beaten[0]}: {', '.join(differences)}." if differences else ""
