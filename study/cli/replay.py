"""`study replay`."""

import json
import sys
from argparse import Namespace
from dataclasses import replace

from search_spaces.errors import BadInput
from study.record.folder import Folder, donor_reader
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
    assignment = replace(snapshot.study.assignment(trial), backend=trial.backend, precision=trial.precision)
    read_donor = donor_reader(trial.donors, *folder.places(snapshot.study))
    trainer = Trainer(assignment, device.prepare(threads, gpu), snapshot.files, read_donor)
    if trial.backend and trainer.backend.name != trial.backend:
        print(
            f"It was trained with the back end {trial.backend}, and here has {trainer.backend.name}.", file=sys.stderr
        )
    differences = [0.0]
    metrics: dict[str, float] = {}
    for result in trainer.run():
        original, metrics = recorded.get(result.step, {}), metrics | result.metrics
        differences += [abs(value - original[name]) for name, value in result.metrics.items() if name in original]
        differences += [1.0] * (result.metrics.keys() != original.keys())
        shown = (f"{name} {result.metrics[name]:.6f}" for name in ("train/loss", "val/loss") if name in result.metrics)
        print(f"step {result.step}:", ", ".join(shown) or "diverged", file=sys.stderr)
        if trial.outcome not in ("failed", "diverged") and result.step >= max(recorded):
            break
    largest = max(differences)
    if arguments.json:
        document = {
            "trial": trial.id,
            "steps": trainer.state.step,
            "identical": not largest,
            "largest_difference": largest,
        }
        print(json.dumps({**document, "metrics": metrics}))
    elif largest:
        then = f"{trial.hardware.device}, torch {trial.hardware.torch}, " if trial.hardware else ""
        print(f"{trial.id} differs from its record by up to {largest:.3g}. It was made with {then}code {trial.code}.")
    else:
        print(f"{trial.id} gave the recorded numbers exactly, over {trainer.state.step} steps.")
    return 0
