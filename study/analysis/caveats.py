"""The signs that a rerun might not repeat a comparison. Each is judged on just the runs that it rests on."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import fmean
from typing import Any

from search_spaces.spec.metrics import ACCURACY, metric_name
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from study.analysis.finding import Finding, Part
from study.analysis.learning import learned, on_validation
from study.analysis.results import Results
from study.analysis.runs import Runs
from study.analysis.statistics import units_needed
from study.analysis.verdicts import planned_pairs
from study.record.entries import Study, Trial
from study.record.schedule import searched_paths

CODES = (
    *("one_search", "at_range_edge", "few_learned", "still_rising", "saturated", "split_seeds", "shared_donor"),
    *("chosen_after_look", "undeclared_direction"),
)
"""The kinds that the tables' column `caveats` names."""

_VALIDATION_ACCURACY = metric_name("val", ACCURACY)
_LAST_PART = 0.25  # of the training, in which a score that gains this much is still rising:
_GAIN = 0.02
# These are shares of a bounded metric's range.
_NEAR_THE_BEST = 0.01
_WIDE_GAP = 0.2

caveat = partial(Finding, Part.CAVEAT)


def codes(caveats: Iterable[Finding]) -> list[str]:
    present = {each.kind for each in caveats}
    return [code for code in CODES if code in present]


def runs_setting(study: Study) -> tuple[str, int]:
    """The setting that gives each family more independent runs, and how many it has."""
    space = study.space
    if space.confirm.settles or (space.search.repeats > 1 and any(map(searched_paths, space.arms.values()))):
        return "search.repeats", space.first_repeats
    return "confirm.seeds", len(study.confirm_plan)


def too_few_runs(study: Study, look: int, most_runs: int = 0) -> Iterator[Finding]:
    """If no scores at all could give a finding.

    `look` counts the looks at the test scores, with the present one. `most_runs` is what a family has at most, which
    is more than the setting where a study adds repeats by itself.
    """
    comparisons = len(planned_pairs(list(study.space.arms), study.space.confirm))
    key, runs = runs_setting(study)
    are_all_exact = key == "confirm.seeds" and set(study.space.arms) <= set(study.scored_once)
    if (
        comparisons
        and not are_all_exact
        and not study.space.asks_only_for_a_law
        and max(runs, most_runs) < units_needed(comparisons, look)
    ):
        needed = (units_needed(comparisons, look), units_needed(comparisons, look + 1))
        yield caveat("too_few_runs", key=key, runs=runs, needed=needed)


def rests_on_one_search(results: Results, arm: str) -> list[str]:
    """The families, its own or a donor's, whose one search decides its scores."""
    sources = [results.all_standings[each] for each in sorted(_sources(results, arm) & results.all_standings.keys())]
    return [results.contenders[row.arm].family for row in sources if row.search and not row.repeated]


def of_the_winners(results: Results, runs: Runs) -> Iterator[Finding]:
    """Of how the runs' configurations were found, and whether they learned."""
    arms = dict.fromkeys(trial.arm for trial in runs.trials)
    for family in dict.fromkeys(family for arm in arms for family in rests_on_one_search(results, arm)):
        yield caveat("one_search", family=family)
    yield from _range_edges(results, runs)
    yield from _few_learned(results, runs)
    if any(each.superseded and each.redone_in is None and each.scores and each.arm in arms for each in results.trials):
        yield caveat("chosen_after_look", what=f"the {'winner' if runs.search else 'donor'} of {runs.family}")


def of_the_searches_behind_a_law(results: Results) -> Iterator[Finding]:
    """A law rests on all arms, so a range's end matters where most of them have their winners at it."""
    searched = [arm for arm, row in results.all_standings.items() if row.search and row.scored]
    edges = (edge for arm in searched for edge in _range_edges(results, results.runs(arm)))
    for (path, end), count in Counter((edge["path"], edge["end"]) for edge in edges).items():
        if 2 * count > len(searched):
            yield caveat("most_at_range_edge", path=path, end=end, count=count, arms=len(searched))


def of_the_scores(results: Results, runs: Runs) -> Iterator[Finding]:
    """Of an arm's scores at one budget. They do not bear on a cost, which ends where the target is reached."""
    about = {"family": runs.family, "budget": runs.budgets}
    if fmean(_late_gain(results, trial) for trial in runs.trials) > _GAIN:
        yield caveat("still_rising", **about)
    if _is_split(results, runs):
        yield caveat("split_seeds", **about)


def saturation(results: Results, first: Runs, second: Runs) -> Iterator[Finding]:
    if _is_saturated(results, first) and _is_saturated(results, second):
        yield caveat("saturated", family=first.family, reference=second.family, metric=results.metric)


def of_a_pair(results: Results, arm: str, reference: str) -> Iterator[Finding]:
    if _sources(results, arm) & _sources(results, reference):
        yield caveat("shared_donor", family=results.study.family(arm), reference=results.study.family(reference))
    if results.study.question_changed:
        yield caveat("chosen_after_look", what="the set of comparisons")
    metric = results.study.verdict_metric
    if not metric.declared:
        yield caveat("undeclared_direction", text=metric.guess_notice("confirm.mode"))


def _range_edges(results: Results, runs: Runs) -> Iterator[Finding]:
    """Where most of the searches ended at one and the same end of what they have tried."""
    written = [space.arms[runs.family] for space in results.study.versions if runs.family in space.arms]
    ranges = [item for each in written for item in Region(each, results.snapshot.files).ranges.items()]
    current = Region(written[-1], results.snapshot.files).ranges
    ends: Counter[tuple[str, str]] = Counter()
    for trial in runs.winners:
        tried = [other.settings for other in runs.search_of(trial)]
        at_an_end = {
            (path, end)
            for path, axis in ranges
            if path in current and path in trial.settings  # and not idle
            if (end := _untried_end(axis, current[path], trial.settings[path], [each.get(path) for each in tried]))
        }
        ends.update(sorted(at_an_end))
    for (path, end), count in ends.items():
        if 2 * count > len(runs.winners):
            counts = {"count": count, "winners": len(runs.winners)}
            yield caveat("at_range_edge", family=runs.family, path=path, end=end, budget=runs.budgets, **counts)


def _untried_end(axis: Range, today: Range, won: Any, tried: list[Any]) -> str | None:
    """The end of a range, of today or earlier, at which a winner lies, unless its search has looked beyond it."""
    coordinate = axis.coordinate(won)
    end = None if coordinate is None else axis.edge(coordinate)
    if end is None or today.coordinate(won) is None:
        return None
    low, high = axis.ends
    numbers = [value for value in tried if isinstance(value, int | float)]
    looked_beyond = any(value > high if end == "highest" else value < low for value in numbers)
    return None if looked_beyond else end


def _few_learned(results: Results, runs: Runs) -> Iterator[Finding]:
    found = learned(results, runs)
    if found is None or 2 * found.learners >= found.runs:
        return
    validation = None if found.learners else on_validation(results, runs)
    if not (validation and validation.clears_shortcut):  # to learn, and always to fail beyond that, is no luck
        about = {"family": runs.family, "budget": runs.budgets, "metric": results.metric}
        yield caveat("few_learned", learners=found.learners, runs=found.runs, **about)


def _late_gain(results: Results, trial: Trial) -> float:
    """The gain in the last part of the training, but no more than is left to gain. 0 if it is unknown."""
    curve = results.curve(trial, _VALIDATION_ACCURACY)
    earlier = [value for step, value in curve if step <= (1.02 - _LAST_PART) * trial.steps]  # one may come a step late
    if not earlier:
        return 0.0
    _, last = curve[-1]
    return min(last - earlier[-1], 1 - last)


def _is_split(results: Results, runs: Runs) -> bool:
    """Whether one gap between the runs' scores is wide, and more than twice all the others together."""
    measure = results.study.verdict_metric.measure
    values = sorted(trial.scores[results.metric].value for trial in runs.trials if results.metric in trial.scores)
    if len(values) < 3 or not measure.bounded:
        return False
    gap = max(high - low for low, high in itertools.pairwise(values))
    return gap > _WIDE_GAP * (measure.bounds[1] - measure.bounds[0]) and 3 * gap > 2 * (values[-1] - values[0])


def _is_saturated(results: Results, runs: Runs) -> bool:
    summary = runs.summary(results.study.verdict_metric)
    if summary is None or not summary.measure.bounded:
        return False
    low, high = summary.measure.bounds
    best = min(low, high, key=summary.measure.cost)
    return abs(summary.estimate.mean - best) <= _NEAR_THE_BEST * (high - low)


def _sources(results: Results, arm: str) -> set[str]:
    """The arm, and every arm and file that its weights come from."""
    sources = {arm}
    for stage in results.contenders[arm].arm.stages:
        for source in stage.borrow.values():
            sources |= _sources(results, source.arm) if source.arm else {source.file or ""}
    return sources
