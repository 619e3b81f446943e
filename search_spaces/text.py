"""Reads a text file however an editor saved it."""

import json
from pathlib import Path

from search_spaces.errors import BadInput


def read_bytes(path: Path, most: int) -> bytes:
    chunks, size = [], 0
    try:
        with path.open("rb") as file:  # it may be a pipe, whose size is not known
            while path.stat().st_size <= most and size <= most and (chunk := file.read(1 << 20)):
                chunks.append(chunk)
                size += len(chunk)
        size = max(size, path.stat().st_size)
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if size > most:
        raise BadInput(f"{path} is larger than the limit of {most:,} bytes.")
    return b"".join(chunks)


def decode(data: bytes, source: str) -> str:
    """The text, with plain line ends and spaces, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise BadInput(f"{source} is not a text file, or it is cut short. Save it as UTF-8.") from None
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return text.translate({0xA0: " ", 0x202F: " ", 0xFEFF: None, 0x200B: None})
