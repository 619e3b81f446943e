"""The error for anything that a user can put right."""

import difflib
from collections.abc import Iterable


class BadInput(ValueError):
    """A file, flag or name is wrong. The message says which, and what to change."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that suggests the valid name nearest to `name`, or lists the valid names if none is near."""
    names = list(valid)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.6):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in a message. Further lines are usually general advice."""
    return str(error).strip().partition("\n")[0].rstrip(".")
