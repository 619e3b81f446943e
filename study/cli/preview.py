"""`--dry-run`: what a launch would train."""

import json
from dataclasses import replace
from typing import Any

from search_spaces.load.messages import show
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Space
from search_spaces.validate.arms import ArmConfigs
from search_spaces.validate.changes import continued
from study.analysis.formats import duration
from study.cli.progress import console, table
from study.options import Options


def _search_trials(space: Space, found: ArmConfigs) -> int:
    if not found.region.ranges:
        return 0
    whole = found.region.discrete and found.complete
    return (
        min(space.search.trials_per_arm, len({c.id for c in found.configs})) if whole else space.search.trials_per_arm
    )


def _span(ends: tuple[float, float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in ends))


def print_preview(options: Options, as_json: bool, timed: bool) -> None:
    valid = options.read()
    space, folder = valid.space, options.folder(valid)
    if folder.ledger_path.exists() and (snapshot := folder.snapshot(running=False)).trials:
        space = continued(snapshot.study.space, space, {*snapshot.study.written, *valid.written})
    searches = {name: _search_trials(space, found) for name, found in valid.configs_by_arm.items()}
    arms: dict[str, dict[str, Any]] = {
        name: {
            **{quantity: found.span(quantity) for quantity in ("parameters", "steps", "flops")},
            "search_trials": searches[name],
            "confirm_trials": space.confirm.seeds,
            "settings": flatten(space.arms[name].model_dump(exclude={"published"}, exclude_none=True)),
        }
        for name, found in valid.configs_by_arm.items()
    }
    rows = table("arm", "search + confirm trials", "parameters", "steps", "FLOPs a trial")
    out, total, lines = console(), 0.0, []
    for name, found in valid.configs_by_arm.items():
        search, settings = searches[name], arms[name]["settings"]
        total += (search + space.confirm.seeds) * found.span("flops")[1]
        spans = (_span(found.span(key), form) for key, form in (("parameters", ","), ("steps", ","), ("flops", ".3g")))
        rows.add_row(name, f"{search} + {space.confirm.seeds}", *spans)
        lines += [
            name,
            *(f"  {path}: {show(value)}" for path, value in sorted(settings.items()) if value not in ({}, [])),
            "",
        ]
    timing: dict[str, float] = {}
    if timed:
        from study.estimate import estimate

        timing["seconds"], timing["workers"] = estimate(replace(valid, space=space), searches, options.request)
    if as_json:
        print(json.dumps({"study": str(folder.path), "most_flops": total, **timing, "arms": arms}))
        return
    out.print("\n".join(lines), soft_wrap=True)
    out.print(rows)
    out.print(f"\nAt most {total:.3g} FLOPs in all, into {folder.path}. Nothing was started.", soft_wrap=True)
    if timing:
        out.print(
            f"It takes about {duration(timing['seconds'])} on this machine, {timing['workers']} trials at a time."
        )
