"""Tells a user who is waiting that a long call still goes on."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_OF_SILENCE = 5.0


@contextmanager
def showing_progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Says on stderr that the activity goes on, after a few seconds and then at growing intervals.

    It gives a function that takes how many items are done, and of how many.
    """
    started = time.monotonic()
    ended = threading.Event()
    counts = ""

    def note(done: int, total: int) -> None:
        nonlocal counts
        counts = f"{done:,} of {total:,} after "

    def speak() -> None:
        while not ended.wait(max(_SECONDS_OF_SILENCE, (time.monotonic() - started) / 4)):
            print(f"{activity}: {counts}{time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    speaker = threading.Thread(target=speak, daemon=True)
    speaker.start()
    try:
        yield note
    finally:
        ended.set()
        speaker.join()
