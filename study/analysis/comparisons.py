"""A study's comparisons: verdicts on the scores at each budget, and multipliers on the cost of reaching the target."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import FLOPS_TO_THRESHOLD, STEPS_TO_THRESHOLD, on_test
from study.analysis import caveats
from study.analysis.finding import Finding
from study.analysis.results import Results
from study.analysis.scaling import Multiplier, multipliers
from study.analysis.statistics import Estimate
from study.analysis.thresholds import some_missed
from study.analysis.verdicts import Pair, Verdict, verdicts
from study.record.entries import Trial

_BUDGET_UNITS = {on_test(STEPS_TO_THRESHOLD): "steps", on_test(FLOPS_TO_THRESHOLD): "flops"}


@dataclass(frozen=True)
class Comparison:
    """A verdict on two arms at one budget."""

    verdict: Verdict
    share: float
    """The budget, as a share of the full budget."""
    scope: str
    """`designs` if the interval includes the variation between searches, else `configurations`."""
    caveats: list[Finding]


class Comparisons:
    """All verdicts and multipliers of one study, with their caveats."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._confirm = results.space.confirm
        self._metric = results.study.verdict_metric
        self._problems = cache(results.problems)
        self._winner_caveats = cache(lambda runs: list(caveats.of_the_winners(results, runs)))
        self._runs = cache(results.runs)
        self.costs = results.costs

    @cached_property
    def all(self) -> list[Comparison]:
        """The comparisons at every budget, with those at the full budget first.

        With `confirm.span`, only the full budget is compared. A repeat's scores then decide which other budgets it
        visits, so the runs there are not a fair sample.
        """
        shares = [1.0, *([] if self._confirm.span else self.results.space.ladder)]
        return [self._comparison(verdict, share) for share in shares for verdict in self._verdicts_at(share)]

    @property
    def at_the_full_budget(self) -> list[Comparison]:
        return [comparison for comparison in self.all if comparison.share == 1]

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdicts at the full budget."""
        return [comparison.verdict for comparison in self.at_the_full_budget]

    @property
    def looks(self) -> int:
        """How many times the study's test scores have been looked at, including this time."""
        return max(1, self._count_looks(list(self.results.contenders)))

    @cached_property
    def multipliers(self) -> list[Multiplier]:
        """The ratios of the families' costs of reaching `confirm.target`. Empty if the space sets no target."""

        def looks(pair: Pair) -> int:
            return self._count_looks([arm_name(family, share) for family in pair for share in self.results.shares])

        def obstacle(pair: Pair) -> str:
            missing = (self._missing_values(_arms_at(pair, share)) for share in self.results.shares)
            return self._different_problems(pair) or next(filter(None, missing), "")

        rows = multipliers(self.costs, self._confirm, looks, obstacle)
        return [replace(row, searched_once=self._searched_once([row.family, row.reference])) for row in rows]

    @property
    def caveats_of_the_answer(self) -> list[Finding]:
        """The caveats of the multipliers, or if there are no multipliers, of the comparisons at the full budget."""
        if self.multipliers:
            return [caveat for multiplier in self.multipliers for caveat in self.caveats_of(multiplier)]
        return [caveat for comparison in self.at_the_full_budget for caveat in comparison.caveats]

    def caveats_of(self, multiplier: Multiplier) -> list[Finding]:
        families = (multiplier.family, multiplier.reference)
        of_the_families = [
            caveat for family in families for caveat in self._winner_caveats(self.results.behind[family])
        ]
        return [*of_the_families, *caveats.of_a_pair(self.results, *families)]

    def _verdicts_at(self, share: float) -> list[Verdict]:
        """The verdicts between the arms at this share of the full budget."""

        def obstacle(families: Pair) -> str:
            pair = _arms_at(families, share)
            return self._different_problems(pair) or self._missing_values(pair)

        arms = {family: arm_name(family, share) for family in self.results.space.arms}
        estimates = {family: self._estimate(arm) for family, arm in arms.items() if self._is_scored(arm)}
        between_families = verdicts(
            estimates,
            self._confirm,
            minimize=self._metric.measure.better == "lower",
            looks=lambda families: self._count_looks(list(_arms_at(families, share))),
            obstacle=obstacle,
        )
        between_arms = [
            replace(verdict, arm=arms[verdict.arm], reference=arms[verdict.reference]) for verdict in between_families
        ]
        return [self._withheld_if_censored(verdict) for verdict in between_arms]

    def _comparison(self, verdict: Verdict, share: float) -> Comparison:
        """The verdict together with its scope and its caveats."""
        arms = (verdict.arm, verdict.reference)
        first, second = map(self._runs, arms)
        found: list[Finding] = []
        for runs in (first, second):
            found += self._winner_caveats(runs)
            found += caveats.of_the_scores(self.results, runs)
        found += caveats.saturation(self.results, first, second)
        found += caveats.of_a_pair(self.results, *arms)
        searched_once = self._searched_once(arms)
        scope = "configurations" if searched_once else "designs"
        return Comparison(replace(verdict, searched_once=searched_once), share, scope, found)

    def _searched_once(self, arms: Iterable[str]) -> tuple[str, ...]:
        """The arms among these whose scores rest on a single search."""
        return tuple(arm for arm in arms if caveats.rests_on_one_search(self.results, arm))

    def _is_scored(self, arm: str) -> bool:
        return bool(self.results.all_standings[arm].scored)

    def _estimate(self, arm: str) -> Estimate | None:
        summary = self.results.summary(arm, self._metric.name)
        return summary.estimate if summary else None

    def _count_looks(self, arms: list[str]) -> int:
        """The number of looks at these arms' test scores.

        Each ended launch that added scored trials to the arms is one look, and the trials since the last such launch
        are one more. A failed launch counts too, because it has shown its verdicts. A launch fails, for example, if all
        of an arm's trials diverge.
        """
        launches = self.results.snapshot.launches
        ends = sorted(launch.ended for launch in launches if launch.ended and launch.state in ("finished", "failed"))
        scored = [trial for trial in self.results.trials if trial.scores and trial.arm in arms]
        launch_numbers = {bisect_left(ends, trial.ended or 0) for trial in scored}
        return len(launch_numbers)

    def _different_problems(self, pair: Pair) -> str:
        """Why the two arms cannot be compared, if they are scored on different problems. Otherwise empty."""
        first, second = map(self._problems, pair)
        differing = [f"task.{name}" for name in first | second if first.get(name) != second.get(name)]
        if not differing:
            return ""
        return f"{pair.arm} and {pair.reference} differ in {differing[0]}, so they are scored on different problems"

    def _missing_values(self, pair: Pair) -> str:
        """Why the two arms cannot be compared, if some runs have no value of the metric. Otherwise empty.

        The remaining runs would not be a fair sample.
        """
        for arm in pair:
            scored = self.results.all_standings[arm].scored
            missing = sum(self._metric.name not in trial.scores for trial in scored)
            if missing:
                return f"{self._metric.name} is undefined or not finite in {missing} of the {len(scored)} runs of {arm}"
        return ""

    def _withheld_if_censored(self, verdict: Verdict) -> Verdict:
        """Withholds a verdict on the time to a threshold if runs that never reached the threshold could explain it.

        Such a run counts as having taken its whole budget. That could make two arms look equivalent, or make the arm
        with the smaller budget look faster.
        """
        unit = _BUDGET_UNITS.get(self._metric.name)
        if unit is None or verdict.finding in ("none", "unclear"):
            return verdict
        ahead, behind = (verdict.arm, verdict.reference) if verdict.better else (verdict.reference, verdict.arm)
        scored = {arm: self.results.all_standings[arm].scored for arm in (ahead, behind)}
        missed = [arm for arm, trials in scored.items() if some_missed(trials)]
        budgets = {
            arm: trials[0].budget_flops if unit == "flops" else _budget_steps(trials[0])
            for arm, trials in scored.items()
        }
        if verdict.finding == "equivalent" and missed:
            return replace(verdict, p=None, withheld=f"{missed[0]} has seeds that miss the threshold")
        if ahead in missed and budgets[ahead] < budgets[behind]:
            reason = f"{ahead} has seeds that miss the threshold, and the smaller budget in {unit}"
            return replace(verdict, p=None, withheld=reason)
        return verdict


def _arms_at(families: Pair, share: float) -> Pair:
    """The two families' arms at this share of the full budget."""
    return Pair(arm_name(families.arm, share), arm_name(families.reference, share))


def _budget_steps(trial: Trial) -> float:
    """The number of steps that the trial's whole budget buys."""
    return trial.settings.get("budget.steps") or trial.steps / trial.progress
