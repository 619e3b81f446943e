"""Reads a text file however an editor saved it."""

import codecs
import collections
import io
import itertools
from collections.abc import Iterator

import chardet

from tasks.errors import BadInput
from tasks.reading.content import Content, pieces, written_by

_BYTES_TRIED = 2**24
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ODD_CHARACTERS = {"\xa0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""}


def _encoding_of(content: Content, source: str) -> str:
    """The file's encoding, as chardet detects it from the start of the file."""
    candidates = _UNICODE if _is_mostly_utf8(content) else (*_UNICODE, "cp1252")
    start = content[:_BYTES_TRIED]
    found = chardet.detect(start, max_bytes=_BYTES_TRIED + 1, include_encodings=candidates, no_match_encoding="utf-8")
    if found["encoding"] is None:
        raise BadInput(f"{source} is not a text file, or it is cut short. Save it as UTF-8.")
    return found["encoding"]


def _is_mostly_utf8(content: Content) -> bool:
    """Whether the content has at least as many valid non-ASCII UTF-8 characters as invalid bytes.

    Windows-1252 decodes nearly any bytes. Without this check, chardet would pick it for UTF-8 with one stray byte, and
    every accent would be garbled without a warning.
    """
    balance = 0
    for piece in itertools.filterfalse(bytes.isascii, pieces(content)):
        text = piece.decode(errors="ignore")
        non_ascii_characters = len(text) - len(text.encode("ascii", "ignore"))
        invalid_bytes = len(piece) - len(text.encode())
        balance += non_ascii_characters - invalid_bytes
    return balance >= 0


def _decoded(content: Content, source: str, encoding: str) -> Iterator[str]:
    """Yields the text exactly as it is written, in pieces. Raises BadInput with the line of an invalid byte."""
    decoder = codecs.getincrementaldecoder(encoding)()
    place = 0
    line = 1
    for piece in pieces(content):
        place += len(piece)
        try:
            text = decoder.decode(piece, final=place == len(content))
        except UnicodeError as error:
            line += piece.count(b"\n", 0, getattr(error, "start", 0))
            raise BadInput(
                f"{source} is not a text file from line {line} on, or it is cut short. Save it as UTF-8."
            ) from None
        line += text.count("\n")
        yield text


def as_utf8(content: Content, source: str) -> Content:
    """The text exactly as it is written, in UTF-8. Only a file in another encoding is copied."""
    encoding = _encoding_of(content, source)
    texts = _decoded(content, source, encoding)
    if encoding != "utf-8":
        return written_by(lambda out: out.writelines(map(str.encode, texts)))
    collections.deque(texts, maxlen=0)  # reading it finds a bad byte
    return content


def lines_of(content: Content, source: str) -> Iterator[str]:
    """Yields the lines of a text file, with line ends and unusual spaces normalized. `source` names it in errors."""
    ends = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished_line: list[str] = []
    for text in _decoded(content, source, _encoding_of(content, source)):
        for odd, plain in _ODD_CHARACTERS.items():
            text = text.replace(odd, plain)
        whole, end, rest = ends.decode(text).rpartition("\n")
        if end:
            yield from io.StringIO("".join([*unfinished_line, whole, end]))
            unfinished_line = []
        unfinished_line.append(rest)
    yield from io.StringIO("".join([*unfinished_line, ends.decode("", final=True)]))


def decode(content: Content, source: str) -> str:
    """The whole text of a file, normalized as by `lines_of`."""
    return "".join(lines_of(content, source))
