"""The ledger's copy in `--storage`, from which a study continues when its own folder is lost."""

import tempfile
import threading
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from search_spaces.errors import BadInput
from study.record.errors import StudyFailed, summarize
from study.record.folder import LEDGER, Folder, read_checkpoint
from study.record.ledger import Ledger
from study.record.storage import Storage, write_whole

_LEASE = "lease"
_BEAT_SECONDS = 3.0
_SILENT_BEATS = 4


def _read(storage: Storage, path: str) -> bytes | None:
    try:
        return storage.read(path)
    except FileNotFoundError:
        return None


class Replica:
    """Copies the ledger every few seconds, and holds a lease that keeps launches on other machines out.

    The lease is a file that its holder keeps rewriting. One that stays the same for some beats is dead, so no
    two clocks need to agree.
    """

    def __init__(self, folder: Folder, storage: Storage) -> None:
        self.folder = folder
        self.storage = storage
        self.problem = ""
        """Why the last copy failed, if it did."""
        self.displaced = False
        """Whether another launch took the lease, as it may after this one was cut off for a while."""
        self._holder = uuid.uuid4().hex
        self._beats = 0
        self._copied_changes = -1
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_copying, daemon=True)

    def __enter__(self) -> Self:
        """Takes the lease, and brings the folder's ledger up to the copy's if that is further on."""
        try:
            self._await_lease()
            self._restore()
            self._beat()
        except OSError as error:
            raise BadInput(f"Cannot use the storage {self.storage.location}: {summarize(error)}") from None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(30)
        if not self.displaced:
            self._copy()
        if not self.displaced:  # the last copy may have found that the lease is another's now
            with suppress(OSError):
                self.storage.delete(_LEASE)

    def adopt_checkpoints(self, ledger: Ledger) -> None:
        """Uploads those that were written before the study had this storage."""
        places = self.folder.places(ledger.study())
        try:
            for trial in ledger.trials():
                for checkpoint in trial.checkpoints:
                    if self.storage.exists(checkpoint.path):
                        continue
                    if data := read_checkpoint(checkpoint, *places):
                        self.storage.write(checkpoint.path, data)
        except OSError as error:
            raise StudyFailed(f"Cannot copy checkpoints to {self.storage.location}: {summarize(error)}") from None

    def _await_lease(self) -> None:
        seen = _read(self.storage, _LEASE)
        deadline = time.monotonic() + _SILENT_BEATS * _BEAT_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(0.5)
            now = _read(self.storage, _LEASE)
            if now and now != seen:
                raise BadInput(f"The study in {self.storage.location} is running elsewhere. Start another with --name.")
            seen = now

    def _restore(self) -> None:
        data = _read(self.storage, LEDGER)
        if data is None:
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, LEDGER)
            path.write_bytes(data)
            with closing(Ledger(path)) as copy:
                identity = copy.study().id
                changes = copy.changes()
        if self.folder.ledger_path.exists():
            with self.folder.ledger() as own:
                if own.study().id != identity:
                    raise BadInput(
                        f"{self.storage.location} holds another study than {self.folder.path}. "
                        "Use a new --out to continue the stored one, or another --storage for this one."
                    )
                if own.changes() >= changes:
                    return
        self.folder.ledger_path.with_name(f"{LEDGER}-journal").unlink(missing_ok=True)
        write_whole(self.folder.ledger_path, data)

    def _beat(self) -> None:
        """Takes the lease on the first call, and renews it on later ones unless another launch has taken it."""
        if self._beats and not self._holds_lease():
            self.displaced = True
            return
        self._beats += 1
        self.storage.write(_LEASE, f"{self._holder} {self._beats}".encode())

    def _holds_lease(self) -> bool:
        lease = _read(self.storage, _LEASE)
        return lease is not None and lease.startswith(self._holder.encode())

    def _copy(self) -> None:
        try:
            self._beat()
            if not self.displaced and self.folder.ledger_path.exists():
                self._upload_if_changed()
            self.problem = ""
        except OSError as error:
            self.problem = summarize(error)

    def _upload_if_changed(self) -> None:
        with self.folder.ledger() as ledger:
            changes = ledger.changes()
            if changes != self._copied_changes:
                self.storage.write(LEDGER, ledger.snapshot())
                self._copied_changes = changes

    def _keep_copying(self) -> None:
        while not self._stop.wait(_BEAT_SECONDS):
            self._copy()
