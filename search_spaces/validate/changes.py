"""What may change in a space when its study continues."""

from collections.abc import Collection
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import Arm, Space

_FREE = ("name", "question", "notes", "checkpoints", "search.trials_per_arm", "confirm.seeds", "confirm.mode")
_FREE_IN_AN_ARM = ("published", "train.backend")


def _meaning(space: Space) -> dict[str, Any]:
    flat = flatten(space.model_dump(mode="json"))
    free = [*_FREE, *(f"arms.{arm}.{path}" for arm in space.arms for path in _FREE_IN_AN_ARM)]
    return {path: value for path, value in flat.items() if not within(path, free) and value != {}}


def continued(stored: Space, new: Space, written: Collection[str]) -> Space:
    """The stored space, with the new one's words, checkpoint settings, and further trials and seeds.

    `written` are the paths that either of them set. One that neither did is a default, which the study keeps
    as it was, whatever it has become since.
    """
    before, after = _meaning(stored), _meaning(new)
    changes = [f"the arm {arm} is {'new' if arm in new.arms else 'gone'}" for arm in {*stored.arms} ^ {*new.arms}]
    changes = sorted(changes) or [
        f"{path} was {before.get(path, 'unset')} and is now {after.get(path, 'unset')}"
        for path in before | after
        if before.get(path) != after.get(path) and within(path, written)
    ]
    if (stored.asha is None) != (new.asha is None):
        changes = [f"asha is now switched {'on' if new.asha else 'off'}"]
    if changes:
        more = f" (and {len(changes) - 3} more)" if len(changes) > 3 else ""
        raise BadInput(
            f"This study was started with another space: {'; '.join(changes[:3])}{more}. "
            "To continue it, undo that or give --space the space.yaml in its folder. "
            "To run the changed space, give it a study of its own with --name."
        )
    trials = max(stored.search.trials_per_arm, new.search.trials_per_arm)
    seeds = max(stored.confirm.seeds, new.confirm.seeds)
    mode = new.confirm.mode or stored.confirm.mode
    update = {
        "question": new.question,
        "notes": new.notes,
        "checkpoints": new.checkpoints,
        "search": stored.search.model_copy(update={"trials_per_arm": trials}),
        "confirm": stored.confirm.model_copy(update={"seeds": seeds, "mode": mode}),
        "arms": {name: _continued_arm(arm, new.arms[name]) for name, arm in stored.arms.items()},
    }
    return stored.model_copy(update=update)


def _continued_arm(stored: Arm, new: Arm) -> Arm:
    train = stored.train | {"backend": new.train["backend"]}
    return stored.model_copy(update={"published": new.published, "train": train})
