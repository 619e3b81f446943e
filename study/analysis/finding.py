"""One statement about a study, as data. `report/wording.py` has the one template of each kind."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple


class Part(StrEnum):
    """Where a finding stands, in the order of reading."""

    STATE = "state"
    ANSWER = "answer"
    BESIDE = "beside"
    """What the answer must be read with."""
    CAVEAT = "caveat"
    """What could change the answer."""
    FURTHER = "further"
    """What else was found."""
    NOTE = "note"
    """What to know before quoting it."""


@dataclass(init=False)
class Finding:
    part: Part
    kind: str
    facts: dict[str, Any]

    def __init__(self, part: Part, kind: str, /, **facts: Any) -> None:
        self.part = part
        self.kind = kind
        self.facts = facts

    def __getitem__(self, name: str) -> Any:
        return self.facts[name]


class Estimated(NamedTuple):
    """A difference or a ratio, with its 95% interval."""

    value: float
    low: float
    high: float
    form: str
    """The format of all three."""

    def __str__(self) -> str:
        return f"{self.value:{self.form}} [{self.low:{self.form}}, {self.high:{self.form}}]"
