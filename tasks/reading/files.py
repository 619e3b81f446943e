"""The files of a study: the files that its space names, and the files that its tasks derive from those.

A named file is stored by its content, as `files/DIGEST/NAME`. So workers need no access to the original, and an edited
file counts as a changed space. A derived file is stored by what it is made from, as `files/made/DIGEST`, and ends in
its own checksum.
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
    """A location at which a study is stored, such as a folder or a bucket."""

    @property
    def location(self) -> str: ...

    def content(self, path: str) -> Content: ...

    def write(self, path: str, data: Content) -> None: ...


def _content_name(content: Content, base: str) -> str:
    return f"files/{digest(content).hex()[:16]}/{base}"


def _is_undamaged(name: str, content: Content) -> bool:
    """Whether the content matches its checksum, or the digest in its name."""
    if name.startswith(_MADE):
        return digest(content, len(content) - _CHECKSUM_BYTES) == content[-_CHECKSUM_BYTES:]
    return _content_name(content, base_name(name)) == name


def base_name(name: str) -> str:
    return PurePosixPath(name).name


class Files:
    """A study's files: those that were added in this process, and those in the places where the study is stored."""

    def __init__(self, *places: Place, trusted: Iterable[str] = ()) -> None:
        self.places = places
        self.study = places[0].location if places else "STUDY"
        """The study's folder, for messages."""
        self.trusted = set(trusted)
        """The plug-ins that may run without a look at the user's settings, such as one that the user has just named."""
        self.origins: dict[str, Path] = {}
        """The original path of each file that was added, by its name in the study."""
        self._cache: dict[Hashable, Any] = {}
        self._contents: dict[str, Content] = {}

    def add(self, path: Path) -> str:
        """Copies a user's file, and returns the name that it has in the study."""

        def copy(file: IO[bytes]) -> None:
            for piece in pieces_of_file(path, MAX_BYTES):
                file.write(piece)

        name = self.add_content(written_by(copy), path.name)
        self.origins[name] = path
        return name

    def add_content(self, content: Content, base: str) -> str:
        """Adds bytes as a file with the base name `base`, and returns the name that it has in the study."""
        name = _content_name(content, base)
        self._contents[name] = content
        return name

    def including(self, other: "Files") -> "Files":
        """A new `Files` with the files and places of both. It shares this object's cache."""
        both = Files(*self.places, *other.places, trusted=self.trusted | other.trusted)
        both._contents = self._contents | other._contents
        both.origins = self.origins | other.origins
        both._cache = self._cache
        return both

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns `make()`, cached under `key`, so that a worker parses a large file once for all its trials."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def made(self, about: str, write: Write) -> memoryview:
        """The bytes that `write` writes, cached with the study. `about` must name all that they depend on."""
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
        """The name of a file from a source that can change, such as a server. A study keeps the version it first got.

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
        """The size in bytes of every file that was added, made or read so far, by name."""
        return {name: len(content) for name, content in self._contents.items()}

    def keep_in(self, place: Place) -> None:
        """Writes every file that was added, made or read so far to `place`, unless it is there undamaged."""
        for name in self._contents:
            try:
                stored = place.content(name)
            except FileNotFoundError:
                stored = None
            if stored is None or not _is_undamaged(name, stored):
                place.write(name, self._contents[name])

    def _stored(self, name: str) -> Content | None:
        """An undamaged copy from any of the places, or None. Raises PlaceFailed if a place that may have one fails."""
        failure = None
        for place in self.places:
            try:
                content = place.content(name)
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    failure = error
                continue
            if _is_undamaged(name, content):
                return content
        if failure:
            raise PlaceFailed(failure)
        return None
