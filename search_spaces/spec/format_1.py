"""What settings that were stored in format 1 leave unsaid. The upgrades of ledgers and of checkpoints share it."""

from typing import Any


def record_shared_start(settings: dict[str, Any]) -> bool:
    """In an arm or a trial's configuration, where every borrower had one. Says whether it is a borrower's."""
    borrows = any(stage.get("borrow") for stage in settings.get("stages") or [])
    if borrows:
        settings.setdefault("train", {}).setdefault("shared_start", True)
    return borrows
