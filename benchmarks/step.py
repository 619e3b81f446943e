"""Checks our training step against the stock ones, and times them in turn. It uses a GPU if there is one.

It needs neither Ray nor MLflow. The stock sides get a ready batch, while our time includes making it.
"""

import argparse
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a bare GPU box has the checkout and no install

from stock import Albert, TorchLayers

from search_spaces.spec.schema import Eval
from study.training import device as devices
from study.training.loss import rows_at_once
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.base import Batch

SMALL = {"width": 64, "mlp_width": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "published pointer": {
        "task": {"kind": "pointer", "states": 64, "max_hops": 8},
        "model": {"width": 128, "loop": {"unrolls": 4}},
        "train": {"batch_size": 256},
    },
    "laptop pointer": {"task": {"kind": "pointer"}, "model": {**SMALL, "loop": {"unrolls": 4}}},
    "laptop lego": {"task": {"kind": "lego"}, "model": {**SMALL, "loop": {"unrolls": 6}}},
    "laptop path_star": {"task": {"kind": "path_star", "encoding": "compact"}, "model": {**SMALL, "depth": 3}},
    "laptop collatz": {
        "task": {"kind": "collatz"},
        "model": {"kind": "encoder_decoder", "width": 32, "mlp_width": 64, "heads": 2},
    },
}
SECONDS_A_TURN = 0.5

Step = Callable[[], object]


def stock_loss(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    with devices.autocast(batch.tokens.device):
        return nn.functional.cross_entropy(model(batch.tokens).flatten(0, 1).float(), batch.targets.flatten())


def stock_step(model: nn.Module, batch: Batch, compiled: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, mode="reduce-overhead" if batch.tokens.is_cuda else None) if compiled else model

    def step() -> None:
        optimizer.zero_grad()
        stock_loss(forward, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


def disagreement(trainer: Trainer, batch: Batch) -> float:
    """The largest relative error of our loss and gradients. Those of the embeddings have passed every layer."""
    config, stock, ours = trainer.config, TorchLayers(trainer.model, trainer.config), trainer.optimizer.parameters
    unrolls = config.model.loop.unrolls
    rows = rows_at_once(config.train.batch_size, config.layout.length, trainer.device, config.step_flops(unrolls))
    loss, gradients = trainer.gradients(ours.values(), batch, unrolls, False, rows)
    (expected := stock_loss(stock, batch)).backward()
    pairs = [(loss, expected.detach())]
    for mine, theirs in (
        ("tokens.weight", "tokens.weight"),
        ("up.weight", "linear1.weight"),
        ("out.weight", "out_proj.weight"),
    ):
        found = [gradient for name, gradient in zip(ours, gradients, strict=True) if name.endswith(mine)]
        pairs += zip(found, [p.grad for name, p in stock.named_parameters() if name.endswith(theirs)], strict=True)
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def seconds(step: Step, count: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - started) / count


def in_turn(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Each side's median seconds a step. They take turns, so that a busy moment hits all alike."""
    for step in steps.values():
        seconds(step, 3 if torch.cuda.is_available() else 1)  # compiles, and records graphs
    counts = {name: max(1, round(SECONDS_A_TURN / seconds(step, 1))) for name, step in steps.items()}
    turns = [{name: seconds(step, counts[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in steps}


def measure(name: str, device: torch.device, rounds: int, compiled: bool) -> dict[str, Any]:
    shape = {**SHAPES[name], "model": {**SHAPES[name]["model"], "zero_init": False}, "budget": {"steps": 10**6}}
    trainer = Trainer(Assignment(shape, 0, Eval()), device)
    config, batch = trainer.config, trainer.stream.batch(0, 0, trainer.config.task.levels())
    error, allowed = disagreement(trainer, batch), 1e-3 if devices.fast_dtype(device) == torch.float32 else 0.05
    if not error < allowed:
        raise SystemExit(f"{name}: our loss or gradients differ from torch's by {error:.2g}")
    makers: dict[str, Callable[[], nn.Module]] = {"torch": lambda: TorchLayers(trainer.model, config)}
    if "published" in name and importlib.util.find_spec("transformers"):
        makers["albert"] = lambda: Albert(config).to(device)
    steps: dict[str, Step] = {"ours": trainer.train_step}
    for side, make in makers.items():
        steps[side] = stock_step(make(), batch, False)
        if compiled and "published" in name:
            steps[f"{side} compiled"] = stock_step(make(), batch, True)
    times = in_turn(steps, rounds)
    if problem := getattr(trainer.gradients, "problem", ""):
        print(problem)
    ours = times.pop("ours")
    rate = config.step_flops(config.model.loop.unrolls) / ours
    others = ", ".join(f"{side} {1e3 * taken:.1f}" for side, taken in times.items())
    print(
        f"{name}: {min(times.values()) / ours:.2f}×. ms a step: ours {1e3 * ours:.1f}, {others}. "
        f"{rate / 1e9:,.0f} GFLOP/s, error {error:.0e}"
    )
    return {"ratio": min(times.values()) / ours, "seconds": {"ours": ours, **times}, "flops_a_second": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the compiled stock sides, which need a C++ compiler"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = devices.prepare(arguments.threads, gpu=True)
    size = 8192 if device.type == "cuda" else 1024
    square = torch.randn(size, size, device=device, dtype=devices.fast_dtype(device))
    peak = 2 * size**3 / in_turn({"": lambda: square @ square}, 3)[""]
    print(
        f"{devices.describe(device)}, {arguments.threads} threads, torch {torch.__version__}: "
        f"products run at {peak / 1e9:,.0f} GFLOP/s"
    )
    shapes = {}
    for name in SHAPES:
        torch.set_num_threads(arguments.threads if "published" in name else 1)  # a laptop trial gets one
        shapes[name] = measure(name, device, arguments.rounds, not arguments.no_compile)
    ratio = shapes["published pointer"]["ratio"]
    print(json.dumps({"ratio": ratio, "peak": peak, "shapes": shapes}) if arguments.json else f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
