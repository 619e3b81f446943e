"""The messages that pass between the planner and a worker."""

from dataclasses import dataclass, field
from typing import Any

from study.record.entries import Donor, Hardware, StoredCheckpoint
from study.record.storage import Storage
from study.training.interface import Assignment, Result


@dataclass(frozen=True, repr=False)
class Job:
    """What the planner gives a worker: one trial to train, or to score."""

    trial: str
    assignment: Assignment
    storage: Storage
    checkpoints: list[StoredCheckpoint]
    """The checkpoints to continue from, oldest first."""
    checkpoint_seconds: float
    """The time between two checkpoints that are written for recovery."""
    donors: list[Donor]
    unscored: list[str] = field(default_factory=list)
    """Test metrics to score a finished trial on, in place of training it."""
    plugins: list[str] = field(default_factory=list)
    """The plug-ins that the user allows to run."""


@dataclass(repr=False)
class Update:
    """What a worker reports on its trial, every few seconds."""

    result: Result | None = None
    seconds: float = 0.0
    """The worker's time since the last update."""
    optimizer_flops: float = 0.0
    checkpoint: StoredCheckpoint | None = None
    broken: list[str] = field(default_factory=list)
    """The paths of checkpoints that could not be continued from."""
    hardware: Hardware | None = None
    backend: str = ""
    precision: str = ""
    notices: list[str] = field(default_factory=list)
    """What the user should know, such as why training is slower than it could be."""
    paused: bool = False
    error: str = ""
    """Why the trial failed."""
    is_cuda_error: bool = False
    """Whether `error` came from CUDA, so that the GPU may be to blame, and not the trial."""
    capture_failed: bool = False
    """Whether the capture of a CUDA graph failed, after which the worker's process cannot use its GPU safely."""
    storage_error: str = ""
    """The error of the storage, for which the trial is waiting."""
    disk_is_full: bool = False
    worker: Any = None
    """Ray's handle of the worker that sent this."""
