"""Entries of older ledgers in today's form. No other code asks which version wrote a ledger.

Each function changes the JSON of one entry in place, and leaves one that is of today as it is.
"""

from typing import Any

from search_spaces.spec.format_1 import record_shared_start

Json = dict[str, Any]


def upgrade_study(study: Json) -> None:
    """A study goes on as it began: with splits that are only streams, and with borrowers that share a start."""
    for space in _versions(study):
        space.setdefault("eval", {}).setdefault("splits", "streams")
        for arm in space["arms"].values():
            record_shared_start(arm)


def upgrade_trial(trial: Json, study: Json) -> None:
    if record_shared_start(trial["config"]):
        trial["settings"].setdefault("train.shared_start", True)
    if "scored_on" not in trial:
        trial["scored_on"] = _slices_scored(trial, study)
        trial["unscored"] = []  # it listed slices, and the next launch finds their metrics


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
