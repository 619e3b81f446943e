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
    """Tracks requests to stop a launch.

    After the first signal, or at the time limit, trials may still write a checkpoint. A second signal ends that wait.
    """

    def __init__(self, time_limit: float | None = None, parent: psutil.Process | None = None) -> None:
        """`parent` is a process that passes no signal on, so its end counts as the SIGTERM that ended it."""
        self._parent = parent
        self.signals: list[int] = []
        self._deadline = time.monotonic() + time_limit if time_limit else None
        self._requested_at: float | None = None

    @property
    def requested(self) -> bool:
        if self._parent and not self.signals and _has_ended(self._parent):
            self.signals.append(signal.SIGTERM)
        out_of_time = self._deadline is not None and time.monotonic() > self._deadline
        if self._requested_at is None and (self.signals or out_of_time):
            self._requested_at = time.monotonic()
        return self._requested_at is not None

    def overdue(self, seconds: float) -> bool:
        """Whether a stop was requested more than `seconds` ago, or has been requested twice."""
        if not self.requested:
            return False
        waited = time.monotonic() - (self._requested_at or 0)
        return len(self.signals) > 1 or waited > seconds

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals inside a `with` block. Enter it after `ray.init`, which sets its own handlers."""
        before = self.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def listen(self) -> dict[int, Any]:
        """Installs handlers for the stop signals, and returns the previous ones. Slurm usually warns by SIGUSR1."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a launch is meant to go on
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        return {number: signal.signal(number, lambda received, _: self.note(received)) for number in numbers}

    def note(self, number: int) -> None:
        """Records the signal with this number as a request to stop."""
        if number == signal.SIGHUP:
            _detach_from_the_terminal()
        # `timeout` and `make` pass a signal on to a group that has had it already. So a quick repeat counts once.
        if not self.signals or self.overdue(0.5):
            self.signals.append(number)
        if self._requested_at is None:
            self._requested_at = time.monotonic()


def _has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _detach_from_the_terminal() -> None:
    """Sends the terminal's output to the null device, as writing to a terminal that has hung up is an error."""
    for output in (1, 2):
        if stat.S_ISCHR(os.fstat(output).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
