"""What a user should know of a study before it starts."""

from collections.abc import Iterator

from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.caveats import too_few_units
from study.analysis.formats import listed
from study.record.entries import Study
from study.session.growth import Plan


def distinct_configs(found: ArmConfigs) -> int | None:
    """How many an arm has, if they can be counted."""
    if found.region.discrete and found.complete:
        return len({config.id for config in found.configs})
    return None


def notices(plan: Plan, valid: ValidSpace) -> list[str]:
    study = plan.study
    growth = [plan.summary()] if plan.changes else []
    of_the_space = [*study.guesses(), *_cut_grids(study, valid), *too_few_units(study), *_assumed_caps(study, valid)]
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
