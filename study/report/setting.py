"""Background sentences for the report and its captions: the task, the score, the arms, and a glossary."""

import re
from contextlib import suppress

from search_spaces.spec.metrics import ACCURACY, LOSS, measure_name, on_test
from search_spaces.spec.trust import Untrusted
from study.analysis.results import Results
from tasks.reading.files import base_name

_MOST_ARMS_EXPLAINED = 8
# The glossary. An entry is shown if the page's text matches its regular expression.
_TERMS = {
    "famil": "A family is a design, and an arm is a family at one budget.",
    "ladder|full budget": "The full budget is the one that the space names. The ladder adds lower or higher ones.",
    "behind the answer": "The runs behind the answer are those at the full budget, or where costs are compared, each "
    "repeat's first run to reach the target, or else its last. Those have the target's score by construction.",
    "shortcut": "A shortcut is a solver that does not do the task, such as a guess from a part of the input. The best "
    "shortcut is the one that scores best on the same examples.",
    r"\bsearch(es)?\b(?! does)": "A search tries several configurations, and its winner is the one that is "
    "best on the validation split.",
    r"\bruns?\b": "A run is one model from a fresh seed, trained for its budget and then scored on the test split.",
    r"\brepeats?\b(?! exactly)": "A repeat is one independent try of a family at each budget that it visits.",
    "slice": "A slice is a named part of the test.",
    "unroll": "An unroll is one pass through the looped blocks.",
    "stretches of the test": "Between two arms in which nothing is random, p is of a paired t-test over up to 32 "
    "stretches of the test set.",
    r"\bp [=<]": "Between runs that differ, a p is of Welch's test, but never below the chance that luck "
    "alone puts all runs of one arm ahead. "
    "It is corrected for the number of comparisons and of looks at the test scores. A "
    "finding needs it below 0.05. Intervals are not corrected, so one can exclude zero, or a ratio of 1, without a "
    "finding. They hold the spread of the runs, and the test set's own error.",
}


def task_sentence(results: Results) -> str:
    """A sentence that describes the task. Empty if the arms' tasks differ or have no description."""
    with suppress(Untrusted):
        scored = [arm for arm, row in results.all_standings.items() if row.winner]
        descriptions = {results.task(arm).changed(results.space.eval.task).about() for arm in scored}
        if len(descriptions) == 1 and all(descriptions):
            file = results.space.eval.test_data
            return f"The task is to {descriptions.pop()}." + (f" The test is {base_name(file)}." if file else "")
    return ""


def score_sentence(results: Results) -> str:
    """A sentence that explains the metric which the verdicts rest on."""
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
    """A sentence with each arm's `about` text. Empty if no arm has one, or if too many have."""
    explained = [f"{name} is {arm.about}" for name, arm in results.space.arms.items() if arm.about]
    return f"Of the arms, {'; '.join(explained)}." if 0 < len(explained) <= _MOST_ARMS_EXPLAINED else ""


def terms_in(text: str) -> list[str]:
    """The glossary entries for the terms that the text uses."""
    return [meaning for term, meaning in _TERMS.items() if re.search(term, text)]
