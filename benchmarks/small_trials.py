"""The steps a second of whole trials as small as the flagship's, here and in another checkout.

    git worktree add ../release a0898fe
    python benchmarks/small_trials.py --against ../release

A trial's time includes building its model, its validations and its checkpoints. The sides take turns, on one thread.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

TRIALS = 12
FLOPS = 1.2e10


def configs() -> list[dict[str, Any]]:
    generator = random.Random(0)
    found = []
    for number in range(TRIALS):
        count = generator.randint(2, 4)
        loops = [{"depth": count}, {"loop": {"unrolls": count}}, {"loop": {"kind": "aligned", "margin": count - 2}}]
        model = {"width": generator.choice([12, 16, 20, 24]), "mlp_ratio": 2, "heads": generator.choice([1, 2])}
        train = {"optimizer": "muon", "batch_size": generator.choice([16, 32]), "lr": 0.01}
        task = {"kind": "pointer", "states": 7, "max_hops": 4}
        found.append({"task": task, "model": model | loops[number % 3], "train": train, "budget": {"flops": FLOPS}})
    return found


def serve() -> None:
    """For each line that it reads, it trains all the trials and prints their steps a second."""
    from search_spaces.spec.schema import Asha, Eval
    from study.training import device
    from study.training import trainer as training  # it has Files in either checkout, wherever that is defined
    from study.training.interface import Assignment

    on = device.prepare(1, gpu=False)
    files = training.Files()
    gc.freeze()  # as in a worker
    for _ in sys.stdin:
        started = time.perf_counter()
        steps = 0
        for config in configs():
            trainer = training.Trainer(Assignment(config, 0, Eval(times=4), Asha(), objective="val/loss"), on, files)
            for result in trainer.run():
                if result.needs_checkpoint:
                    trainer.checkpoint().to_bytes()
            steps += trainer.state.step
        print(steps / (time.perf_counter() - started), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="the other checkout")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    sides = [
        subprocess.Popen(
            [sys.executable, __file__, "serve"],
            env={**os.environ, "PYTHONPATH": str(checkout.resolve())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in (Path(__file__).parents[1], arguments.against)
    ]

    def turn(side: Any) -> float:
        print(file=side.stdin, flush=True)
        return float(side.stdout.readline())

    _, *rounds = [list(map(turn, sides)) for _ in range(1 + arguments.rounds)]  # the first builds the kernel
    for side in sides:
        side.communicate()
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratio = median(own / other for own, other in rounds)
    print(f"{ours:,.0f} steps a second, against {theirs:,.0f}")
    print(json.dumps({"ratio": ratio}) if arguments.json else f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
