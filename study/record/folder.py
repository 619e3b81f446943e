"""A study's folder: its lock, its ledger and its checkpoints."""

import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from search_spaces.spec.schema import Source
from study.record import lease
from study.record.entries import Donor, Launch, StoredCheckpoint, Study, Trial
from study.record.ledger import History, Ledger
from study.record.standings import standings
from study.record.storage import Storage, user_path
from study.record.upgrade import supply_unrecorded
from tasks.errors import BadInput, suggest
from tasks.reading.files import Files

LEDGER = "ledger.db"
_LOCK = ".lock"
_LEASE = ".lease"

# SQLite opens no file whose path, with "-journal" after it, is longer than 512 bytes.
_LONGEST_PATH = 512 - len(f"/{LEDGER}-journal") - 1


def read_checkpoint(checkpoint: StoredCheckpoint, *places: Storage) -> bytes | None:
    """A checkpoint's content from the first place that has it undamaged, or None."""
    for place in places:
        with suppress(FileNotFoundError):
            data = place.read(checkpoint.path)
            if hashlib.sha256(data).hexdigest() == checkpoint.sha256:
                return data
    return None


def donor_reader(donors: list[Donor], *places: Storage) -> Callable[[Source], bytes]:
    """A function that reads the checkpoint of the donor which a stage's `Source` names."""

    def read(source: Source) -> bytes:
        donor = next(donor for donor in donors if (donor.arm, donor.at) == (source.arm, source.at))
        data = read_checkpoint(donor.checkpoint, *places)
        if data is None:
            raise BadInput(f"The donor's checkpoint {donor.checkpoint.path} is missing or damaged.")
        return data

    return read


@dataclass(frozen=True)
class Snapshot:
    """A study's ledger as it was at one time, with access to the study's files."""

    study: Study
    trials: list[Trial]
    launches: list[Launch]
    running: bool
    killed: list[Trial]
    """The trials that the ledger has as running, though no launch is. They are shown as interrupted."""
    files: Files

    @property
    def state(self) -> str:
        if self.running:
            return "running"
        if not self.launches or self.launches[-1].state == "running":  # it was killed before it could say otherwise
            return "interrupted"
        return self.launches[-1].state

    def trial(self, name: str) -> Trial:
        """The trial with this id. An arm's name means its winner, and a removed arm's its first confirm trial."""
        by_name = {trial.id: trial for trial in self.trials}
        for row in standings(self.study, self.trials):
            if row.winner:
                by_name.setdefault(row.arm, row.winner)
        for trial in sorted(self.trials, key=lambda trial: trial.number):
            if trial.phase == "confirm" and not trial.superseded and trial.arm not in self.study.contenders:
                by_name.setdefault(trial.arm, trial)
        if name in by_name:
            return by_name[name]
        if name in self.study.contenders:
            raise BadInput(f"The arm {name} has no confirm trial yet. Name one of its search trials instead.")
        raise BadInput(f"The study has no trial or arm {name}. {suggest(name, by_name)}")


class Folder:
    def __init__(self, path: Path | str) -> None:
        self.path = user_path(path)
        self.ledger_path = self.path / LEDGER
        if len(os.fsencode(self.path)) > _LONGEST_PATH:
            raise BadInput(f"SQLite cannot work in a folder whose path is over {_LONGEST_PATH} bytes: {self.path}")

    @classmethod
    def existing(cls, path: Path | str) -> "Folder":
        """The folder of a study, given as itself or as its ledger. Raises BadInput if no study is there."""
        folder = cls(path)
        if folder.path.name == LEDGER:
            folder = cls(folder.path.parent)
        if not folder.ledger_path.is_file():
            near = [*folder.path.glob(f"*/{LEDGER}"), *Path("runs").glob(f"*/{LEDGER}")]
            hint = suggest(str(path), (os.path.relpath(found.parent) for found in near)) if near else ""
            raise BadInput(f"{path} is not a study's folder: it has no {LEDGER}. {hint}".strip())
        return folder

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        with closing(Ledger(self.ledger_path)) as ledger:
            yield ledger

    def history(self) -> History | None:
        if not self.ledger_path.exists():
            return None
        with self.ledger() as ledger:
            return ledger.history()

    @property
    def writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    @contextmanager
    def lock(self) -> Iterator[lease.Lease]:
        """Holds the right to write to the study, by a file lock and a lease.

        If the process dies, the system releases the lock, and the lease soon runs out.
        """
        if not self.writable:
            raise BadInput(f"{self.path} is read-only. Copy it to a folder that you may write.")
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=1)  # long enough for a reader that is only asking whether it is held
        except Timeout:
            raise BadInput(
                f"The study in {self.path} is running. Watch it with 'study status', or start another with --name."
            ) from None
        try:
            with lease.Lease(Storage(str(self.path)), _LEASE, self._lock_name()) as held:
                yield held
        finally:
            lock.release()

    def _lock_name(self) -> str:
        """A name that is equal for processes which surely share the file lock: same machine, boot and file."""
        return f"{socket.gethostname()}:{round(psutil.boot_time())}:{(self.path / _LOCK).stat().st_ino}"

    def running(self) -> bool:
        """Whether a launch holds the study, on this machine or another."""
        return self._locked() or self._leased_elsewhere()

    def _locked(self) -> bool:
        if not (self.path / _LOCK).exists():
            return False
        try:
            with FileLock(self.path / _LOCK, timeout=0.05):
                return False
        except OSError as error:  # a folder that we may not write is none that we could run
            return isinstance(error, Timeout)

    def _leased_elsewhere(self) -> bool:
        path = self.path / _LEASE
        try:
            is_fresh = time.time() - path.stat().st_mtime < lease.SILENT_BEATS * lease.BEAT_SECONDS
            return is_fresh and not lease.held_with(self._lock_name(), path.read_bytes())
        except OSError:
            return False

    def snapshot(self, running: bool | None = None) -> Snapshot:
        """Reads the ledger. `running` says whether a launch holds the study, if the caller knows."""
        running = self.running() if running is None else running
        with self.ledger() as ledger:
            study = ledger.study()
            trials = ledger.trials()
            launches = ledger.launches()
        killed = [trial for trial in trials if trial.outcome == "running" and not running]
        for trial in killed:
            trial.outcome = "interrupted"
        files = Files(*self.places(study))
        supply_unrecorded(trials, study.space.eval, files)
        return Snapshot(study, trials, launches, running, killed, files)

    def checkpoint(self, study: Study, trial: Trial, step: int | None = None) -> bytes:
        """The content of the trial's checkpoint at this step, or of its last."""
        by_step = {stored.step: stored for stored in trial.checkpoints}
        if not by_step:
            raise BadInput(
                f"{trial.id} has no checkpoint: it is {trial.outcome}, "
                f"and checkpoints.keep is {study.space.checkpoints.keep}."
            )
        stored = by_step.get(max(by_step) if step is None else step)
        steps = f"Its checkpoints are at the steps {', '.join(map(str, by_step))}."
        if stored is None:
            raise BadInput(f"{trial.id} has no checkpoint at step {step}. {steps}")
        data = read_checkpoint(stored, *self.places(study))
        if data is None:
            raise BadInput(f"{stored.path} is missing or damaged. {steps}")
        return data

    def places(self, study: Study) -> list[Storage]:
        """Where the study's checkpoints may be: its folder, and then its storage. New ones go to the last."""
        places = [Storage(str(self.path))]
        if study.storage:
            places.append(Storage(study.storage) / study.name)
        return places
