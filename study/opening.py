"""The study that a launch works on: a new one, or the stored one with what the launch adds to it."""

import hashlib
import shlex
import time
import uuid
from dataclasses import replace

from search_spaces.errors import BadInput
from search_spaces.load.catalog import shipped
from search_spaces.load.merge import ARM_KEYS
from search_spaces.validate.changes import asks_another_question, continued
from search_spaces.validate.space import ValidSpace
from study.options import Options
from study.record.entries import Study
from study.record.errors import redact
from study.record.folder import Folder, Snapshot


def study_to_run(valid: ValidSpace, folder: Folder, digest: str | None = None) -> Study:
    """It writes nothing. `digest` is that of a shipped space's file."""
    fresh = {"space": valid.space, "written": valid.written, "measures": valid.measures, "shipped_digest": digest}
    if not folder.ledger_path.exists():
        return Study(id=uuid.uuid4().hex, name=folder.path.name, created=time.time(), **fresh)
    snapshot = folder.snapshot(running=False)
    stored = snapshot.study
    if not snapshot.trials:  # nothing has been done that a changed space could contradict
        return stored.model_copy(update=fresh)

    space = continued(stored.space, valid.space, {*stored.written, *valid.written})
    study = stored.model_copy(update={"space": space, "measures": valid.measures})
    study.confirm_searches = stored.confirm_plan
    if any(trial.scores for trial in snapshot.trials):
        if len(study.confirm_plan) > len(stored.confirm_plan):
            study.seeds_at_first_look = stored.seeds_at_first_look or len(stored.confirm_plan)
        study.question_changed |= asks_another_question(stored.space.confirm, space.confirm)
    return study


def shipped_digest(options: Options) -> str | None:
    path = shipped().get(options.space) if isinstance(options.space, str) else None
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path else None


def for_an_earlier_version(options: Options, valid: ValidSpace, folder: Folder) -> Options | None:
    """The options that continue from the stored space, if the study was begun with another version of a shipped one."""
    digest = shipped_digest(options)
    if digest is None or not folder.ledger_path.exists():
        return None
    snapshot = folder.snapshot(running=False)
    if not snapshot.trials or not _began_with_another_version(snapshot, options, valid, digest):
        return None
    # The stored space has the scale and the earlier flags in it, and all shared settings inside its arms.
    earlier = {word for launch in snapshot.launches for word in shlex.split(launch.command)}
    settings = []
    for setting in options.settings:
        if setting.partition("=")[0].partition(".")[0].strip() not in ARM_KEYS:
            settings.append(setting)
        elif redact(setting) not in earlier:
            settings += [f"arms.{arm}.{setting}" for arm in snapshot.study.space.arms]
    settings = [each for each in settings if not (each.startswith("arms") and redact(each) in earlier)]
    return replace(options, space=folder.path / "space.yaml", scale=None, settings=tuple(settings))


def _began_with_another_version(snapshot: Snapshot, options: Options, valid: ValidSpace, digest: str) -> bool:
    stored = snapshot.study
    if stored.shipped_digest is not None:
        return stored.shipped_digest != digest
    # Version 0.1.0 kept no digest, so the space counts as changed if the study cannot continue with it.
    by_name = ["--space", str(options.space), *(["--scale", options.scale] if options.scale else [])]
    first_words = shlex.split(snapshot.launches[0].command)[3:] if snapshot.launches else []
    if first_words[: len(by_name)] != by_name or first_words[len(by_name) : len(by_name) + 1] == ["--scale"]:
        return False
    try:
        continued(stored.space, valid.space, {*stored.written, *valid.written})
    except BadInput:
        return True
    return False


def earlier_version_notice(options: Options) -> str:
    return (
        f"This study was begun with an earlier version of {options.space}, and continues from its own space.yaml. "
        "Give it another --name to run today's version."
    )
