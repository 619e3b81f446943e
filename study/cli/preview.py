"""`study launch --dry-run`: shows what a launch would train."""

import json
from typing import Any, NamedTuple

from search_spaces.load.messages import show
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Arm, Space
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import duration, size
from study.cli.terminal import console, table
from study.record.entries import Study
from study.record.schedule import most_work
from study.record.standings import Standing, standings
from study.session import disk_space, preflight
from study.session.growth import Plan
from study.session.opening import plan_launch, read_for_launch
from study.session.options import Options
from study.tracking.store import Store


class _ArmPlan(NamedTuple):
    """An arm's entry in the JSON document. The first three fields are the least and the most for one trial."""

    parameters: tuple[float, float]
    steps: tuple[float, float]
    flops: tuple[float, float]
    search_trials: int
    confirm_trials: int
    settings: dict[str, Any]


_TrialCounts = dict[str, tuple[int, int]]
"""The number of search trials and of confirm trials, by arm."""


def _trials_per_search(space: Space, configs: ArmConfigs) -> int:
    """The number of trials in one search of an arm. A search ends early once it has tried every configuration."""
    if not configs.region.ranges:
        return 0
    return min(space.search.trials_per_arm, preflight.distinct_configs(configs) or space.search.trials_per_arm)


def _arm_plan(study: Study, arm: Arm, configs: ArmConfigs, searches: int, confirms: int) -> _ArmPlan:
    return _ArmPlan(
        parameters=configs.span("parameters"),
        steps=configs.span("steps"),
        flops=configs.span("flops"),
        search_trials=searches * _trials_per_search(study.space, configs),
        confirm_trials=confirms,
        settings=flatten(arm.model_dump(exclude={"published"}, exclude_none=True)),
    )


def _trials_done(row: Standing) -> tuple[int, int]:
    """How many of an arm's search trials and confirm trials need no more training."""
    return sum(trial.kept for trial in row.search), sum(trial.kept for trial in row.confirm)


def _trials_left(plan: Plan, arm_plans: dict[str, _ArmPlan]) -> _TrialCounts:
    """The most trials that each arm may still train."""
    left = {}
    for row in standings(plan.study, plan.trials):
        searched, confirmed = _trials_done(row)
        to_search = max(0, arm_plans[row.arm].search_trials - searched)
        # A search that goes on may find a new winner, which is then confirmed on every seed.
        left[row.arm] = (to_search, arm_plans[row.arm].confirm_trials - (0 if to_search else confirmed))
    return left


def _timing(valid: ValidSpace, plan: Plan, left: _TrialCounts, options: Options) -> dict[str, float]:
    """The estimated `seconds` of the launch, and the `workers` that they assume.

    For a study that decides itself when to stop, `seconds` is for the trials that are planned so far, and
    `most_seconds` for every repeat at every budget of the ladder.
    """
    from study.session.estimate import estimate

    study = plan.study
    if not study.space.confirm.settles:
        [seconds], workers = estimate(valid, study, [left], options.request)
        return {"seconds": seconds, "workers": workers}
    least = {}
    most = {}
    for row in standings(study, plan.trials):
        searched, confirmed = _trials_done(row)
        least[row.arm] = (row.search_planned - searched, row.confirm_planned - confirmed)
        most[row.arm] = least[row.arm] if row.share in study.further_shares else left[row.arm]
    (seconds, most_seconds), workers = estimate(valid, study, [least, most], options.request)
    return {"seconds": seconds, "most_seconds": most_seconds, "workers": workers}


def _most_flops(arm_plans: dict[str, _ArmPlan], trials: _TrialCounts) -> float:
    """The FLOPs of these trials, if each has its arm's costliest configuration."""
    return sum(sum(counts) * arm_plans[name].flops[1] for name, counts in trials.items())


def _format_range(ends: tuple[float, float], form: str) -> str:
    least = format(ends[0], form)
    most = format(ends[1], form)
    return least if least == most else f"{least} to {most}"


def _print_plans(arm_plans: dict[str, _ArmPlan], families: list[str]) -> None:
    """Prints each family's settings, and then a table with a row for each arm."""
    all_settings = [arm_plans[name].settings for name in families]
    lines = []
    for name, settings in zip(families, all_settings, strict=True):
        lines.append(name)
        for path, value in sorted(settings.items()):
            if value not in ({}, []):
                mark = " " if all(other.get(path) == value for other in all_settings) else "*"
                lines.append(f"{mark} {path}: {show(value)}")
        lines.append("")
    if len(families) > 1:
        lines += ["* marks the settings in which the arms differ.", ""]

    rows = table("arm", "search + confirm trials", "parameters", "steps", "FLOPs a trial")
    for name, arm in arm_plans.items():
        trials = f"{arm.search_trials} + {arm.confirm_trials}"
        parameters = _format_range(arm.parameters, ",")
        rows.add_row(name, trials, parameters, _format_range(arm.steps, ","), _format_range(arm.flops, ".3g"))

    out = console()
    out.print("\n".join(lines), soft_wrap=True)
    out.print(rows)


def print_preview(options: Options, as_json: bool, timed: bool) -> None:
    """Prints what a launch with these options would do. With `timed`, it also estimates how long that takes."""
    valid, folder, notices = read_for_launch(options)
    storage = options.check(folder)
    plan = plan_launch(valid, folder, redo=options.redo)
    study = plan.study
    study.storage = storage.location if storage else study.storage
    store = Store.choose(folder.path.parent, options.tracking_uri, study.tracking_uri)
    notices += preflight.notices(plan, valid) + disk_space.notices(plan, valid, folder, store)
    if plan.trials and not plan.changes:
        notices.append(plan.summary())
    contenders = study.contenders
    arm_plans = {
        name: _arm_plan(study, contenders[name].arm, valid.configs_by_arm[name], searches, confirms)
        for name, (searches, confirms) in most_work(study, plan.trials).items()
    }
    all_trials = {name: (arm.search_trials, arm.confirm_trials) for name, arm in arm_plans.items()}
    left = _trials_left(plan, arm_plans)
    most_flops = _most_flops(arm_plans, all_trials)
    most_bytes = disk_space.bytes_needed(plan, valid, at_most=True)
    flops_left = _most_flops(arm_plans, left)

    timing = _timing(valid, plan, left, options) if timed else {}

    if as_json:
        document = {
            "study": str(folder.path),
            "most_flops": most_flops,
            **timing,
            "arms": {name: arm._asdict() for name, arm in arm_plans.items()},
            "notices": notices,
            "growth": {"changes": plan.changes, **plan.counts(), "flops_to_train": flops_left},
            "most_bytes": most_bytes,
        }
        print(json.dumps(document))
        return
    on_the_ladder = {name: arm for name, arm in arm_plans.items() if contenders[name].share not in study.further_shares}
    _print_plans(on_the_ladder, list(study.space.arms))
    if study.space.confirm.settles:
        notices.insert(0, _stopping_rule(study))
    out = console()
    for notice in notices:
        out.print(f"\n{notice}", soft_wrap=True)
    amount = f"{flops_left:.3g} more FLOPs" if plan.trials else f"{most_flops:.3g} FLOPs in all"
    out.print(
        f"\nAt most {amount} and {size(most_bytes)} of checkpoints, into {folder.path}. Nothing was started.",
        soft_wrap=True,
    )
    if timing:
        time = f"about {duration(timing['seconds'])}"
        if "most_seconds" in timing:
            time = f"between {duration(timing['seconds'])} and {duration(timing['most_seconds'])}"
        out.print(f"It takes {time} on this machine, {timing['workers']} trials at a time.")


def _stopping_rule(study: Study) -> str:
    """A notice on how many repeats and budgets a study may use, if it decides itself when to stop."""
    space = study.space
    text = (
        f"These counts are the most. Each family gets {space.first_repeats} repeats, and up to {space.most_repeats} "
        "while one of its intervals is too wide."
    )
    if study.further_shares:
        shares = [1.0, *space.ladder, *study.further_shares]
        text += " A repeat stops at the first budget that reaches the target, which may be "
        text += f"from {min(shares):g} to {max(shares):g} times the full one."
    return text
