"""Caveats: the signs that a rerun might not reproduce a comparison. Each is judged on the runs that it concerns."""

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
"""The kinds of caveat that can appear in the column `caveats` of verdicts.csv and scaling.csv."""

_VALIDATION_ACCURACY = metric_name("val", ACCURACY)
# Validation accuracy is still rising if it gains more than _GAIN in this last part of the training.
_LAST_PART = 0.25
_GAIN = 0.02
# Distances between scores, as shares of a bounded metric's range.
_NEAR_THE_BEST = 0.01
_WIDE_GAP = 0.2

caveat = partial(Finding, Part.CAVEAT)


def codes(caveats: Iterable[Finding]) -> list[str]:
    """The kinds of these caveats that have a code, in the order of `CODES`."""
    present = {finding.kind for finding in caveats}
    return [code for code in CODES if code in present]


def runs_setting(study: Study) -> tuple[str, int]:
    """The path of the setting that gives each family more independent runs, and the number of runs that it gives."""
    space = study.space
    repeats_its_searches = space.search.repeats > 1 and any(map(searched_paths, space.arms.values()))
    if space.confirm.settles or repeats_its_searches:
        return "search.repeats", space.first_repeats
    return "confirm.seeds", len(study.confirm_plan)


def too_few_runs(study: Study, look: int, most_runs: int = 0) -> Iterator[Finding]:
    """Yields a caveat if the study has so few runs that no scores at all could give a significant difference.

    The p-value has a floor that depends on the number of runs, and is corrected for multiple comparisons and looks.
    `look` counts the looks at the test scores, including this one. `most_runs` is the largest number of runs that any
    family has. It exceeds the space's setting if the study has added repeats by itself.
    """
    comparisons = len(planned_pairs(list(study.space.arms), study.space.confirm))
    setting_path, runs = runs_setting(study)
    all_deterministic = setting_path == "confirm.seeds" and set(study.space.arms) <= set(study.scored_once)
    if not comparisons or all_deterministic or study.space.asks_only_for_a_law:
        return
    needed_now = units_needed(comparisons, look)
    if max(runs, most_runs) < needed_now:
        needed_later = units_needed(comparisons, look + 1)
        yield caveat("too_few_runs", key=setting_path, runs=runs, needed=(needed_now, needed_later))


def rests_on_one_search(results: Results, arm: str) -> list[str]:
    """The families, among the arm's own and its donors', that were searched only once."""
    source_arms = sorted(_weight_sources(results, arm) & results.all_standings.keys())
    rows = [results.all_standings[source] for source in source_arms]
    return [results.contenders[row.arm].family for row in rows if row.search and not row.repeated]


def of_the_winners(results: Results, runs: Runs) -> Iterator[Finding]:
    """The caveats on how the runs' configurations were found, and on whether the runs learned the task."""
    arms = dict.fromkeys(trial.arm for trial in runs.trials)
    for family in dict.fromkeys(family for arm in arms for family in rests_on_one_search(results, arm)):
        yield caveat("one_search", family=family)
    yield from _range_edges(results, runs)
    yield from _few_learned(results, runs)
    replaced = (trial for trial in results.trials if trial.superseded and trial.redone_in is None)
    if any(trial.scores and trial.arm in arms for trial in replaced):
        yield caveat("chosen_after_look", what=f"the {'winner' if runs.search else 'donor'} of {runs.family}")


def of_the_searches_behind_a_law(results: Results) -> Iterator[Finding]:
    """A caveat for each end of a range at which most searched arms have their winners.

    A law is fitted to all arms together, so one arm at the end of a range does not matter.
    """
    searched = [arm for arm, row in results.all_standings.items() if row.search and row.scored]
    edges = (edge for arm in searched for edge in _range_edges(results, results.runs(arm)))
    for (path, end), count in Counter((edge["path"], edge["end"]) for edge in edges).items():
        if 2 * count > len(searched):
            yield caveat("most_at_range_edge", path=path, end=end, count=count, arms=len(searched))


def of_the_scores(results: Results, runs: Runs) -> Iterator[Finding]:
    """The caveats on an arm's scores at one budget: accuracy that is still rising, or runs in two groups.

    These do not apply to multipliers, because a cost ends where the target is reached.
    """
    facts = {"family": runs.family, "budget": runs.budgets}
    if fmean(_late_gain(results, trial) for trial in runs.trials) > _GAIN:
        yield caveat("still_rising", **facts)
    if _is_split(results, runs):
        yield caveat("split_seeds", **facts)


def saturation(results: Results, first: Runs, second: Runs) -> Iterator[Finding]:
    """Yields a caveat if both arms are so near the best possible score that no difference could show."""
    if _is_saturated(results, first) and _is_saturated(results, second):
        yield caveat("saturated", family=first.family, reference=second.family, metric=results.metric)


def of_a_pair(results: Results, arm: str, reference: str) -> Iterator[Finding]:
    """The caveats on a comparison itself: a shared donor, a question changed after a look, a guessed direction."""
    if _weight_sources(results, arm) & _weight_sources(results, reference):
        yield caveat("shared_donor", family=results.study.family(arm), reference=results.study.family(reference))
    if results.study.question_changed:
        yield caveat("chosen_after_look", what="the set of comparisons")
    metric = results.study.verdict_metric
    if not metric.declared:
        yield caveat("undeclared_direction", text=metric.guess_notice("confirm.mode"))


def _range_edges(results: Results, runs: Runs) -> Iterator[Finding]:
    """A caveat for each end of a range at which most winners lie, without their searches having tried beyond it."""
    versions = [space.arms[runs.family] for space in results.study.versions if runs.family in space.arms]
    ranges_by_version = [Region(version, results.snapshot.files).ranges for version in versions]
    current = ranges_by_version[-1]
    all_ranges = [(path, axis) for ranges in ranges_by_version for path, axis in ranges.items() if path in current]
    winners_at: Counter[tuple[str, str]] = Counter()  # by path and end
    for trial in runs.winners:
        search = runs.search_of(trial)
        ends = set()
        for path, axis in all_ranges:
            if path not in trial.settings:  # The setting has no effect in this configuration.
                continue
            tried = [other.settings.get(path) for other in search]
            if end := _untried_end(axis, current[path], trial.settings[path], tried):
                ends.add((path, end))
        winners_at.update(sorted(ends))
    for (path, end), count in winners_at.items():
        if 2 * count > len(runs.winners):
            counts = {"count": count, "winners": len(runs.winners)}
            yield caveat("at_range_edge", family=runs.family, path=path, end=end, budget=runs.budgets, **counts)


def _untried_end(axis: Range, current_axis: Range, winning_value: Any, tried: list[Any]) -> str | None:
    """The end of `axis` at which the winning value lies, unless a value beyond that end was `tried`.

    `axis` is the setting's range in any version of the space, and `current_axis` its range in the latest. The result is
    "lowest", "highest" or None. It is also None if the latest range does not contain the winning value.
    """
    coordinate = axis.coordinate(winning_value)
    end = None if coordinate is None else axis.edge(coordinate)
    if end is None or current_axis.coordinate(winning_value) is None:
        return None
    low, high = axis.ends
    numbers = [value for value in tried if isinstance(value, int | float)]
    looked_beyond = any(value > high if end == "highest" else value < low for value in numbers)
    return None if looked_beyond else end


def _few_learned(results: Results, runs: Runs) -> Iterator[Finding]:
    """Yields a caveat if fewer than half of the runs clearly beat the best shortcut.

    Their mean then says little about a run that learns.
    """
    counts = learned(results, runs)
    if counts is None or 2 * counts.learners >= counts.runs:
        return
    if not counts.learners:
        validation = on_validation(results, runs)
        if validation and validation.clears_shortcut:
            return  # All of them learn the trained range and fail beyond it, so their mean describes each.
    facts = {"family": runs.family, "budget": runs.budgets, "metric": results.metric}
    yield caveat("few_learned", learners=counts.learners, runs=counts.runs, **facts)


def _late_gain(results: Results, trial: Trial) -> float:
    """The gain in validation accuracy over the last part of training, capped at what is left to gain. 0 if unknown."""
    curve = results.curve(trial, _VALIDATION_ACCURACY)
    start = (1.02 - _LAST_PART) * trial.steps  # The extra 2% allows for an evaluation that comes a step late.
    earlier = [value for step, value in curve if step <= start]
    if not earlier:
        return 0.0
    _, last = curve[-1]
    return min(last - earlier[-1], 1 - last)


def _is_split(results: Results, runs: Runs) -> bool:
    """Whether the runs fall into two groups: one gap between scores is wide, and over twice all others together."""
    measure = results.study.verdict_metric.measure
    values = sorted(trial.scores[results.metric].value for trial in runs.trials if results.metric in trial.scores)
    if len(values) < 3 or not measure.bounded:
        return False
    gap = max(high - low for low, high in itertools.pairwise(values))
    is_wide = gap > _WIDE_GAP * (measure.bounds[1] - measure.bounds[0])
    is_most_of_the_spread = 3 * gap > 2 * (values[-1] - values[0])
    return is_wide and is_most_of_the_spread


def _is_saturated(results: Results, runs: Runs) -> bool:
    """Whether the runs' mean is near the best score that the metric allows."""
    summary = runs.summary(results.study.verdict_metric)
    if summary is None or not summary.measure.bounded:
        return False
    low, high = summary.measure.bounds
    best = min(low, high, key=summary.measure.cost)
    return abs(summary.estimate.mean - best) <= _NEAR_THE_BEST * (high - low)


def _weight_sources(results: Results, arm: str) -> set[str]:
    """The arm itself, and every donor arm and file that it borrows weights from, directly or not."""
    sources = {arm}
    for stage in results.contenders[arm].arm.stages:
        for source in stage.borrow.values():
            sources |= _weight_sources(results, source.arm) if source.arm else {source.file or ""}
    return sources
