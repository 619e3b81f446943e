"""Confirms the GPU path on a machine with a card: its tests, the step benchmark and a short trial of each task.

It needs neither Ray nor MLflow, prints one table, and ends within nine minutes. Each check is a process of its own,
so that one fault costs one row. `--cpu` runs the same without a card, to show that the checks themselves work.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a bare GPU box has the checkout and no install

from search_spaces.spec.schema import Eval  # noqa: E402
from study.training import device as devices  # noqa: E402
from study.training.checkpoint import Checkpoint  # noqa: E402
from study.training.interface import Assignment  # noqa: E402
from study.training.trainer import Trainer  # noqa: E402

SECONDS = 520
STEP_TARGET = 2.0
TRIALS: dict[str, dict[str, Any]] = {
    "pointer": {"task": {"kind": "pointer", "states": 8}, "model": {"loop": {"kind": "aligned"}}},
    "lego": {"task": {"kind": "lego"}, "model": {"loop": {"unrolls": 4}}},
    "path_star": {"task": {"kind": "path_star", "encoding": "compact", "labels": 12}, "model": {"depth": 2}},
    "collatz": {"task": {"kind": "collatz"}, "model": {"kind": "encoder_decoder"}},
}


class Row(NamedTuple):
    passed: bool
    finding: str


def short_trial(task: str, gpu: bool) -> Row:
    """It must learn something, on a fast path, and its checkpoint must score the same on the CPU's reference."""
    config = {**TRIALS[task], "train": {"optimizer": "muon", "lr": 5e-3}, "budget": {"steps": 300}}
    assignment = Assignment(config, 0, Eval(examples=256, times=2))
    trainer = Trainer(assignment, devices.prepare(1, gpu))
    before = trainer.validate()["val/loss"].value
    after = list(trainer.run())[-1].metrics.get("val/loss", float("nan"))

    reference = Trainer(Assignment(config, 0, assignment.evaluation, backend="reference"), torch.device("cpu"))
    reference.restore(Checkpoint.from_bytes(trainer.checkpoint().to_bytes()))
    difference = abs(reference.validate()["val/loss"].value - after)
    backend = trainer.backend
    precision = str(backend.precision).removeprefix("torch.")
    finding = f"val/loss {before:.2f} to {after:.2f}, {difference:.0e} from the CPU; {backend.name}, {precision}"
    return Row(after < 0.8 * before and difference < 1e-3 and not backend.notice, f"{finding} {backend.notice}")


def read_tests(last_line: str, status: int, gpu: bool) -> Row:
    return Row(status == 0 and not (gpu and "skipped" in last_line), last_line)


def read_step(last_line: str, status: int, gpu: bool) -> Row:
    ratio = json.loads(last_line)["ratio"]
    return Row(ratio >= STEP_TARGET or not gpu, f"{ratio:.2f}× the fastest stock step; the target is {STEP_TARGET:g}×")


def read_trial(last_line: str, status: int, gpu: bool) -> Row:
    return Row(*json.loads(last_line))


def run_check(command: list[str], read: Any, gpu: bool, seconds: float) -> Row:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    try:
        ran = subprocess.run(
            [sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return Row(False, f"stopped after {seconds:.0f} s")
    try:
        return read(ran.stdout.strip().splitlines()[-1], ran.returncode, gpu)
    except (IndexError, ValueError):
        return Row(False, ran.stderr.strip().rpartition("\n")[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--trial", choices=TRIALS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    gpu = not arguments.cpu
    if arguments.trial:
        print(json.dumps(short_trial(arguments.trial, gpu)))
        return 0
    if gpu and devices.why_no_gpu():
        print(f"error: There is no GPU to check: {devices.why_no_gpu()}.", file=sys.stderr)
        return 2

    flags = [] if gpu else ["--cpu"]
    tests = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-k", "on_a_gpu" if gpu else "autocast"]
    checks = {f"{task} trial": ([__file__, "--trial", task, *flags], read_trial) for task in TRIALS}
    checks["tests"] = ([*tests, "tests/training/test_gpu_path.py"], read_tests)
    step = ["benchmarks/step.py", "--only", "published" if gpu else "small", "--rounds", "3", "--json"]
    checks["step"] = (step, read_step)

    deadline = time.monotonic() + SECONDS
    print(f"{devices.describe(devices.prepare(1, gpu))}, torch {torch.__version__}\n")
    print(f"{'check':<16} {'result':<7} {'seconds':>7}  finding")
    failed = False
    for name, (command, read) in checks.items():
        started = time.monotonic()
        row = run_check(command, read, gpu, max(1, deadline - started))
        failed |= not row.passed
        result = "ok" if row.passed else "FAILED"
        print(f"{name:<16} {result:<7} {time.monotonic() - started:>7.0f}  {row.finding}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
