"""The ledger's backup in `--storage`, from which a study continues when its own ledger is lost, damaged or behind."""

import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from study.record import lease
from study.record.errors import summarize
from study.record.folder import LEDGER, Folder
from study.record.ledger import DamagedLedger, History, Ledger
from study.record.storage import Storage, write_whole
from tasks.errors import BadInput

_BYTES_AN_HOUR = 0.8e9
_POLL_SECONDS = 0.1


def seconds_between_copies(size: int) -> float:
    """The pause after a backup of this many bytes. Each is a whole copy, so a large ledger is copied less often."""
    return max(lease.BEAT_SECONDS, 3600 * size / _BYTES_AN_HOUR)


class LedgerBackup:
    """Keeps copying the ledger to the storage, under a lease that keeps launches on other machines out."""

    def __init__(self, folder: Folder, storage: Storage, lock: str) -> None:
        self.folder = folder
        self.storage = storage
        self.lease = lease.Lease(storage, "lease", lock)
        self.problem = ""
        """Why the last copy failed, if it did."""
        self.restored = False
        self.notices: list[str] = []
        self._copied_changes = -1
        self._pause = lease.BEAT_SECONDS
        self._is_urgent: Callable[[], bool] = lambda: False
        self._copying = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_copying, daemon=True)

    def __enter__(self) -> Self:
        """Takes the lease, and restores the folder's ledger from the backup if the backup is further on."""
        try:
            with ExitStack() as stack:
                stack.enter_context(self.lease)
                self._restore()
                stack.pop_all()
        except OSError as error:
            raise BadInput(f"Cannot use the storage {self.storage.location}: {summarize(error)}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(30)
            self.copy()
        self.lease.__exit__()

    def start(self, is_urgent: Callable[[], bool] = lambda: False) -> None:
        """Makes the first backup, and starts the thread that makes the later ones.

        A launch that is refused before this has changed nothing. While `is_urgent` is true, as after a signal that a
        kill may follow, each change is copied at once.
        """
        self._is_urgent = is_urgent
        self.copy()
        self._thread.start()

    def copy(self) -> None:
        """Backs the ledger up if it has changed. A failure is noted in `problem`, and not raised."""
        try:
            with self._copying:
                if self.lease.renew():
                    self._upload_if_changed()
            self.problem = ""
        except (OSError, BadInput) as error:
            self.problem = summarize(error)

    def _restore(self) -> None:
        data = self.storage.find(LEDGER)
        stored = None if data is None else _history_in(data)
        try:
            own = self.folder.history()
        except DamagedLedger:
            if stored is None:
                raise
            own = None
        if data is None or stored is None:
            self._check_is_ours_or_empty(own, has_a_ledger=data is not None)
        elif own is None or self._is_further_on(stored, own):
            self._replace_own(data)

    def _check_is_ours_or_empty(self, own: History | None, has_a_ledger: bool) -> None:
        """Refuses a storage that has a study's files but no sound ledger, unless it is this study's own storage."""
        is_ours = own and own.study.storage and Storage(own.study.storage) / own.study.name == self.storage
        if not is_ours and (has_a_ledger or self.storage.paths("checkpoints")):
            raise BadInput(
                f"{self.storage.location} holds the files of a study whose {LEDGER} is missing or damaged there. "
                "Launch that study from its own folder to mend that, or give this one another --name."
            )

    def _is_further_on(self, stored: History, own: History) -> bool:
        """Whether the backup is ahead of the folder's ledger. Refuses one of another study, or one that diverged."""
        if own.study.id != stored.study.id:
            raise BadInput(
                f"{self.storage.location} holds another study than {self.folder.path}. "
                "Use a new --out to continue the stored one, or another --storage for this one."
            )
        if own.launches - stored.launches and stored.launches - own.launches:
            raise BadInput(
                f"The study in {self.folder.path} and its copy in {self.storage.location} were each continued without "
                "the other. Use a new --out to continue the stored one, or another --storage for this one."
            )
        return stored.extent > own.extent

    def _replace_own(self, data: bytes) -> None:
        path = self.folder.ledger_path
        if path.exists():
            aside = path.with_name(f"ledger-replaced-{time.time_ns()}.db")
            write_whole(aside, path.read_bytes())
            self.notices.append(
                f"The ledger was damaged or behind, and comes from the storage. {aside} is the old one."
            )
        path.with_name(f"{LEDGER}-journal").unlink(missing_ok=True)
        write_whole(path, data)
        self.restored = True

    def _upload_if_changed(self) -> None:
        with self.folder.ledger() as ledger:
            changes = ledger.changes()
            if changes != self._copied_changes:
                data = ledger.snapshot()
                self.storage.write(LEDGER, data)
                self._copied_changes = changes
                self._pause = seconds_between_copies(len(data))

    def _keep_copying(self) -> None:
        last = time.monotonic()
        while not self._stop.wait(_POLL_SECONDS):
            if time.monotonic() - last >= self._pause or self._is_urgent():
                self.copy()
                last = time.monotonic()


def _history_in(data: bytes) -> History | None:
    """The history of a ledger with this content, or None if it is damaged."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, LEDGER)
        path.write_bytes(data)
        try:
            with closing(Ledger(path)) as ledger:
                return ledger.history()
        except DamagedLedger:
            return None
