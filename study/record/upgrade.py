"""Entries of older ledgers in today's form. No other code asks which version wrote a ledger.

An `upgrade_` function changes the JSON of one entry in place. The functions at the end supply what version 0.1.0 did
not record. That takes a model or a task to work out, so they are called only by whoever needs it.
"""

from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING, Any

from search_spaces.spec.former_defaults import OF_FORMAT_2, record_defaults_of_format_2, record_shared_start
from search_spaces.spec.metrics import INFERENCE_FLOPS, VALIDATION_LOSS, on_test
from search_spaces.spec.paths import flatten
from search_spaces.spec.schema import Eval
from study.record.entries import Trial

if TYPE_CHECKING:
    from search_spaces.spec.trial import TrialConfig

Json = dict[str, Any]


def upgrade_study(study: Json, version: int) -> None:
    """A study goes on as it began: with the defaults of the format `version` in which it was stored."""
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
    """Format 1 kept the first score that a metric got, and of several slices that give one the last counts."""
    outlived = sum(version["until"] <= (trial.get("ended") or 0) for version in study.get("earlier", []))
    at_its_end, *later = (space["eval"].get("test", []) for space in _versions(study)[outlived:])
    if not trial.get("scored_again"):
        return list(at_its_end)
    added = [entry for entries in reversed(later) for entry in entries if entry not in trial["unscored"]]
    default_slice: Json = {}
    return [*added, default_slice, *at_its_end]


def hardest_trained(trial: Trial, config_of: Callable[[Trial], "TrialConfig"]) -> int:
    return trial.hardest or config_of(trial).trained.hardest


def inference_flops(trial: Trial, config_of: Callable[[Trial], "TrialConfig"], evaluation: Eval) -> float:
    """Of the default test slice. The loops of version 0.1.0 all had set counts."""
    if score := trial.scores.get(on_test(INFERENCE_FLOPS)):
        return score.value
    from models.loop import Run

    config = config_of(trial)
    levels = config.task.changed(evaluation.task).levels()
    ends = [config.model.loop.scored(level) for level in (levels[0], levels[-1])]  # the cost is linear in between
    return fmean(config.forward_flops(config.example(), Run(unrolls)) for unrolls in ends)
