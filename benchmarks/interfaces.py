"""Times each public command and method, at a usual size and at ten times that.

The sizes are those of the input: a study's trials, a table's runs, or a model's examples. The studies are the flagship
with a tiny budget, so their training takes little time, and everything else as long as usual.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from watch import STUDY

from study import api

Calls = Iterator[tuple[str, Callable[[], object]]]
TINY = ["budget.flops=2e8", "confirm.span=null", "confirm.target=null"]
TABLES = ("trials", "metrics", "summary", "comparisons", "scaling", "verdicts", "winners", "state")


def command(*arguments: object) -> Callable[[], object]:
    return partial(subprocess.run, [*STUDY, *map(str, arguments)], check=True, capture_output=True)


def until_the_link(folder: Path) -> None:
    with subprocess.Popen([*STUDY, "ui", str(folder)], stdout=subprocess.PIPE, text=True) as server:
        next(line for line in server.stdout or () if "http" in line)
        server.terminate()


def table_of_runs(path: Path, runs: int) -> Path:
    generator = random.Random(0)
    lines = ["parameters,tokens,loss"]
    for _ in range(runs):
        parameters, tokens = 10 ** generator.uniform(7, 10), 10 ** generator.uniform(9, 11.5)
        loss = (1.8 + 480 / parameters**0.35 + 2100 / tokens**0.37) * generator.lognormvariate(0, 0.01)
        lines.append(f"{parameters:.0f},{tokens:.0f},{loss:.5f}")
    path.write_text("\n".join(lines))
    return path


def commands(folder: Path, size: int) -> Calls:
    settings = [*TINY, f"search.repeats={size}", f"confirm.seeds={size}", f"eval.examples={1024 * size}"]
    flags = ["--space", "iso_flop", "--out", folder.parent, "--name", folder.name, *(f"--set={s}" for s in settings)]
    yield "launch --dry-run", command("launch", *flags, "--dry-run")
    yield "launch", command("launch", *flags)
    yield "launch, of the finished study", command("launch", *flags)
    for name in ("status", "report", "sync", "trust"):
        yield name, command(name, folder)
    for name in ("export", "evaluate", "replay"):
        yield name, command(name, folder, "looped")
    yield "ui, until its link", partial(until_the_link, folder)
    yield "fit", command("fit", table_of_runs(folder.parent / "runs.csv", 100 * size), "--law", "size")
    if size == 1:  # their input has no size
        yield "spaces", command("spaces")
        yield "check", command("check", Path(__file__).resolve().parents[1] / "examples" / "gated_update.py")


def methods(folder: Path, size: int) -> Calls:
    yield "load_space", partial(api.load_space, "iso_flop", settings={"search.repeats": 8 * size})
    yield "open_study", partial(api.open_study, folder)
    study = api.open_study(folder)
    for name in (*TABLES, "report"):
        yield f"Study.{name}", getattr(study, name)
    for name in ("load_model", "export", "examples"):
        yield f"Study.{name}", partial(getattr(study, name), "looped")
    generator = random.Random(0)
    examples = [{"table": generator.choices(range(7), k=7), "start": 0, "hops": 3} for _ in range(1000 * size)]
    model = study.load_model("looped")
    for name in ("predict", "logits", "states", "run"):
        yield f"Model.{name}", partial(getattr(model, name), examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--out", type=Path, help="keep the studies here")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    seconds: dict[str, dict[int, float]] = {}
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(arguments.out or scratch, f"size-{size}", "study")
            for calls in (commands, methods):
                for name, call in calls(folder, size):
                    started = time.perf_counter()
                    call()
                    seconds.setdefault(name, {})[size] = time.perf_counter() - started
                    print(f"{size}× {name}: {seconds[name][size]:.2f} s", flush=True)
            print(f"The study had {len(api.open_study(folder).trials())} trials.")
    if arguments.json:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
