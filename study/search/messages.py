"""What passes between the planner and a worker."""

from dataclasses import dataclass, field
from typing import Any

from study.record.entries import Donor, Hardware, StoredCheckpoint
from study.record.storage import Storage
from study.training.interface import Assignment, Result


@dataclass(frozen=True, repr=False)
class Job:
    trial: str
    assignment: Assignment
    storage: Storage
    checkpoints: list[StoredCheckpoint]
    """Those to continue from, oldest first."""
    checkpoint_seconds: float
    donors: list[Donor]
    unscored: list[str] = field(default_factory=list)
    """Test metrics to score a finished trial on, in place of training it."""
    plugins: list[str] = field(default_factory=list)
    """Those that the user allows to run."""


@dataclass(repr=False)
class Update:
    result: Result | None = None
    seconds: float = 0.0
    """Spent since the last update."""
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
    error_is_cudas: bool = False
    """If so, the card may be to blame, and not the trial."""
    capture_failed: bool = False
    """If so, the worker's process can no longer be trusted on its card."""
    storage_error: str = ""
    """Why the trial cannot go on for now."""
    disk_is_full: bool = False
    worker: Any = None
    """A handle on the sender."""
