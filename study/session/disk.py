"""The disk that a study's checkpoints need."""

import shutil
from pathlib import Path

from search_spaces.spec.schema import Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import size
from study.record.folder import Folder
from study.record.standings import standings
from study.session.growth import Plan
from study.tracking.store import Store

_HEADER_BYTES = 30_000


def _checkpoint_bytes(config: TrialConfig) -> int:
    """In float32: the weights, two numbers of the optimizer's for each, and the weights that a stage rewinds to."""
    rewinds = {at for stage in config.stages for at in stage.rewind.values()}
    return _HEADER_BYTES + 4 * config.parameters * (3 + len(rewinds))


def _checkpoints_a_trial(space: Space, family: str) -> int:
    lent = len(set(space.borrowed_at(family)) - {1})
    if space.checkpoints.keep != "all":
        return 1 + lent
    return max(1, len(space.arms[family].stages)) + len(space.asha.rungs() if space.asha else []) + lent


def bytes_needed(plan: Plan, valid: ValidSpace) -> int:
    """The most that the trials which are still to be trained can leave."""
    study = plan.study
    space = study.space
    total = 0
    for row in standings(study, plan.trials):
        searches = row.search_planned - sum(trial.kept for trial in row.search)
        if space.checkpoints.keep == "winners":
            searches = min(searches, space.search.repeats)
        trials = searches + row.confirm_planned - sum(trial.kept for trial in row.confirm)
        largest = max(map(_checkpoint_bytes, valid.configs_by_arm[row.arm].configs))
        total += trials * _checkpoints_a_trial(space, study.family(row.arm)) * largest
    return total


def notices(plan: Plan, valid: ValidSpace, folder: Folder, store: Store) -> list[str]:
    """One for each disk that has less."""
    needed = bytes_needed(plan, valid)
    place = folder.places(plan.study)[-1]
    paths = [*([] if place.remote else [Path(place.location)]), *([] if store.served else [store.home])]
    by_disk = {}
    for path in reversed(paths):
        existing = next(each for each in (path, *path.parents) if each.exists())
        by_disk[existing.stat().st_dev] = existing
    return [
        f"The checkpoints can take {size(needed)}, and {path} has {size(free)} free. "
        "--set checkpoints.keep=winners needs least."
        for path in by_disk.values()
        if (free := shutil.disk_usage(path).free) < needed
    ]
