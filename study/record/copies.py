"""Tells a copy of a study's folder from a move, and makes the copy a study of its own."""

import uuid
from pathlib import Path

from study.record.entries import Study
from study.record.errors import summarize
from study.record.folder import LEDGER, Folder
from study.record.ledger import DamagedLedger, Ledger
from tasks.errors import BadInput


def _original(folder: Folder, study: Study) -> Path | None:
    """The folder that the study was last launched in, if it is still there and is not this one."""
    if study.home is None:  # it has not been launched
        return None
    try:
        other = Folder(study.home)
        if other.path.samefile(folder.path) or not other.ledger_path.exists():
            return None
        with other.ledger() as ledger:
            return other.path if ledger.study().id == study.id else None
    except DamagedLedger:
        return other.path
    except (OSError, BadInput):
        return None


def settle(folder: Folder, ledger: Ledger) -> list[str]:
    """Records the study's present folder, and returns notices for the user. The caller holds the lock.

    If the folder is a copy, it fetches its checkpoints from the original's storage and gets a new id, which gives it
    MLflow runs of its own.
    """
    study = ledger.study()
    if study.home == str(folder.path):
        return []
    original = _original(folder, study)
    if original:
        own, *shared = folder.places(study)
        for place in shared:
            try:
                if not place.exists(LEDGER):
                    place.check_is_there()
                own.fill_from(place)
            except OSError as error:
                raise BadInput(f"Cannot fetch the checkpoints from {place.location}: {summarize(error)}") from None
        study.id = uuid.uuid4().hex
        name_is_taken = study.storage and folder.path.name == study.name
        study.name = f"{study.name}-{study.id[:6]}" if name_is_taken else folder.path.name
        study.storage = None
    study.home = str(folder.path)
    ledger.put_study(study)
    return [f"This is a copy of {original}. From here on it is a study of its own, {study.name}."] if original else []
