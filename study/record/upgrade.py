"""Brings the entries of older ledgers into the current format. No other code asks which version wrote a ledger.

Each `upgrade_` function changes the JSON of one entry in place. `version` is the format that the entry was stored in.
"""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean, mode
from typing import Any

from search_spaces.spec.former_defaults import OF_FORMAT_2, record_defaults_of_format_2, record_shared_start
from search_spaces.spec.metrics import INFERENCE_FLOPS, VALIDATION_LOSS, on_test
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Eval
from study.record.entries import Trial
from study.training.interface import Score
from tasks.errors import BadInput
from tasks.reading.files import Files

Json = dict[str, Any]


def upgrade_study(study: Json, version: int, trials: list[Json], folder: Path) -> None:
    """Makes the study go on as it began, with the defaults of its format. `folder` holds its ledger."""
    for space in _versions(study):
        if version == 1:
            space.setdefault("eval", {}).setdefault("splits", "streams")
        for entry in [*space.get("eval", {}).get("val", []), *space.get("eval", {}).get("test", [])]:
            _upgrade_slice(entry)
        for arm in space["arms"].values():
            if version == 1:
                record_shared_start(arm)
            record_defaults_of_format_2(arm)
    study["defaults"] = OF_FORMAT_2.model_dump()
    study["home"] = study.get("home") or str(folder.parent / study["name"])
    if study.get("precision", "auto") == "auto":
        study["precision"] = _precision_so_far(trials)


def _precision_so_far(trials: list[Json]) -> str:
    """What `auto` has stood for in most trials, or "auto" if none has trained. Version 0.1.0 had only float32."""
    begun = [trial for trial in trials if trial.get("steps") and not trial.get("superseded")]
    automatic = [trial for trial in begun if trial["settings"].get("train.precision", "auto") == "auto"]
    return mode([trial.get("precision") or "float32" for trial in automatic] or ["auto"])


def upgrade_launch(launch: Json) -> None:
    """Reads the launch's space, scale and settings from its command line, which is all that it recorded of them."""
    try:
        words = shlex.split(launch["command"].removeprefix("python -m study.launch"))
    except ValueError:  # removing a credential took a closing quote with it
        return
    flags = list(zip(words[::2], words[1::2], strict=False))
    launch["space"] = dict(flags).get("--space", "")
    launch["scale"] = dict(flags).get("--scale")
    launch["settings"] = [value for flag, value in flags if flag == "--set"]


def upgrade_trial(trial: Json, version: int, study: Json, last_metrics: dict[str, float]) -> None:
    if version == 1:
        _upgrade_trial_of_format_1(trial, study, last_metrics)
    for entry in trial.get("scored_on", []):
        _upgrade_slice(entry)
    stored = flatten(trial["config"])
    record_defaults_of_format_2(trial["config"])
    trial["settings"] |= {path: value for path, value in flatten(trial["config"]).items() if path not in stored}


def _upgrade_trial_of_format_1(trial: Json, study: Json, last_metrics: dict[str, float]) -> None:
    trial["donors"] = trial.pop("loans", [])
    for checkpoint in [*trial["checkpoints"], *(donor["checkpoint"] for donor in trial["donors"])]:
        checkpoint["borrowed_at"] = checkpoint.pop("lends", [])
    if trial.get("validation_loss") is None:
        trial["validation_loss"] = last_metrics.get(VALIDATION_LOSS)
    if record_shared_start(trial["config"]):
        trial["settings"].setdefault("train.shared_start", True)
    trial["scored_on"] = _slices_scored(trial, study)
    trial["unscored"] = []  # it listed slices, and the next launch finds their metrics


def _upgrade_slice(entry: Json) -> None:
    """A slice's options were stored as written, and `true` passed for the number 1."""

    def as_numbers(value: Any) -> Any:
        if isinstance(value, list):
            return [as_numbers(each) for each in value]
        if isinstance(value, dict):
            return {key: as_numbers(each) for key, each in value.items()}
        return int(value) if isinstance(value, bool) else value

    for key in entry.keys() & {"unrolls", "examples", "temperature", "samples", "exit"}:
        entry[key] = as_numbers(entry[key])


def _versions(study: Json) -> list[Json]:
    return [*(version["space"] for version in study.get("earlier", [])), study["space"]]


def _slices_scored(trial: Json, study: Json) -> list[Json]:
    """The entries of `eval.test` that a trial of format 1 was scored on.

    Format 1 kept a metric's first score, whereas today the last slice with that metric counts. So the slices that were
    scored first come last.
    """
    replaced_before_its_end = sum(version["until"] <= (trial.get("ended") or 0) for version in study.get("earlier", []))
    slices_at_its_end, *later = (space["eval"].get("test", []) for space in _versions(study)[replaced_before_its_end:])
    if not trial.get("scored_again"):
        return list(slices_at_its_end)
    added = [entry for entries in reversed(later) for entry in entries if entry not in trial["unscored"]]
    default_slice: Json = {}
    return [*added, default_slice, *slices_at_its_end]


def supply_unrecorded(trials: Iterable[Trial], evaluation: Eval, files: Files) -> None:
    """Gives the scored trials of version 0.1.0 their `hardest` and their inference FLOPs, which it did not record.

    Both are worked out from the trial's model and task, which may need a plug-in that is not trusted yet. So this is
    done for each snapshot, and not once and for all when the ledger is upgraded.
    """
    for trial in trials:
        if trial.scores and trial.hardest is None:
            with suppress(BadInput):
                _supply_from_the_config(trial, evaluation, files)


def _supply_from_the_config(trial: Trial, evaluation: Eval, files: Files) -> None:
    # These import torch, which no later study needs in order to open.
    from models.loop import Run
    from search_spaces.spec.trial import TrialConfig

    config = TrialConfig.of(trial.config, files)
    trial.hardest = config.trained.hardest
    # No loop of that version halts, and the cost is linear between the easiest and the hardest level.
    levels = config.task.changed(evaluation.task).levels()
    unroll_counts = [config.model.loop.scored(level) for level in (levels[0], levels[-1])]
    flops = fmean(config.forward_flops(config.example(), Run(unrolls)) for unrolls in unroll_counts)
    trial.scores.setdefault(on_test(INFERENCE_FLOPS), Score.exact(flops))
