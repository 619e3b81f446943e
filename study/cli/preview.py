"""`--dry-run`: what a launch would train."""

import json
from typing import Any

from search_spaces.load.messages import show
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Arm, Space
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import duration, size
from study.cli.terminal import console, table
from study.record.entries import Study
from study.record.schedule import most_work
from study.record.standings import standings
from study.session import disk_space, preflight
from study.session.growth import Plan
from study.session.opening import plan_launch, read_for_launch
from study.session.options import Options
from study.tracking.store import Store


def _search_trials(space: Space, found: ArmConfigs) -> int:
    """Those of one search, which ends early once it has tried every configuration."""
    if not found.region.ranges:
        return 0
    return min(space.search.trials_per_arm, preflight.distinct_configs(found) or space.search.trials_per_arm)


def _arm_plan(study: Study, arm: Arm, found: ArmConfigs, searches: int, confirms: int) -> dict[str, Any]:
    """The arm's entry in the JSON document. Each size is a pair: the least and the most."""
    return {
        "parameters": found.span("parameters"),
        "steps": found.span("steps"),
        "flops": found.span("flops"),
        "search_trials": searches * _search_trials(study.space, found),
        "confirm_trials": confirms,
        "settings": flatten(arm.model_dump(exclude={"published"}, exclude_none=True)),
    }


def _trials_left(plan: Plan, plans: dict[str, dict[str, Any]]) -> dict[str, tuple[int, int]]:
    """Each arm's search trials and confirm trials that are still to be trained."""
    left = {}
    for row in standings(plan.study, plan.trials):
        searched, confirmed = (sum(trial.kept for trial in own) for own in (row.search, row.confirm))
        to_search = max(0, plans[row.arm]["search_trials"] - searched)
        # A search that goes on may find a new winner, which is then confirmed on every seed.
        left[row.arm] = (to_search, plans[row.arm]["confirm_trials"] - (0 if to_search else confirmed))
    return left


def _timing(valid: ValidSpace, plan: Plan, left: dict[str, tuple[int, int]], options: Options) -> dict[str, float]:
    """A study that decides when to stop gets two: for what it must do, and for all repeats up the whole ladder."""
    from study.session.estimate import estimate

    study = plan.study
    if not study.space.confirm.settles:
        [seconds], workers = estimate(valid, study, [left], options.request)
        return {"seconds": seconds, "workers": workers}
    least = {}
    most = {}
    for row in standings(study, plan.trials):
        searched, confirmed = (sum(trial.kept for trial in own) for own in (row.search, row.confirm))
        least[row.arm] = (row.search_planned - searched, row.confirm_planned - confirmed)
        most[row.arm] = least[row.arm] if row.share in study.further_shares else left[row.arm]
    (seconds, most_seconds), workers = estimate(valid, study, [least, most], options.request)
    return {"seconds": seconds, "most_seconds": most_seconds, "workers": workers}


def _flops(plans: dict[str, dict[str, Any]], trials: dict[str, tuple[int, int]]) -> float:
    """The most that these trials can take."""
    return sum(sum(counts) * plans[name]["flops"][1] for name, counts in trials.items())


def _span(ends: tuple[float, float], form: str) -> str:
    least = format(ends[0], form)
    most = format(ends[1], form)
    return least if least == most else f"{least} to {most}"


def _print_plans(plans: dict[str, dict[str, Any]], families: list[str]) -> None:
    settings = [plans[name]["settings"] for name in families]
    lines = []
    for name, own in zip(families, settings, strict=True):
        lines.append(name)
        for path, value in sorted(own.items()):
            if value not in ({}, []):
                mark = " " if all(other.get(path) == value for other in settings) else "*"
                lines.append(f"{mark} {path}: {show(value)}")
        lines.append("")
    if len(families) > 1:
        lines += ["* marks the settings in which the arms differ.", ""]

    rows = table("arm", "search + confirm trials", "parameters", "steps", "FLOPs a trial")
    for name, plan in plans.items():
        trials = f"{plan['search_trials']} + {plan['confirm_trials']}"
        parameters = _span(plan["parameters"], ",")
        rows.add_row(name, trials, parameters, _span(plan["steps"], ","), _span(plan["flops"], ".3g"))

    out = console()
    out.print("\n".join(lines), soft_wrap=True)
    out.print(rows)


def print_preview(options: Options, as_json: bool, timed: bool) -> None:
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
    plans = {
        name: _arm_plan(study, contenders[name].arm, valid.configs_by_arm[name], *counts)
        for name, counts in most_work(study, plan.trials).items()
    }
    left = _trials_left(plan, plans)
    most_flops = _flops(plans, {name: (own["search_trials"], own["confirm_trials"]) for name, own in plans.items()})
    most_bytes = disk_space.bytes_needed(plan, valid, at_most=True)
    flops_left = _flops(plans, left)

    timing = _timing(valid, plan, left, options) if timed else {}

    if as_json:
        growth = {"changes": plan.changes, **plan.counts(), "flops_to_train": flops_left}
        document = {"study": str(folder.path), "most_flops": most_flops, **timing, "arms": plans}
        print(json.dumps(document | {"notices": notices, "growth": growth, "most_bytes": most_bytes}))
        return
    on_the_ladder = {name: own for name, own in plans.items() if contenders[name].share not in study.further_shares}
    _print_plans(on_the_ladder, list(study.space.arms))
    if study.space.confirm.settles:
        notices.insert(0, _how_it_settles(study))
    out = console()
    for notice in notices:
        out.print(f"\n{notice}", soft_wrap=True)
    amount = f"{flops_left:.3g} more FLOPs" if plan.trials else f"{most_flops:.3g} FLOPs in all"
    out.print(
        f"\nAt most {amount} and {size(most_bytes)} of checkpoints, into {folder.path}. Nothing was started.",
        soft_wrap=True,
    )
    if timing:
        seconds = duration(timing["seconds"])
        time = (
            f"between {seconds} and {duration(timing['most_seconds'])}"
            if "most_seconds" in timing
            else f"about {seconds}"
        )
        out.print(f"It takes {time} on this machine, {timing['workers']} trials at a time.")


def _how_it_settles(study: Study) -> str:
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
