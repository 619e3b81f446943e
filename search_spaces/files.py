"""The files that a space names: training data, weights and a plug-in.

Each is known by a name made from its content, `files/DIGEST/NAME`. A study keeps a copy under that name, so
workers need no access to the original, and an edited file counts as a changed space.
"""

import hashlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Protocol

from search_spaces.errors import BadInput
from search_spaces.text import read_bytes

MAX_BYTES = 2**31


class Place(Protocol):
    def read(self, path: str) -> bytes: ...


_contents: dict[str, bytes] = {}
_places: dict[Place, None] = {}


def _name(data: bytes, base: str) -> str:
    return f"files/{hashlib.sha256(data).hexdigest()[:16]}/{base}"


def adopt(path: Path) -> str:
    """Reads a user's file, and returns the name that it has from now on."""
    data = read_bytes(path, MAX_BYTES)
    _contents[name := _name(data, path.name)] = data
    return name


def look_in(*places: Place) -> None:
    """Makes the files of a stored study known to this process."""
    _places.update(dict.fromkeys(places))


def read(name: str) -> bytes:
    for place in reversed(_places) if name not in _contents else ():
        with suppress(OSError):
            if _name(data := place.read(name), base_name(name)) == name:
                return _contents.setdefault(name, data)
    if name not in _contents:
        raise BadInput(f"The study's copy of {base_name(name)} ({name}) is missing or damaged.")
    return _contents[name]


def base_name(name: str) -> str:
    return PurePosixPath(name).name
