"""What a user should know of a study before it starts."""

from collections.abc import Iterator

from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.statistics import units_needed
from study.analysis.verdicts import planned_pairs
from study.record.entries import Study


def distinct_configs(found: ArmConfigs) -> int | None:
    """How many an arm has, if they can be counted."""
    if found.region.discrete and found.complete:
        return len({config.id for config in found.configs})
    return None


def notices(study: Study, valid: ValidSpace) -> list[str]:
    return [*study.guesses(), *_cut_grids(study, valid)]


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


def too_few_repeats(study: Study, valid: ValidSpace) -> list[str]:
    """If no result at all could give a finding."""
    space = study.space
    comparisons = len(planned_pairs(list(space.arms), space.confirm))
    searched = any(valid.configs_by_arm[family].region.ranges for family in space.arms)
    key, units = ("confirm.seeds", len(study.confirm_plan))
    if searched and space.search.repeats > 1:
        key, units = ("search.repeats", space.search.repeats)
    needed = units_needed(comparisons)
    if not comparisons or units >= needed:
        return []
    fewer = ", or name fewer comparisons in confirm.pairs" if comparisons > 1 else ""
    return [f"No finding is possible with {key} at {units}, whatever the scores. Raise it to {needed} or more{fewer}."]
