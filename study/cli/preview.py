"""`--dry-run`: what a launch would train."""

import json
from dataclasses import replace
from typing import Any

from search_spaces.load.messages import show
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Space
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.changes import continued
from search_spaces.validate.space import ValidSpace
from study.analysis.formats import duration
from study.cli.terminal import console, table
from study.options import Options
from study.record.folder import Folder


def _search_trials(space: Space, found: ArmConfigs) -> int:
    if not found.region.ranges:
        return 0
    if found.region.discrete and found.complete:  # The search ends once it has tried every configuration.
        distinct = len({config.id for config in found.configs})
        return min(space.search.trials_per_arm, distinct)
    return space.search.trials_per_arm


def _space_to_run(valid: ValidSpace, folder: Folder) -> Space:
    """If the folder holds a study already, a launch would continue it."""
    if not folder.ledger_path.exists():
        return valid.space
    snapshot = folder.snapshot(running=False)
    if not snapshot.trials:
        return valid.space
    return continued(snapshot.study.space, valid.space, {*snapshot.study.written, *valid.written})


def _arm_plan(space: Space, name: str, found: ArmConfigs) -> dict[str, Any]:
    """The arm's entry in the JSON document. Each size is a pair: the least and the most."""
    return {
        "parameters": found.span("parameters"),
        "steps": found.span("steps"),
        "flops": found.span("flops"),
        "search_trials": _search_trials(space, found),
        "confirm_trials": space.confirm.seeds,
        "settings": flatten(space.arms[name].model_dump(exclude={"published"}, exclude_none=True)),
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


def _print_plans(plans: dict[str, dict[str, Any]]) -> None:
    lines = []
    for name, plan in plans.items():
        lines.append(name)
        for path, value in sorted(plan["settings"].items()):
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
    valid = options.read()
    folder = options.folder(valid)
    space = _space_to_run(valid, folder)
    plans = {name: _arm_plan(space, name, found) for name, found in valid.configs_by_arm.items()}
    most_flops = _most_flops(plans)

    timing: dict[str, float] = {}
    if timed:
        from study.estimate import estimate

        searches = {name: plan["search_trials"] for name, plan in plans.items()}
        seconds, workers = estimate(replace(valid, space=space), searches, options.request)
        timing = {"seconds": seconds, "workers": workers}

    if as_json:
        print(json.dumps({"study": str(folder.path), "most_flops": most_flops, **timing, "arms": plans}))
        return
    _print_plans(plans)
    out = console()
    out.print(f"\nAt most {most_flops:.3g} FLOPs in all, into {folder.path}. Nothing was started.", soft_wrap=True)
    if timed:
        out.print(f"It takes about {duration(seconds)} on this machine, {workers} trials at a time.")
