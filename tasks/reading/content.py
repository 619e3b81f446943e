"""The bytes of a file of any size. A large file is memory-mapped, so all processes of a machine share one copy."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tasks.errors import BadInput

Content = bytes | mmap.mmap
Write = Callable[[IO[bytes]], object]

SMALL = 2**24
"""A file of up to this many bytes is simply held in memory."""
_BYTES_AT_ONCE = 2**20


def content_of(file: IO[bytes]) -> Content:
    """Reads or maps an open file. The result stays valid after the file is closed, but the file must not change."""
    if file.seek(0, os.SEEK_END) <= SMALL:
        file.seek(0)
        return file.read()
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def written_by(write: Write) -> Content:
    """The bytes that `write` writes. Large ones go to an unnamed temporary file, which no kill leaves behind."""
    with tempfile.SpooledTemporaryFile(SMALL) as file:
        try:
            write(file)
            return content_of(file)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise BadInput(f"Cannot write a large file in {folder}: {error.strerror}. Set TMPDIR elsewhere.") from None


def pieces(content: Content, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """Yields the content in pieces, and releases each from this process's memory once it has been used."""
    stop = len(content) if stop is None else stop
    for first in range(start, stop, _BYTES_AT_ONCE):
        yield content[first : min(first + _BYTES_AT_ONCE, stop)]
        release(content)


def release(content: Content) -> None:
    """Drops the pages that have been read of a mapped file from this process's memory."""
    if isinstance(content, mmap.mmap):
        content.madvise(mmap.MADV_DONTNEED)


def digest(content: Content, stop: int | None = None) -> bytes:
    """The SHA-256 of the content, or of its first `stop` bytes."""
    found = hashlib.sha256()
    for piece in pieces(content, stop=stop):
        found.update(piece)
    return found.digest()


def pieces_of_file(path: Path, most: int) -> Iterator[bytes]:
    """Yields a user's file in pieces. Raises BadInput if it cannot be read, or has more than `most` bytes.

    The file may be a pipe, whose size is not known beforehand.
    """
    too_large = BadInput(f"{path} is larger than the limit of {most:,} bytes.")
    size = 0
    try:
        if path.stat().st_size > most:
            raise too_large
        with path.open("rb") as file:
            while piece := file.read(_BYTES_AT_ONCE):
                size += len(piece)
                if size > most:
                    raise too_large
                yield piece
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def read_bytes(path: Path, most: int) -> bytes:
    return b"".join(pieces_of_file(path, most))
