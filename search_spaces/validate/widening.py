"""Whether an edited arm still holds every configuration that it had, and where each of them now lies."""

import itertools

from search_spaces.spec.paths import value_at
from search_spaces.spec.region import Point, Region

_POINTS_TRIED = 200


def carried(point: Point, old: Region, new: Region) -> Point | None:
    """The point of the new region with the same settings as this point of the old one, if there is one."""
    written = old.settings(point)
    with_defaults = old.config(point).model_dump(mode="json")
    found = {}
    for path, axis in new.ranges.items():
        value = value_at(written, path)
        coordinate = axis.coordinate(value_at(with_defaults, path) if value is None else value)
        if coordinate is None:
            return None
        found[path] = coordinate
    return found


def holds_all_of(new: Region, old: Region, tried: list[Point]) -> bool:
    """Whether the new region has every configuration of the old one.

    This looks at the points that trials have `tried`, and at the old region's grid, or its extremes and a sample.
    """
    for point in [*tried, *itertools.islice(old.test_points(_POINTS_TRIED), _POINTS_TRIED)]:
        try:
            before = old.config(point)
        except ValueError:
            if point in tried:
                return False
            continue
        try:
            after = carried(point, old, new)
            if after is None or new.config(after).id != before.id:
                return False
        except ValueError:
            return False
    return True
