"""The disk space that a study's checkpoints and copied files need, and whether the disks have it."""

import shutil
from pathlib import Path

from search_spaces.spec.schema import Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import size
from study.record.folder import Folder
from study.record.schedule import most_work
from study.record.standings import standings
from study.session.growth import Plan
from study.tracking.store import Store
from tasks.errors import BadInput

_HEADER_BYTES = 30_000
_COUNTS_BYTES = 32  # for the counters of an example's segments and unrolls


def _checkpoint_bytes(config: TrialConfig) -> int:
    """An upper bound on the size of one checkpoint, at four bytes a number."""
    model = config.model
    weights = config.parameters - config.parameters_in(config.unchanged_parts)
    optimizer_state = weights * (2 + bool(config.train.ema)) if config.budget.trains else 0
    if getattr(model, "tie_embeddings", False):  # the embedding table is stored under both of its names
        weights += config.layout.vocabulary * getattr(model, "width", 0)
    rewinds = {at for stage in config.stages for at in stage.rewind.values()}
    numbers = weights * (1 + len(rewinds)) + optimizer_state
    carried_batch = _segment_bytes(config) if config.train.segments > 1 else 0
    return _HEADER_BYTES + 4 * numbers + carried_batch


def _segment_bytes(config: TrialConfig) -> int:
    """The size of the batch that is carried between segments.

    Each example is stored with its state and, under dense supervision, with a target for each unroll.
    """
    example = config.example()
    targets_by_unroll = example.targets.nbytes * config.scored_unrolls(config.layout.hardest) * config.dense
    state = 4 * config.layout.length * getattr(config.model, "width", 0)
    per_example = sum(part.nbytes for part in example.parts().values()) + targets_by_unroll + state + _COUNTS_BYTES
    return config.train.batch_size * per_example


def _checkpoints_per_trial(space: Space, family: str) -> int:
    for_borrowers = len(set(space.borrowed_at(family)) - {1})  # the one at the end is the trial's last anyway
    if space.checkpoints.keep != "all":
        return 1 + for_borrowers
    stages = max(1, len(space.arms[family].stages))
    rungs = len(space.asha.rungs()) if space.asha else 0
    return stages + rungs + for_borrowers


def bytes_needed(plan: Plan, valid: ValidSpace, at_most: bool = False) -> int:
    """An upper bound on the checkpoints that the planned trials have yet to write.

    With `at_most`, it includes the repeats that a study adds only if its intervals are too wide.
    """
    study = plan.study
    space = study.space
    most = most_work(study, plan.trials)
    total = 0
    for row in standings(study, plan.trials):
        most_searches, most_confirms = most[row.arm]
        search_trials = row.search_planned
        if at_most and space.confirm.settles:
            search_trials = most_searches * space.search.trials_per_arm
        search_trials -= sum(trial.kept for trial in row.search)
        if space.checkpoints.keep == "winners":  # one trial of each search keeps its checkpoint
            search_trials = min(search_trials, most_searches)
        confirm_trials = most_confirms if at_most else row.confirm_planned
        confirm_trials -= sum(trial.kept for trial in row.confirm)
        trials = search_trials + confirm_trials
        largest = max(map(_checkpoint_bytes, valid.configs_by_arm[row.arm].configs))
        total += trials * _checkpoints_per_trial(space, study.family(row.arm)) * largest
    return total


def check_room_for_the_files(valid: ValidSpace, folder: Folder) -> None:
    """Refuses a study whose folder could not take its copies of the files that the space names."""
    needed = sum(count for name, count in valid.files.sizes.items() if not (folder.path / name).exists())
    existing = _nearest_existing(folder.path)
    if (free := shutil.disk_usage(existing).free) < needed:
        raise BadInput(
            f"The study's copies of its files take {size(needed)}, and the disk of {existing} has {size(free)} free. "
            "Choose another --out."
        )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def notices(plan: Plan, valid: ValidSpace, folder: Folder, store: Store) -> list[str]:
    """A notice for each local disk, the study's or MLflow's, that may be too small for the checkpoints."""
    needed = bytes_needed(plan, valid)
    place = folder.places(plan.study)[-1]
    paths = []
    if not place.remote:
        paths.append(Path(place.location))
    if not store.served:
        paths.append(store.home)
    by_disk = {}
    for path in reversed(paths):
        existing = _nearest_existing(path)
        by_disk[existing.stat().st_dev] = existing
    return [
        f"The checkpoints can take {size(needed)}, and {path} has {size(free)} free. "
        "--set checkpoints.keep=winners needs least."
        for path in by_disk.values()
        if (free := shutil.disk_usage(path).free) < needed
    ]
