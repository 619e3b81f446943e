"""A text without its white space, which is how two texts are compared. Its bytes are called letters here."""

from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from tasks.reading.content import Content, release, written_by
from tasks.text.spans import character_start, pieces_of

_SPACES = b" \t\v\f\x1a\x1c\x1d\x1e\x1f"
_LINE_ENDS = b"\n\r"
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200C)))
_ONE_LINE_END = bytes.maketrans(b"\r", b"\n")
_IS_A_LETTER = ~np.isin(np.arange(256), list(_SPACES + _LINE_ENDS))


def _with_plain_spaces(piece: bytes) -> bytes:
    """Replaces each byte of a multi-byte space by a plain space, so that all other bytes keep their offsets."""
    if not piece.isascii():
        for space in map(str.encode, filter(piece.decode().__contains__, _WIDE_SPACES)):
            piece = piece.replace(space, b" " * len(space))
    return piece


class Letters:
    """The letters of a text, with maps to and from the text's bytes. A large text's letters lie in a temporary file."""

    def __init__(self, text: Content) -> None:
        self._text = text
        # Where each piece starts, in the text and among the letters. The last entries are the ends.
        self._text_starts = [0]
        self._letter_starts = [0]
        self._line_edges = written_by(self._write_both)
        self.size = self._letter_starts[-1]
        self.line_edges = np.frombuffer(self._line_edges, np.int64)
        """Where each line starts, and then where the last one ends. Blank lines are left out."""

    def _write_both(self, edges: IO[bytes]) -> None:
        self._letters = written_by(lambda letters: self._write(letters, edges))

    def _write(self, letters: IO[bytes], edges: IO[bytes]) -> None:
        """Writes the text without white space to `letters`, and its lines' boundaries to `edges`.

        A boundary is an int64 offset among the letters. This also notes where each piece of the text starts.
        """
        last_edge = 0
        edges.write(np.int64(0).tobytes())
        for piece in pieces_of(self._text, range(len(self._text))):
            lines = _with_plain_spaces(piece).translate(_ONE_LINE_END, _SPACES)
            line_ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
            # Line ends are not letters, so each moves back by the number of line ends before it.
            own_edges = self._letter_starts[-1] + line_ends - np.arange(len(line_ends))
            edges.write(own_edges[np.diff(own_edges, prepend=last_edge) > 0].tobytes())
            last_edge = own_edges.max(initial=last_edge)
            self._letter_starts.append(self._letter_starts[-1] + letters.write(lines.replace(b"\n", b"")))
            self._text_starts.append(self._text_starts[-1] + len(piece))
        if last_edge < self._letter_starts[-1]:
            edges.write(np.int64(self._letter_starts[-1]).tobytes())

    def read(self, start: int, stop: int) -> np.ndarray:
        letters = np.frombuffer(self._letters[start:stop], np.uint8)
        release(self._letters)
        release(self._line_edges)
        return letters

    def of_spans(self, spans: Sequence[range]) -> list[range]:
        """Maps spans of the text's bytes to the spans of the letters in them."""
        edges = np.array([(span.start, span.stop) for span in spans], np.int64).flatten()
        for own, places, first_letter in self._by_piece(edges.copy(), self._text_starts):
            edges[own] = first_letter + np.searchsorted(places, edges[own])
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def in_the_text(self, spans: Sequence[range]) -> list[range]:
        """Maps spans of letters to spans of the text's bytes: whole characters, with the white space between them."""
        ends = np.array([(span[0], span[-1]) for span in spans], np.int64).flatten()
        for own, places, first_letter in self._by_piece(ends.copy(), self._letter_starts):
            ends[own] = places[ends[own] - first_letter]
        found = []
        for first, last in ends.reshape(-1, 2).tolist():
            stop = next(stop for stop in range(last + 1, last + 5) if character_start(self._text, stop) == stop)
            found.append(range(character_start(self._text, first), stop))
            release(self._text)
        return found

    def _by_piece(self, ordered: np.ndarray, starts: list[int]) -> Iterator[tuple[slice, np.ndarray, int]]:
        """Groups the rising positions `ordered` by the piece of the text that they lie in. `starts` are the pieces'
        starts.

        For each such piece it yields the slice of `ordered`, the offsets of the piece's letters in the text, and the
        index of the piece's first letter.
        """
        pieces = (np.searchsorted(starts, ordered, side="right") - 1).clip(max=len(starts) - 2)
        for piece, first, count in zip(*np.unique(pieces, return_index=True, return_counts=True), strict=True):
            start, stop = self._text_starts[piece : piece + 2]
            is_a_letter = _IS_A_LETTER[np.frombuffer(_with_plain_spaces(self._text[start:stop]), np.uint8)]
            release(self._text)
            yield slice(first, first + count), start + np.flatnonzero(is_a_letter), self._letter_starts[piece]
