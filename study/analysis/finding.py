"""A finding: one statement about a study, as data. `report/wording.py` has the sentence for each kind."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple


class Part(StrEnum):
    """The part of the report that a finding belongs to. The members are in reading order."""

    STATE = "state"
    ANSWER = "answer"
    BESIDE = "beside"
    """Context that is shown directly beside the answer, such as how many runs it rests on."""
    CAVEAT = "caveat"
    """Something that could change the answer."""
    FURTHER = "further"
    """A result other than the answer."""
    NOTE = "note"
    """Something to know before quoting the answer."""


@dataclass(init=False)
class Finding:
    """A statement about a study. `kind` names its template in `report/wording.py`, and `facts` fill that template."""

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
    """The format spec of the value and of both ends, such as `.2f`."""

    def __str__(self) -> str:
        return f"{self.value:{self.form}} [{self.low:{self.form}}, {self.high:{self.form}}]"
