"""What a user should know of a study before it starts, and the disk that its checkpoints need."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from search_spaces.spec.schema import Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.caveats import too_few_runs
from study.analysis.formats import listed, size
from study.record.entries import Study
from study.record.folder import Folder
from study.record.schedule import most_work
from study.record.standings import standings
from study.report.wording import paragraphs
from study.session.growth import Plan
from study.tracking.store import Store
from tasks.errors import BadInput


def distinct_configs(found: ArmConfigs) -> int | None:
    """How many an arm has, if they can be counted."""
    if found.region.discrete and found.complete:
        return len({config.id for config in found.configs})
    return None


def notices(plan: Plan, valid: ValidSpace) -> list[str]:
    study = plan.study
    growth = [plan.summary()] if plan.changes else []
    too_few = paragraphs(too_few_runs(study, look=2 if study.seeds_at_first_look else 1))
    of_the_space = [*study.guesses(), *_cut_grids(study, valid), *too_few, *_assumed_caps(study, valid)]
    of_the_space += _blocks_without_gradients(study, valid)
    return [*growth, *plan.notices, *valid.notices, *study.data_notes, *of_the_space]


def _assumed_caps(study: Study, valid: ValidSpace) -> Iterator[str]:
    def may_end_early(family: str) -> bool:
        loops = [config.model.loop for config in valid.configs_by_arm[family].configs]
        return any(loop.halts and loop.rule == "act" for loop in loops)

    if arms := list(filter(may_end_early, study.space.arms)):
        yield (
            f"The planned steps and FLOPs of {listed(arms)} assume max_unrolls at every step. "
            "A step that halts sooner is charged less."
        )


def _blocks_without_gradients(study: Study, valid: ValidSpace) -> Iterator[str]:
    def has_some(config: TrialConfig) -> bool:
        loop = config.model.loop
        fewest = min(loop.counts(task.levels().start)[0] for task in config.stage_tasks())
        reaches_the_first = fewest <= (loop.backprop or fewest) or loop.grow or config.train.progressive
        return not getattr(config.model, "tied", True) and not reaches_the_first

    if arms := [family for family in study.space.arms if any(map(has_some, valid.configs_by_arm[family].configs))]:
        yield f"In {listed(arms)}, the first unrolls have blocks of their own, which loop.backprop leaves untrained."


def _cut_grids(study: Study, valid: ValidSpace) -> Iterator[str]:
    search = study.space.search
    if search.sampler != "grid":
        return
    arms = [valid.configs_by_arm[family] for family in study.space.arms]
    cells = {
        family: distinct_configs(arm) or arm.region.grid_size
        for family, arm in zip(study.space.arms, arms, strict=True)
    }
    largest = max(cells, key=cells.__getitem__)
    if cells[largest] > search.trials_per_arm:
        yield (
            f"The grid of {largest} has {cells[largest]:,} cells, and only {search.trials_per_arm:,} of them will be "
            f"trained. Give --trials {cells[largest]} for all."
        )


_HEADER_BYTES = 30_000
_COUNTS_BYTES = 32  # of an example's segments and unrolls so far


def _checkpoint_bytes(config: TrialConfig) -> int:
    """The most that one can have, with four bytes a number."""
    model = config.model
    weights = config.parameters - config.parameters_in(config.unchanged_parts)
    optimizer_state = weights * (2 + bool(config.train.ema)) if config.budget.trains else 0
    if getattr(model, "tie_embeddings", False):  # the table is stored under both of its names
        weights += config.layout.vocabulary * getattr(model, "width", 0)
    rewinds = {at for stage in config.stages for at in stage.rewind.values()}
    numbers = weights * (1 + len(rewinds)) + optimizer_state
    return _HEADER_BYTES + 4 * numbers + (_segment_bytes(config) if config.train.segments > 1 else 0)


def _segment_bytes(config: TrialConfig) -> int:
    """Each example of the batch is stored with its state, and with a target for each unroll."""
    example = config.example()
    targets_by_unroll = example.targets.nbytes * config.scored_unrolls(config.layout.hardest) * config.dense
    state = 4 * config.layout.length * getattr(config.model, "width", 0)
    one = sum(part.nbytes for part in example.parts().values()) + targets_by_unroll + state + _COUNTS_BYTES
    return config.train.batch_size * one


def _checkpoints_a_trial(space: Space, family: str) -> int:
    lent = len(set(space.borrowed_at(family)) - {1})
    if space.checkpoints.keep != "all":
        return 1 + lent
    return max(1, len(space.arms[family].stages)) + len(space.asha.rungs() if space.asha else []) + lent


def bytes_needed(plan: Plan, valid: ValidSpace, at_most: bool = False) -> int:
    """The most that the trials which are still to be trained can leave. `at_most` adds those that it may not need."""
    study = plan.study
    space = study.space
    most = most_work(study, plan.trials)
    total = 0
    for row in standings(study, plan.trials):
        searches, confirms = most[row.arm]
        search_trials = row.search_planned
        if at_most and space.confirm.settles:
            search_trials = searches * space.search.trials_per_arm
        kept = search_trials - sum(trial.kept for trial in row.search)
        if space.checkpoints.keep == "winners":
            kept = min(kept, searches)
        trials = kept + (confirms if at_most else row.confirm_planned) - sum(trial.kept for trial in row.confirm)
        largest = max(map(_checkpoint_bytes, valid.configs_by_arm[row.arm].configs))
        total += trials * _checkpoints_a_trial(space, study.family(row.arm)) * largest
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


def disk_notices(plan: Plan, valid: ValidSpace, folder: Folder, store: Store) -> list[str]:
    """One for each disk that has less."""
    needed = bytes_needed(plan, valid)
    place = folder.places(plan.study)[-1]
    paths = [*([] if place.remote else [Path(place.location)]), *([] if store.served else [store.home])]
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
