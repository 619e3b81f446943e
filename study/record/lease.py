"""Keeps a second launch out of a place that several machines share, where a file lock may not reach."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from study.record.storage import Storage
from tasks.errors import BadInput

BEAT_SECONDS = 3.0
SILENT_BEATS = 4


class Lease:
    """A file that its holder rewrites at each heartbeat, to show that it is alive.

    A holder whose file stays the same for some beats is taken for dead, so the machines' clocks need not agree.

    `lock` names a file lock that the caller holds. An earlier holder of the same lock is dead, and is not waited for.
    """

    def __init__(self, place: Storage, name: str, lock: str) -> None:
        self.place = place
        self.name = name
        self.lock = lock
        self.lost = False
        """Whether another launch has taken the lease, which it may after this one was cut off for a while."""
        self._holder = f"{uuid.uuid4().hex} {lock} ".encode()
        self._beats = 0
        self._renewing = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self._wait_until_free()
        self._write_beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(30)
        with suppress(OSError):
            if self.place.read(self.name).startswith(self._holder):
                self.place.delete(self.name)

    def renew(self) -> bool:
        """Writes a heartbeat if the lease is still ours, and returns whether it is. Raises OSError if unreachable."""
        with self._renewing:
            written = self.place.find(self.name)
            if written is None:  # another launch has come and gone, unless the whole place is unmounted
                self.place.check_is_there()
            self.lost |= not (written or b"").startswith(self._holder)
            if not self.lost:
                self._write_beat()
        return not self.lost

    def _wait_until_free(self) -> None:
        """Waits until the last holder counts as dead. Raises BadInput if it shows a heartbeat."""
        seen = self.place.find(self.name)
        deadline = time.monotonic() + SILENT_BEATS * BEAT_SECONDS
        while seen and not held_with(self.lock, seen) and time.monotonic() < deadline:
            time.sleep(0.5)
            now = self.place.find(self.name)
            if now and now != seen:
                raise BadInput(f"The study in {self.place.location} is running elsewhere. Start another with --name.")
            seen = now

    def _write_beat(self) -> None:
        self._beats += 1
        self.place.write(self.name, self._holder + str(self._beats).encode())

    def _keep_renewing(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(OSError):
                self.renew()


def held_with(lock: str, lease: bytes) -> bool:
    """Whether a lease's content was written by a holder of this file lock."""
    return f" {lock} ".encode() in lease
