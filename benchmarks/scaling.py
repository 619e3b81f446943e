"""Runs 2,000 tiny trials. The ratio is the time a trial takes among the last 200 to that among the first 200."""

import argparse
import json
import tempfile
from pathlib import Path

from watch import launch, timed

from study.record.folder import Folder

SPACE = """
budget: {steps: 4}
task: {kind: pointer, states: 4, max_hops: 1}
model: {width: 8, heads: 1}
train: {batch_size: 4, lr: {log_uniform: [1e-4, 1e-1]}}
eval: {examples: 8, times: 1}
asha: {first_rung: 0.5}
confirm: {seeds: 1}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (space := Path(scratch, "tiny.yaml")).write_text(SPACE)
        watched, folder = (
            launch("--space", space, "--out", scratch, "--trials", arguments.trials),
            Folder(Path(scratch, "tiny")),
        )
        ends = sorted(trial.ended or 0 for trial in folder.snapshot().trials)
        status = timed("status", folder.path)
    tenth = arguments.trials // 10
    first, last = (ends[tenth] - ends[0]) / tenth, (ends[-1] - ends[-1 - tenth]) / tenth
    found = {
        "seconds": watched.seconds,
        "first_trials_seconds": first,
        "last_trials_seconds": last,
        "status_seconds": status,
        "driver_gigabytes": watched.driver / 1e9,
        "early_worker_gigabytes": max(watched.workers[:2]) / 1e9,
        "peak_worker_gigabytes": max(watched.workers) / 1e9,
        "ratio": last / first,
    }
    print(json.dumps(found) if arguments.json else "\n".join(f"{name}: {value:.3f}" for name, value in found.items()))


if __name__ == "__main__":
    main()
