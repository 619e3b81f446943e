"""`study replay`."""

import json
import sys
from argparse import Namespace

from search_spaces.errors import BadInput
from study.record.folder import Folder, lender
from study.training import device
from study.training.trainer import Trainer


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    snapshot = folder.snapshot()
    trial = snapshot.trial(arguments.trial)
    with folder.ledger() as ledger:
        recorded = {point.step: point.metrics for point in ledger.evaluations(trial.id)}
    if not recorded and not trial.finished:
        raise BadInput(f"{trial.id} has no evaluation yet to compare with.")
    # The thread count decides the order of sums, and so the last digits.
    threads, gpu = (trial.hardware.threads, bool(trial.hardware.gpus)) if trial.hardware else (1, False)
    trainer = Trainer(
        snapshot.study.assignment(trial),
        device.prepare(threads, gpu),
        lender(trial.loans, *folder.places(snapshot.study)),
    )
    differences = [0.0]
    metrics: dict[str, float] = {}
    for report in trainer.run():
        original, metrics = recorded.get(report.step, {}), metrics | report.metrics
        differences += [abs(value - original[name]) for name, value in report.metrics.items() if name in original]
        differences += [1.0] * (report.metrics.keys() != original.keys())
        shown = (f"{name} {report.metrics[name]:.6f}" for name in ("train/loss", "val/loss") if name in report.metrics)
        print(f"step {report.step}:", ", ".join(shown) or "diverged", file=sys.stderr)
        if trial.outcome not in ("failed", "diverged") and report.step >= max(recorded):
            break
    largest = max(differences)
    if arguments.json:
        result = {
            "trial": trial.id,
            "steps": trainer.step,
            "identical": not largest,
            "largest_difference": largest,
        }
        print(json.dumps({**result, "metrics": metrics}))
    elif largest:
        then = f"{trial.hardware.device}, torch {trial.hardware.torch}, " if trial.hardware else ""
        print(f"{trial.id} differs from its record by up to {largest:.3g}. It was made with {then}code {trial.code}.")
    else:
        print(f"{trial.id} gave the recorded numbers exactly, over {trainer.step} steps.")
    return 0
