"""Defaults that have changed. Stored settings leave them unsaid, so upgrades of ledgers and checkpoints add them."""

from typing import Any

from pydantic import BaseModel

UNNAMED_IN_IDS = {"train.shared_start": True, "train.charge_optimizer": False, "task.held_out_at": "end"}
"""The behavior of each setting before it had a key. A config id leaves this value out, so that stored ids stay."""


class Defaults(BaseModel):
    """Values that take the place of the schema's defaults, in every arm that a study has or gains."""

    train: dict[str, Any] = {}
    task: dict[str, dict[str, Any]] = {}
    """Task settings, by the kind of task."""

    def filled_in(self, task: dict[str, Any], train: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The sections `task` and `train`, with these values wherever they give none."""
        return {"task": self.task.get(str(task.get("kind")), {}) | task, "train": self.train | train}


OF_FORMAT_2 = Defaults(train={"charge_optimizer": False}, task={"text": {"held_out_at": "end", "unchecked": True}})


def record_defaults_of_format_2(settings: dict[str, Any]) -> None:
    """Writes the defaults of format 2 into an arm or a trial's configuration, wherever it gives no value."""
    settings |= OF_FORMAT_2.filled_in(settings.get("task", {}), settings.get("train", {}))


def record_shared_start(settings: dict[str, Any]) -> bool:
    """Sets `train.shared_start` in an arm or a configuration that borrows weights, and returns whether it does.

    In format 1 every borrower had a shared start.
    """
    borrows = any(stage.get("borrow") for stage in settings.get("stages") or [])
    if borrows:
        settings.setdefault("train", {}).setdefault("shared_start", True)
    return borrows
