"""Groups the examples that a user gives to `predict` into batches of problems."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tasks.reading.rows import BadRow

T = TypeVar("T")

Records = Sequence[Mapping[str, Any]]
"""A user's examples, each as a dict."""


class Parsed(NamedTuple):
    """Examples that have one shape and one difficulty, so that they can run as a batch."""

    rows: list[int]
    """The index of each example among the records, in rising order."""
    problems: Any
    levels: range


def rows_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Groups the indices of equal keys, in the order in which the keys first occur."""
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return list(groups.values())


def concatenated(parsed: Sequence[tuple[Any, range]]) -> list[Parsed]:
    """Joins what `Task.parse` has returned for each record into batches."""
    groups = []
    for rows in rows_by_key((levels, *(field.shape for field in problems)) for problems, levels in parsed):
        first, levels = parsed[rows[0]]
        fields = zip(*(parsed[row][0] for row in rows), strict=True)
        groups.append(Parsed(rows, type(first)(*map(torch.cat, fields)), levels))
    return groups


def naming_the_first_bad_row(parse: Callable[[Records], T], records: Records) -> T:
    """Returns `parse(records)`. If that fails, it bisects the records, and raises BadRow for the first bad one.

    The BadRow's `__cause__` is the error that this record raises by itself.
    """
    try:
        return parse(records)
    except Exception as error:  # a plug-in's parser can raise anything on a malformed record
        if len(records) == 1:
            raise BadRow(0, str(error)) from error
        middle = len(records) // 2
        for start, stop in (0, middle), (middle, len(records)):
            try:
                naming_the_first_bad_row(parse, records[start:stop])
            except BadRow as bad:
                raise BadRow(start + bad.row, str(bad)) from bad.__cause__
        raise
