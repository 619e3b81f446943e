"""The study that a launch works on: a new one, or the stored one with what the launch adds to it."""

import hashlib
import shlex
import time
import uuid
from dataclasses import replace
from typing import NamedTuple

from search_spaces.load.catalog import shipped
from search_spaces.load.merge import ARM_KEYS
from search_spaces.spec.plugins import check_may_run, used_in
from search_spaces.validate.changes import check_redo
from search_spaces.validate.space import ValidSpace
from study.record.entries import Study
from study.record.errors import redact
from study.record.folder import LEDGER, Folder, Snapshot
from study.record.ledger import DamagedLedger
from study.record.storage import Storage
from study.session.data import check_enough_is_left, data_notes
from study.session.growth import Plan, grown
from study.session.leaks import leaks
from study.session.options import Options
from tasks.errors import BadInput


def plan_launch(valid: ValidSpace, folder: Folder, digest: str | None = None, redo: tuple[str, ...] = ()) -> Plan:
    """It writes nothing. `digest` is that of a shipped space's file."""
    check_redo(redo, valid.space)
    fresh = {"space": valid.space, "written": valid.written, "measures": valid.measures, "shipped_digest": digest}
    fresh |= {"presentation": valid.presentation, "further_shares": valid.further_shares, "defaults": valid.defaults}
    fresh |= {"scored_once": valid.scored_once}
    if not folder.ledger_path.exists():
        _refuse_to_overwrite(folder)
        plan = Plan(Study(id=uuid.uuid4().hex, name=folder.path.name, created=time.time(), **fresh))
    elif (snapshot := folder.snapshot(running=False)).trials:
        plan = grown(snapshot, valid, redo)
    else:  # nothing has been done that a changed space could contradict
        plan = Plan(snapshot.study.model_copy(update=fresh))
    evaluation = plan.study.space.eval
    for leak in leaks(valid, evaluation):
        valid.refuse(leak)
    check_enough_is_left(valid, evaluation)
    plan.study.data_notes = list(data_notes(valid, evaluation))
    return plan


def _refuse_to_overwrite(folder: Folder) -> None:
    if Storage(str(folder.path)).paths("checkpoints") or (folder.path / "trials.parquet").exists():
        raise BadInput(
            f"{folder.path} holds the files of a study whose {LEDGER} is missing, and a new study would overwrite "
            "them. Put the ledger back, give the --storage that has its copy, or give a new study another --name."
        )


def shipped_digest(options: Options) -> str | None:
    path = shipped().get(options.space) if isinstance(options.space, str) else None
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path else None


class Opening(NamedTuple):
    valid: ValidSpace
    folder: Folder
    notices: list[str]


def read_for_launch(options: Options) -> Opening:
    """The space that was asked for, or the study's own if it began with an earlier version of that shipped space."""
    try:
        valid = options.read()
    except BadInput:  # its flags may fit only the version that it was begun with
        stored = shipped_digest(options) and _from_stored_space(options, options.folder(str(options.space)), None)
        if not stored:
            raise
        return stored
    folder = options.folder(valid.space.name)
    return _from_stored_space(options, folder, valid) or Opening(valid, folder, [])


def _from_stored_space(options: Options, folder: Folder, valid: ValidSpace | None) -> Opening | None:
    if shipped_digest(options) is None or not folder.ledger_path.exists():
        return None
    try:
        snapshot = folder.snapshot(running=False)
    except DamagedLedger:  # the launch restores it, or says so
        return None
    if not snapshot.trials or not _began_with_another_version(snapshot, options, valid):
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
    """The flags as the stored space needs them. It holds the first launch's, and has no setting outside its arms."""
    at_first = shlex.split(snapshot.launches[0].command)
    settings = []
    for setting in options.settings:
        path = setting.partition("=")[0].strip()
        section = path.partition(".")[0]
        if section in (*ARM_KEYS, "arms") and redact(setting) in at_first and not path.endswith("train.backend"):
            continue
        if section in ARM_KEYS:
            settings += [f"arms.{arm}.{setting}" for arm in snapshot.study.space.arms]
        else:
            settings.append(setting)
    return tuple(settings)


def _began_with_another_version(snapshot: Snapshot, options: Options, valid: ValidSpace | None) -> bool:
    """`valid` is today's version, if the flags fit it."""
    first_command = snapshot.launches[0].command if snapshot.launches else ""
    if first_command.partition(" --set ")[0] != replace(options, settings=()).command():
        return False  # it is of another space, or another scale
    stored = snapshot.study
    if stored.shipped_digest is not None:
        return stored.shipped_digest != shipped_digest(options)
    # Without a digest, the space counts as changed if it would change the study.
    if valid is None:
        return True
    try:
        now = grown(snapshot, valid).study.space
    except BadInput:
        return True
    return (now.arms, now.ladder, now.eval) != (stored.space.arms, stored.space.ladder, stored.space.eval)
