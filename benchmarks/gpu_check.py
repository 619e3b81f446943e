"""Confirms the GPU path on a machine with a GPU: short trials of each kind, its tests and the step benchmark.

It needs neither Ray nor MLflow, prints one table, and ends within nine minutes. Each check is a process of its own,
so that one fault costs one row. `--cpu` runs the same without a GPU, to show that the checks themselves work.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a bare GPU box has the checkout and no install

from search_spaces.spec.bundle import add_plugin  # noqa: E402
from search_spaces.spec.schema import Eval  # noqa: E402
from search_spaces.spec.source_file import SourceFile  # noqa: E402
from study.training import device as devices  # noqa: E402
from study.training.checkpoint import Checkpoint  # noqa: E402
from study.training.interface import Assignment  # noqa: E402
from study.training.trainer import Trainer  # noqa: E402
from tasks.reading.files import Files  # noqa: E402

SECONDS = 520
STEP_TARGETS = {"laptop pointer": 5.0, "published pointer": 1.5}
POINTER = {"kind": "pointer", "states": 8}
TRIALS: dict[str, dict[str, Any]] = {
    "pointer": {"task": POINTER, "model": {"loop": {"kind": "aligned"}}},
    "lego stages": {
        "task": {"kind": "lego"},
        "model": {"loop": {"unrolls": 4}},
        "stages": [{}, {"freeze": ["embeddings"]}],
    },
    "path_star": {"task": {"kind": "path_star", "encoding": "compact", "labels": 12}, "model": {"depth": 2}},
    "collatz": {"task": {"kind": "collatz"}, "model": {"kind": "encoder_decoder"}},
    "halting": {"task": POINTER, "model": {"loop": {"kind": "halting", "rule": "act", "max_unrolls": 4}}},
    "plug-in": {
        "plugin": "examples/gated_update.py",
        "task": POINTER,
        "model": {"kind": "gated", "loop": {"unrolls": 4}},
    },
    "text": {"task": {"kind": "text"}, "model": {"positions": "rotary", "tie_embeddings": True, "depth": 2}},
    "50,000 words": {
        "task": {"kind": "sequences"},
        "model": {"loop": {"unrolls": 3}},
        "train": {"dense_supervision": True, "batch_size": 256},
    },
    "segments": {
        "task": {"kind": "sudoku", "size": 6},
        "model": {
            "mixer": "mlp",
            "positions": "grid",
            "update": "gate",
            "input_injection": True,
            "loop": {"unrolls": 2},
        },
        "train": {"segments": 4, "refill": True, "ema": 0.9},
    },
    "long context": {"task": {"kind": "text", "context": 1024}, "model": {}, "train": {"batch_size": 4}},
    "extra loss": {
        "plugin": "benchmarks/gpu_plugins.py",
        "task": POINTER,
        "model": {"kind": "keeping", "loop": {"unrolls": 2}},
    },
    "pretrained": {
        "task": {"kind": "text", "context": 128},
        "model": {"kind": "pretrained", "stem": 8, "skip": 2, "depth": 2, "loop": {"unrolls": 2}},
        "train": {"optimizer": "adamw", "lr": 1e-3, "batch_size": 8},
        "stages": [{"freeze": ["embeddings", "stem", "coda", "head"]}],
    },
    "compiled": {"task": POINTER, "model": {"loop": {"unrolls": 4}}},
}


class Row(NamedTuple):
    passed: bool
    finding: str


def training_file(kind: str) -> str:
    """The text of a training file, for a task that needs one."""
    if kind == "sequences":
        rows = (f"w{number} {number % 7}\t{'a b c d e f g ' * 2}"[: -1 - 2 * (number % 7)] for number in range(50_000))
        return "\n".join(["input\ttarget", *rows])
    return "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))) if kind == "text" else ""


def random_source(files: Files, text: str, gpu: bool) -> str:
    """A Llama of 1.2 billion random parameters, or without a GPU a tiny one. Returns its name among the files."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 2048 if gpu else 64
    config = LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=16,
        num_attention_heads=width // 64,
    )
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], vocab_size=512, show_progress=False)
    with tempfile.TemporaryDirectory() as folder, torch.device("cuda" if gpu else "cpu"):
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        tokenizer.save(f"{folder}/tokenizer.json")
        return SourceFile.add_to(files, Path(folder), "random")


def short_trial(name: str, gpu: bool) -> Row:
    """As a worker would: one trial from start to end, and then a second, which is resumed from the first's middle.

    Both must be replayed as graphs, learn, and end exactly alike. The CPU's reference must give the same score.
    """
    files = Files()
    train_settings = {"optimizer": "muon", "lr": 5e-3, **TRIALS[name].get("train", {})}
    config = {**TRIALS[name], "train": train_settings, "budget": {"steps": 300}}
    if data := training_file(config["task"]["kind"]):
        train_settings["data"] = files.add_content(data.encode(), "data")
    evaluation = Eval(examples=256, times=4)
    if name == "pretrained":
        config["model"] = config["model"] | {"source": random_source(files, data, gpu)}
        config["budget"] = {"steps": 100}
        evaluation = Eval(most_examples={"val": 1, "test": 1}, times=2)  # a CPU scores it too
    if "plugin" in config:
        config["plugin"] = add_plugin(files, ROOT / config["plugin"])
        files.trusted.add(config["plugin"])
    assignment = Assignment(config, 0, evaluation, backend="compiled" if name == "compiled" else "")
    on = devices.prepare(1, gpu)

    def train(checkpoint: bytes | None) -> tuple[list[float], list[bytes], str]:
        trainer = Trainer(assignment, on, files)
        if checkpoint:
            trainer.restore(Checkpoint.from_bytes(checkpoint))
        losses = [trainer.validate()["val/loss"].value]
        checkpoints = []
        for result in trainer.run():
            losses.append(result.metrics.get("val/loss", float("nan")))
            checkpoints.append(trainer.checkpoint().to_bytes())
        backend = trainer.updates.backend_name
        is_replayed = getattr(trainer.updates, "replays", 0) and not trainer.backend.notice
        return (
            losses,
            checkpoints,
            backend if is_replayed or not gpu else f"{backend}, not replayed. {trainer.backend.notice}",
        )

    losses, checkpoints, first = train(None)
    devices.free_memory(on)
    resumed_losses, resumed, second = train(checkpoints[0])
    reference = Trainer(replace(assignment, backend="reference"), torch.device("cpu"), files)
    reference.restore(Checkpoint.from_bytes(resumed[-1]))
    from_the_cpu = abs(reference.validate()["val/loss"].value - resumed_losses[-1])

    expected = (assignment.backend or "captured") if gpu else first
    learned = max(losses[-1], resumed_losses[-1]) < 0.8 * losses[0]
    resume = "exact" if resumed[-1] == checkpoints[-1] else f"{abs(resumed_losses[-1] - losses[-1]):.0e} apart"
    finding = f"val/loss {losses[0]:.2f} to {losses[-1]:.2f}, {from_the_cpu:.0e} from the CPU; resume {resume}"
    is_right = learned and from_the_cpu < 1e-3 and resume == "exact"
    return Row(is_right and first == second == expected, f"{finding}; {first}, then {second}")


def read_tests(last_line: str, status: int, gpu: bool) -> Row:
    return Row(status == 0 and not (gpu and "skipped" in last_line), last_line)


def read_step(target: float, last_line: str, status: int, gpu: bool) -> Row:
    ratio = json.loads(last_line)["ratio"]
    return Row(ratio >= target or not gpu, f"{ratio:.2f}× the stock step; the target on a GPU is {target:g}×")


def read_trial(last_line: str, status: int, gpu: bool) -> Row:
    return Row(*json.loads(last_line))


def run_check(command: list[str], read: Any, gpu: bool, seconds: float) -> Row:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    try:
        ran = subprocess.run(
            [sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return Row(False, f"stopped after {seconds:.0f} s")
    try:
        return read(ran.stdout.strip().splitlines()[-1], ran.returncode, gpu)
    except (IndexError, ValueError):
        return Row(False, ran.stderr.strip().rpartition("\n")[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--trial", choices=TRIALS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    gpu = not arguments.cpu
    if arguments.trial:
        print(json.dumps(short_trial(arguments.trial, gpu)))
        return 0
    if gpu and devices.why_no_gpu():
        print(f"error: There is no GPU to check: {devices.why_no_gpu()}.", file=sys.stderr)
        return 2

    flags = [] if gpu else ["--cpu"]
    tests = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-k", "on_a_gpu" if gpu else "autocast"]
    checks: dict[str, tuple[list[str], Any]] = {
        name: ([__file__, "--trial", name, *flags], read_trial) for name in TRIALS
    }
    checks["tests"] = ([*tests, "tests/training/test_gpu_path.py"], read_tests)
    for shape, target in STEP_TARGETS.items():  # against eager layers: compiling them could take the whole time
        step = ["benchmarks/step.py", "--only", shape, "--rounds", "3", "--no-compile", "--json"]
        checks[shape] = (step, partial(read_step, target))
    for slow in ("pretrained", "compiled"):  # they go last
        checks[slow] = checks.pop(slow)
    if not find_spec("transformers"):
        del checks["pretrained"]
        print("The check of a pretrained model is left out, as transformers is not installed.")

    deadline = time.monotonic() + SECONDS
    print(f"{devices.describe(devices.prepare(1, gpu))}, torch {torch.__version__}\n")
    print(f"{'check':<18} {'result':<7} {'seconds':>7}  finding")
    failed = False
    for name, (command, read) in checks.items():
        started = time.monotonic()
        row = run_check(command, read, gpu, max(1, deadline - started))
        failed |= not row.passed
        result = "ok" if row.passed else "FAILED"
        print(f"{name:<18} {result:<7} {time.monotonic() - started:>7.0f}  {row.finding}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
