"""Runs the mirror in a thread, so that training never waits for an MLflow that is slow or down."""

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
_HEADLINE_SHARE = 0.01  # the most of the time that may go to the headline, which reads the whole ledger
_LONGEST_PAUSE = 30.0
# How long `catch_up` waits without progress: to reach the store, and to finish one upload.
_CONNECT_SECONDS = 60.0
_UPLOAD_SECONDS = 600.0


class BackgroundMirror:
    def __init__(self, folder: Folder, store: Store, headline: Callable[[], Sequence[str]]) -> None:
        """`headline` returns the paragraphs on the running study for the experiment's description."""
        self._headline = headline
        self._next_headline = 0.0
        self.folder = folder
        self.store = store
        self.problem = ""
        """Why the mirror is behind, if it is."""
        self._mirror: Mirror | None = None
        self._last_progress = time.monotonic()
        self._requests: SimpleQueue[tuple[str | None, Sequence[str], threading.Event]] = SimpleQueue()
        self._stopped = False
        threading.Thread(target=self._run, daemon=True).start()

    def catch_up(self, give_up: Callable[[], bool], state: str | None = None, answer: Sequence[str] = ()) -> bool:
        """Waits for the thread to push once more, and returns whether that worked.

        The wait ends early once `give_up()` is true. If the study's final `state` is given, the thread also closes the
        study in MLflow, with `answer` as its description.
        """
        done = threading.Event()
        self._requests.put((state, answer, done))
        self._last_progress = time.monotonic()
        while not done.wait(0.05):
            patience = _UPLOAD_SECONDS if self._mirror else _CONNECT_SECONDS
            if give_up() or time.monotonic() - self._last_progress > patience:
                self.problem = self.problem or "there was no time to finish"
                return False
        return not self.problem

    def stop(self) -> None:
        self._stopped = True
        self._requests.put((None, (), threading.Event()))  # wakes the thread

    def _note_progress(self) -> None:
        if self._stopped:  # the launch no longer holds the study's lock, so the mirror must not write
            raise InterruptedError
        self._last_progress = time.monotonic()

    def _update_headline(self, mirror: Mirror) -> None:
        started = time.monotonic()
        mirror.describe(self._headline())
        took = time.monotonic() - started
        self._next_headline = started + max(_HEADLINE_SECONDS, took / _HEADLINE_SHARE)

    def _run(self) -> None:
        """The thread's loop: pushes every few seconds and on request, and backs off after an error."""
        pause = 0.0
        with ExitStack() as stack:
            while True:
                try:
                    state, answer, done = self._requests.get(timeout=pause)
                except Empty:
                    state = None
                    done = threading.Event()
                if self._stopped:
                    return
                try:
                    if self._mirror is None:
                        stack.close()
                        ledger = stack.enter_context(self.folder.ledger())
                        self._mirror = Mirror(self.folder, ledger, self.store, self._note_progress)
                    self._mirror.push(again=bool(state))
                    if state:
                        self._mirror.close(state, answer)
                        self._next_headline = math.inf
                    elif time.monotonic() > self._next_headline:
                        self._update_headline(self._mirror)
                    self.problem = self._mirror.gaps if state else ""
                    pause = _POLL_SECONDS
                except Exception as error:  # no error of the mirror's may end the study
                    self._mirror = None
                    self.problem = self.store.explain(error)
                    pause = min(_LONGEST_PAUSE, max(_POLL_SECONDS, 1.5 * pause))
                done.set()
