"""A study's comparisons: those of scores at each budget, and those of what the target costs."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import FLOPS_TO_THRESHOLD, STEPS_TO_THRESHOLD, THRESHOLD_REACHED, on_test
from study.analysis import caveats
from study.analysis.finding import Finding
from study.analysis.results import Results
from study.analysis.scaling import Multiplier, multipliers
from study.analysis.statistics import Estimate
from study.analysis.verdicts import Pair, Verdict, verdicts
from study.record.entries import Trial

_BUDGET_UNITS = {on_test(STEPS_TO_THRESHOLD): "steps", on_test(FLOPS_TO_THRESHOLD): "flops"}


@dataclass(frozen=True)
class Comparison:
    """A verdict on two arms at one budget."""

    verdict: Verdict
    share: float
    scope: str
    """`designs` if the luck of every search is in its interval, else `configurations`."""
    caveats: list[Finding]


class Comparisons:
    def __init__(self, results: Results) -> None:
        self.results = results
        self._confirm = results.space.confirm
        self._metric = results.study.verdict_metric
        self._problems = cache(results.problems)
        self._of_the_winners = cache(lambda runs: list(caveats.of_the_winners(results, runs)))
        self._runs = cache(results.runs)
        self.costs = results.costs

    @cached_property
    def all(self) -> list[Comparison]:
        """Those at the full budget come first. Where repeats climb, those at another budget are no fair sample."""
        shares = [1.0, *([] if self._confirm.span else self.results.space.ladder)]
        return [self._comparison(verdict, share) for share in shares for verdict in self._verdicts_at(share)]

    @property
    def at_the_full_budget(self) -> list[Comparison]:
        return [comparison for comparison in self.all if comparison.share == 1]

    @property
    def verdicts(self) -> list[Verdict]:
        """At the full budget."""
        return [comparison.verdict for comparison in self.at_the_full_budget]

    @property
    def looks(self) -> int:
        """How often the test scores have been looked at, with the present time."""
        return max(1, self._looks(list(self.results.contenders)))

    @cached_property
    def multipliers(self) -> list[Multiplier]:
        def looks(pair: Pair) -> int:
            return self._looks([arm_name(family, share) for family in pair for share in self.results.shares])

        def obstacle(pair: Pair) -> str:
            by_share = [Pair(*(arm_name(family, share) for family in pair)) for share in self.results.shares]
            return self._different_problems(pair) or next(filter(None, map(self._missing_values, by_share)), "")

        found = multipliers(self.costs, self._confirm, looks, obstacle)
        return [replace(row, searched_once=self._searched_once([row.family, row.reference])) for row in found]

    @property
    def caveats_of_the_answer(self) -> list[Finding]:
        """Those of the multipliers, or without any, of the comparisons at the full budget."""
        if self.multipliers:
            return [caveat for multiplier in self.multipliers for caveat in self.caveats_of(multiplier)]
        return [caveat for comparison in self.at_the_full_budget for caveat in comparison.caveats]

    def caveats_of(self, multiplier: Multiplier) -> list[Finding]:
        families = (multiplier.family, multiplier.reference)
        own = [caveat for family in families for caveat in self._of_the_winners(self.results.behind[family])]
        return [*own, *caveats.of_a_pair(self.results, *families)]

    def _verdicts_at(self, share: float) -> list[Verdict]:
        def at_share(pair: Pair) -> Pair:
            return Pair(arm_name(pair.arm, share), arm_name(pair.reference, share))

        arms = {family: arm_name(family, share) for family in self.results.space.arms}
        estimates = {family: self._estimate(arm) for family, arm in arms.items() if self._scored(arm)}
        found = verdicts(
            estimates,
            self._confirm,
            minimize=self._metric.measure.better == "lower",
            looks=lambda pair: self._looks(list(at_share(pair))),
            obstacle=lambda pair: self._different_problems(at_share(pair)) or self._missing_values(at_share(pair)),
        )
        named = [replace(verdict, arm=arms[verdict.arm], reference=arms[verdict.reference]) for verdict in found]
        return [self._unless_cut_short(verdict) for verdict in named]

    def _comparison(self, verdict: Verdict, share: float) -> Comparison:
        arms = (verdict.arm, verdict.reference)
        first, second = map(self._runs, arms)
        found = [
            each
            for own in (first, second)
            for each in (*self._of_the_winners(own), *caveats.of_the_scores(self.results, own))
        ]
        found += [*caveats.saturation(self.results, first, second), *caveats.of_a_pair(self.results, *arms)]
        once = self._searched_once(arms)
        return Comparison(replace(verdict, searched_once=once), share, "configurations" if once else "designs", found)

    def _searched_once(self, arms: Iterable[str]) -> tuple[str, ...]:
        return tuple(arm for arm in arms if caveats.rests_on_one_search(self.results, arm))

    def _scored(self, arm: str) -> bool:
        return bool(self.results.all_standings[arm].scored)

    def _estimate(self, arm: str) -> Estimate | None:
        summary = self.results.summary(arm, self._metric.name)
        return summary.estimate if summary else None

    def _looks(self, arms: list[str]) -> int:
        """The finished launches that added confirm trials to these arms, and the present if more have come since.

        A launch that failed, as one does if an arm only diverges, has shown its verdicts too.
        """
        launches = self.results.snapshot.launches
        ends = sorted(launch.ended for launch in launches if launch.ended and launch.state in ("finished", "failed"))
        scored = [trial for trial in self.results.trials if trial.scores and trial.arm in arms]
        return len({bisect_left(ends, trial.ended or 0) for trial in scored})

    def _different_problems(self, pair: Pair) -> str:
        first, second = map(self._problems, pair)
        differing = [f"task.{name}" for name in first | second if first.get(name) != second.get(name)]
        if not differing:
            return ""
        return f"{pair.arm} and {pair.reference} differ in {differing[0]}, so they are scored on different problems"

    def _missing_values(self, pair: Pair) -> str:
        """The runs that do have a value are no fair sample."""
        for arm in pair:
            scored = self.results.all_standings[arm].scored
            missing = sum(self._metric.name not in trial.scores for trial in scored)
            if missing:
                return f"{self._metric.name} is undefined or not finite in {missing} of the {len(scored)} runs of {arm}"
        return ""

    def _unless_cut_short(self, verdict: Verdict) -> Verdict:
        """A run that misses the threshold counts as its budget, which must pass neither for speed nor for a tie."""
        unit = _BUDGET_UNITS.get(self._metric.name)
        if unit is None or verdict.finding in ("none", "unclear"):
            return verdict
        ahead, behind = (verdict.arm, verdict.reference) if verdict.better else (verdict.reference, verdict.arm)
        scored = {arm: self.results.all_standings[arm].scored for arm in (ahead, behind)}
        missed = [
            arm for arm, own in scored.items() if not all(t.scores[on_test(THRESHOLD_REACHED)].value for t in own)
        ]
        budgets = {arm: own[0].budget_flops if unit == "flops" else _steps(own[0]) for arm, own in scored.items()}
        if verdict.finding == "equivalent" and missed:
            return replace(verdict, p=None, withheld=f"{missed[0]} has seeds that miss the threshold")
        if ahead in missed and budgets[ahead] < budgets[behind]:
            reason = f"{ahead} has seeds that miss the threshold, and the smaller budget in {unit}"
            return replace(verdict, p=None, withheld=reason)
        return verdict


def _steps(trial: Trial) -> float:
    """Those that its whole budget buys."""
    return trial.settings.get("budget.steps") or trial.steps / trial.progress
