"""The study that a launch works on: a new one, or the stored one with what the launch adds to it."""

import hashlib
import time
import uuid
from dataclasses import replace
from typing import NamedTuple

from search_spaces.load.catalog import shipped
from search_spaces.load.merge import ARM_KEYS, parse_setting
from search_spaces.spec.plugins import check_may_run, used_in
from search_spaces.spec.schema import Eval
from search_spaces.validate.changes import check_redo
from search_spaces.validate.space import ValidSpace, tolerated
from study.record.entries import Study
from study.record.errors import redact
from study.record.folder import LEDGER, Folder, Snapshot
from study.record.ledger import DamagedLedger
from study.record.storage import Storage
from study.session.data import check_enough_is_left
from study.session.data_notes import data_notes
from study.session.growth import Plan, grown
from study.session.leaks import leaks
from study.session.options import Options
from tasks.errors import BadInput


def plan_launch(valid: ValidSpace, folder: Folder, digest: str | None = None, redo: tuple[str, ...] = ()) -> Plan:
    """The study as this launch would begin or continue it. Raises BadInput, and writes nothing.

    `digest` is the hash of the space's file, if that is a shipped one.
    """
    check_redo(redo, valid.space)
    fresh = {
        "space": valid.space,
        "written": valid.written,
        "measures": valid.measures,
        "presentation": valid.presentation,
        "further_shares": valid.further_shares,
        "defaults": valid.defaults,
        "scored_once": valid.scored_once,
        "shipped_digest": digest,
    }
    snapshot = folder.snapshot(running=False) if folder.ledger_path.exists() else None
    if snapshot is None:
        _refuse_to_overwrite(folder)
        plan = Plan(Study(id=uuid.uuid4().hex, name=folder.path.name, created=time.time(), **fresh))
    elif snapshot.trials:
        plan = grown(snapshot, valid, redo)
    else:  # nothing has been done that a changed space could contradict
        plan = Plan(snapshot.study.model_copy(update=fresh))
    evaluation = plan.study.space.eval
    plan.notices.extend(_check_leaks(valid, evaluation, snapshot))
    check_enough_is_left(valid, evaluation)
    plan.study.data_notes = list(data_notes(valid, evaluation))
    return plan


def _check_leaks(valid: ValidSpace, evaluation: Eval, snapshot: Snapshot | None) -> list[str]:
    """Raises BadInput for a leak of scored examples. One that the stored study already has is returned as a notice."""
    found = list(dict.fromkeys(leaks(valid, evaluation)))
    inherited: set[str] = set()
    if found and snapshot and snapshot.trials:
        stored = snapshot.study.space
        inherited.update(leaks(valid.with_space(stored, valid.files.including(snapshot.files)), stored.eval))
    for leak in found:
        if leak not in inherited:
            raise BadInput(leak)
    return [tolerated(leak) for leak in found]


def _refuse_to_overwrite(folder: Folder) -> None:
    if Storage(str(folder.path)).paths("checkpoints") or (folder.path / "trials.parquet").exists():
        raise BadInput(
            f"{folder.path} holds the files of a study whose {LEDGER} is missing, and a new study would overwrite "
            "them. Put the ledger back, give the --storage that has its copy, or give a new study another --name."
        )


def shipped_digest(options: Options) -> str | None:
    """The hash of the space's file, if the options name a shipped space."""
    path = shipped().get(options.space) if isinstance(options.space, str) else None
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path else None


class Opening(NamedTuple):
    """The space that a launch goes on with, the study's folder, and notices for the user."""

    valid: ValidSpace
    folder: Folder
    notices: list[str]


def read_for_launch(options: Options) -> Opening:
    """Reads the space that was asked for, or the study's own if it began with another version of that shipped one."""
    try:
        valid = options.read()
    except BadInput:  # the flags may fit only the version of the space that the study began with
        stored = shipped_digest(options) and _from_stored_space(options, options.folder(str(options.space)))
        if not stored:
            raise
        return stored
    folder = options.folder(valid.space.name)
    return _from_stored_space(options, folder) or Opening(valid, folder, [])


def _from_stored_space(options: Options, folder: Folder) -> Opening | None:
    """The study's own space with the new flags, or None unless it began with another version of this shipped one."""
    if shipped_digest(options) is None or not folder.ledger_path.exists():
        return None
    try:
        snapshot = folder.snapshot(running=False)
    except DamagedLedger:  # the launch restores it, or says so
        return None
    if not snapshot.trials or not _began_with_another_version(snapshot, options):
        return None
    stored = replace(
        options,
        space=folder.path / "space.yaml",
        scale=None,
        settings=_new_settings(options, snapshot),
        origin=replace(options.origin, names_the_file=False),
    )
    for plugin in used_in(snapshot.study.space):
        check_may_run(plugin, snapshot.files)
    notice = (
        f"This study was begun with an earlier version of {options.space}, and continues from its own space.yaml. "
        "Give it another --name to run today's version."
    )
    return Opening(stored.read(), folder, [notice])


def _new_settings(options: Options, snapshot: Snapshot) -> tuple[str, ...]:
    """The launch's `--set` flags, rewritten to apply to the stored space.

    That space already holds the first launch's flags, and it has each arm's settings in the arm, not at the top level.
    """
    at_first = snapshot.launches[0].settings
    settings = []
    for setting in options.settings:
        path = parse_setting(setting).path
        section = path.partition(".")[0]
        is_in_the_stored_arms = section in (*ARM_KEYS, "arms") and redact(setting) in at_first
        if is_in_the_stored_arms and not path.endswith("train.backend"):
            continue
        if section in ARM_KEYS:
            settings += [f"arms.{arm}.{setting}" for arm in snapshot.study.space.arms]
        else:
            settings.append(setting)
    return tuple(settings)


def _began_with_another_version(snapshot: Snapshot, options: Options) -> bool:
    """Whether the study began with the same shipped space and scale, and that space's file has changed since."""
    if not snapshot.launches:
        return False
    first = snapshot.launches[0]
    is_the_same_space = (first.space, first.scale) == (options.space, options.scale or None)
    return is_the_same_space and snapshot.study.shipped_digest != shipped_digest(options)
