"""Whole trials with Muon, here and in another checkout, such as the last release's.

    git worktree add ../release 60373f2
    python benchmarks/trials.py --against ../release

Each side runs a real study with one worker, in turn. The figures are the `seconds` of its trials, which include
evaluations and checkpoints, and the worker's peak memory. None of these shapes was used to tune the kernel.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import polars as pl
from watch import launch

POINTER = {"kind": "pointer", "states": 16, "max_hops": 4}
TRIALS: dict[str, dict[str, Any]] = {
    "tiny_looped": {
        "task": POINTER,
        "model": {"width": 16, "mlp_width": 32, "heads": 2, "loop": {"unrolls": 3}},
        "train": {"batch_size": 16},
        "budget": {"steps": 1000},
    },
    "tiny_aligned": {
        "task": POINTER,
        "model": {"width": 16, "heads": 4, "depth": 2, "loop": {"kind": "aligned", "margin": 1}},
        "train": {"batch_size": 16, "dense_supervision": True},
        "budget": {"steps": 500},
    },
    "frozen_context": {
        "task": {"kind": "pointer", "states": 40, "max_hops": 6},
        "model": {"width": 56, "mlp_width": 100, "frozen_context": True, "loop": {"kind": "aligned"}},
        "train": {"batch_size": 100, "dense_supervision": True},
        "budget": {"steps": 250},
    },
    "lego_replay": {
        "task": {"kind": "lego"},
        "model": {"width": 28, "mlp_width": 44, "depth": 4},
        "train": {"batch_size": 50, "examples": 5000, "replay": 100},
        "stages": [{"task": {"experiences": experience}} for experience in range(3)],
        "budget": {"steps": 240},
    },
    "path_star": {
        "task": {"kind": "path_star", "degree": 3, "length": 4, "labels": 20},
        "model": {"width": 96, "mlp_width": 200, "heads": 6, "depth": 2, "norm": "post"},
        "train": {"batch_size": 40},
        "budget": {"steps": 120},
    },
    "collatz": {
        "task": {"kind": "collatz", "largest": 10**8, "base": 6},
        "model": {"kind": "encoder_decoder", "width": 48, "heads": 3, "encoder": {"depth": 1}, "decoder": {"depth": 1}},
        "train": {"batch_size": 48},
        "budget": {"steps": 200},
    },
}


def run_study(checkout: Path, seeds: int) -> tuple[dict[str, float], int]:
    """Each arm's median seconds a trial, and the worker's peak bytes."""
    space = {"train": {"optimizer": "muon"}, "arms": TRIALS, "confirm": {"seeds": seeds}}
    with tempfile.TemporaryDirectory() as home:
        Path(home, "trials.json").write_text(json.dumps(space))
        environment = {**os.environ, "PYTHONPATH": str(checkout.resolve())}
        watched = launch("--space", "trials.json", "--max-concurrent", "1", cwd=home, env=environment, every=0.5)
        trials = pl.read_parquet(Path(home, "runs", "trials", "trials.parquet"))
    return dict(trials.group_by("arm").agg(pl.col("seconds").median()).iter_rows()), max(watched.workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="the other checkout")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    theirs, their_memory = run_study(arguments.against, arguments.seeds)
    ours, our_memory = run_study(Path(__file__).parents[1], arguments.seeds)

    shares = {name: ours[name] / theirs[name] for name in TRIALS}
    for name, share in shares.items():
        print(f"{name}: {ours[name]:.2f} s against {theirs[name]:.2f} s, a share of {share:.2f}")
    print(f"a worker's peak memory: {our_memory / 1e6:.0f} MB against {their_memory / 1e6:.0f} MB")
    ratio = 1 / geometric_mean(shares.values())
    print(json.dumps({"ratio": ratio, "shares": shares}) if arguments.json else f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
