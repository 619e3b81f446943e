"""Runs the mirror beside the study, so that MLflow being slow or down never holds training up."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import Empty, SimpleQueue

from study.record.folder import Folder
from study.tracking.mirror import Mirror
from study.tracking.store import Store

_POLL_SECONDS = 4.0
_HEADLINE_SECONDS = 15.0
_HEADLINE_SHARE = 0.01  # of the time, at most, as it reads the whole ledger
_LONGEST_PAUSE = 30.0
# How long a last call may go without progress: to reach the store, and to finish one upload.
_CONNECT_SECONDS = 60.0
_UPLOAD_SECONDS = 600.0


class BackgroundMirror:
    def __init__(self, folder: Folder, store: Store, headline: Callable[[], Sequence[str]]) -> None:
        """`headline` says how the running study stands."""
        self._headline = headline
        self._headline_is_due = 0.0
        self.folder = folder
        self.store = store
        self.problem = ""
        """Why the mirror is behind, if it is."""
        self._mirror: Mirror | None = None
        self._heard = time.monotonic()
        self._requests: SimpleQueue[tuple[str | None, Sequence[str], threading.Event]] = SimpleQueue()
        self._abandoned = False
        threading.Thread(target=self._serve, daemon=True).start()

    def catch_up(self, give_up: Callable[[], bool], state: str | None = None, answer: Sequence[str] = ()) -> bool:
        """Waits for one more attempt, and says whether it worked. With `state`, it closes the study too."""
        done = threading.Event()
        self._requests.put((state, answer, done))
        self._heard = time.monotonic()
        while not done.wait(0.05):
            patience = _UPLOAD_SECONDS if self._mirror else _CONNECT_SECONDS
            if give_up() or time.monotonic() - self._heard > patience:
                self.problem = self.problem or "there was no time to finish"
                return False
        return not self.problem

    def stop(self) -> None:
        self._abandoned = True
        self._requests.put((None, (), threading.Event()))

    def _progress(self) -> None:
        if self._abandoned:  # the lock is no longer ours
            raise InterruptedError
        self._heard = time.monotonic()

    def _describe(self, mirror: Mirror) -> None:
        started = time.monotonic()
        mirror.describe(self._headline())
        self._headline_is_due = started + max(_HEADLINE_SECONDS, (time.monotonic() - started) / _HEADLINE_SHARE)

    def _serve(self) -> None:
        pause = 0.0
        with ExitStack() as stack:
            while True:
                try:
                    state, answer, done = self._requests.get(timeout=pause)
                except Empty:
                    state = None
                    done = threading.Event()
                if self._abandoned:
                    return
                try:
                    if self._mirror is None:
                        stack.close()
                        ledger = stack.enter_context(self.folder.ledger())
                        self._mirror = Mirror(self.folder, ledger, self.store, self._progress)
                    self._mirror.push(again=bool(state))
                    if state:
                        self._mirror.close(state, answer)
                        self._headline_is_due = math.inf
                    elif time.monotonic() > self._headline_is_due:
                        self._describe(self._mirror)
                    self.problem = self._mirror.gaps if state else ""
                    pause = _POLL_SECONDS
                except Exception as error:  # whatever it is, it must not reach the study
                    self._mirror = None
                    self.problem = self.store.explain(error)
                    pause = min(_LONGEST_PAUSE, max(_POLL_SECONDS, 1.5 * pause))
                done.set()
