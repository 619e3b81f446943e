"""Compares a space, or a section of it, with the one that a study has stored."""

from collections.abc import Collection

from pydantic import BaseModel

from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import Space

_NO_EFFECT_ON_A_TRIAL = (
    *("name", "question", "notes", "checkpoints"),
    *("search.trials_per_arm", "search.repeats", "search.max_repeats", "confirm.seeds"),
)
_NO_EFFECT_IN_AN_ARM = ("about", "train.backend")


def differences_between(
    before: BaseModel, after: BaseModel, prefix: str, ignored: Collection[str], written: Collection[str]
) -> list[str]:
    """A phrase for each setting that differs, such as "eval.seed was 0 and is now 1".

    `prefix` is the path of the two sections in the space, and `ignored` are paths within them. Only the settings that
    a user has `written` count, since a study keeps its defaults.
    """
    old = flatten(before.model_dump(mode="json", exclude_none=True))
    new = flatten(after.model_dump(mode="json", exclude_none=True))
    return [
        f"{prefix}{path} was {old.get(path, 'unset')} and is now {new.get(path, 'unset')}"
        for path in old | new
        if old.get(path, {}) != new.get(path, {}) and not within(path, ignored) and within(f"{prefix}{path}", written)
    ]


def is_unedited(stored: Space, new: Space, written: Collection[str]) -> bool:
    """Whether the new space differs from the stored one only in its texts, its counts of trials and the like."""
    outside_the_arms = differences_between(stored, new, "", (*_NO_EFFECT_ON_A_TRIAL, "arms"), written)
    if outside_the_arms or stored.arms.keys() != new.arms.keys():
        return False
    return not any(
        differences_between(stored.arms[name], arm, f"arms.{name}.", _NO_EFFECT_IN_AN_ARM, written)
        for name, arm in new.arms.items()
    )
