"""A study's answer in plain words."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from search_spaces.spec.trust import Untrusted
from study.analysis.findings import Findings
from study.analysis.formats import listed, plural
from study.analysis.results import Results
from study.analysis.verdicts import Verdict
from study.record.standings import brief
from study.report.sentences import multiplier_sentence, subject


class _Claim(NamedTuple):
    text: str
    is_finding: bool


def answer(results: Results) -> list[str]:
    """The first paragraph is one sentence, on the multipliers or, without a target, on the full budget."""
    findings = Findings(results)
    if not findings.verdicts and not results.headline:
        if any(row.scored for row in results.standings.values()):
            return [f"There is no answer: {results.metric} is undefined or not finite in every run."]
        where = " at the full budget" if results.space.ladder else ""
        return [f"There is no answer yet: no arm has finished a confirm trial{where}."]
    costs = [_Claim(multiplier_sentence(row), row.finding in ("better", "worse")) for row in findings.multipliers]
    target = results.space.confirm.target or 0
    leading = costs or list(_claims(findings.verdicts))
    found = [claim for claim in leading if claim.is_finding]
    paragraphs = [
        _sentence(found, opening="" if costs else f"On {results.metric}, "),
        _sentence([claim for claim in leading if not claim.is_finding]),
    ]
    if len(costs) > 1 and not found:
        paragraphs.insert(0, f"No comparison finds a clear difference in the FLOPs needed to reach {target:g}.")
    return [paragraph for paragraph in paragraphs if paragraph] + beside_the_answer(findings)


def beside_the_answer(findings: Findings) -> list[str]:
    """What was found at the budgets that the answer is not about, and then the leader's score."""
    if findings.multipliers:
        paragraphs = [_sentence(list(_claims(findings.verdicts)), opening="At the full budget, ")]
    else:
        paragraphs = list(_at_other_budgets(findings))
    if findings.results.headline:
        paragraphs.append(_leader_score(findings.results))
    return [paragraph for paragraph in paragraphs if paragraph]


def _at_other_budgets(findings: Findings) -> Iterator[str]:
    """A sentence for each share of the ladder that has a finding."""
    family = findings.results.study.family
    for share in sorted(findings.results.space.ladder):
        verdicts = [each.verdict for each in findings.comparisons if each.share == share]
        by_family = [
            replace(
                each,
                arm=family(each.arm),
                reference=family(each.reference),
                searched_once=tuple(map(family, each.searched_once)),
            )
            for each in verdicts
        ]
        found = [claim for claim in _claims(by_family) if claim.is_finding]
        yield _sentence(found, opening=f"At {share:g} times the budget, ")


def _sentence(claims: list[_Claim], opening: str = "") -> str:
    """An arm's name keeps its case."""
    if not claims:
        return ""
    clauses = (f"there is {claim.text}" if claim.text.startswith("no ") else claim.text for claim in claims)
    ours = "^(there is|a typical run of|the configuration found|what one search found) "
    return re.sub(ours, lambda words: words[0].capitalize(), f"{opening}{'; '.join(clauses)}.")


def _leader_score(results: Results) -> str:
    leader = results.headline[0]
    seeds = plural(leader.seeds, "fresh seed")
    if results.standings[leader.arm].repeated:
        seeds += f" from {len(leader.estimate.values)} independent searches"
    opening = "has the best mean" if len(results.headline) > 1 else "scores a mean"
    text = f"{leader.arm} {opening} {results.metric}: {leader} over {seeds}."
    if leader.shortcut is None:
        return text
    shortcut = f"the best shortcut, {leader.shortcut_name}, which scores {leader.shortcut:.3f}"
    if not leader.can_be_judged:
        return f"{text} That cannot be judged beside {shortcut}."
    return f"{text} That is {'' if leader.clears_shortcut else 'not '}clearly better than {shortcut}."


def _claims(verdicts: list[Verdict]) -> Iterator[_Claim]:
    by_reference = defaultdict(list)
    for verdict in verdicts:
        by_reference[subject(verdict, verdict.reference)].append(verdict)
    for reference, own in by_reference.items():
        yield from _claims_about(reference, own)


def _claims_about(reference: str, verdicts: list[Verdict]) -> Iterator[_Claim]:
    """One for each group of arms that have the same verdict."""
    ahead = [subject(verdict, verdict.arm) for verdict in verdicts if verdict.clear and verdict.better]
    if ahead:
        verb = "beats" if len(ahead) == 1 else "beat"
        yield _Claim(f"{listed(ahead)} {verb} {reference}", True)

    behind = [subject(verdict, verdict.arm) for verdict in verdicts if verdict.clear and not verdict.better]
    if behind:
        yield _Claim(f"{reference} beats {listed(behind)}", True)

    equivalent = [verdict for verdict in verdicts if verdict.finding == "equivalent"]
    if equivalent:
        names = listed(subject(verdict, verdict.arm) for verdict in equivalent)
        margin = equivalent[0].equivalent_within
        yield _Claim(f"a typical run of {names} is equivalent to one of {reference}, within {margin:g}", True)

    unclear = [subject(verdict, verdict.arm) for verdict in verdicts if verdict.finding == "unclear"]
    if unclear:
        others = f"each of {listed(unclear)}" if len(unclear) > 1 else unclear[0]
        yield _Claim(f"no clear difference between {reference} and {others}", False)

    untested = defaultdict(list)
    for verdict in verdicts:
        if verdict.p is None:
            untested[verdict.obstacle].append(verdict.arm)
    for obstacle, arms in untested.items():
        yield _Claim(f"no verdict on {listed(arms)}: {obstacle}", False)


def _first_beaten(results: Results, leader: str) -> str | None:
    for verdict in Findings(results).verdicts:
        if verdict.clear and leader in (verdict.arm, verdict.reference):
            return verdict.reference if verdict.better else verdict.arm
    return None


def _settings_of(results: Results, arm: str) -> dict[str, Any]:
    """With the defaults of settings that are newer than its trials, if its configuration may be read."""
    trial = results.winner(arm)
    try:
        return results.config(trial).settings()
    except Untrusted:
        return trial.settings


def what_did_it(results: Results) -> str:
    """How the leader's configuration differs from that of the first arm that it is clearly ahead of."""
    if not results.headline or results.space.first_repeats > 1:  # then each search has its own winner
        return ""
    leader = results.headline[0].arm
    beaten = _first_beaten(results, leader)
    if beaten is None:
        return ""
    ours = _settings_of(results, leader)
    theirs = _settings_of(results, beaten)
    differences = []
    if ours.get("stages") != theirs.get("stages"):
        differences.append("its stages")
    # A setting that has no effect in an arm is as good as off there.
    switched_off = {path: False for path, value in theirs.items() if value is True}
    for path, value in (switched_off | ours).items():
        if path != "stages" and theirs.get(path, False) != value:
            differences.append(brief({path: value}))
    if not differences:
        return ""
    return f"What sets {leader} apart from {beaten}: {', '.join(differences)}."
