"""The notices that a launch or a dry run shows before any trial starts."""

from collections.abc import Iterator

from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.caveats import too_few_runs
from study.analysis.formats import listed
from study.record.entries import Study
from study.report.wording import paragraphs
from study.session.growth import Plan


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
