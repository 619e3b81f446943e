"""A pretrained model's frozen trial and its training step, beside the bare library on the same tokens.

python benchmarks/pretrained.py TEXT [--source NAME]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from search_spaces.spec.schema import Eval
from search_spaces.spec.source_file import SourceFile
from study.training import device
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.reading.files import Files

CONTEXT = 128
WINDOWS = 8
BATCH = 2
TRAINED_LAYERS = 4


def side_by_side(ours: Callable[[], object], theirs: Callable[[], object]) -> str:
    """The two take turns, after one call each that is not timed."""
    seconds: list[list[float]] = [[], []]
    for _ in range(4):
        for own, work in zip(seconds, (ours, theirs), strict=True):
            started = time.perf_counter()
            work()
            own.append(time.perf_counter() - started)
    first, second = (median(own[1:]) for own in seconds)
    return f"{first:.2f} s against the library's {second:.2f} s, which is {first / second:.2f} of its time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backend", default="auto", choices=["auto", "reference"])
    arguments = parser.parse_args()
    cpu = device.prepare(threads=1, gpu=False)
    files = Files()
    source = SourceFile.add_to(files, Path(arguments.source), arguments.source)
    data = files.add(arguments.text)
    library: Any = AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32)
    stem = library.config.num_hidden_layers // 2
    tokens = torch.randint(1000, (WINDOWS, CONTEXT))

    def trainer(steps: int, frozen: list[str]) -> Trainer:
        config = {
            "budget": {"steps": steps},
            "task": {"kind": "text", "context": CONTEXT},
            "model": {"kind": "pretrained", "source": source, "stem": stem, "depth": TRAINED_LAYERS},
            "train": {"data": data, "batch_size": BATCH, "lr": 1e-5, "backend": arguments.backend},
            "stages": [{"freeze": frozen}],
        }
        evaluation = Eval(most_examples={"val": WINDOWS})
        return Trainer(Assignment(config, 0, evaluation, objective="val/loss"), cpu, files)

    def frozen_trial() -> None:
        own = trainer(0, [])
        own.advance()
        own.checkpoint().to_bytes()

    @torch.no_grad()
    def forward_passes() -> None:
        for piece in tokens.split(4):
            library(piece, use_cache=False)

    print("a whole frozen trial:", side_by_side(frozen_trial, forward_passes))

    def steps(frozen: list[str], trains: Callable[[str], bool]) -> str:
        weights = [
            weight for name, weight in library.named_parameters() if weight.requires_grad_(trains(name)).requires_grad
        ]
        optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

        def librarys_step() -> None:
            library(tokens[:BATCH], labels=tokens[:BATCH], use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        library.train()
        return side_by_side(trainer(100, frozen).train_steps, librarys_step)

    looped = [f".{number}." for number in range(stem, stem + TRAINED_LAYERS)]
    print(
        f"a step of {TRAINED_LAYERS} layers:",
        steps(["embeddings", "stem", "coda", "head"], lambda name: any(number in name for number in looped)),
    )
    print("a step of the whole model:", steps([], lambda name: True))


if __name__ == "__main__":
    main()
