"""A study's results on the terminal, and as JSON."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from study.analysis.finding import Part
from study.analysis.findings import Findings
from study.analysis.formats import duration
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.tables import scaling_table, verdicts_table
from study.cli.terminal import console, table
from study.record.standings import asha_savings
from study.report import evidence, laws
from study.report.export import findings_table
from study.report.next_step import as_typed_here, next_step
from study.report.table import Table
from study.report.wording import paragraphs

_LABELS = {Part.STATE: "", Part.ANSWER: "Verdict: ", Part.BESIDE: "", Part.CAVEAT: "Caveat: ", Part.FURTHER: "Also: "}
_MOST_FAILURES = 5


def shell_path(path: Path) -> str:
    """A path as a user would type it in a shell in the current folder."""
    return shlex.quote(as_typed_here(path))


def print_results(findings: Findings, report: Path, as_json: bool) -> None:
    if not as_json:
        _print_for_terminal(findings, report)
        return
    for notice in paragraphs(findings.of_kind("untrusted")):
        print(notice, file=sys.stderr)
    print(json.dumps(document(findings) | {"report": str(report)}))


def _print_for_terminal(findings: Findings, report: Path) -> None:
    results = findings.results
    if findings.law:
        print_table(laws.parameters_table(findings.law))
    if results.behind and not results.space.asks_only_for_a_law:
        print_table(evidence.configurations_table(results))
    if results.headline:
        print_table(evidence.scores_table(results, results.headline))
    if findings.compared.multipliers:
        print_table(evidence.costs_table(findings.compared))
    lines = [f"{label}{text}" for part, label in _LABELS.items() for text in paragraphs(findings.of(part))]
    step = next_step(findings)
    lines += filter(None, [f"Next step: {step.advice}", step.command(f"  {python_command()}")])
    lines += _failure_lines(results)
    lines += _compute_lines(results)
    lines.append(f"Report: {shell_path(report)}")
    lines.append(f"MLflow: {python_command()} -m study ui {shell_path(results.folder.path)}")
    console().print("\n".join(lines), soft_wrap=True)


def print_table(content: Table) -> None:
    content = content.for_a_reader()
    rows = table(*content.header)
    for row in content.rows:
        rows.add_row(*map(str, row))
    console().print(f"{content.caption}. {content.note}", soft_wrap=True)
    console().print(rows, "")


def _failure_lines(results: Results) -> Iterator[str]:
    for trial in results.troubled[:_MOST_FAILURES]:
        yield f"{trial.id} {trial.outcome} at step {trial.steps}. {trial.cause}".strip()


def _compute_lines(results: Results) -> Iterator[str]:
    """Sentences on the FLOPs and the time that the study spent, and on what ASHA saved."""
    trials = results.trials
    if not any(trial.flops for trial in trials):
        yield f"Nothing was trained. Scoring took {duration(sum(trial.seconds for trial in trials))} of worker time."
        return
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
    """The command that runs this interpreter. After `make study`, that is not the `python` on the PATH."""
    return "python" if shutil.which("python") == sys.executable else shell_path(Path(sys.executable))


def _arm_document(results: Results, row: Summary) -> dict[str, Any]:
    """An arm's entry in the JSON document."""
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


def document(findings: Findings) -> dict[str, Any]:
    """What `--json` prints. An arm that has no score yet is null."""
    results = findings.results
    arms: dict[str, Any] = dict.fromkeys(results.space.arms)
    for row in results.headline:
        arms[row.arm] = _arm_document(results, row)
    stopped, saved, _ = asha_savings(results.trials)
    step = next_step(findings)
    return {
        "study": str(results.folder.path),
        "state": results.snapshot.state,
        "metric": results.metric,
        "arms": arms,
        "verdicts": [{**vars(verdict), "clear": verdict.clear} for verdict in findings.compared.verdicts],
        "comparisons": verdicts_table(results).to_dicts(),
        "scaling": scaling_table(results).to_dicts(),
        "next_step": {"advice": step.advice, "command": step.command(python_command()), "flops": step.flops},
        "findings": findings_table(findings).to_dicts(),
        "asha": {"stopped": stopped, "saved_flops": saved},
        "report": str(results.folder.path / "report.html"),
    }
