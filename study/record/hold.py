"""A launch's hold on its study: in its folder, and in its storage if it has one."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from study.record.copies import settle
from study.record.entries import Study
from study.record.errors import StudyFailed, summarize
from study.record.folder import Folder
from study.record.ledger import DamagedLedger, History, Ledger
from study.record.ledger_backup import LedgerBackup
from study.record.storage import Storage
from tasks.errors import BadInput


class Hold:
    """Locks a study for one launch, and keeps the backup of its ledger if it has a storage.

    Once this is entered, the folder has either no ledger, or a sound one that is no older than the backup.
    """

    def __init__(self, folder: Folder, storage: Storage | None) -> None:
        self.folder = folder
        self.storage = storage
        """The storage that was asked for, or else the study's own."""
        self.backup: LedgerBackup | None = None
        self.notices: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._lease = stack.enter_context(self.folder.lock())
            name = self.folder.path.name
            if history := self._history():
                stored = history.study.storage
                self.storage = self.storage or (Storage(stored) if stored else None)
                with self.folder.ledger() as ledger:
                    self.notices += settle(self.folder, ledger)
                    name = ledger.study().name
                    self._check_storage_is_there(ledger)
            if self.storage and (self.storage / name).location != str(self.folder.path):
                self.backup = stack.enter_context(LedgerBackup(self.folder, self.storage / name, self._lease.lock))
                self.notices += self.backup.notices
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def restored(self) -> bool:
        """Whether the folder's ledger was replaced by the backup."""
        return bool(self.backup and self.backup.restored)

    @property
    def lost(self) -> bool:
        """Whether another launch has taken the study over."""
        return self._lease.lost or bool(self.backup and self.backup.lease.lost)

    def move_in(self, study: Study) -> None:
        """Records the folder and the storage in the study, after copying its files to a storage that is new to it."""
        study.home = str(self.folder.path)
        if not self.storage or study.storage == self.storage.location:
            return
        target = self.storage / study.name
        try:
            if self.backup:  # first, so that after a kill the files there are known to be this study's
                self.backup.copy()
            for place in reversed(self.folder.places(study)):
                target.fill_from(place)
        except OSError as error:
            raise StudyFailed(f"Cannot copy checkpoints to {target.location}: {summarize(error)}") from None
        study.storage = self.storage.location

    def start_copying(self, is_urgent: Callable[[], bool]) -> None:
        if self.backup:
            self.backup.start(is_urgent)

    def copy_now(self) -> None:
        if self.backup:
            self.backup.copy()

    def _check_storage_is_there(self, ledger: Ledger) -> None:
        """Refuses a storage folder that has vanished. One that is not mounted would look like a new one."""
        study = ledger.study()
        if not self.storage or self.storage.remote or study.storage != self.storage.location:
            return
        place = Path(self.folder.places(study)[-1].location)
        if not place.is_dir() and any(trial.checkpoints for trial in ledger.trials()):
            raise BadInput(
                f"The study's checkpoints were in {place}, which is not there. Mount it, or give --storage where they "
                "are now. If they are gone for good, make that folder again."
            )

    def _history(self) -> History | None:
        """The history of the folder's ledger, or None if there is no ledger.

        With a storage, a damaged ledger gives None too. The backup then replaces it, or refuses if it is no better.
        """
        try:
            return self.folder.history()
        except DamagedLedger:
            if not self.storage:
                raise
            return None
