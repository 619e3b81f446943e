"""What an edit of its space does to a study: what it adds, what it sets aside, and what is refused."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from search_spaces.spec import plugins
from search_spaces.spec.bundle import sources_of
from search_spaces.spec.paths import flatten, nest, within
from search_spaces.spec.region import Point, Region
from search_spaces.spec.schema import Arm, Space
from search_spaces.validate.differences import differences_between
from search_spaces.validate.space import ValidSpace
from search_spaces.validate.widening import holds_all_of
from tasks.errors import BadInput, suggest
from tasks.reading.files import Files

_MAY_CHANGE = (
    *("name", "question", "notes", "checkpoints", "ladder", "confirm", "fit", "arms"),
    *("search.trials_per_arm", "search.repeats", "search.max_repeats", "eval.test", "eval.probes"),
)
_MAY_CHANGE_IN_AN_ARM = ("published", "about", "train.backend")
_CHANGES_NAMED = 3


@dataclass
class Growth:
    """A study's space after an edit, and what that edit means for its trials."""

    space: Space
    changes: list[str] = field(default_factory=list)
    """Each change in words, such as "the arm deep was added". Changes to texts and `checkpoints` are left out."""
    widened: dict[str, tuple[Region, Region]] = field(default_factory=dict)
    """The families whose trials count in a larger search: each with its old region and its new one."""
    redone: set[str] = field(default_factory=set)
    """The families whose trials are set aside."""
    other_comparisons: bool = False
    """Whether the edit changes which comparisons the verdicts are about."""


@dataclass(frozen=True)
class Stored:
    """What a study has so far."""

    versions: Sequence[Space]
    """Each space that the study has had, the oldest first."""
    written: Collection[str]
    """The paths that were set. Any other is a default, which the study keeps, whatever it has become since."""
    points: Mapping[str, list[Point]]
    """The points of the trials that count, for each family that has any."""
    files: Files

    def last_with(self, family: str) -> Space | None:
        """The latest version of the space that has this family."""
        return next((space for space in reversed(self.versions) if family in space.arms), None)


def grow(stored: Stored, valid: ValidSpace, redo: Collection[str] = ()) -> Growth:
    """Applies the edited space `valid` to a stored study.

    Raises BadInput for an edit that would make finished trials mean something else, unless `redo` names their arms.
    """
    before = stored.versions[-1]
    new = valid.space
    written = {*stored.written, *valid.written}
    check_redo(redo, new)
    _refuse(list(_changes_to_the_whole_study(stored, valid, written)))

    growth = Growth(new)
    arms = {}
    touched: dict[str, str] = {}  # for each family whose trials the edit affects, the first change in words
    for family, arm in new.arms.items():
        arms[family] = _grown_arm(family, arm, stored, valid, written, growth, touched)
    _touch_borrowers(new, stored, touched, redo, growth)
    if missing := [family for family in touched if family not in redo and family not in growth.widened]:
        flags = " ".join(f"--redo {family}" for family in missing)
        _refuse([touched[family] for family in missing], f"To train again what that touches, add {flags}. ")
    for family in touched.keys() & set(redo):
        arms[family] = new.arms[family]
        growth.widened.pop(family, None)
        growth.redone.add(family)

    growth.space = _merged(before, new, arms)
    growth.changes = [*_in_words(before, growth)]
    removed_arms = before.arms.keys() - new.arms.keys()
    removed_shares = set(before.ladder) - set(new.ladder)
    asked_before, asked = (space.confirm.model_dump(exclude={"seeds", "span", "width"}) for space in (before, new))
    growth.other_comparisons = bool(removed_arms or removed_shares or growth.redone) or asked != asked_before
    return growth


def check_redo(redo: Collection[str], space: Space) -> None:
    for family in redo:
        if family not in space.arms:
            raise BadInput(f"--redo names {family}, which is not an arm. {suggest(family, space.arms)}")


def _refuse(changes: list[str], remedy: str = "") -> None:
    """Raises BadInput that names the changes, if there are any."""
    if changes:
        more = f" (and {len(changes) - _CHANGES_NAMED} more)" if len(changes) > _CHANGES_NAMED else ""
        raise BadInput(
            f"This study was started with another space: {'; '.join(changes[:_CHANGES_NAMED])}{more}. {remedy}"
            "To continue it as it was, undo that or give --space the space.yaml in its folder. "
            "To run the changed space as a study of its own, give it a --name."
        )


def _changes_to_the_whole_study(stored: Stored, valid: ValidSpace, written: Collection[str]) -> Iterator[str]:
    """The changes, in words, to settings that all trials share. No `--redo` can allow them."""
    before = stored.versions[-1]
    new = valid.space
    if (before.asha is None) != (new.asha is None):
        yield f"asha is now switched {'on' if new.asha else 'off'}"
        return
    yield from differences_between(before, new, "", _MAY_CHANGE, written)
    kept = {family: space.arms[family] for family in new.arms if (space := stored.last_with(family))}
    if not kept:
        yield "it had none of these arms"
    elif all(arm.budget != new.arms[family].budget for family, arm in kept.items()):
        family, arm = next(iter(kept.items()))
        yield from differences_between(arm.budget, new.arms[family].budget, "budget.", (), ["budget"])


def _grown_arm(
    family: str,
    arm: Arm,
    stored: Stored,
    valid: ValidSpace,
    written: Collection[str],
    growth: Growth,
    touched: dict[str, str],
) -> Arm:
    """The settings that an arm goes on with.

    If the arm has trials and has changed, this notes the change in `touched`. If those trials still count, because the
    ranges only widened, it notes that in `growth`.
    """
    last = stored.last_with(family)
    if last is None or family not in stored.points:
        return arm
    old = last.arms[family]
    arm = _with_the_defaults_of(old, arm, f"arms.{family}.", written)
    files = valid.files.including(stored.files)
    uses_none = not plugins.uses_a_plugin(arm) and not plugins.uses_a_plugin(old)
    if uses_none or _only_gained_files(old.plugin, arm.plugin, files):
        arm = arm.model_copy(update={"plugin": old.plugin})
    differences = differences_between(old, arm, f"arms.{family}.", _MAY_CHANGE_IN_AN_ARM, written)
    if old.plugin != arm.plugin:
        differences = [f"the plug-in of {family} has changed"]
    if unrecorded := _what_was_not_recorded(family, last, valid.space):
        touched[family] = unrecorded
    elif differences:
        touched[family] = differences[0]
        old_region = Region(old, files)
        new_region = Region(arm, files)
        if old.plugin == arm.plugin and holds_all_of(new_region, old_region, stored.points[family]):
            growth.widened[family] = (old_region, new_region)
            return arm
    train = old.train | {"backend": arm.train["backend"]}
    return old.model_copy(update={"published": arm.published, "about": arm.about, "train": train})


def _with_the_defaults_of(old: Arm, arm: Arm, prefix: str, written: Collection[str]) -> Arm:
    """The arm with the values of `old` for every setting that no user has written."""
    before, now = (flatten(each.model_dump(include={"task", "model", "train"})) for each in (old, arm))
    kept = {path: value for path, value in before.items() if path in now and not within(f"{prefix}{path}", written)}
    return arm.model_copy(update=nest(now | kept))


def _only_gained_files(old: str | None, new: str | None, files: Files) -> bool:
    """Whether the new plug-in has all files of the old one, unchanged."""
    return bool(old and new and sources_of(old, files).items() <= sources_of(new, files).items())


def _what_was_not_recorded(family: str, last: Space, new: Space) -> str:
    """What the new space asks of a family's trials that they could record only while training, in words, or ""."""
    if family in new.eval.probes and family not in last.eval.probes:
        return f"{family} was not probed"
    if points := set(new.borrowed_at(family)) - {1, *last.borrowed_at(family)}:
        return f"{family} did not keep its weights at {min(points):g} of its budget"
    return ""


def _touch_borrowers(
    new: Space, stored: Stored, touched: dict[str, str], redo: Collection[str], growth: Growth
) -> None:
    """Marks as `touched` each arm whose donor must be trained again, since it must be trained again too."""
    again = [family for family in touched if family in redo or family not in growth.widened]
    for donor in again:  # the list grows, so borrowers of borrowers are reached too
        for family, arm in new.arms.items():
            if family in stored.points and family not in again and donor in (source.arm for source in arm.donors()):
                touched.setdefault(family, f"{family} borrows from {donor}")
                growth.widened.pop(family, None)
                again.append(family)


def _merged(before: Space, new: Space, arms: dict[str, Arm]) -> Space:
    """The stored space with the parts of the new one that may change. Counts of trials and seeds only rise."""
    search = {
        name: max(getattr(before.search, name), getattr(new.search, name)) for name in ("trials_per_arm", "repeats")
    }
    update = {
        **{name: getattr(new, name) for name in ("question", "notes", "checkpoints", "ladder", "fit")},
        "search": before.search.model_copy(update=search | {"max_repeats": new.search.max_repeats}),
        "eval": before.eval.model_copy(update={"test": new.eval.test, "probes": new.eval.probes}),
        "confirm": new.confirm.model_copy(update={"seeds": max(before.confirm.seeds, new.confirm.seeds)}),
        "arms": arms,
    }
    return before.model_copy(update=update)


def _in_words(before: Space, growth: Growth) -> Iterator[str]:
    """A phrase for each change from the space `before` to the grown one."""
    now = growth.space
    yield from (f"the arm {family} was added" for family in now.arms if family not in before.arms)
    yield from (f"the arm {family} was removed" for family in before.arms if family not in now.arms)
    yield from (f"the ranges of {family} were widened" for family in growth.widened)
    yield from (f"the arm {family} was changed and begun again" for family in sorted(growth.redone))
    yield from (f"the share {share:g} was added" for share in now.ladder if share not in before.ladder)
    yield from (f"the share {share:g} was removed" for share in before.ladder if share not in now.ladder)
    if before.eval.test != now.eval.test:
        yield "the test slices were changed"
    for section in ("search", "confirm"):
        yield from differences_between(getattr(before, section), getattr(now, section), f"{section}.", (), [section])
