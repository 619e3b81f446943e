"""Reads a text file however an editor saved it."""

from pathlib import Path

from charset_normalizer import from_bytes

from search_spaces.errors import BadInput

# Given a free choice, the library takes short Windows-1252 files for Japanese.
_ENCODINGS = ("utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
# By the library's measure, text with many symbols is far above its usual limit, and UTF-16 read as bytes is at 4.
_MOST_MESS = 3.0
_ODD_SPACES = {0xA0: " ", 0x202F: " ", 0xFEFF: None, 0x200B: None}
_CHUNK_BYTES = 1 << 20


def read_bytes(path: Path, most: int) -> bytes:
    too_large = BadInput(f"{path} is larger than the limit of {most:,} bytes.")
    data = bytearray()
    try:
        if path.stat().st_size > most:
            raise too_large
        with path.open("rb") as file:  # it may be a pipe, whose size is not known
            while chunk := file.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > most:
                    raise too_large
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    return bytes(data)


def decode(data: bytes, source: str) -> str:
    """The text, with plain line ends and spaces."""
    matches = from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=_MOST_MESS, preemptive_behaviour=False)
    if not matches:
        raise BadInput(f"{source} is not a text file, or it is cut short. Save it as UTF-8.")
    # The matches come best first, but that ranking can put a rarer encoding before the two usual ones.
    match = min(matches, key=lambda match: (match.encoding != "utf_8", match.encoding != "cp1252"))
    text = str(match).replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a").translate(_ODD_SPACES)
