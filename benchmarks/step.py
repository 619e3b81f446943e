"""Checks our training step against the stock ones, and times them in turn. It uses a GPU if there is one.

It needs neither Ray nor MLflow. The stock sides get a ready batch and carry no state, while our time includes both. The
last ratio is the geometric mean over the laptop shapes.
"""

import argparse
import importlib.util
import json
import os
import random
import re
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a bare GPU box has the checkout and no install

from stock import Albert, TorchLayers

from models.fast import onednn
from search_spaces.spec.schema import Eval
from study.training import device as devices
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.batch import Batch
from tasks.reading.files import Files

SMALL = {"width": 64, "mlp_width": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "published pointer": {
        "task": {"kind": "pointer", "states": 64, "max_hops": 8},
        "model": {"width": 128, "loop": {"unrolls": 4}},
        "train": {"batch_size": 256},
    },
    "laptop pointer": {"task": {"kind": "pointer"}, "model": {**SMALL, "loop": {"unrolls": 4}}},
    "laptop small pointer": {
        "task": {"kind": "pointer"},
        "model": {"width": 32, "mlp_width": 64, "heads": 2, "loop": {"unrolls": 3}},
        "train": {"batch_size": 32},
    },
    "laptop lego": {"task": {"kind": "lego"}, "model": {**SMALL, "loop": {"unrolls": 6}}},
    "laptop path_star": {"task": {"kind": "path_star", "encoding": "compact"}, "model": {**SMALL, "depth": 3}},
    "laptop collatz": {
        "task": {"kind": "collatz"},
        "model": {"kind": "encoder_decoder", "width": 32, "mlp_width": 64, "heads": 2},
    },
    "text": {
        "task": {"kind": "text"},
        "model": {"width": 48, "depth": 2, "mlp_ratio": 2, "heads": 2},
        "train": {"batch_size": 16},
    },
    "sudoku": {
        "task": {"kind": "sudoku", "size": 6},
        "model": {
            **{"width": 32, "mlp_ratio": 2, "mixer": "mlp", "loop": {"unrolls": 2}},
            **{"initial_state": "zero", "input_injection": True, "unroll_norm": True},
        },
        "train": {"batch_size": 32, "segments": 8, "refill": True},
    },
}

Step = Callable[[int], object]
"""Takes so many steps."""


def stock_loss(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    dtype = devices.training_dtype("auto", batch.tokens.device)  # the same as ours
    with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        return nn.functional.cross_entropy(model(batch.tokens).flatten(0, 1).float(), batch.targets.flatten())


def stock_step(model: nn.Module, batch: Batch, compiled: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, mode="reduce-overhead" if batch.tokens.is_cuda else None) if compiled else model

    def step(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            stock_loss(forward, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()

    return step


def all_through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return onednn.OneDnnLinear.apply(x, weight, bias)


def with_onednn(step: Step) -> Step:
    """The step with every linear layer through oneDNN, those inside torch's attention too."""

    def patched(count: int) -> None:
        with patch.object(nn.functional, "linear", all_through_onednn):
            step(count)

    return patched


def disagreement(trainer: Trainer, batch: Batch) -> float:
    """The largest relative error of our loss and gradients. Those of the embeddings have passed every layer."""
    stock = TorchLayers(trainer.model, trainer.config)
    ours = trainer.optimizer.parameters
    loss, gradients, _ = trainer.learner.step(batch, trainer.config.model.loop.unrolls)
    expected = stock_loss(stock, batch)
    expected.backward()
    pairs = [(loss, expected.detach())]
    for mine, theirs in (
        ("tokens.weight", "tokens.weight"),
        (r"\d.up.weight", "linear1.weight"),
        ("out.weight", "out_proj.weight"),
    ):
        found = [gradient for name, gradient in zip(ours, gradients, strict=True) if re.search(f"{mine}$", name)]
        pairs += zip(found, [p.grad for name, p in stock.named_parameters() if name.endswith(theirs)], strict=True)
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def seconds(step: Step, count: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    step(count)
    wait()
    return (time.perf_counter() - started) / count


def in_turn(steps: dict[str, Step], rounds: int, seconds_a_turn: float = 0.5) -> dict[str, float]:
    """Each side's median seconds a step. They take turns, so that a busy moment hits all alike."""
    for step in steps.values():
        seconds(step, 6 if torch.cuda.is_available() else 1)  # compiles, and records graphs
    counts = {name: max(1, round(seconds_a_turn / seconds(step, 1))) for name, step in steps.items()}
    turns = [{name: seconds(step, counts[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in steps}


def peak_flops(device: torch.device) -> float:
    """The FLOPs a second of a large matrix product, by torch's usual library or by oneDNN, whichever is faster."""
    size = 8192 if device.type == "cuda" else 1024
    square = torch.randn(size, size, device=device, dtype=devices.training_dtype("auto", device))

    def best_seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        return min(seconds(lambda count: [product(square, square) for _ in range(count)], 3) for _ in range(5))

    return 2 * size**3 / min(map(best_seconds, (torch.mm, onednn.linear)))


def stock_steps(name: str, trainer: Trainer, batch: Batch, compiled: bool) -> dict[str, Step]:
    makers: dict[str, Callable[[], nn.Module]] = {"torch": lambda: TorchLayers(trainer.model, trainer.config)}
    if "published" in name and importlib.util.find_spec("transformers"):
        makers["albert"] = lambda: Albert(trainer.config).to(trainer.device)
    steps = {side: stock_step(make(), batch, compiled=False) for side, make in makers.items()}
    if onednn.is_faster_here() and not batch.tokens.is_cuda:
        steps |= {f"{side} oneDNN": with_onednn(stock_step(make(), batch, False)) for side, make in makers.items()}
    if compiled:
        torch.compiler.reset()  # or the shapes before this one would make it compile for any size
        steps |= {f"{side} compiled": stock_step(make(), batch, compiled=True) for side, make in makers.items()}
    return steps


def measure(name: str, device: torch.device, rounds: int, compiled: bool, backend: str = "auto") -> dict[str, Any]:
    shape = {**SHAPES[name], "model": {**SHAPES[name]["model"], "zero_init": False}, "budget": {"steps": 10**6}}
    files = Files()
    if name == "text":  # any text takes as long, and this one has tiny Shakespeare's 65 characters
        text = "".join(random.Random(0).choices(string.printable[:65], k=10**6))
        shape["train"] = {**shape["train"], "data": files.add_content(text.encode(), "text.txt")}
    trainer = Trainer(Assignment(shape, 0, Eval(), backend=backend), device, files)
    batch, unrolls = trainer.stream.draw(0, 0, 0, 0.0)
    error = disagreement(trainer, batch)
    if not error < (1e-3 if trainer.backend.precision == torch.float32 else 0.05):
        raise SystemExit(f"{name}: our loss or gradients differ from torch's by {error:.2g}")

    times = in_turn({"ours": trainer.train_steps, **stock_steps(name, trainer, batch, compiled)}, rounds)
    if trainer.backend.notice:
        print(trainer.backend.notice, file=sys.stderr)
    ratio = min(taken for side, taken in times.items() if side != "ours") / times["ours"]
    rate = trainer.config.step_flops(unrolls) / times["ours"]
    peak = peak_flops(device)
    sides = ", ".join(f"{side} {1e3 * taken:.2f}" for side, taken in times.items())
    print(
        f"{name} ({trainer.updates.backend_name}): {ratio:.2f}×. ms a step: {sides}. "
        f"{rate / 1e9:,.0f} GFLOP/s as charged, {rate / peak:.0%} of a plain product's {peak / 1e9:,.0f}; "
        f"error {error:.0e}",
        flush=True,
    )
    return {"ratio": ratio, "seconds": times, "flops_a_second": rate, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="for the published shape")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="just the shapes with this in their name")
    parser.add_argument("--backend", default="auto", choices=["auto", "torch", "reference"])
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled stock sides")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = devices.prepare(arguments.threads, gpu=True)
    print(f"{devices.describe(device)}, torch {torch.__version__}")
    shapes = {}
    for name in (name for name in SHAPES if arguments.only in name):
        torch.set_num_threads(arguments.threads if "published" in name else 1)  # a laptop trial gets one
        shapes[name] = measure(name, device, arguments.rounds, not arguments.no_compile, arguments.backend)
    laptop = [found for name, found in shapes.items() if "laptop" in name] or shapes.values()
    ratio = geometric_mean(found["ratio"] for found in laptop)
    print(json.dumps({"ratio": ratio, "shapes": shapes}) if arguments.json else f"ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
