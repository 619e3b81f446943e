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


def distinct_configs(arm: ArmConfigs) -> int | None:
    """The number of different configurations in an arm, or None if they cannot be counted."""
    if arm.region.discrete and arm.complete:
        return len({config.id for config in arm.configs})
    return None


def notices(plan: Plan, valid: ValidSpace) -> list[str]:
    """Everything to tell the user about a study before it starts, one paragraph each."""
    study = plan.study
    notices = [plan.summary()] if plan.changes else []
    notices += plan.notices
    notices += valid.notices
    notices += study.data_notes
    notices += study.guesses()
    notices += _grids_larger_than_the_search(study, valid)
    notices += paragraphs(too_few_runs(study, look=2 if study.seeds_at_first_look else 1))
    notices += _loops_that_may_halt_early(study, valid)
    notices += _blocks_without_gradients(study, valid)
    return notices


def _loops_that_may_halt_early(study: Study, valid: ValidSpace) -> Iterator[str]:
    def may_end_early(family: str) -> bool:
        loops = [config.model.loop for config in valid.configs_by_arm[family].configs]
        return any(loop.halts and loop.rule == "act" for loop in loops)

    if arms := list(filter(may_end_early, study.space.arms)):
        yield (
            f"The planned steps and FLOPs of {listed(arms)} assume max_unrolls at every step. "
            "A step that halts sooner is charged less."
        )


def _blocks_without_gradients(study: Study, valid: ValidSpace) -> Iterator[str]:
    """A notice if truncated backpropagation never reaches the first blocks of an untied loop."""

    def has_untrained_blocks(config: TrialConfig) -> bool:
        loop = config.model.loop
        fewest_unrolls = min(loop.counts(task.levels().start)[0] for task in config.stage_tasks())
        backprop_covers_a_run = not loop.backprop or fewest_unrolls <= loop.backprop
        first_unroll_trains = backprop_covers_a_run or loop.grow or config.train.progressive
        is_tied = getattr(config.model, "tied", True)
        return not is_tied and not first_unroll_trains

    arms = [name for name in study.space.arms if any(map(has_untrained_blocks, valid.configs_by_arm[name].configs))]
    if arms:
        yield f"In {listed(arms)}, the first unrolls have blocks of their own, which loop.backprop leaves untrained."


def _grids_larger_than_the_search(study: Study, valid: ValidSpace) -> Iterator[str]:
    search = study.space.search
    if search.sampler != "grid":
        return
    arms = {family: valid.configs_by_arm[family] for family in study.space.arms}
    cells = {family: distinct_configs(arm) or arm.region.grid_size for family, arm in arms.items()}
    largest = max(cells, key=cells.__getitem__)
    if cells[largest] > search.trials_per_arm:
        yield (
            f"The grid of {largest} has {cells[largest]:,} cells, and only {search.trials_per_arm:,} of them will be "
            f"trained. Give --trials {cells[largest]} for all."
        )
