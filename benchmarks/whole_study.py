"""The flagship's wall-clock time for the same trials, here and in another checkout, and the time to launch it again.

    git worktree add ../release ecc3137
    python benchmarks/whole_study.py --against ../release

Both sides run a set number of repeats with random search and without early stopping, so they train the same
configurations for the same steps. The sides take turns.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import polars as pl
from watch import launch

HERE = Path(__file__).resolve().parents[1]
SAME_TRIALS = ["confirm.span=null", "confirm.target=null", "search.seed=12", "search.startup_trials=8", "asha=false"]


def run_study(checkout: Path, settings: list[str]) -> dict[str, float]:
    """Launches the flagship in a checkout, and then launches the finished study again."""
    if "charge_optimizer" in (checkout / "search_spaces" / "spec" / "schema.py").read_text(encoding="utf-8"):
        settings = [*settings, "train.charge_optimizer=false"]  # as in the checkouts that lack the key
    flags = ["--space", "iso_flop", *(f"--set={setting}" for setting in settings)]
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
        first, again = (launch(*flags, cwd=home, env=environment, stdout=subprocess.DEVNULL) for _ in range(2))
        trials = pl.read_parquet(Path(home, "runs", "iso_flop", "trials.parquet"))
    return {
        "seconds": first.seconds,
        "seconds_again": again.seconds,
        "seconds_in_trials": trials["seconds"].sum(),
        "trials": len(trials),
        "steps": trials["steps"].sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="the other checkout")
    parser.add_argument("--repeats", type=int, default=2, help="searches of each family at each budget")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    settings = [*SAME_TRIALS, f"search.repeats={arguments.repeats}"]
    rounds = [[run_study(side, settings) for side in (HERE, arguments.against)] for _ in range(arguments.rounds)]
    for name in rounds[0][0]:
        ours, theirs = (median(each[side][name] for each in rounds) for side in range(2))
        print(f"{name}: {ours:,.1f} against {theirs:,.1f}")
    ratio = median(theirs["seconds"] / ours["seconds"] for ours, theirs in rounds)
    print(json.dumps({"ratio": ratio}) if arguments.json else f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
