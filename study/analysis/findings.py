"""Collects all findings of a study. The terminal, the report and MLflow state nothing that is not among them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from statistics import fmean, geometric_mean

from search_spaces.spec.trust import Untrusted
from study.analysis import further, notes
from study.analysis.caveats import caveat, of_the_searches_behind_a_law, too_few_runs
from study.analysis.comparisons import Comparison, Comparisons
from study.analysis.finding import Estimated, Finding, Part
from study.analysis.formats import form_for
from study.analysis.laws.findings import of_a_studys_fit
from study.analysis.laws.fitting import Fit
from study.analysis.laws.of_a_study import fit_of_a_study
from study.analysis.learning import on_validation
from study.analysis.results import Results
from study.analysis.runs import Budgets
from study.analysis.scaling import Multiplier
from study.analysis.slices import is_a_loop, scores_by_unrolls
from study.analysis.widths import as_asked, asked_of, widths
from study.record.standings import winner
from tasks.errors import BadInput

_SAME_UNROLLS = 1.1  # Unroll counts that differ by less than this factor are treated as equal.
_CLEAR_KINDS = (
    *("cheaper", "dearer", "better", "worse", "equivalent"),
    *("scales_better", "scales_worse", "gamma", "size_exponent"),
    *("unroll_worth_a_part", "unroll_worth_something", "unroll_worth_less"),
)

answer = partial(Finding, Part.ANSWER)
beside = partial(Finding, Part.BESIDE)


class Findings:
    """The findings of one study, each computed when it is first asked for."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.compared = Comparisons(results)

    @cached_property
    def all(self) -> list[Finding]:
        """Every distinct finding, in reading order."""
        found = [*self.headline, *self._law_findings(), *self._beside(), *self._caveats(), *self._further()]
        found += notes.notes(self.results)
        distinct = [finding for index, finding in enumerate(found) if finding not in found[:index]]
        return sorted(distinct, key=lambda finding: list(Part).index(finding.part))

    @cached_property
    def headline(self) -> list[Finding]:
        """The findings on the study's state and its answer. They need neither a model nor the task's data."""
        return [*self._state(), *self._answer()]

    @cached_property
    def _fit_or_obstacle(self) -> Fit | BadInput | None:
        """The fitted law, or the error that says why it cannot be fitted. None if the space asks for no fit."""
        try:
            return fit_of_a_study(self.results) if self.results.space.fit else None
        except BadInput as obstacle:
            return obstacle

    @property
    def law(self) -> Fit | None:
        """The fit that the space asks for, if the runs allow one."""
        return self._fit_or_obstacle if isinstance(self._fit_or_obstacle, Fit) else None

    def _law_findings(self) -> Iterator[Finding]:
        if self.law:
            yield from of_a_studys_fit(self.results, self.law)
        elif self._fit_or_obstacle:
            yield answer("no_fit", obstacle=str(self._fit_or_obstacle))

    def of(self, *parts: Part) -> list[Finding]:
        """The findings that belong to these parts of the report."""
        return [finding for finding in self.all if finding.part in parts]

    def of_kind(self, *kinds: str) -> list[Finding]:
        return [finding for finding in self.all if finding.kind in kinds]

    def at_the_full_budget(self) -> list[Finding]:
        """A finding for each comparison at the full budget. The multipliers decide its part of the report."""
        multipliers = self.compared.multipliers
        if not multipliers:
            part = Part.ANSWER
        elif all(row.bound or row.multiplier is None for row in multipliers):
            part = Part.BESIDE  # A bound alone says little, so the scores stand next to it.
        else:
            part = Part.FURTHER
        return [self._comparison_finding(part, comparison) for comparison in self.compared.at_the_full_budget]

    def _state(self) -> Iterator[Finding]:
        """How far an unfinished study has come, and its best search trial while no arm has a test score."""
        results = self.results
        if results.snapshot.state == "finished":
            return
        rows = results.all_standings.values()
        ended = sum(trial.finished for row in rows for trial in row.search + row.confirm)
        yield Finding(Part.STATE, results.snapshot.state, ended=ended, planned=sum(row.planned for row in rows))
        best = winner([trial for row in results.standings.values() for trial in row.search], results.study.objective)
        if best and best.objective is not None and not results.headline:
            facts = {"metric": results.study.objective.name, "value": best.objective, "budget": Budgets.of([best])}
            yield Finding(Part.STATE, "leading_trial", trial=best.id, **facts)

    def _answer(self) -> list[Finding]:
        """The multipliers, or if there are none, the comparisons at the full budget. Clear findings come first."""
        results = self.results
        if results.space.asks_only_for_a_law:
            return []
        found = list(map(self._multiplier_finding, self.compared.multipliers)) or self.at_the_full_budget()
        if found:
            return sorted(found, key=lambda finding: not is_clear(finding))
        if results.headline:
            return [self._best_score(Part.ANSWER)]
        is_undefined = any(row.scored for row in results.standings.values())
        return [answer("undefined" if is_undefined else "no_score_yet", metric=results.metric)]

    def _multiplier_finding(self, row: Multiplier) -> Finding:
        facts = {"family": row.family, "reference": row.reference, "searched_once": row.searched_once}
        reach = {"target": row.target, "metric": self.results.metric}
        if row.outside:
            budget = Budgets.of([*self.results.behind[row.family].trials, *self.results.behind[row.reference].trials])
            kind = "never_reached" if row.outside == "at_least" else "reached_at_once"
            return answer(kind, budget=budget, **facts, **reach)
        if row.multiplier is None or row.low is None or row.high is None:
            return answer("no_cost_verdict", obstacle=row.obstacle, **facts)
        if row.bound == "unknown":
            return answer("costs_outside", **facts, **reach)
        kind = {"better": "cheaper", "worse": "dearer"}.get(row.finding, "cost_unclear")
        ratio = Estimated(row.multiplier, row.low, row.high, ".2f")
        return answer(kind, ratio=ratio, bound=row.bound, p=row.p, **facts, **reach)

    def _comparison_finding(self, part: Part, comparison: Comparison) -> Finding:
        verdict = comparison.verdict
        results = self.results
        family = results.study.family
        facts = {
            "family": family(verdict.arm),
            "reference": family(verdict.reference),
            "searched_once": tuple(map(family, verdict.searched_once)),
            "budget": Budgets.of([*results.runs(verdict.arm).trials, *results.runs(verdict.reference).trials]),
            "share": comparison.share,
        }
        if verdict.p is None or verdict.difference is None or verdict.low is None or verdict.high is None:
            return Finding(part, "no_verdict", obstacle=verdict.obstacle, **facts)
        form = "+" + form_for(verdict.difference, results.study.verdict_metric.measure.bounds)
        difference = Estimated(verdict.difference, verdict.low, verdict.high, form)
        tested = {"difference": difference, "p": verdict.p, "margin": verdict.equivalent_within}
        return Finding(part, verdict.finding, metric=results.metric, **tested, **facts)

    def _best_score(self, part: Part) -> Finding:
        """The finding that states the leading arm's score."""
        best, *others = self.results.headline
        facts = {"family": best.arm, "metric": best.metric, "seeds": best.seeds, "budget": best.runs.budgets}
        return Finding(part, "leader" if others else "score", score=best, **facts)

    def _beside(self) -> Iterator[Finding]:
        """The context of the answer: how many runs it rests on, the shortcuts, and unequal unroll counts."""
        behind = self.results.behind.values()
        if not behind or self.results.space.asks_only_for_a_law:
            return
        counts = [len(runs.units) for runs in behind if not runs.exact]
        if exact := [runs.family for runs in behind if runs.exact]:
            yield beside("scored_once", families=exact)
        if min(counts, default=0) > 1:
            is_repeated = any(runs.repeated for runs in behind)
            yield beside("from_searches" if is_repeated else "from_seeds", runs=(min(counts), max(counts)))
        yield from self._shortcuts()
        with suppress(Untrusted):
            yield from self._unroll_counts()

    def _shortcuts(self) -> Iterator[Finding]:
        """Findings on shortcuts that solve the task or reach the target, and on families that do not beat them.

        For such a family, its validation score shows whether it did not learn at all, or learned something that does
        not carry over to the test.
        """
        results = self.results
        metric = results.study.verdict_metric
        target = results.space.confirm.target
        for family, runs in results.behind.items():
            score = runs.summary(metric)
            if score is None or score.shortcut is None:
                continue
            shortcut = {"metric": metric.name, "shortcut": score.shortcut, "name": score.shortcut_name}
            if not score.can_be_judged:
                yield beside("shortcut_solves", **shortcut)
                continue
            if self.compared.multipliers and target is not None and metric.cost(score.shortcut) <= metric.cost(target):
                yield beside("shortcut_reaches", target=target, **shortcut)
            if score.clears_shortcut:
                continue
            facts = {"family": family, "budget": runs.budgets, "score": score, **shortcut}
            validation = on_validation(results, runs)
            if validation is None or validation.shortcut is None:
                yield beside("not_learned", **facts)
            else:
                kind = "not_carried_over" if validation.clears_shortcut else "not_learned_on_validation"
                yield beside(kind, validation=validation, validation_shortcut=validation.shortcut, **facts)

    def _unroll_counts(self) -> Iterator[Finding]:
        """Says if the looped arms are scored at different unroll counts, which alone might explain their ranking.

        If all were also scored at the largest of those counts, a second finding says whether the ranking changes there.
        """
        results = self.results
        loops = [row for row in results.headline if is_a_loop(results.winner(row.arm))]
        configs = {row.arm: list(map(results.config, row.runs.trials)) for row in loops}
        are_all_fixed = all(config.model.loop.kind == "fixed" for arm in configs for config in configs[arm])
        if len(loops) < 2 or not are_all_fixed:
            return
        counts = {arm: [config.scored_unrolls(1) for config in configs[arm]] for arm in configs}
        means = list(map(fmean, counts.values()))
        if max(means) < _SAME_UNROLLS * min(means):
            return
        ranges = {arm: (min(unrolls), max(unrolls)) for arm, unrolls in counts.items()}
        budget = Budgets.of(trial for row in loops for trial in row.runs.trials)
        yield beside("unequal_unrolls", counts=ranges, budget=budget)

        by_arm = scores_by_unrolls(results).get("", {})  # on the default slice
        largest = max(map(max, counts.values()))
        if not all(arm in by_arm and largest in by_arm[arm].scores for arm in counts):
            return
        scores = [by_arm[arm].scores[largest] for arm in counts]
        order = [row.arm for row in sorted(scores, key=lambda row: row.measure.cost(row.estimate.mean))]
        if order != list(counts):
            yield beside("order_changes", unrolls=largest, order=order, before=list(counts))

    def _caveats(self) -> Iterator[Finding]:
        results = self.results
        if results.space.asks_only_for_a_law:
            yield from of_the_searches_behind_a_law(results)
            return
        if results.behind:
            most_runs = max(len(runs.units) for runs in results.behind.values())
            yield from too_few_runs(results.study, self.compared.looks, most_runs)
        yield from self._outside_the_ladder()
        if results.snapshot.state == "finished":
            yield from self._too_wide_intervals()
        yield from self.compared.caveats_of_the_answer

    def _too_wide_intervals(self) -> Iterator[Finding]:
        """A caveat for each interval that is wider than `confirm.span` or `confirm.width` asks for."""
        study = self.results.study
        for aim, asked in asked_of(study).items():
            for width in widths(study, self.results.trials, aim):
                if width.now > asked:
                    pair = {"family": width.pair.arm, "reference": width.pair.reference}
                    yield caveat("unsettled", aim=aim, now=as_asked(aim, width.now), asked=as_asked(aim, asked), **pair)

    def _outside_the_ladder(self) -> Iterator[Finding]:
        """Caveats on the families with repeats whose cost lies beyond an end of the ladder."""
        if not self.compared.multipliers:
            return
        for family, costs in self.compared.costs.items():
            for bound, kind in (("at_least", "above_the_ladder"), ("at_most", "below_the_ladder")):
                if outside := [cost.flops for cost in costs if cost.bound == bound]:
                    counts = {"count": len(outside), "repeats": len(costs), "flops": geometric_mean(outside)}
                    yield caveat(kind, family=family, target=self.results.space.confirm.target, **counts)

    def _outcome(self, comparison: Comparison) -> tuple[str, str, str]:
        """A comparison's family, reference family and conclusion, without its budget."""
        family = self.results.study.family
        return family(comparison.verdict.arm), family(comparison.verdict.reference), comparison.verdict.finding

    def _further(self) -> Iterator[Finding]:
        """The findings beyond the answer. A conclusion at another budget is stated if the full budget lacks it."""
        if self.results.space.asks_only_for_a_law:
            yield from further.further(self.results)
            return
        yield from self.at_the_full_budget()
        already_stated = list(map(self._outcome, self.compared.at_the_full_budget))
        for comparison in sorted(self.compared.all, key=lambda comparison: comparison.share):
            if (
                comparison.verdict.finding not in ("none", "unclear")
                and self._outcome(comparison) not in already_stated
            ):
                yield self._comparison_finding(Part.FURTHER, comparison)
        headline = self.results.headline
        if headline and headline[0].clears_shortcut and (len(headline) > 1 or self.compared.multipliers):
            yield self._best_score(Part.FURTHER)
        yield from further.further(self.results)


def is_clear(finding: Finding) -> bool:
    """Whether the finding is a definite result of a comparison or of a scaling law."""
    return finding.kind in _CLEAR_KINDS
