"""The signs that a rerun might not repeat a verdict. Each comes with the setting that would remove it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from search_spaces.spec.metrics import ACCURACY, metric_name, on_test
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Region
from study.analysis.formats import listed
from study.analysis.results import Results
from study.analysis.statistics import clopper_pearson, units_needed, wilson
from study.analysis.verdicts import planned_pairs
from study.record.entries import Study, Trial
from study.record.schedule import searched_paths

_TEST_ACCURACY = on_test(ACCURACY)
_VALIDATION_ACCURACY = metric_name("val", ACCURACY)
_LEARNERS_A_SEARCH = 2
_LAST_PART = 0.25  # of the training, in which a score that gains this much is still rising:
_GAIN = 0.02
# These are shares of a bounded metric's range.
_NEAR_THE_BEST = 0.01
_WIDE_GAP = 0.2

# What each code means and what to do about it. Its subjects go in the braces.
_TEXTS = {
    "one_search": "There is one search of {}. So a verdict is about the configurations that were found, and another "
    "search seed may reverse it. Set search.repeats to 5 or more.",
    "at_range_edge": "The winners lie at the end of a range, and better ones may lie beyond it: {}. "
    "Widen the range, and give the search more --trials to try the new part.",
    "few_learned": "Few runs got clearly above the best shortcut, so luck decides much: {}. "
    "Raise the budget, or search over more settings.",
    "still_rising": "Validation accuracy was still rising at the end in {}, so another budget may change the order. "
    "Add a larger share to the ladder.",
    "saturated": "Both sides are near the best possible score, which hides any difference: {}. "
    "Compare them at a smaller share of a ladder, or make the task harder.",
    "split_seeds": "The runs fall into two groups, so a mean describes none of them: {}. "
    "Raise confirm.seeds, or search.repeats where there is a search.",
    "shared_donor": "These rest on the same donor's runs, so they are less independent than the test assumes: {}. "
    "Give each borrower a donor arm of its own.",
    "chosen_after_look": "After a first look at the test scores, {}. To confirm a finding, run again with another "
    "search.seed and --name.",
    "undeclared_direction": "{}",
}

_IN_BRIEF = {
    "one_search": "one search",
    "at_range_edge": "winners at a range's end",
    "few_learned": "few runs learned",
    "still_rising": "still rising",
    "saturated": "both near the best score",
    "split_seeds": "runs in two groups",
    "shared_donor": "a shared donor",
    "chosen_after_look": "chosen after a look",
    "undeclared_direction": "direction guessed",
}


class RangeEdge(NamedTuple):
    family: str
    path: str
    end: str


class Caveat(NamedTuple):
    code: str
    subject: str
    edge: RangeEdge | None = None


class Learned(NamedTuple):
    """How many of an arm's runs got clearly above the best shortcut."""

    learners: int
    runs: int

    def __str__(self) -> str:
        low, high = clopper_pearson(self.learners, self.runs)
        return f"{self.learners} of {self.runs} [{low:.0%}, {high:.0%}]"


def explain(caveats: Iterable[Caveat]) -> list[str]:
    """One text for each code."""
    subjects: dict[str, dict[str, None]] = defaultdict(dict)
    for caveat in caveats:
        subjects[caveat.code][caveat.subject] = None
    return [text.format(listed(subjects[code], most=5)) for code, text in _TEXTS.items() if code in subjects]


def codes(caveats: Iterable[Caveat]) -> list[str]:
    present = {caveat.code for caveat in caveats}
    return [code for code in _TEXTS if code in present]


def in_brief(caveats: Iterable[Caveat]) -> str:
    return "; ".join(_IN_BRIEF[code] for code in codes(caveats)) or "none"


def too_few_units(study: Study) -> list[str]:
    """A warning, if no scores at all could give a finding."""
    space = study.space
    comparisons = len(planned_pairs(list(space.arms), space.confirm))
    key = "confirm.seeds"
    units = len(study.confirm_plan)
    if space.confirm.settles or (space.search.repeats > 1 and any(map(searched_paths, space.arms.values()))):
        key = "search.repeats"
        units = space.first_repeats
    if not comparisons or units >= units_needed(comparisons, look=2 if study.seeds_at_first_look else 1):
        return []
    advice = f"Set it to {units_needed(comparisons)} before the study's first results, "
    advice += f"or to {units_needed(comparisons, look=2)} after them."
    if comparisons > 1:
        advice += " Naming fewer comparisons in confirm.pairs lowers that."
    return [f"No finding is possible with {key} at {units}, whatever the scores. {advice}"]


def _is_above(accuracy: float, examples: int, shortcut: float) -> bool:
    """The shortcut's score has a sampling error too, so a model at chance can be well above it by luck."""
    if not 0 <= min(accuracy, shortcut) <= max(accuracy, shortcut) <= 1:
        return False
    return wilson(accuracy, examples)[0] > wilson(shortcut, examples)[1]


def learned(results: Results, arm: str) -> Learned | None:
    """By the verdicts' metric if that is an accuracy with a shortcut, and else by the plain test accuracy.

    Where searches are repeated, a search is one run, as the seeds of one winner are not independent tries.
    """
    return _learned_by(results, arm, results.metric) or _learned_by(results, arm, _TEST_ACCURACY)


def _learned_by(results: Results, arm: str, metric: str) -> Learned | None:
    summary = results.summary(arm, metric)
    if summary is None or summary.shortcut is None or summary.measure != results.study.metric(_TEST_ACCURACY).measure:
        return None
    standing = results.all_standings[arm]
    examples = min(trial.scores[metric].examples for trial in standing.scored if metric in trial.scores)
    count = sum(_is_above(value, examples, summary.shortcut) for value in summary.estimate.values)
    return Learned(count, len(standing.units))


def rests_on_one_search(results: Results, arm: str) -> list[str]:
    """The families, its own or a donor's, whose one search decides its scores."""
    sources = [results.all_standings[each] for each in sorted(_sources(results, arm) & results.all_standings.keys())]
    return [results.contenders[row.arm].family for row in sources if row.search and not row.repeated]


def _in_words(results: Results, arm: str) -> str:
    family, share, _ = results.contenders[arm]
    return family if share == 1 else f"{family} at {share:g} times the budget"


def arm_caveats(results: Results, arm: str) -> Iterator[Caveat]:
    standing = results.all_standings[arm]
    yield from search_caveats(results, arm)
    yield from _few_learned(results, arm)
    gains = [_late_gain(results, trial) for trial in standing.scored]
    if fmean(gains) > _GAIN:
        yield Caveat("still_rising", _in_words(results, arm))
    if _is_split(results, arm):
        yield Caveat("split_seeds", _in_words(results, arm))


def search_caveats(results: Results, arm: str) -> Iterator[Caveat]:
    """Those of how the arm's winners were found."""
    standing = results.all_standings[arm]
    yield from (Caveat("one_search", family) for family in rests_on_one_search(results, arm))
    yield from _range_edges(results, arm)
    if any(
        trial.superseded and trial.redone_in is None and trial.scores and trial.arm == arm for trial in results.trials
    ):
        name = _in_words(results, arm)
        cause = f"the search of {name} went on and found a new winner" if standing.search else f"{name} got a new donor"
        yield Caveat("chosen_after_look", cause)


def saturation(results: Results, arm: str, reference: str) -> Iterator[Caveat]:
    if _is_saturated(results, arm) and _is_saturated(results, reference):
        yield Caveat("saturated", f"{arm} against {reference}")


def pair_caveats(results: Results, arm: str, reference: str) -> Iterator[Caveat]:
    if _sources(results, arm) & _sources(results, reference):
        yield Caveat("shared_donor", f"{arm} against {reference}")
    if results.study.question_changed:
        yield Caveat("chosen_after_look", "the comparisons were changed")
    metric = results.study.verdict_metric
    if not metric.declared:
        yield Caveat("undeclared_direction", metric.guess_notice("confirm.mode"))


def _range_edges(results: Results, arm: str) -> Iterator[Caveat]:
    """Where most of the arm's searches ended at one and the same end of what they have tried."""
    family = results.contenders[arm].family
    standing = results.all_standings[arm]
    written = [space.arms[family] for space in results.study.versions if family in space.arms]
    ranges = [item for each in written for item in Region(each, results.snapshot.files).ranges.items()]
    current = Region(written[-1], results.snapshot.files).ranges
    winners = {trial.search: trial for trial in standing.scored}.values()
    ends: Counter[tuple[str, str]] = Counter()
    for trial in winners:
        tried = [other.settings for other in standing.search if other.search == trial.search]
        at_an_end = {
            (path, end)
            for path, axis in ranges
            if path in current and path in trial.settings  # and not idle
            if (end := _untried_end(axis, current[path], trial.settings[path], [each.get(path) for each in tried]))
        }
        ends.update(sorted(at_an_end))
    for (path, end), count in ends.items():
        if 2 * count > len(winners):
            yield Caveat("at_range_edge", f"the {end} {path} in {family}", RangeEdge(family, path, end))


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


def _few_learned(results: Results, arm: str) -> Iterator[Caveat]:
    runs = learned(results, arm)
    if runs and not runs.learners:  # To learn the trained range and always fail beyond it is a result, and no luck.
        runs = _learned_by(results, arm, _TEST_ACCURACY) or runs
    if runs and 2 * runs.learners < runs.runs:
        yield Caveat("few_learned", f"{runs.learners} of {runs.runs} runs of {_in_words(results, arm)}")
        return
    standing = results.all_standings[arm]
    accuracy = results.summary(arm, _TEST_ACCURACY)
    if not standing.search or accuracy is None or accuracy.shortcut is None:
        return
    last_values = [value for trial in standing.search for _, value in results.curve(trial, _VALIDATION_ACCURACY)[-1:]]
    count = sum(_is_above(value, results.space.eval.examples, accuracy.shortcut) for value in last_values)
    searches = len({trial.search for trial in standing.search})
    if count < min(_LEARNERS_A_SEARCH * searches, len(standing.search)):
        yield Caveat("few_learned", f"{count} of {len(standing.search)} search trials of {_in_words(results, arm)}")


def _late_gain(results: Results, trial: Trial) -> float:
    """The gain in the last part of the training, but no more than is left to gain. 0 if it is unknown."""
    curve = results.curve(trial, _VALIDATION_ACCURACY)
    earlier = [value for step, value in curve if step <= (1.02 - _LAST_PART) * trial.steps]  # one may come a step late
    if not earlier:
        return 0.0
    _, last = curve[-1]
    return min(last - earlier[-1], 1 - last)


def _is_split(results: Results, arm: str) -> bool:
    """Whether one gap between the runs' scores is wide, and more than twice all the others together."""
    measure = results.study.verdict_metric.measure
    scored = results.all_standings[arm].scored
    values = sorted(trial.scores[results.metric].value for trial in scored if results.metric in trial.scores)
    if len(values) < 3 or not measure.bounded:
        return False
    gap = max(high - low for low, high in itertools.pairwise(values))
    return gap > _WIDE_GAP * (measure.bounds[1] - measure.bounds[0]) and 3 * gap > 2 * (values[-1] - values[0])


def _is_saturated(results: Results, arm: str) -> bool:
    summary = results.summary(arm, results.metric)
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
