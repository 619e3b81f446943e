"""`--dry-run`: what a launch would train."""

import json
from typing import Any

from search_spaces.load.messages import show
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Arm, Space
from search_spaces.validate.arms import ArmConfigs
from study import outlook
from study.analysis.formats import duration
from study.cli.terminal import console, table
from study.opening import read_for_launch, study_to_run
from study.options import Options
from study.record.entries import Study


def _search_trials(space: Space, found: ArmConfigs) -> int:
    """Those of one search, which ends early once it has tried every configuration."""
    if not found.region.ranges:
        return 0
    return min(space.search.trials_per_arm, outlook.distinct_configs(found) or space.search.trials_per_arm)


def _arm_plan(study: Study, arm: Arm, found: ArmConfigs) -> dict[str, Any]:
    """The arm's entry in the JSON document. Each size is a pair: the least and the most."""
    return {
        "parameters": found.span("parameters"),
        "steps": found.span("steps"),
        "flops": found.span("flops"),
        "search_trials": study.space.search.repeats * _search_trials(study.space, found),
        "confirm_trials": len(study.confirm_plan),
        "settings": flatten(arm.model_dump(exclude={"published"}, exclude_none=True)),
    }


def _most_flops(plans: dict[str, dict[str, Any]]) -> float:
    total = 0.0
    for plan in plans.values():
        _, most_per_trial = plan["flops"]
        total += (plan["search_trials"] + plan["confirm_trials"]) * most_per_trial
    return total


def _span(ends: tuple[float, float], form: str) -> str:
    least = format(ends[0], form)
    most = format(ends[1], form)
    return least if least == most else f"{least} to {most}"


def _print_plans(plans: dict[str, dict[str, Any]], families: list[str]) -> None:
    lines = []
    for name in families:
        lines.append(name)
        for path, value in sorted(plans[name]["settings"].items()):
            if value not in ({}, []):
                lines.append(f"  {path}: {show(value)}")
        lines.append("")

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
    study = study_to_run(valid, folder)
    notices += outlook.notices(study, valid)
    contenders = study.contenders
    plans = {name: _arm_plan(study, contenders[name].arm, found) for name, found in valid.configs_by_arm.items()}
    most_flops = _most_flops(plans)

    timing: dict[str, float] = {}
    if timed:
        from study.estimate import estimate

        searches = {name: plan["search_trials"] for name, plan in plans.items()}
        seconds, workers = estimate(valid, study, searches, options.request)
        timing = {"seconds": seconds, "workers": workers}

    if as_json:
        print(
            json.dumps(
                {"study": str(folder.path), "most_flops": most_flops, **timing, "arms": plans, "notices": notices}
            )
        )
        return
    _print_plans(plans, list(study.space.arms))
    out = console()
    for notice in notices:
        out.print(f"\n{notice}", soft_wrap=True)
    out.print(f"\nAt most {most_flops:.3g} FLOPs in all, into {folder.path}. Nothing was started.", soft_wrap=True)
    if timed:
        out.print(f"It takes about {duration(seconds)} on this machine, {workers} trials at a time.")
