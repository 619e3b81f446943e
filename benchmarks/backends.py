"""Times a training step with `train.backend: auto` against plain torch, over many shapes, loops and plug-ins.

Each cell changes one or two things of a small language model, or of the flagship's pointer model. Its figure is the
speed of `auto` over that of the reference, which is the model as it is defined. The last line has the worst figure.
"""

import argparse
import json
import random
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from step import in_turn

from search_spaces.spec.bundle import add_plugin
from search_spaces.spec.schema import Eval
from study.training import device
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.reading.files import Files

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TEXT = {
    "task": {"kind": "text", "context": 64},
    "model": {"width": 48, "heads": 2, "mlp_ratio": 2, "loop": {"unrolls": 3}},
    "train": {"batch_size": 16},
}
POINTER = {
    "task": {"kind": "pointer", "states": 7, "max_hops": 4},
    "model": {"width": 16, "heads": 2, "mlp_ratio": 2, "loop": {"unrolls": 4}},
    "train": {"batch_size": 32, "optimizer": "muon"},
}


def halting(rule: str, cap: int, **more: float) -> dict[str, Any]:
    return {"model.loop": {"kind": "halting", "rule": rule, "max_unrolls": cap, **more}}


CELLS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    **{f"batch {size}": (TEXT, {"train.batch_size": size}) for size in (1, 4, 8, 17, 64)},
    **{f"context {size}": (TEXT, {"task.context": size}) for size in (16, 256, 1024)},
    "context 512, batch 4": (TEXT, {"task.context": 512, "train.batch_size": 4}),
    **{f"width {size}": (TEXT, {"model.width": size}) for size in (16, 128, 640)},
    **{f"width 192, batch {size}": (TEXT, {"model.width": 192, "train.batch_size": size}) for size in (4, 8, 12)},
    "width 256, Muon": (TEXT, {"model.width": 256, "train.optimizer": "muon"}),
    **{f"vocabulary {size}": (TEXT, {"vocabulary": size}) for size in (2000, 20_000)},
    "bfloat16": (TEXT, {"train.precision": "bfloat16"}),
    "pointer": (POINTER, {}),
    "pointer, batch 4": (POINTER, {"train.batch_size": 4}),
    "pointer, dynamic loop": (POINTER, {"model.loop": {"kind": "dynamic", "max_unrolls": 6}}),
    "pointer, segments": (POINTER, {"train.segments": 3}),
    "pointer, ponder": (POINTER, halting("ponder", 4)),
    "pointer, ACT with a cap of 64": (POINTER, halting("act", 64)),
    "ACT with a cap of 32": (TEXT, halting("act", 32)),
    "ACT that runs to its cap": (TEXT, halting("act", 12, gate_bias=-20)),
    "pointer, gated_update.py": (POINTER, {"plugin": "gated_update.py", "model.kind": "gated"}),
    "gated_update.py": (TEXT, {"plugin": "gated_update.py", "model.kind": "gated"}),
    "relu_attention.py": (TEXT, {"plugin": "relu_attention.py", "model.kind": "relu_transformer"}),
    "lion.py": (TEXT, {"plugin": "lion.py", "train.optimizer": {"kind": "lion"}}),
}


def random_text(characters: int) -> bytes:
    """Any text takes as long as another with as many different characters."""
    alphabet = [chr(0x4E00 + number) for number in range(characters)]
    return "".join([*alphabet * 3, *random.Random(0).choices(alphabet, k=200_000)]).encode()


def trainer_for(base: dict[str, Any], changes: dict[str, Any], backend: str) -> Trainer:
    config = deepcopy(base) | {"budget": {"steps": 10**6}}
    for path, value in changes.items():
        section, _, name = path.partition(".")
        if name:
            config[section][name] = value
    files = Files()
    if "plugin" in changes:
        config["plugin"] = add_plugin(files, EXAMPLES / changes["plugin"])
        files.trusted.add(config["plugin"])
    if base is TEXT:
        config["train"]["data"] = files.add_content(random_text(changes.get("vocabulary", 65)), "text.txt")
    return Trainer(Assignment(config, 0, Eval(), backend=backend), device.prepare(1, gpu=False), files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="just the cells with this in their name")
    parser.add_argument("--also", nargs="*", default=[], choices=["kernel", "torch"], help="time these by name too")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    ratios = {}
    for name in (name for name in CELLS if arguments.only in name):
        trainers = {side: trainer_for(*CELLS[name], side) for side in ("auto", "reference", *arguments.also)}
        times = in_turn({side: trainer.train_steps for side, trainer in trainers.items()}, arguments.rounds, 0.15)
        ratios[name] = times["reference"] / times["auto"]
        sides = ", ".join(f"{side} {1e3 * taken:.2f}" for side, taken in times.items())
        print(f"{name} ({trainers['auto'].backend.name}): {ratios[name]:.2f}×. ms a step: {sides}", flush=True)
    worst = min(ratios.values())
    print(json.dumps({"ratio": worst, "cells": ratios}) if arguments.json else f"ratio: {worst:.2f}")


if __name__ == "__main__":
    main()
