"""A verdict or a multiplier as a sentence."""

from study.analysis.scaling import Bound, Multiplier
from study.analysis.verdicts import Verdict


def subject(verdict: Verdict, arm: str) -> str:
    """What the verdict is about, of one of its arms."""
    return f"the configuration found for {arm}" if arm in verdict.searched_once else arm


def verdict_sentence(verdict: Verdict) -> str:
    if verdict.p is None:
        return f"no verdict on {verdict.arm} and {verdict.reference}: {verdict.obstacle}"
    arm = subject(verdict, verdict.arm)
    reference = subject(verdict, verdict.reference)
    if verdict.finding == "equivalent":
        return f"typical runs of {arm} and {reference} are equivalent, within {verdict.equivalent_within:g}"
    if not verdict.clear:
        return f"no clear difference between {arm} and {reference} ({p_text(verdict.p)})"
    ahead, behind = (arm, reference) if verdict.better else (reference, arm)
    return f"{ahead} beats {behind} ({p_text(verdict.p)})"


def multiplier_sentence(row: Multiplier) -> str:
    if row.multiplier is None or row.low is None or row.high is None or row.p is None:
        return f"no verdict on the costs of {row.family} and {row.reference}: {row.obstacle}"
    family, reference = (
        f"what one search found for {name}" if name in row.searched_once else name
        for name in (row.family, row.reference)
    )
    ratio = ratio_text(row.multiplier, row.low, row.high)
    p = p_text(row.p)

    def claim(cheaper: str, dearer: str, times: str) -> str:
        bound = "at least " if row.bound else ""
        return f"{cheaper} first reaches {row.target:g} on {bound}{times} times fewer FLOPs than {dearer} ({p})"

    if row.finding == "better":
        return claim(family, reference, ratio)
    if row.finding == "worse":
        return claim(reference, family, ratio_text(1 / row.multiplier, 1 / row.high, 1 / row.low))
    opening = f"no clear difference in what {row.family} and {row.reference} need to reach {row.target:g}"
    if row.bound == "unknown":
        return f"{opening}: the ladder is too short to tell"
    return f"{opening}: {reference} needs {bound_text(row.bound)}{ratio} times the FLOPs of {family} ({p})"


def bound_text(bound: Bound) -> str:
    """What goes before the number."""
    return {"at_least": "at least ", "at_most": "at most ", "unknown": "⚠ roughly ", None: ""}[bound]


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def ratio_text(ratio: float, low: float, high: float) -> str:
    def digits(value: float) -> str:
        return f"{value:.2f}" if value < 1 else f"{value:.1f}"

    return f"{digits(ratio)} [{digits(low)}, {digits(high)}]"
