"""The time and the memory that a large data file takes, from its bytes to a space that is ready to launch."""

import argparse
import json
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tasks.catalog import TASKS
from tasks.draws import Draws

READ = """
import resource, sys, time
from search_spaces.validate.space import read_space
from study.record.folder import Folder
from study.session.opening import plan_launch
peak = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before, started = peak(), time.perf_counter()
plan_launch(read_space(sys.argv[1]), Folder(sys.argv[1] + ".study"))
print(time.perf_counter() - started, peak() - before)
"""
DIFFERENT_ROWS = 50_000


def spaced(numbers: list[int]) -> str:
    return " ".join(map(str, numbers))


def graph(star: Any) -> str:
    path = TASKS["path_star"].model_validate(FILES["path_star"][0]).solve(star)
    edges = "|".join(f"{source},{end}" for source, end in star.edges)
    return f"{edges}/{star.root},{star.goal}={','.join(map(str, path))}"


FILES: dict[str, tuple[dict[str, Any], str, Callable[[Any], str]]] = {
    "pointer": ({}, "table,start,hops\n", lambda chase: f"{spaced(chase.table)},{chase.start},{chase.hops}"),
    "lego": (
        {},
        "names,first,operations,order\n",
        lambda chain: f"{spaced(chain.names)},{chain.first},{spaced(chain.operations[1:])},{spaced(chain.order)}",
    ),
    "path_star": ({"length": 5}, "", graph),
    "collatz": ({"largest": 10**12}, "n,target\n", lambda row: f"{row.n},{3 * row.n + 1 if row.n % 2 else row.n // 2}"),
    "word_problem": ({}, "seed,input,target\n", lambda word: f"7,{spaced(word.elements)},{spaced(word.products)}"),
}
TERMS = "Every document of this collection begins with the same terms of use, as real ones do.\n" * 4


def reversals() -> str:
    luck = random.Random(0)
    rows = ([f"w{luck.randrange(1000)}" for _ in range(luck.randint(3, 12))] for _ in range(DIFFERENT_ROWS))
    return "".join(f"{' '.join(row)},{' '.join(reversed(row))}\n" for row in rows)


def sample(kind: str) -> tuple[dict[str, Any], str, str]:
    """A task's settings, a file's heading, and lines to repeat under it."""
    if kind == "sequences":
        return {}, "input,target\n", reversals()
    settings, heading, line = FILES[kind]
    task = TASKS[kind].model_validate(settings)
    problems = task.draw(Draws.at(0, "train", 0, DIFFERENT_ROWS), task.levels())
    rows = zip(*(field.tolist() for field in problems), strict=True)
    return settings, heading, "".join(f"{line(type(problems)(*row))}\n" for row in rows)


def documents(size: int) -> Iterator[str]:
    """Documents of 20 kB, each with the same terms at its start, and then lines of random words."""
    generator = np.random.default_rng(0)
    characters = np.frombuffer(f"{string.ascii_lowercase * 2}{' ' * 11}\n".encode(), np.uint8)
    for _ in range(size // 20_000):
        yield TERMS + characters[generator.integers(len(characters), size=20_000 - len(TERMS))].tobytes().decode()


def write_space(kind: str, size: int, folder: Path) -> Path:
    with (folder / "train.txt").open("w") as file:
        if kind == "text":
            settings = {"tokenizer": "bytes"}
            file.writelines(documents(size))
        else:
            settings, heading, text = sample(kind)
            file.writelines([heading, *[text] * max(1, size // len(text))])
    space = {"budget": {"steps": 1}, "task": {"kind": kind, **settings}, "train": {"data": "train.txt"}}
    (folder / "space.json").write_text(json.dumps(space))
    return folder / "space.json"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("tasks", nargs="*", default=[*FILES, "text", "sequences"])
    arguments = parser.parse_args()
    for kind in arguments.tasks:
        with tempfile.TemporaryDirectory() as folder:
            space = write_space(kind, arguments.megabytes * 10**6, Path(folder))
            printed = subprocess.run([sys.executable, "-c", READ, space], stdout=subprocess.PIPE, check=True).stdout
            seconds, memory = map(float, printed.split())
            size = space.with_name("train.txt").stat().st_size
            print(f"{kind}: {size / 1e6:.0f} MB in {seconds:.1f} s, with {memory / size:.1f} times that in memory")
