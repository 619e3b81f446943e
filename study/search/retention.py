"""Which of a trial's checkpoints may go."""

from search_spaces.spec.schema import Checkpoints
from study.record.entries import StoredCheckpoint, Trial

_TO_CONTINUE_FROM = 2  # the latest, and one in case that is broken


def unwanted(trial: Trial, settings: Checkpoints, is_a_winner: bool) -> list[StoredCheckpoint]:
    """A winner is a search's best trial, or a confirm trial that counts."""
    last = int(settings.keep != "winners" or is_a_winner) if trial.kept else _TO_CONTINUE_FROM
    older = trial.checkpoints[: max(0, len(trial.checkpoints) - last)]
    return [stored for stored in older if not stored.borrowed_at and (stored.for_recovery or settings.keep != "all")]
