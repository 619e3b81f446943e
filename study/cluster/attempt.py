"""One worker's run of one trial: continues it from storage, and stores its checkpoints."""

import errno
import hashlib
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from study.record.entries import Hardware, StoredCheckpoint
from study.record.errors import redact, summarize
from study.record.folder import donor_reader, read_checkpoint
from study.record.names import file_name
from study.search.messages import Job, Update
from study.training.checkpoint import Checkpoint
from study.training.gpu_health import is_cuda_error
from study.training.scoring.scorers import score_checkpoint
from study.training.trainer import Trainer
from tasks.reading.files import Files, PlaceFailed

# A worker sends an update at least this often, which bounds how long a launch takes to stop.
_UPDATE_SECONDS = 2.0
RETRY_SECONDS = 1.0  # the pause after the storage has failed
_MANY_PARAMETERS = 10**6


class Attempt:
    def __init__(self, job: Job, device: torch.device, hardware: Hardware, files: Files) -> None:
        self.job = job
        self.device = device
        self.hardware = hardware
        self.files = files
        self.pausing = False  # if set, the next `advance` writes a checkpoint and trains no further
        self._trainer: Trainer | None = None
        self._saved_at = time.monotonic()
        self._saved_step = 0
        self._unsaved: Update | None = None  # an update that is held back until its checkpoint is stored
        self._storage_failed = False

    @property
    def has_a_large_network(self) -> bool:
        return self._trainer is not None and self._trainer.config.parameters >= _MANY_PARAMETERS

    def advance(self) -> Update:
        """Trains for a few seconds, and reports on that. It never raises: a failure is part of the update."""
        if self._storage_failed:
            time.sleep(RETRY_SECONDS)
        self._storage_failed = False
        started = time.monotonic()
        update = self._unsaved or Update(hardware=self.hardware)
        try:
            if self.job.unscored:
                self._score(update)
            elif not self._unsaved:
                self._train(update, deadline=started + min(_UPDATE_SECONDS, self.job.checkpoint_seconds))
            if self._unsaved:
                self._save(update)
        except PlaceFailed as failure:  # unlike an OSError in a user's code, this is no fault of the trial's
            self._storage_failed = True
            is_full = failure.error.errno in (errno.ENOSPC, errno.EDQUOT)
            return Update(hardware=self.hardware, storage_error=summarize(failure.error), disk_is_full=is_full)
        except Exception as error:  # running out of memory, above all
            self._trainer = None
            self._unsaved = None
            update.result = None
            update.error = f"{summarize(error)}\n{redact(traceback.format_exc())}"
            update.is_cuda_error = bool(self.hardware.gpus) and is_cuda_error(error)
        finally:
            update.seconds += time.monotonic() - started
        return update

    def _train(self, update: Update, deadline: float) -> None:
        """Trains until the deadline. It fills `update` in as it goes, so that a failure keeps the earlier fields."""
        if self._trainer is None:
            self._trainer = self._resume(update)
        trainer = self._trainer
        try:
            update.paused = self.pausing
            update.result = trainer.position() if self.pausing else trainer.advance(lambda: time.monotonic() > deadline)
        finally:
            update.capture_failed = trainer.backend.capture_failed
            if trainer.backend.notice:
                update.notices.append(trainer.backend.notice)
        update.optimizer_flops = trainer.state.optimizer_flops
        update.backend = trainer.updates.backend_name
        update.precision = str(trainer.backend.precision).removeprefix("torch.")

        overdue = time.monotonic() - self._saved_at >= self.job.checkpoint_seconds
        wanted = update.result.needs_checkpoint or overdue or self.pausing
        is_new = trainer.state.step > self._saved_step or update.result.outcome is not None
        if wanted and is_new and not update.capture_failed:
            self._unsaved = update

    def _score(self, update: Update) -> None:
        """Scores a finished trial's last checkpoint on the test metrics that the trial lacks."""
        data = self._read(self.job.checkpoints[-1]) if self.job.checkpoints else None
        if data is None:
            update.error = "Its last checkpoint is missing or damaged."
            return
        checkpoint = Checkpoint.from_bytes(data)
        update.result = score_checkpoint(checkpoint, self.job.assignment, self.job.unscored, self.files, self.device)

    def _read(self, stored: StoredCheckpoint) -> bytes | None:
        with self._using_storage():
            return read_checkpoint(stored, self.job.storage)

    def _resume(self, update: Update) -> Trainer:
        """A trainer at the latest readable checkpoint, or else at step 0. Unreadable ones go into `update.broken`."""
        with self._using_storage():  # checks the storage now, before any work that could not be stored
            guarded = self._using_storage()  # as a decorator, since the trainer reads its donors later
            read_donor = guarded(donor_reader(self.job.donors, self.job.storage))
        trainer = Trainer(self.job.assignment, self.device, self.files, read_donor)
        for stored in reversed(self.job.checkpoints):
            if data := self._read(stored):
                trainer.restore(Checkpoint.from_bytes(data))
                break
            update.broken.append(stored.path)
        self._saved_step = trainer.state.step
        return trainer

    def _save(self, update: Update) -> None:
        assert self._trainer
        assert update.result
        step = self._trainer.state.step
        data = self._trainer.checkpoint().to_bytes()
        path = f"checkpoints/{file_name(self.job.trial)}/step-{step:09d}.safetensors"
        with self._using_storage():
            self.job.storage.write(path, data)
        self._saved_at = time.monotonic()
        self._saved_step = step
        self._unsaved = None
        update.checkpoint = StoredCheckpoint(
            step=step,
            path=path,
            sha256=hashlib.sha256(data).hexdigest(),
            size=len(data),
            borrowed_at=list(update.result.borrowed_at),
            for_recovery=not update.result.needs_checkpoint,
        )

    @contextmanager
    def _using_storage(self) -> Iterator[None]:
        """Checks that the storage is there, and turns an OSError inside the block into PlaceFailed."""
        try:
            self.job.storage.check_is_there()
            yield
        except OSError as error:
            raise PlaceFailed(error) from None
