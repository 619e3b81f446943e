"""Turns findings into sentences, with one template for each kind of finding.

A template is a format string over the finding's facts. Besides Python's format specs, it may use those in `_FORMATS`,
and `subject` for the name of a family.

A ratio is always the reference's cost over the family's, and a difference the family's score less the reference's,
as in scaling.csv and verdicts.csv.
"""

from collections.abc import Iterable
from string import Formatter
from typing import Any, NamedTuple

from study.analysis.finding import Finding, Part
from study.analysis.formats import flops, listed, number, plural

_MOST_OF_A_KIND = 6  # the most statements that one paragraph lists


class Template(NamedTuple):
    statement: str
    remedy: str = ""
    """What follows from the statement, or what to do about it. It is said once, after all statements of the kind."""
    in_brief: str = ""
    """A few words that stand for the statement in a table's cell."""


_NEEDS = "{reference:subject} needs {bound:bound}{ratio} times the FLOPs of {family:subject} ({p:p})."
_REACH = "To first reach a {metric} of {target:g},"
_DIFFERS = "the difference in {metric} is {difference} ({p:p})."
_FALLS_SHORT = "is not clearly better than the best shortcut, {name}, with {shortcut:number}"
_PHI = "φ is {phi}, so a block that runs four times counts as {layers} different blocks."
_GAIN = "its exponent γ differs by {gain}."
_ENDED = "{ended:,} of the {planned:,} trials that are planned so far have ended"

TEMPLATES = {
    # The state
    "running": Template(f"The study is still running: {_ENDED}. All that follows can change."),
    "interrupted": Template(f"The study is unfinished: {_ENDED}. All that follows can change."),
    "failed": Template(f"The study ended in a failure: {_ENDED}. All that follows can change."),
    "leading_trial": Template(
        "So far the best search trial at {budget} is {trial}, with a {metric} of {value:number}."
    ),
    "untrusted": Template("The report leaves out some sections and caveats. {remedy}"),
    # The answer
    "cheaper": Template(f"{{family:subject}} is cheaper than {{reference:subject}}. {_REACH} {_NEEDS}"),
    "dearer": Template(f"{{family:subject}} is dearer than {{reference:subject}}. {_REACH} {_NEEDS}"),
    "cost_unclear": Template(
        f"There is no clear difference in the costs of {{family}} and {{reference}}. {_REACH} {_NEEDS}"
    ),
    "costs_outside": Template(
        "The costs of {family} and {reference} cannot be told apart, as repeats of both lie outside the ladder."
    ),
    "never_reached": Template(
        "There is no verdict on the costs of {family} and {reference}: no run of either reaches a {metric} of "
        "{target:g} within {budget}."
    ),
    "reached_at_once": Template(
        "There is no verdict on the costs of {family} and {reference}: every run of both reaches a {metric} of "
        "{target:g} at its lowest budget, {budget}."
    ),
    "no_cost_verdict": Template("There is no verdict on the costs of {family} and {reference}: {obstacle}."),
    "better": Template(f"At {{budget}}, {{family:subject}} beats {{reference:subject}}: {_DIFFERS}"),
    "worse": Template(f"At {{budget}}, {{family:subject}} loses to {{reference:subject}}: {_DIFFERS}"),
    "unclear": Template(
        f"At {{budget}}, there is no clear difference between {{family:subject}} and {{reference:subject}}: {_DIFFERS}"
    ),
    "equivalent": Template(
        "At {budget}, typical runs of {family:subject} and {reference:subject} are equivalent within {margin:g}: the "
        "difference in {metric} is {difference}.",
        "That does not exclude a design which fails in a few of its runs.",
    ),
    "no_verdict": Template("At {budget}, there is no verdict on {family} and {reference}: {obstacle}."),
    "score": Template("At {budget}, {family} has a {metric} of {score}, over {seeds:seed}."),
    "undefined": Template("There is no answer: {metric} is undefined or not finite in every run."),
    "no_score_yet": Template("There is no answer yet: no arm has a {metric} at the full budget."),
    # A scaling law
    "unroll_worth_a_part": Template(f"An unroll is worth something, and less than new layers: {_PHI}"),
    "unroll_worth_something": Template(f"An unroll is worth something, and may be worth as much as new layers: {_PHI}"),
    "unroll_worth_less": Template(
        f"An unroll is worth less than new layers, and is not shown to be worth anything: {_PHI}"
    ),
    "unroll_worth_unclear": Template(f"An unroll may be worth nothing, or as much as new layers: {_PHI}"),
    "scales_better": Template(f"The loss of {{family}} falls faster with compute than that of {{reference}}: {_GAIN}"),
    "scales_worse": Template(
        f"The loss of {{family}} falls more slowly with compute than that of {{reference}}: {_GAIN}"
    ),
    "scaling_unclear": Template(
        f"The loss of {{family}} falls neither clearly faster nor more slowly than that of {{reference}}: {_GAIN}"
    ),
    "gamma": Template("The loss of {family} nears its floor as compute to the power of -γ, with γ at {exponent}."),
    "size_exponent": Template("The best size grows as compute to the power of {exponent}."),
    "law_unknown": Template("These runs cannot tell {name}."),
    "no_fit": Template("There is no fit. {obstacle}"),
    "law_basis": Template(
        "The law {law} is fitted to {runs:run} in {cells} cells of design, size and budget, and misses them by "
        "{error:.2g} on average and by {worst:.2g} at most. Its brackets are 95% intervals."
    ),
    "law_corrected": Template(
        "A finding on γ is corrected for the {comparisons} comparisons. The intervals are not, so one can exclude zero "
        "without a finding."
    ),
    "law_forecast": Template("Fitted without the costliest {runs:run}, it misses those by {error:.2g} on average."),
    "law_not_tried": Template(
        "Without the costliest runs, too few are left for a fit. So the law is not tried on runs that it has not seen."
    ),
    "law_on_a_bound": Template("The fit ends on a bound of {names:list}, so the law may not suit these runs."),
    "best_size_at_an_edge": Template(
        "In {times} of {groups} groups of runs at one budget, the best size was the {end} that was tried.",
        "A better one may lie beyond, so the law's best size is an extrapolation there.",
    ),
    "data_repeated": Template(
        "Of the {runs:run}, {count} went through their training data more than once, and up to {most:.1f} times.",
        "The law counts every token as new. Use more data.",
    ),
    "diverged_not_fitted": Template("The fit leaves out runs that diverged: {trials:list}."),
    "most_at_range_edge": Template(
        "In {count} of {arms} arms, the winners had the {end} {path} of its range.", "Better values may lie beyond."
    ),
    "rows_without_a_loss": Template("Rows whose loss is empty are left out: {count} of them."),
    # Beside the answer
    "from_searches": Template("Brackets are 95% intervals, from {runs:range} independent searches of each family."),
    "from_seeds": Template("Brackets are 95% intervals, from {runs:range} seeds of each arm."),
    "scored_once": Template(
        "Scoring {families:list} involves no chance, so one run is enough, and its interval is the test set's error. "
        "A comparison with such a run is paired over stretches of the test set."
    ),
    "dearer_than_its_source": Template(
        "At inference, {family} takes {ratio:.2f} times the FLOPs of its source.",
        "A loop costs more to use than the layers that it repeats, even where nothing was trained.",
    ),
    "shortcut_solves": Template(
        "The shortcut {name} has a {metric} of {shortcut:number}, so that score cannot show that a model does the task."
    ),
    "shortcut_reaches": Template(
        "The shortcut {name} has a {metric} of {shortcut:number}, so reaching {target:g} does not show that a model "
        "does the task."
    ),
    "not_learned": Template(
        f"At {{budget}}, the {{metric}} of {{family}}, {{score}}, {_FALLS_SHORT}.",
        "That is no evidence of doing the task there.",
    ),
    "not_learned_on_validation": Template(
        f"At {{budget}}, the {{metric}} of {{family}}, {{score}}, {_FALLS_SHORT}. Nor is its score on validation, "
        "{validation} against {validation_shortcut:number}.",
        "That is no evidence of learning the task.",
    ),
    "not_carried_over": Template(
        "At {budget}, {family} has {validation} on validation, where the best shortcut has "
        "{validation_shortcut:number}. "
        f"But its {{metric}}, {{score}}, {_FALLS_SHORT}.",
        "So what was learned does not carry over to the test, which comes from another file or range.",
    ),
    "unequal_unrolls": Template(
        "At {budget}, the loops are scored at different unroll counts: {counts:ranges}.",
        "Every score and cost is at a loop's own count.",
    ),
    "order_changes": Template(
        "With {unrolls} unrolls each, the order of their means changes from {before:order} to {order:order}."
    ),
    # Caveats
    "too_few_runs": Template(
        "No finding is possible with {key} at {runs}, whatever the scores.",
        "That takes {needed:now_or_later}.",
    ),
    "above_the_ladder": Template(
        "Of the {repeats} repeats of {family}, {count} did not reach {target:g} within {flops:flops} FLOPs.",
        "Each counts at that budget, so a multiplier with it is only a bound.",
    ),
    "below_the_ladder": Template(
        "Of the {repeats} repeats of {family}, {count} reached {target:g} at their lowest budget, {flops:flops} FLOPs.",
        "Each counts at that budget, so a multiplier with it is only a bound.",
    ),
    "unsettled": Template(
        "The interval of {family} against {reference} has a {aim} of {now:.3g}, where confirm.{aim} asks for "
        "{asked:g}.",
        "The study stopped at search.max_repeats.",
    ),
    "fewer_seeds": Template(
        "There are fewer seeds than planned, as a trial or its donor failed: {arms:list}.", "A new launch tries again."
    ),
    "one_search": Template(
        "There is one search of {family}.",
        "So the answer is about the configurations that were found, and another search seed may reverse it.",
        "one search",
    ),
    "at_range_edge": Template(
        "In {family} at {budget}, {count} of {winners:winner} had the {end} {path} of its range.",
        "Better values may lie beyond.",
        "winners at a range's end",
    ),
    "few_learned": Template(
        "In {family} at {budget}, {learners} of {runs:run} had a {metric} clearly better than the best shortcut's.",
        "A mean of such runs says little of one that learns.",
        "few runs learned",
    ),
    "still_rising": Template(
        "In {family}, val/accuracy was still rising at the end of {budget}.",
        "Another budget may change the order.",
        "accuracy still rising",
    ),
    "saturated": Template(
        "Both {family} and {reference} are near the best possible {metric}.",
        "That hides any difference. Compare them at a smaller budget, or on a harder task.",
        "both near the best score",
    ),
    "split_seeds": Template(
        "At {budget}, the runs of {family} fall into two groups.",
        "A mean then describes none of them.",
        "runs in two groups",
    ),
    "shared_donor": Template(
        "The runs of {family} and {reference} rest on the same donor's.",
        "They are less independent than the test assumes. Give each borrower a donor arm of its own.",
        "a shared donor",
    ),
    "chosen_after_look": Template(
        "After a first look at the test scores, {what} changed.",
        "To confirm a finding, run again with another search.seed and --name.",
        "chosen after a look",
    ),
    "undeclared_direction": Template("{text}", in_brief="direction guessed"),
    # Further findings
    "leader": Template("At {budget}, {family} has the best mean {metric}: {score}, over {seeds:seed}."),
    "beyond_training": Template(
        "On harder, longer or other problems than those of training, the {runs:run} of {family} at {budget} are "
        "clearly better than the best shortcut in {slices:list}."
    ),
    "not_beyond_training": Template(
        "On harder, longer or other problems than those of training, the runs behind the answer are never clearly "
        "better than the best shortcut in {families:list}."
    ),
    "settles": Template(
        "The loop of {family} has settled by {unrolls} unrolls: the last changes its state by {change:.2%} of its norm."
    ),
    "does_not_settle": Template(
        "The loop of {family} has not settled by {unrolls} unrolls: the last changes its state by {change:.1%} of its "
        "norm. From {counts:range} unrolls, that norm goes from {first_norm:.3g} to {last_norm:.3g}."
    ),
    "no_plateau": Template(
        "Only {count} of {seeds:seed} of {family} stay on a plateau, so a claim about what holds a model on one cannot "
        "be tested at this size."
    ),
    "threshold_missed": Template(
        "Some seeds never reach {threshold:g}, and count as their whole budget: in {families:list}."
    ),
    "threshold_at_once": Template(
        "Some seeds are past {threshold:g} at their first evaluation, so their time is a rough guess: in "
        "{families:list}. A higher eval.times would measure it."
    ),
    "spared_winner": Template(
        "ASHA would have stopped the winner {trials:list}: set asha.first_rung later, or asha to false."
    ),
    "clever_hans": Template(
        "The Clever Hans pattern shows in {families:list}: the model follows an edge from the node that it is given, "
        "and picks the first step at chance."
    ),
    # Notes
    "text": Template("{text}"),
    "no_score": Template("There is no test score at the full budget for {families:list}."),
    "undefined_in": Template("In every run of {families:list}, {metric} is undefined or not finite."),
    "not_held_out": Template(
        "This study does not hold its test examples out (eval.splits is streams). The trial {trial} trained on "
        "{overlap}, which is the most of any arm's first seed."
    ),
    "late_seeds": Template(
        "Seeds beyond the first {seeds} were added after a first look at the test scores. The p-values are corrected "
        "for that, and the intervals are not."
    ),
    "diverged": Template("Diverged, and counted at the last finite weights: {trials:list}."),
    "undefined_objective": Template(
        "At the end of a trial in {arms:list}, {metric} was undefined. Each search with such a trial picked its winner "
        "by val/loss."
    ),
    "changed_after_look": Template("After a first look at the test scores: {changes:clauses}."),
    "told_difficulty": Template(
        "In {families:list} the model is told each problem's difficulty (such as the hop count k) through its unroll "
        "count. It does not have to work out when to stop."
    ),
    "helped": Template("In {families:list} the model {help}."),
    "unequal_flops": Template(
        "The winners' training FLOPs at the full budget differ, from {least:flops} to {most:flops}."
    ),
    "may_have_seen_the_test": Template(
        "The source is {source}.",
        "A pretrained model may have seen the test text, which cannot be checked here. Its scores may then be better "
        "than on new text.",
    ),
    "borrowed_flops": Template("The FLOPs that went into borrowed weights are outside the budget of {families:list}."),
    "few_examples": Template(
        "The full budget bought the winner of {family} {examples:,} training examples, and that of {leader} "
        "{its_examples:,}.",
        "So few may leave a model undertrained: its score shows what this budget buys, and not the best that it "
        "can do.",
    ),
    "other_problems": Template("The arms differ in {settings:list}, so they are not scored on the same problems."),
}


def range_text(ends: tuple[int, int]) -> str:
    """A range such as `256 to 1,024`, or a single number if both ends are equal."""
    return " to ".join(f"{end:,}" for end in dict.fromkeys(ends))


def bound_text(bound: str | None) -> str:
    """The words that go before a number which is only a bound, such as `at least `."""
    return {"at_least": "at least ", "at_most": "at most ", "unknown": "⚠ roughly ", None: ""}[bound]


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _now_or_later(counts: tuple[int, int]) -> str:
    """The number of runs that a finding needs, and the number after another look if that is larger."""
    now, later = counts
    return str(now) if now == later else f"{now}, or {later} if they are added after a look at the test scores"


_FORMATS: dict[str, Any] = {
    "bound": bound_text,
    "clauses": "; ".join,
    "flops": flops,
    "list": listed,
    "now_or_later": _now_or_later,
    "number": number,
    "order": lambda names: f"({', '.join(names)})",
    "p": p_text,
    "range": range_text,
    "ranges": lambda by_name: listed(f"{range_text(ends)} in {name}" for name, ends in by_name.items()),
    **{noun: lambda count, noun=noun: plural(count, noun) for noun in ("seed", "run", "winner")},
}


class _FindingFormatter(Formatter):
    """Formats one finding's facts, with the additional format specs that templates use."""

    def __init__(self, finding: Finding) -> None:
        self._searched_once = finding.facts.get("searched_once", ())

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "subject":  # One search supports a claim about its winner only, not about the design.
            return f"the configuration found for {value}" if value in self._searched_once else str(value)
        return str(_FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec))


def _fill(template: str, finding: Finding) -> str:
    text = _FindingFormatter(finding).format(template, **finding.facts)
    # A sentence that opens with our own words gets a capital. One that opens with a family's name does not.
    return f"The{text[3:]}" if text.startswith("the configuration found for ") else text


def statement(finding: Finding) -> str:
    """The finding as text, without its remedy."""
    return _fill(TEMPLATES[finding.kind].statement, finding)


def paragraphs(findings: Iterable[Finding]) -> list[str]:
    """A paragraph for each finding. Findings of a kind that has a remedy share one paragraph, which ends with it."""
    groups: dict[str | int, list[Finding]] = {}
    for index, finding in enumerate(findings):
        key = finding.kind if TEMPLATES[finding.kind].remedy else index
        groups.setdefault(key, []).append(finding)
    written = []
    for group in groups.values():
        sentences = [statement(finding) for finding in group[:_MOST_OF_A_KIND]]
        if len(group) > _MOST_OF_A_KIND:
            sentences.append(f"{len(group) - _MOST_OF_A_KIND} more like these are in findings.csv.")
        remedy = _fill(TEMPLATES[group[0].kind].remedy, group[0])
        written.append(" ".join([*sentences, remedy]).strip())
    return written


def in_brief(kinds: Iterable[str]) -> str:
    """The short forms of these kinds of caveat, for a table's cell. A dash if there are none."""
    return "; ".join(TEMPLATES[kind].in_brief for kind in kinds) or "-"


def summary_of(findings: Iterable[Finding]) -> list[str]:
    """The paragraphs for a short summary: the study's state, the answer with its context, and the caveats."""
    parts = (Part.STATE, Part.ANSWER, Part.BESIDE, Part.CAVEAT)
    return paragraphs(finding for finding in findings if finding.part in parts)
