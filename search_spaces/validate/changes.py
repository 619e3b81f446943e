"""What may change in a space when its study continues."""

from collections.abc import Collection
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import Arm, Confirm, Space

_FREE = ("name", "question", "notes", "checkpoints", "ladder", "search.trials_per_arm", "search.repeats", "confirm")
_FREE_IN_AN_ARM = ("published", "train.backend")
_CHANGES_NAMED = 3


def continued(stored: Space, new: Space, written: Collection[str]) -> Space:
    """The stored space with the new one's words, checkpoint settings and comparisons, and with all that it adds.

    `written` are the paths that either of them set. One that neither did is a default, which the study keeps
    as it was, whatever it has become since.
    """
    changes = _refused_changes(stored, new, written)
    if changes:
        more = f" (and {len(changes) - _CHANGES_NAMED} more)" if len(changes) > _CHANGES_NAMED else ""
        raise BadInput(
            f"This study was started with another space: {'; '.join(changes[:_CHANGES_NAMED])}{more}. "
            "To continue it, undo that or give --space the space.yaml in its folder. "
            "To run the changed space, give it a study of its own with --name."
        )
    search = {
        "trials_per_arm": max(stored.search.trials_per_arm, new.search.trials_per_arm),
        "repeats": max(stored.search.repeats, new.search.repeats),
    }
    update = {
        "question": new.question,
        "notes": new.notes,
        "checkpoints": new.checkpoints,
        "ladder": list(dict.fromkeys([*stored.ladder, *new.ladder])),
        "search": stored.search.model_copy(update=search),
        "confirm": new.confirm.model_copy(update={"seeds": max(stored.confirm.seeds, new.confirm.seeds)}),
        "arms": {name: _continued_arm(arm, new.arms[name]) for name, arm in stored.arms.items()},
    }
    return stored.model_copy(update=update)


def asks_another_question(stored: Confirm, new: Confirm) -> bool:
    """Whether the verdicts rest on other comparisons."""
    return stored.model_dump(exclude={"seeds"}) != new.model_dump(exclude={"seeds"})


def _refused_changes(stored: Space, new: Space, written: Collection[str]) -> list[str]:
    if (stored.asha is None) != (new.asha is None):
        return [f"asha is now switched {'on' if new.asha else 'off'}"]
    other_arms = stored.arms.keys() ^ new.arms.keys()
    if other_arms:
        return sorted(f"the arm {arm} is {'new' if arm in new.arms else 'gone'}" for arm in other_arms)
    before = _binding_settings(stored)
    after = _binding_settings(new)
    return [
        f"{path} was {before.get(path, 'unset')} and is now {after.get(path, 'unset')}"
        for path in before | after
        if before.get(path) != after.get(path) and within(path, written)
    ]


def _binding_settings(space: Space) -> dict[str, Any]:
    flat = flatten(space.model_dump(mode="json"))
    free = [*_FREE, *(f"arms.{arm}.{path}" for arm in space.arms for path in _FREE_IN_AN_ARM)]
    return {path: value for path, value in flat.items() if not within(path, free) and value != {}}


def _continued_arm(stored: Arm, new: Arm) -> Arm:
    train = stored.train | {"backend": new.train["backend"]}
    return stored.model_copy(update={"published": new.published, "train": train})
