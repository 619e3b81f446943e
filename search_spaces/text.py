"""Reads a text file however an editor saved it."""

import json
from pathlib import Path

from search_spaces.errors import BadInput


def read_text(path: Path, most_bytes: int) -> str:
    """The text, with plain line ends and spaces, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise BadInput(f"{path} is larger than the limit of {most_bytes:,} bytes.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise BadInput(f"{path} is not a text file, or it is cut short. Save it as UTF-8.") from None
        text = data.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return text.translate({0xA0: " ", 0x202F: " ", 0xFEFF: None, 0x200B: None})
