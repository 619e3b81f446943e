"""What a narrower interval would cost, and the flags that ask for it."""

import math

from search_spaces.spec.schema import MAX_SEEDS
from study.analysis.findings import Findings
from study.analysis.formats import duration, plural
from study.analysis.widths import as_asked, forecast, widths
from study.record.entries import Aim

_NARROWER = 0.75
_WIDEST_SPAN = 3  # that is worth suggesting


def next_step(findings: Findings) -> str:
    """Empty unless the study is finished, and has intervals that count the luck of its searches."""
    results = findings.results
    study = results.study
    aim: Aim = "width" if study.space.confirm.target is None else "span"
    current = widths(study, results.trials, aim)
    rests_on_one_search = any(verdict.searched_once for verdict in findings.verdicts)
    has_a_verdict = any(row.p is not None for row in (findings.multipliers if aim == "span" else findings.verdicts))
    if results.snapshot.state != "finished" or not current or rests_on_one_search or not has_a_verdict:
        return ""
    narrower = _NARROWER * max(width.now for width in current)
    if aim == "span":
        narrower = min(narrower, math.log(_WIDEST_SPAN))
    asked = float(f"{as_asked(aim, narrower):.2g}")
    if asked <= (1 if aim == "span" else 0):
        return ""
    cost = forecast(study, results.trials, aim, math.log(asked) if aim == "span" else asked)
    if cost is None:
        return f"No number of repeats gives a {aim} of {asked:g}: that takes a new study with more eval.examples."
    flags = f"--set confirm.{aim}={asked:g}"
    if 2 * cost.most_repeats > study.space.search.max_repeats:
        flags += f" --set search.max_repeats={min(MAX_SEEDS, 2 * cost.most_repeats)}"
    time = duration(cost.seconds * _clock_a_worker_second(findings))
    repeats = plural(cost.repeats, "more repeat")
    return f"A {aim} of {asked:g} would take about {repeats} and {time}: launch again with {flags}"


def _clock_a_worker_second(findings: Findings) -> float:
    """As it has been in this study, with all that a launch does beside training."""
    results = findings.results
    clock = sum(each.ended - each.first_step for each in results.snapshot.launches if each.ended and each.first_step)
    is_known = clock and all(launch.ended for launch in results.snapshot.launches)
    return clock / sum(trial.seconds for trial in results.trials) if is_known else 1.0
