"""A study's results on the terminal, and as JSON."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from study.analysis.formats import duration
from study.analysis.results import Results
from study.cli.progress import console, table
from study.record.standings import asha_savings, brief, chosen


def shell_path(path: Path) -> str:
    """As a user would type it here."""
    relative = os.path.relpath(path)
    return shlex.quote(str(path) if relative.startswith(("..", "-")) else relative)


def print_results(results: Results, as_json: bool) -> None:
    if as_json:
        print(json.dumps(document(results)))
        return
    out = console()
    if results.headline:
        rows = table("arm", f"{results.metric} [95%]", "seeds", "best shortcut", "winner")
        for row in results.headline:
            trial = results.standings[row.arm].scored[0]
            shortcut = "-" if row.shortcut is None else f"{row.shortcut:.3f} {row.shortcut_name}"
            rows.add_row(
                row.arm,
                str(row),
                str(len(row.estimate.values)),
                shortcut + ("" if row.clears_shortcut else " (not cleared)"),
                brief(chosen(trial, results.space.arms[row.arm])) or "-",
            )
        out.print(rows, "")
    lines = [f"Verdict: {verdict}." for verdict in results.verdicts]
    if results.headline:
        lines += results.study.guesses()
    for trial in [trial for trial in results.trials if trial.outcome in ("failed", "diverged")][:5]:
        lines.append(f"{trial.id} {trial.outcome} at step {trial.steps}. {trial.error.partition(chr(10))[0]}".strip())
    stopped, saved, share = asha_savings(results.trials)
    if results.space.asha and any(trial.phase == "search" for trial in results.trials):
        lines.append(f"ASHA stopped {stopped} trials, which saved {saved:.2e} FLOPs: {share:.0%} of the search.")
    flops, optimizer, seconds = (
        sum(getattr(t, key) for t in results.trials) for key in ("flops", "optimizer_flops", "seconds")
    )
    extra = f", and {optimizer:.2e} in the optimizer," if optimizer else ""
    lines.append(f"Training spent {flops:.2e} FLOPs{extra} in {duration(seconds)} of worker time.")
    lines.append(f"Report: {shell_path(results.folder.path / 'report.html')}")
    lines.append(f"MLflow: {python_command()} -m study ui {shell_path(results.folder.path)}")
    out.print("\n".join(lines), soft_wrap=True)


def python_command() -> str:
    """This interpreter, which after `make study` is not the one on PATH."""
    return "python" if shutil.which("python") == sys.executable else shell_path(Path(sys.executable))


def document(results: Results) -> dict[str, Any]:
    arms: dict[str, Any] = dict.fromkeys(results.space.arms)
    for row in results.headline:
        low, high = row.estimate.interval or (None, None)
        trial = results.standings[row.arm].scored[0]
        arms[row.arm] = {
            "mean": row.estimate.mean,
            "low": low,
            "high": high,
            "seeds": len(row.estimate.values),
            "shortcut": row.shortcut,
            "shortcut_name": row.shortcut_name,
            "clears_shortcut": row.clears_shortcut,
            "settings": trial.settings,
        }
    stopped, saved, _ = asha_savings(results.trials)
    return {
        "study": str(results.folder.path),
        "state": results.snapshot.state,
        "metric": results.metric,
        "arms": arms,
        "verdicts": [{**vars(verdict), "clear": verdict.clear} for verdict in results.verdicts],
        "asha": {"stopped": stopped, "saved_flops": saved},
        "report": str(results.folder.path / "report.html"),
    }
