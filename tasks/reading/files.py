"""The files that a space names: training data, weights and a plug-in.

Each is known by a name made from its content, `files/DIGEST/NAME`. A study keeps a copy under that name, so
workers need no access to the original, and an edited file counts as a changed space.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypeVar

from tasks.errors import BadInput
from tasks.reading.text import read_bytes

MAX_BYTES = 2**31

T = TypeVar("T")


class PlaceFailed(BadInput):
    """A place where the study is stored cannot be used, perhaps only for now."""

    def __init__(self, error: OSError) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        return f"Cannot read the study's files: {self.error}"


class Place(Protocol):
    @property
    def location(self) -> str: ...

    def read(self, path: str) -> bytes: ...


def _content_name(data: bytes, base: str) -> str:
    return f"files/{hashlib.sha256(data).hexdigest()[:16]}/{base}"


def base_name(name: str) -> str:
    return PurePosixPath(name).name


class Files:
    """Those of one study: the ones that were added, and the ones in the places where the study is stored."""

    def __init__(self, *places: Place, trusted: Iterable[str] = ()) -> None:
        self.places = places
        self.trusted = set(trusted)
        """The plug-ins that may run without a look at the user's settings, such as one that the user has just named."""
        self._made: dict[Hashable, Any] = {}
        self._contents: dict[str, bytes] = {}

    def add(self, path: Path, most: int = MAX_BYTES) -> str:
        """Reads a user's file, and returns the name that it has from now on."""
        return self.add_content(read_bytes(path, most), path.name)

    def add_content(self, data: bytes, base: str) -> str:
        name = _content_name(data, base)
        self._contents[name] = data
        return name

    def including(self, other: "Files") -> "Files":
        both = Files(*self.places, *other.places, trusted=self.trusted | other.trusted)
        both._contents = self._contents | other._contents
        both._made = self._made
        return both

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}  # it may hold a plug-in's classes, which another process lacks

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps what is made of the study's examples, so that a worker reads a large file for one trial only."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def names(self) -> list[str]:
        """Those that were added or read so far."""
        return list(self._contents)

    def read(self, name: str) -> bytes:
        if name not in self._contents:
            self._contents[name] = self._undamaged_copy(name)
        return self._contents[name]

    def _undamaged_copy(self, name: str) -> bytes:
        failure = None
        for place in self.places:
            try:
                data = place.read(name)
            except OSError as error:
                failure = failure if isinstance(error, FileNotFoundError) else error
                continue
            if _content_name(data, base_name(name)) == name:
                return data
        if failure:
            raise PlaceFailed(failure)
        raise BadInput(f"The study's copy of {base_name(name)} ({name}) is missing or damaged.")
