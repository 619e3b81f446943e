"""`study replay`: trains one trial again in this process, and compares its metrics with the recorded ones."""

import json
import sys
from argparse import Namespace
from dataclasses import replace

from search_spaces.spec.metrics import TRAINING_LOSS, VALIDATION_LOSS
from study.record.entries import Trial
from study.record.folder import Folder, Snapshot, donor_reader
from study.training import device
from study.training.interface import Result
from study.training.trainer import Trainer
from tasks.errors import BadInput


def _trainer(folder: Folder, snapshot: Snapshot, trial: Trial) -> Trainer:
    """A trainer that is set up as the trial's was, as far as this machine allows."""
    # The thread count decides the order of sums, and so the last digits.
    threads = trial.hardware.threads if trial.hardware else 1
    gpu = bool(trial.hardware and trial.hardware.gpus)
    assignment = replace(snapshot.study.assignment(trial), backend=trial.backend, precision=trial.precision or "auto")
    read_donor = donor_reader(trial.donors, *folder.places(snapshot.study))
    trainer = Trainer(assignment, device.prepare(threads, gpu), snapshot.files, read_donor)
    if trial.backend and trainer.updates.backend_name != trial.backend:
        notice = f"It was trained with the back end {trial.backend}, and here has {trainer.updates.backend_name}."
        print(notice, file=sys.stderr)
    return trainer


def _differences(replayed: dict[str, float], recorded: dict[str, float]) -> list[float]:
    """How far each replayed metric of one step is from its recorded value.

    A recorded metric that the replay lacks counts as a difference of 1, and so does an evaluation at a step that has no
    record. A metric that only the replay has is ignored, as a later version may measure more.
    """
    differences = [abs(value - recorded[name]) for name, value in replayed.items() if name in recorded]
    if recorded.keys() - replayed.keys() or (replayed and not recorded):
        differences.append(1.0)
    return differences


def _print_losses(result: Result) -> None:
    names = [name for name in (TRAINING_LOSS, VALIDATION_LOSS) if name in result.metrics]
    losses = ", ".join(f"{name} {result.metrics[name]:.6f}" for name in names)
    print(f"step {result.step}:", losses or "diverged", file=sys.stderr)


def _replay(trainer: Trainer, trial: Trial, recorded: dict[int, dict[str, float]]) -> tuple[float, dict[str, float]]:
    """Trains as far as the trial got. Returns the largest difference from the record, and each metric's last value."""
    differences = [0.0]
    metrics: dict[str, float] = {}
    for result in trainer.run():
        metrics |= result.metrics
        differences += _differences(result.metrics, recorded.get(result.step, {}))
        _print_losses(result)
        # A trial that failed or diverged runs past its last evaluation, so that the trouble shows again.
        if trial.outcome not in ("failed", "diverged") and result.step >= max(recorded):
            break
    return max(differences), metrics


def run(arguments: Namespace) -> int:
    folder = Folder.existing(arguments.study)
    snapshot = folder.snapshot()
    trial = snapshot.trial(arguments.trial)
    with folder.ledger() as ledger:
        recorded = {point.step: point.metrics for point in ledger.evaluations(trial.id)}
    if not recorded and not trial.finished:
        raise BadInput(f"{trial.id} has no evaluation yet to compare with.")

    trainer = _trainer(folder, snapshot, trial)
    largest, metrics = _replay(trainer, trial, recorded)
    if arguments.json:
        document = {
            "trial": trial.id,
            "steps": trainer.state.step,
            "identical": not largest,
            "largest_difference": largest,
            "metrics": metrics,
        }
        print(json.dumps(document))
    elif largest:
        origin = f"code {trial.code}"
        if trial.hardware:
            origin = f"{trial.hardware.device}, torch {trial.hardware.torch}, {origin}"
        print(f"{trial.id} differs from its record by up to {largest:.3g}. It was made with {origin}.")
    else:
        print(f"{trial.id} gave the recorded numbers exactly, over {trainer.state.step} steps.")
    return 0
