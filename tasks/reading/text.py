"""Reads a text file however an editor saved it."""

import codecs
import io
from collections.abc import Iterator

import chardet

from tasks.errors import BadInput
from tasks.reading.content import SMALL, Content, pieces

_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ODD_CHARACTERS = {"\xa0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""}


class Decoder:
    """Goes through a file once. Its first 16 MB tell the encoding."""

    def __init__(self, content: Content, source: str) -> None:
        """`source` names the file in messages."""
        self._content = content
        self._source = source
        self._place = 0
        self._line = 1
        encoding = chardet.detect(content[:SMALL], max_bytes=SMALL + 1, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise BadInput(f"{source} is not a text file, or it is cut short. Save it as UTF-8.")
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def up_to(self, stop: int) -> Iterator[str]:
        """The text as it is written, in pieces, from where the last call ended to this byte."""
        for piece in pieces(self._content, self._place, stop):
            self._place += len(piece)
            try:
                text = self._decoder.decode(piece, final=self._place == len(self._content))
            except UnicodeError as error:
                line = self._line + piece.count(b"\n", 0, getattr(error, "start", 0))
                raise BadInput(
                    f"{self._source} is not a text file from line {line} on, or it is cut short. Save it as UTF-8."
                ) from None
            self._line += text.count("\n")
            yield text


def lines_of(content: Content, source: str) -> Iterator[str]:
    """With plain ends and spaces."""
    ends = io.IncrementalNewlineDecoder(None, translate=True)
    begun: list[str] = []
    for text in Decoder(content, source).up_to(len(content)):
        for odd, plain in _ODD_CHARACTERS.items():
            text = text.replace(odd, plain)
        whole, end, rest = ends.decode(text).rpartition("\n")
        if end:
            yield from io.StringIO("".join([*begun, whole, end]))
            begun = []
        begun.append(rest)
    yield from io.StringIO("".join([*begun, ends.decode("", final=True)]))


def decode(content: Content, source: str) -> str:
    return "".join(lines_of(content, source))
