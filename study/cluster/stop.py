"""Why and when a launch should end before its study does."""

import os
import signal
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil


class Stop:
    """The first signal, or the time limit, lets trials write a checkpoint. A second signal does not wait."""

    def __init__(self, time_limit: float | None = None, parent: psutil.Process | None = None) -> None:
        """`parent` is one that passes no signal on, so its end stands for the SIGTERM that it got."""
        self._parent = parent
        self.signals: list[int] = []
        self._deadline = time.monotonic() + time_limit if time_limit else None
        self._since: float | None = None

    @property
    def requested(self) -> bool:
        if self._parent and not self.signals and _has_ended(self._parent):
            self.signals.append(signal.SIGTERM)
        out_of_time = self._deadline is not None and time.monotonic() > self._deadline
        if self._since is None and (self.signals or out_of_time):
            self._since = time.monotonic()
        return self._since is not None

    def overdue(self, seconds: float) -> bool:
        """Whether the user has waited this long, or has asked twice."""
        return self.requested and (len(self.signals) > 1 or time.monotonic() - (self._since or 0) > seconds)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Enter it after `ray.init`, which installs handlers of its own."""
        before = self.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def listen(self) -> dict[int, Any]:
        """Takes the signals, and returns the handlers that they had. SIGUSR1 is how Slurm usually warns a job."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a launch is meant to go on
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        return {number: signal.signal(number, lambda received, _: self.note(received)) for number in numbers}

    def note(self, number: int) -> None:
        if number == signal.SIGHUP:
            _leave_the_terminal()
        # `timeout` and `make` pass a signal on to a group that has it already, which is not asking twice.
        if not self.signals or self.overdue(0.5):
            self.signals.append(number)
        if self._since is None:
            self._since = time.monotonic()


def _has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _leave_the_terminal() -> None:
    """A write to one that has hung up is an error."""
    for output in (1, 2):
        if stat.S_ISCHR(os.fstat(output).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
