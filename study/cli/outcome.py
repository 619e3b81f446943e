"""A study's results on the terminal, and as JSON."""

import json
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.table import Table

from search_spaces.spec.ladder import arm_name
from study.analysis.caveats import learned
from study.analysis.findings import Findings
from study.analysis.formats import duration, number
from study.analysis.results import Results, Summary
from study.analysis.tables import scaling_table, verdicts_table
from study.cli.terminal import console, table
from study.record.standings import asha_savings, brief, chosen
from study.report.fine_print import left_out, verdict_caveats
from study.report.next_step import as_typed_here, next_step
from study.report.sentences import multiplier_sentence, verdict_sentence

_MOST_FAILURES = 5


def shell_path(path: Path) -> str:
    """As a user would type it here."""
    return shlex.quote(as_typed_here(path))


def print_results(results: Results, report: Path, as_json: bool) -> None:
    for notice in left_out(results):
        print(notice, file=sys.stderr)
    if as_json:
        print(json.dumps(document(results) | {"report": str(report)}))
    else:
        _print_for_terminal(results, report)


def _print_for_terminal(results: Results, report: Path) -> None:
    out = console()
    if results.headline:
        out.print(_arms_table(results), "")
    findings = Findings(results)
    if results.headline and results.space.ladder:
        out.print(_crossings_table(findings) if results.space.confirm.span else _ladder_table(results), "")
    lines = [f"Verdict: {multiplier_sentence(multiplier)}." for multiplier in findings.multipliers]
    label = "At the full budget" if findings.multipliers else "Verdict"
    lines += [f"{label}: {verdict_sentence(verdict)}." for verdict in findings.verdicts]
    if findings.verdicts or results.headline:
        lines += [f"Caveat: {text}" for text in verdict_caveats(findings)]
    step = next_step(findings)
    lines += filter(None, [f"Next step: {step.advice}", step.command(f"  {python_command()}")])
    lines += _failure_lines(results)
    lines += _compute_lines(results)
    lines.append(f"Report: {shell_path(report)}")
    lines.append(f"MLflow: {python_command()} -m study ui {shell_path(results.folder.path)}")
    out.print("\n".join(lines), soft_wrap=True)


def _arms_table(results: Results) -> Table:
    rows = table("arm", f"{results.metric} [95%]", "seeds", "learned [95%]", "best shortcut", "winner")
    for row in results.headline:
        shortcut = "-" if row.shortcut is None else f"{row.shortcut:.3f} {row.shortcut_name}"
        if not row.clears_shortcut and row.can_be_judged:
            shortcut += " (not clearly beaten)"
        trial = results.winner(row.arm)
        winner = f"{trial.id} {brief(chosen(trial, results.space.arms[row.arm]))}".strip()
        rows.add_row(row.arm, str(row), str(row.seeds), str(learned(results, row.arm) or "-"), shortcut, winner)
    return rows


def _ladder_table(results: Results) -> Table:
    rows = table("share of the budget", *(f"{share:g}" for share in results.shares))
    for family in results.space.arms:
        summaries = [results.summary(arm_name(family, share), results.metric) for share in results.shares]
        rows.add_row(family, *(number(row.estimate.mean if row else None) for row in summaries))
    return rows


def _crossings_table(findings: Findings) -> Table:
    results = findings.results
    rows = table("repeats that end at the share", *(f"{share:g}" for share in results.shares))
    for family, costs in findings.costs.items():
        ends = Counter(cost.arms[-1] for cost in costs)
        rows.add_row(family, *(str(ends[arm_name(family, share)] or "-") for share in results.shares))
    return rows


def _failure_lines(results: Results) -> Iterator[str]:
    for trial in results.troubled[:_MOST_FAILURES]:
        yield f"{trial.id} {trial.outcome} at step {trial.steps}. {trial.cause}".strip()


def _compute_lines(results: Results) -> Iterator[str]:
    trials = results.trials
    if results.space.asha and any(trial.phase == "search" for trial in trials):
        stopped, saved, share = asha_savings(trials)
        yield f"ASHA stopped {stopped} trials, which saved {saved:.2e} FLOPs: {share:.0%} of the search."
    flops = sum(trial.flops for trial in trials)
    charged = sum(trial.optimizer_flops for trial in trials if trial.pays_for_its_optimizer)
    uncharged = sum(trial.optimizer_flops for trial in trials) - charged
    seconds = sum(trial.seconds for trial in trials)
    extra = f", {charged / flops:.0%} of them in the optimizer," if charged else ""
    extra += f" and the optimizer {uncharged:.2e} outside the budget," if uncharged else ""
    yield f"Training spent {flops:.2e} FLOPs{extra} in {duration(seconds)} of worker time."


def python_command() -> str:
    """This interpreter, which after `make study` is not the one on PATH."""
    return "python" if shutil.which("python") == sys.executable else shell_path(Path(sys.executable))


def _arm_document(results: Results, row: Summary) -> dict[str, Any]:
    low, high = row.estimate.interval or (None, None)
    return {
        "mean": row.estimate.mean,
        "low": low,
        "high": high,
        "seeds": row.seeds,
        "shortcut": row.shortcut,
        "shortcut_name": row.shortcut_name,
        "clears_shortcut": row.clears_shortcut,
        "winner": results.winner(row.arm).id,
        "settings": results.winner(row.arm).settings,
    }


def document(results: Results) -> dict[str, Any]:
    """What `--json` prints. An arm that has no score yet is null."""
    arms: dict[str, Any] = dict.fromkeys(results.space.arms)
    for row in results.headline:
        arms[row.arm] = _arm_document(results, row)
    stopped, saved, _ = asha_savings(results.trials)
    step = next_step(Findings(results))
    return {
        "study": str(results.folder.path),
        "state": results.snapshot.state,
        "metric": results.metric,
        "arms": arms,
        "verdicts": [{**vars(verdict), "clear": verdict.clear} for verdict in Findings(results).verdicts],
        "comparisons": verdicts_table(results).to_dicts(),
        "scaling": scaling_table(results).to_dicts(),
        "next_step": {"advice": step.advice, "command": step.command(python_command())},
        "asha": {"stopped": stopped, "saved_flops": saved},
        "report": str(results.folder.path / "report.html"),
    }
