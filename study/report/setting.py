"""What a reader needs to understand any one part of the report: the task, the score, the arms and the counts."""

from collections.abc import Iterable
from contextlib import suppress

from search_spaces.spec.metrics import ACCURACY, LOSS, measure_name, on_test
from search_spaces.spec.trust import Untrusted
from study.analysis.formats import flops, listed, plural
from study.analysis.results import Results

EVERY_BUDGET = "Over all budgets."
_MOST_ARMS_EXPLAINED = 8


def span_of(counts: Iterable[int], noun: str, nouns: str = "") -> str:
    """Such as `5 seeds` or `8 to 21 seeds`."""
    found = sorted(set(counts)) or [0]
    most = plural(found[-1], noun) if found[-1] == 1 or not nouns else f"{found[-1]} {nouns}"
    return most if len(found) == 1 else f"{found[0]} to {most}"


def task_sentence(results: Results) -> str:
    """Empty if the arms' tasks differ, or say nothing of themselves."""
    with suppress(Untrusted):
        scored = [arm for arm, row in results.all_standings.items() if row.winner]
        abouts = {results.task(arm).changed(results.space.eval.task).about() for arm in scored}
        if len(abouts) == 1 and all(abouts):
            return f"The task is to {abouts.pop()}."
    return ""


def score_sentence(results: Results) -> str:
    measure = results.study.verdict_metric.measure
    unit = "token" if measure.per_token else "example"
    meanings = {
        ACCURACY: f"the share of test {unit}s that are right",
        LOSS: f"the cross-entropy of {'a test token' if measure.per_token else 'an answer'}, in nats",
    }
    name = measure_name(results.metric)
    if results.metric == on_test(name) and name in meanings:
        return f"The score, {results.metric}, is {meanings[name]}."
    return f"The score is {results.metric}, and {measure.better} is better."


def arms_sentence(results: Results) -> str:
    explained = [f"{name} is {arm.about}" for name, arm in results.space.arms.items() if arm.about]
    return f"Of the arms, {'; '.join(explained)}." if 0 < len(explained) <= _MOST_ARMS_EXPLAINED else ""


def full_budget(results: Results) -> str:
    """Its size, as in `2.4e10 training FLOPs`."""
    budgets = [arm.budget for arm in results.space.arms.values()]
    amounts = [f"{each.steps:,} steps" if each.steps else f"{flops(each.amount)} training FLOPs" for each in budgets]
    return listed(dict.fromkeys(amounts), most=3).replace(" and ", " or ")


def full_budget_sentence(results: Results) -> str:
    opening = "At the full budget" if results.space.ladder else "At a budget"
    text = f"{opening} of {full_budget(results)}"
    scored = [row.scored for row in results.standings.values() if row.scored]
    if not scored:
        return f"{text}."
    examples = [own[0].scores[results.metric].examples for own in scored if results.metric in own[0].scores]
    text += f", with {span_of(map(len, scored), 'seed')} an arm"
    return f"{text} and {span_of(examples, 'test example')}." if max(examples, default=1) > 1 else f"{text}."
