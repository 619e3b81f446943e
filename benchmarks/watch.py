"""Runs the product's commands as a user would, and watches their time and memory."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

STUDY = [sys.executable, "-m", "study"]


@dataclass
class Watched:
    started: float = field(default_factory=time.time)
    seconds: float = 0
    total: int = 0
    """The peak bytes of all its processes, with shared pages counted once where the system tells them."""
    driver: int = 0
    workers: list[int] = field(default_factory=list)
    """The largest worker's resident bytes, every few seconds."""


def launch(*arguments: object, every: float = 5, **options: Any) -> Watched:
    """It looks at the memory `every` so many seconds. `options` are Popen's."""
    found = Watched()
    process = psutil.Popen([*STUDY, "launch", *map(str, arguments)], **options)
    while not psutil.wait_procs([process], timeout=every)[0]:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            sizes = [member.memory_full_info() for member in family]
            found.total = max(found.total, sum(getattr(size, "pss", size.rss) for size in sizes))
            found.driver = max(found.driver, sizes[0].rss)
            workers = [
                size.rss for member, size in zip(family, sizes, strict=True) if "Trainable" in "".join(member.cmdline())
            ]
            found.workers += [max(workers)] if workers else []
    found.seconds = time.time() - found.started
    if process.returncode:
        raise SystemExit(f"The launch ended with status {process.returncode}.")
    return found


def timed(*arguments: object) -> float:
    """The median seconds of three runs."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([*STUDY, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return sorted(times)[1]
