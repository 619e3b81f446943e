"""Reads a text file however an editor saved it."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet

from tasks.errors import BadInput

_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ODD_CHARACTERS = {"\xa0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""}
_AT_ONCE = 1 << 20


def read_bytes(path: Path, most: int) -> bytes:
    too_large = BadInput(f"{path} is larger than the limit of {most:,} bytes.")
    data = io.BytesIO()
    try:
        if path.stat().st_size > most:
            raise too_large
        with path.open("rb") as file:  # it may be a pipe, whose size is not known
            while data.write(file.read(_AT_ONCE)):
                if data.tell() > most:
                    raise too_large
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    return data.getvalue()


def line_reader(data: bytes, source: str) -> Callable[[], Iterator[str]]:
    """Each call of it gives the lines from the start, with plain ends and spaces."""
    no_text = BadInput(f"{source} is not a text file, or it is cut short. Save it as UTF-8.")
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise no_text

    def lines() -> Iterator[str]:
        file = io.TextIOWrapper(io.BytesIO(data), encoding)
        try:
            while text := file.read(_AT_ONCE) + file.readline():
                for odd, plain in _ODD_CHARACTERS.items():
                    text = text.replace(odd, plain)
                yield from io.StringIO(text)
        except UnicodeError:
            raise no_text from None

    return lines


def decode(data: bytes, source: str) -> str:
    return "".join(line_reader(data, source)())
