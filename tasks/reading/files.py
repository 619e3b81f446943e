"""The files of a study: those that its space names, and those that its tasks make of them.

A named one is known by its content, as `files/DIGEST/NAME`. A study keeps a copy under that name, so workers need no
access to the original, and an edited file counts as a changed space. A made one is known by what it is made of, as
`files/made/DIGEST`, and ends in its own checksum.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, TypeVar

from tasks.errors import BadInput
from tasks.reading.content import Content, Write, content_of, digest, pieces_of_file, written_by

MAX_BYTES = 2**36

_MADE = "files/made/"
_CHECKSUM_BYTES = 32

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

    def content(self, path: str) -> Content: ...

    def write(self, path: str, data: Content) -> None: ...


def _content_name(content: Content, base: str) -> str:
    return f"files/{digest(content).hex()[:16]}/{base}"


def _is_undamaged(name: str, content: Content) -> bool:
    if name.startswith(_MADE):
        return digest(content, len(content) - _CHECKSUM_BYTES) == content[-_CHECKSUM_BYTES:]
    return _content_name(content, base_name(name)) == name


def base_name(name: str) -> str:
    return PurePosixPath(name).name


class Files:
    """Those of one study: the ones that were added, and the ones in the places where the study is stored."""

    def __init__(self, *places: Place, trusted: Iterable[str] = ()) -> None:
        self.places = places
        self.study = places[0].location if places else "STUDY"
        """Its folder, for messages."""
        self.trusted = set(trusted)
        """The plug-ins that may run without a look at the user's settings, such as one that the user has just named."""
        self.origins: dict[str, Path] = {}
        """Where the user has each file that was added."""
        self._made: dict[Hashable, Any] = {}
        self._contents: dict[str, Content] = {}

    def add(self, path: Path) -> str:
        """Reads a user's file, and returns the name that it has from now on."""

        def copy(file: IO[bytes]) -> None:
            for piece in pieces_of_file(path, MAX_BYTES):
                file.write(piece)

        name = self.add_content(written_by(copy), path.name)
        self.origins[name] = path
        return name

    def add_content(self, content: Content, base: str) -> str:
        name = _content_name(content, base)
        self._contents[name] = content
        return name

    def including(self, other: "Files") -> "Files":
        both = Files(*self.places, *other.places, trusted=self.trusted | other.trusted)
        both._contents = self._contents | other._contents
        both.origins = self.origins | other.origins
        both._made = self._made
        return both

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps what is made of the study's examples, so that a worker reads a large file for one trial only."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def made(self, about: str, write: Write) -> memoryview:
        """What `write` writes, unless the study has it already. `about` must say all that it depends on."""
        name = _MADE + hashlib.sha256(about.encode()).hexdigest()[:32]

        def with_a_checksum(file: IO[bytes]) -> None:
            write(file)
            checksum = digest(content_of(file))
            file.seek(0, os.SEEK_END)
            file.write(checksum)

        if name not in self._contents:
            self._contents[name] = self._stored(name) or written_by(with_a_checksum)
        return memoryview(self._contents[name])[:-_CHECKSUM_BYTES]

    def pinned(self, about: str, add: Callable[[], str]) -> str:
        """The name of a file from a source that can change, such as a server. A study keeps the one that it began with.

        `about` says where the file comes from. `add` fetches and adds it, and returns its name.
        """
        name = str(self.made(f"the name of {about}", lambda out: out.write(add().encode())), "utf-8")
        try:
            self.content(name)
        except BadInput:
            return add()
        return name

    def content(self, name: str) -> Content:
        if name not in self._contents:
            content = self._stored(name)
            if content is None:
                raise BadInput(f"The study's copy of {base_name(name)} ({name}) is missing or damaged.")
            self._contents[name] = content
        return self._contents[name]

    def read(self, name: str) -> bytes:
        return self.content(name)[:]

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of all that were added, made or read so far, by name."""
        return {name: len(content) for name, content in self._contents.items()}

    def keep_in(self, place: Place) -> None:
        """Writes all that were added, made or read so far, unless the place has them undamaged."""
        for name in self._contents:
            try:
                stored = place.content(name)
            except FileNotFoundError:
                stored = None
            if stored is None or not _is_undamaged(name, stored):
                place.write(name, self._contents[name])

    def _stored(self, name: str) -> Content | None:
        failure = None
        for place in self.places:
            try:
                content = place.content(name)
            except OSError as error:
                failure = failure if isinstance(error, FileNotFoundError) else error
                continue
            if _is_undamaged(name, content):
                return content
        if failure:
            raise PlaceFailed(failure)
        return None
