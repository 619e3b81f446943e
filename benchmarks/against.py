"""Times steps, whole trials and a trained model's answers, here and in another checkout.

    git worktree add ../release ecc3137
    python benchmarks/against.py --against ../release

Each checkout runs in a process of its own, on one thread, and they take turns. A trial's time includes building its
model, its validations and its checkpoints.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from search_spaces.spec.bundle import add_plugin
from search_spaces.spec.schema import Eval, Train
from study import api
from study.training import device
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.reading.files import Files

HERE = Path(__file__).resolve().parents[1]
POINTER = {"kind": "pointer", "states": 7, "max_hops": 4}
SMALL = {"width": 16, "heads": 2, "mlp_ratio": 2, "loop": {"unrolls": 4}}
LANGUAGE = {"width": 48, "heads": 2, "mlp_ratio": 2, "loop": {"unrolls": 3}}
TEXT = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz .,\n", k=300_000))

Work = Callable[[], object]


def uneven_rows(count: int) -> list[tuple[str, str]]:
    """Commands of up to 9 words, and actions of up to 48 with a mean near 14, as in SCAN."""
    generator = random.Random(0)
    rows = {}
    while len(rows) < count:
        command = generator.choices("abcdefghijklm", k=generator.randint(5, 9))
        length = min(48, 2 + int(generator.expovariate(1 / 13)))
        rows[" ".join(command)] = " ".join((command * 48)[:length]).upper()
    return list(rows.items())


def trainer_of(task: dict[str, Any], model: dict[str, Any], budget: dict[str, float], **train: Any) -> Trainer:
    files = Files()
    config: dict[str, Any] = {"task": task, "model": model, "train": {"batch_size": 16, **train}, "budget": budget}
    if "charge_optimizer" in Train.model_fields:  # so that both checkouts take the same steps
        config["train"]["charge_optimizer"] = False
    if task["kind"] == "text":
        config["train"]["data"] = files.add_content(TEXT.encode(), "text.txt")
    if task["kind"] == "sequences":
        table = "".join(f"{command}\t{actions}\n" for command, actions in [("input", "target"), *uneven_rows(8000)])
        config["train"]["data"] = files.add_content(table.encode(), "rows.tsv")
    if model.get("kind") == "gated":
        config["plugin"] = add_plugin(files, HERE / "examples" / "gated_update.py")
        files.trusted.add(config["plugin"])
    return Trainer(Assignment(config, 0, Eval(times=4), objective="val/loss"), device.prepare(1, gpu=False), files)


def steps(count: int, task: dict[str, Any], model: dict[str, Any], **train: Any) -> Work:
    return partial(trainer_of(task, model, {"steps": 10**6}, **train).train_steps, count)


def train_whole(trainer: Trainer) -> None:
    for result in trainer.run():
        if result.needs_checkpoint:
            trainer.checkpoint().to_bytes()


def flagship_trials() -> None:
    for tied, width, dense in [(True, 12, False), (False, 12, True), (True, 16, True), (False, 16, False)]:
        model = SMALL | {"width": width, "tied": tied}
        train_whole(trainer_of(POINTER, model, {"flops": 1.2e10}, optimizer="muon", dense_supervision=dense))


def table_trial() -> None:
    train_whole(trainer_of({"kind": "sequences"}, LANGUAGE, {"steps": 200}, batch_size=64))


def answers(task: dict[str, Any], examples: list[Any]) -> Work:
    trainer = trainer_of(task, LANGUAGE, {"steps": 60})
    trainer.train_steps(60)
    model = api.Model(api.Predictor(trainer.model.eval(), trainer.config))
    return partial(model.predict, examples)


def puzzles(count: int) -> list[dict[str, str]]:
    solved = "123456456123231564564231312645645312"
    generator = random.Random(0)
    return [{"puzzle": "".join(generator.choice([digit, "."]) for digit in solved)} for _ in range(count)]


CASES: dict[str, Callable[[], Work]] = {
    "a step of gated_update.py, pointer": lambda: steps(50, POINTER, SMALL | {"kind": "gated"}, optimizer="muon"),
    "a step of gated_update.py, text": lambda: steps(10, {"kind": "text"}, LANGUAGE | {"kind": "gated"}),
    "a step at context 1,024": lambda: steps(1, {"kind": "text", "context": 1024}, LANGUAGE),
    "a step of Muon at width 256": lambda: steps(3, {"kind": "text"}, LANGUAGE | {"width": 256}, optimizer="muon"),
    "a step in bfloat16, text": lambda: steps(10, {"kind": "text"}, LANGUAGE, precision="bfloat16"),
    "a step of ponder": lambda: steps(50, POINTER, SMALL | {"loop": {"kind": "halting", "max_unrolls": 4}}),
    "trials of the flagship": lambda: flagship_trials,
    "a trial on uneven rows": lambda: table_trial,
    "predict, 1,000 rows": lambda: answers({"kind": "sequences"}, [{"input": row} for row, _ in uneven_rows(1000)]),
    "predict, 32 prompts": lambda: answers(
        {"kind": "text"}, [{"prompt": TEXT[:n], "tokens": 60} for n in range(8, 40)]
    ),
    "predict, 500 puzzles": lambda: answers({"kind": "sudoku", "size": 6}, puzzles(500)),
}


def serve() -> None:
    """Does the work of each case whose name it reads, and prints the seconds that it took."""
    torch.set_num_threads(1)
    work_of = cache(lambda name: CASES[name]())
    gc.freeze()  # as in a worker
    for line in sys.stdin:
        work = work_of(line.strip())
        started = time.perf_counter()
        work()
        print(time.perf_counter() - started, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="the other checkout")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="just the cases with this in their name")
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
        for checkout in (HERE, arguments.against)
    ]

    def turn(side: Any, name: str) -> float:
        print(name, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    ratios = {}
    for name in (name for name in CASES if arguments.only in name):
        _warm_up, *rounds = [[turn(side, name) for side in sides] for _ in range(1 + arguments.rounds)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        ratios[name] = median(other / own for own, other in rounds)
        print(f"{name}: {ratios[name]:.2f}× as fast. A turn takes {ours:.3f} s against {theirs:.3f} s.", flush=True)
    for side in sides:
        side.communicate()
    if arguments.json:
        print(json.dumps({"ratio": min(ratios.values()), "cases": ratios}))


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
