"""Runs a study from nothing. The ratio is the workers' time in trials to all the time that they could have had."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from watch import STUDY, launch, timed

from study.record.folder import Folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--space", default="iso_flop")
    parser.add_argument("--out", help="keep the study here; the folder must not hold it yet")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(Path(arguments.out or scratch, Path(arguments.space).stem))
        if folder.path.exists():
            raise SystemExit(f"{folder.path} exists. Choose another --out.")
        flags = ["--space", arguments.space, "--out", str(folder.path.parent), "--name", folder.path.name]
        found = {"help_seconds": timed("--help"), "dry_run_seconds": timed("launch", *flags, "--dry-run")}
        plan = subprocess.run(
            [*STUDY, "launch", *flags, "--dry-run", "--estimate", "--json"], check=True, capture_output=True
        )
        watched, snapshot = launch(*flags), folder.snapshot()
    found |= {
        "estimated_seconds": json.loads(plan.stdout)["seconds"],
        "seconds": watched.seconds,
        "first_step_seconds": (snapshot.launches[0].first_step or 0) - watched.started,
        "peak_gigabytes": watched.total / 1e9,
        "ratio": sum(trial.seconds for trial in snapshot.trials) / snapshot.launches[0].workers / watched.seconds,
    }
    print(json.dumps(found) if arguments.json else "\n".join(f"{name}: {value:.2f}" for name, value in found.items()))


if __name__ == "__main__":
    main()
