"""What passes between the planner and a worker."""

from dataclasses import dataclass, field
from typing import Any

from study.record.entries import Hardware, Loan, StoredCheckpoint
from study.record.storage import Storage
from study.training.report import Assignment, Report


@dataclass(frozen=True, repr=False)
class Job:
    trial: str
    assignment: Assignment
    storage: Storage
    checkpoints: list[StoredCheckpoint]
    """Those to continue from, oldest first."""
    checkpoint_seconds: float
    loans: list[Loan]


@dataclass(repr=False)
class Update:
    report: Report | None = None
    seconds: float = 0.0
    """Spent since the last update."""
    optimizer_flops: float = 0.0
    checkpoint: StoredCheckpoint | None = None
    broken: list[str] = field(default_factory=list)
    """The paths of checkpoints that could not be continued from."""
    hardware: Hardware | None = None
    warning: str = ""
    paused: bool = False
    error: str = ""
    """Why the trial failed."""
    storage_error: str = ""
    """Why no trial can go on."""
    worker: Any = None
    """A handle on the sender."""
