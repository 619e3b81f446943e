"""Spans of a text in UTF-8, as ranges of its bytes, and which of them are held out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from tasks.draws import key
from tasks.reading.content import Content, release

HeldOutAt = Literal["blocks", "end"]

_BYTES_AT_ONCE = 2**18
# A split has _FEW_BLOCKS blocks unless they would be tiny, and more where they would be larger than usual.
_FEW_BLOCKS = 8
_MOST_BLOCKS = 128
_TINY_BLOCK = 64
_USUAL_BLOCK = 4096


class Stretch(NamedTuple):
    """A span of the text, and the part that it belongs to."""

    span: range
    part: int
    """Part 0 is always trained on. Parts 1 and 2 go to the splits that have no file, and otherwise to training."""


def stretches_of(text: Content, share: float, at: HeldOutAt) -> list[Stretch]:
    """Cuts a whole text into stretches, in order. Parts 1 and 2 each get this share of its bytes."""
    size = len(text)
    cuts_at_the_end = [int((1 - 2 * share) * size), int((1 - share) * size), size]
    cuts = _block_cuts(size, share) if at == "blocks" else cuts_at_the_end
    edges = [0, *(character_start(text, cut) for cut in cuts), size]
    stretches = (Stretch(range(edges[number], edges[number + 1]), number % 3) for number in range(len(edges) - 1))
    return [stretch for stretch in stretches if stretch.span]


def _block_cuts(size: int, share: float) -> list[int]:
    """The offsets at which the held-out blocks start and end.

    The text is divided into equal sections. Each has two blocks side by side, at a random offset, so that a periodic
    text does not put the same kind of passage into every block.
    """
    held_out = int(share * size)
    count = max(1, min(_FEW_BLOCKS, held_out // _TINY_BLOCK), min(_MOST_BLOCKS, held_out // _USUAL_BLOCK))
    block = held_out // count
    section = size // count
    starts = (number * section + key("block", number) % (section - 2 * block + 1) for number in range(count))
    return [start + blocks * block for start in starts for blocks in range(3)]


def character_start(text: Content, place: int) -> int:
    """Where the character begins that this byte belongs to."""
    while 0 < place < len(text) and (text[place] & 0xC0) == 0x80:  # a continuation byte
        place -= 1
    return place


def pieces_of(text: Content, span: range) -> Iterator[bytes]:
    """The bytes of a span, in pieces of whole characters."""
    start = span.start
    while start < span.stop:
        stop = character_start(text, min(span.stop, start + _BYTES_AT_ONCE))
        yield text[start:stop]
        release(text)
        start = stop


def merged(spans: Iterable[range]) -> list[range]:
    """The spans in rising order, with those that touch or overlap joined into one. Empty spans are dropped."""
    found: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if found and span.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


def without(spans: Sequence[range], removed: Sequence[range]) -> list[range]:
    """What is left of `spans` after taking out `removed`. Both lists must be merged."""
    left = []
    place = 0
    for span in spans:
        start = span.start
        while place < len(removed) and removed[place].start < span.stop:
            left.append(range(start, removed[place].start))
            start = max(start, removed[place].stop)
            if removed[place].stop > span.stop:  # it may reach into the next span
                break
            place += 1
        left.append(range(start, span.stop))
    return list(filter(None, left))
