"""Finds what one text has copied from another: passages of 200 letters, and equally long runs of the other's lines.

A *letter* is a byte that is not white space. Strings are compared by 64-bit hashes, and the source is only ever
streamed. Hashing every passage of the scored text would take eight times its size. But each passage holds an *anchor*:
the 100 letters from some multiple of 100 on. So the anchors are looked for first, and then only the passages around the
anchors that were found.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tasks.text.letters import Letters
from tasks.text.spans import merged, without

PASSAGE = 200
_ANCHOR = PASSAGE // 2
_LETTERS_AT_ONCE = 2**17
_ANCHORS_AT_ONCE = 20_000  # the passages around this many anchors are looked for in one pass
_BASE = 0x9E3779B97F4A7C15
_FILTER_SLOTS = 16  # slots of the filter for each hash


class Excerpt(NamedTuple):
    """Some spans of a text."""

    letters: Letters
    spans: Sequence[range]
    """The spans, in rising order."""


def copied(scored: Excerpt, source: Excerpt) -> list[range]:
    """The spans of the scored text that the source has too. Both excerpts' spans are given in their texts' bytes.

    A passage or a line belongs to an excerpt if any of its letters does. So one that crosses an edge belongs to both
    sides, and is not taken for a copy of itself.
    """
    is_one_text = scored.letters is source.letters
    if is_one_text and without(scored.spans, source.spans) != list(scored.spans):
        is_one_text = False  # the excerpts overlap, so a string at its own place is a copy too
    scored_part, source_part = (Excerpt(each.letters, each.letters.of_spans(each.spans)) for each in (scored, source))
    passages = _copied_passages(scored_part, source_part, is_one_text)
    runs = _copied_runs_of_lines(scored_part, source_part, is_one_text, passages)
    in_both = source.spans if scored.letters is source.letters else []
    return merged([*scored.letters.in_the_text(merged([*passages, *runs])), *in_both])


def _copied_passages(scored_part: Excerpt, source_part: Excerpt, is_one_text: bool) -> list[range]:
    """The spans of letters that are covered by passages which the source has too.

    With `is_one_text`, both excerpts are of the same text, and a string that is found only at its own place is no copy.
    """
    scored_starts = _passage_starts(scored_part)
    source_starts = _passage_starts(source_part)
    anchor_spans = merged(range(_next_anchor(span.start), _next_anchor(span[-1]) + 1) for span in scored_starts)
    anchors = _ANCHOR * _positions_in(anchor_spans)
    holding_anchors = merged(range(span.start, span.stop + _ANCHOR) for span in source_starts)
    seen = _search(
        _hashes(scored_part.letters, anchors, _ANCHOR), _sliding(source_part.letters, holding_anchors, _ANCHOR)
    )

    found = []
    matched = np.flatnonzero(seen.is_copied(anchors, is_one_text))
    for first in range(0, len(matched), _ANCHORS_AT_ONCE):
        some = matched[first : first + _ANCHORS_AT_ONCE]
        starts = (anchors[some, None] - np.arange(_ANCHOR)[::-1]).flatten()
        starts = starts[(starts >= 0) & (starts <= scored_part.letters.size - PASSAGE)]
        searched = source_starts
        if seen.counts[some].max() == 1:  # all their places are known
            searched = _clipped(source_starts, seen.places[some].min() - _ANCHOR, seen.places[some].max() + 1)
        passages = _search(
            _hashes(scored_part.letters, starts, PASSAGE), _sliding(source_part.letters, searched, PASSAGE)
        )
        starts = starts[passages.is_copied(starts, is_one_text)]
        found += _joined(starts, starts + PASSAGE)
    return merged(found)


def _next_anchor(start: int) -> int:
    """The number of the first anchor that starts at this letter or after it."""
    return (start + _ANCHOR - 1) // _ANCHOR


def _copied_runs_of_lines(
    scored_part: Excerpt, source_part: Excerpt, is_one_text: bool, passages: list[range]
) -> list[range]:
    """The runs of lines, at least a passage long, in which every line is also a line of the source.

    A line that is longer than a passage counts as the source's if the copied `passages` cover it.
    """
    edges = scored_part.letters.line_edges
    lines = _positions_in(
        _lines_of(scored_part.letters, [range(span.start - PASSAGE, span.stop + PASSAGE) for span in scored_part.spans])
    )
    starts = edges[lines]
    lengths = edges[lines + 1] - starts
    is_short = lengths <= PASSAGE
    seen = _search(_hashes(scored_part.letters, starts[is_short], lengths[is_short]), _short_lines(source_part))

    covered_up_to = np.array([0, *(span.stop for span in passages)])
    last_passage = np.searchsorted([span.start for span in passages], starts, side="right")
    is_copied = starts + lengths <= covered_up_to[last_passage]
    is_copied[is_short] = seen.is_copied(starts[is_short], is_one_text)
    runs = _joined(starts[is_copied], (starts + lengths)[is_copied])
    return [run for run in runs if len(run) >= PASSAGE]


def _passage_starts(excerpt: Excerpt) -> list[range]:
    """Where the passages start that have a letter in the excerpt."""
    starts = merged(range(span.start - PASSAGE + 1, span.stop) for span in excerpt.spans if span)
    return _clipped(starts, 0, excerpt.letters.size - PASSAGE + 1)


def _lines_of(letters: Letters, spans: Sequence[range]) -> list[range]:
    """The numbers of the lines that have a letter in these spans."""
    edges = letters.line_edges
    lines = (
        range(np.searchsorted(edges, span.start, side="right") - 1, np.searchsorted(edges, span.stop))
        for span in _clipped(spans, 0, letters.size)
    )
    return merged(lines)


def _clipped(spans: Sequence[range], start: int, stop: int) -> list[range]:
    """The spans, clipped to the range from `start` to `stop`, and merged."""
    return merged(range(max(span.start, start), min(span.stop, stop)) for span in spans)


def _positions_in(spans: Sequence[range]) -> np.ndarray:
    """Every position in the spans, as one array."""
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(span.start, span.stop) for span in spans)])


def _joined(starts: np.ndarray, stops: np.ndarray) -> list[range]:
    """Merges spans as `merged` does, but quickly for very many. Their starts and their stops must both rise."""
    if not len(starts):
        return []
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return list(map(range, starts[np.r_[0, gaps + 1]].tolist(), stops[np.r_[gaps, -1]].tolist()))


@cache
def _powers(base: int) -> np.ndarray:
    """The powers of `base` modulo 2⁶⁴, from the zeroth on."""
    factors = np.full(_LETTERS_AT_ONCE + PASSAGE + 1, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()


def _prefix_sums(letters: Letters, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """The sums and scales of a rolling hash: the string from i to j has `(sums[j] - sums[i]) * scales[i]`."""
    read = letters.read(start, stop)
    sums = np.zeros(len(read) + 1, np.uint64)
    np.cumsum(read * _powers(_BASE)[1 : len(sums)], out=sums[1:])
    return sums, _powers(pow(_BASE, -1, 2**64))


def _hashes(letters: Letters, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
    """The hashes of the strings with these starts and lengths. The starts rise, and no string exceeds a passage."""
    hashes = np.zeros(len(starts), np.uint64)
    stops = starts + lengths
    done = 0
    while done < len(starts):
        first = starts[done]
        some = slice(done, np.searchsorted(starts, first + _LETTERS_AT_ONCE))
        sums, scales = _prefix_sums(letters, first, stops[some][-1])
        hashes[some] = (sums[stops[some] - first] - sums[starts[some] - first]) * scales[starts[some] - first]
        done = some.stop
    return hashes


Strings = Iterable[tuple[np.ndarray, np.ndarray | range]]
"""Batches of strings, each as their hashes and their starts."""


def _sliding(letters: Letters, starts: Sequence[range], length: int) -> Strings:
    """Hashes the string of this length at each of the starts."""
    for span in starts:
        for first in span[::_LETTERS_AT_ONCE]:
            some = range(first, min(first + _LETTERS_AT_ONCE, span.stop))
            sums, scales = _prefix_sums(letters, first, some[-1] + length)
            hashes = sums[length:] - sums[:-length]
            hashes *= scales[: len(hashes)]
            yield hashes, some


def _short_lines(excerpt: Excerpt) -> Strings:
    """Hashes each line of the excerpt that is no longer than a passage."""
    for lines in _lines_of(excerpt.letters, excerpt.spans):
        for first in lines[::_LETTERS_AT_ONCE]:
            edges = excerpt.letters.line_edges[first : min(first + _LETTERS_AT_ONCE, lines.stop) + 1]
            lengths = np.diff(edges)
            starts = edges[:-1][lengths <= PASSAGE]
            yield _hashes(excerpt.letters, starts, lengths[lengths <= PASSAGE]), starts


class _Occurrences(NamedTuple):
    """The result of a search, with an entry for each string that was looked for."""

    counts: np.ndarray
    """How often each string occurs: 0, 1, or 2 for more."""
    places: np.ndarray
    """Where one of each string's occurrences starts."""

    def is_copied(self, own_starts: np.ndarray, is_one_text: bool) -> np.ndarray:
        """Whether each string occurs in the source. In the same text, its own occurrence does not count."""
        is_its_own_occurrence = is_one_text & (self.places == own_starts)
        return self.counts > is_its_own_occurrence


class _HashFilter:
    """A Bloom filter with one hash function: it passes all given hashes and few others, far faster than a search."""

    def __init__(self, hashes: np.ndarray) -> None:
        bits = max(16, (_FILTER_SLOTS * len(hashes)).bit_length())
        self._shift = np.uint64(64 - bits)
        self._is_open = np.zeros(2**bits, bool)
        self._is_open[self._places(hashes)] = True

    def _places(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._shift).view(np.int64)

    def passing(self, hashes: np.ndarray) -> np.ndarray:
        """The indices of the hashes that pass the filter."""
        return np.flatnonzero(self._is_open.take(self._places(hashes)))


def _search(wanted: np.ndarray, strings: Strings) -> _Occurrences:
    """Looks for the `wanted` hashes among the strings."""
    distinct, which = np.unique(wanted, return_inverse=True)
    counts = np.zeros(len(distinct), np.int64)
    places = np.full(len(distinct), -1)
    hash_filter = _HashFilter(distinct)
    hits = 0
    if not len(distinct):
        return _Occurrences(counts.astype(np.int8), places)
    for hashes, starts in strings:
        candidates = hash_filter.passing(hashes)
        candidates = candidates[hashes[candidates].argsort()]  # a search for ordered values stays in the cache
        slots = np.searchsorted(distinct, hashes[candidates]).clip(max=len(distinct) - 1)
        is_a_hit = distinct[slots] == hashes[candidates]
        found = candidates[is_a_hit]
        np.add.at(counts, slots[is_a_hit], 1)
        places[slots[is_a_hit]] = starts.start + found if isinstance(starts, range) else starts[found]
        hits += len(found)
        if hits > len(distinct):  # a repetitive text would hit the same strings for ever
            if counts.min() > 1:
                break
            hash_filter = _HashFilter(distinct[counts <= 1])
            hits = 0
    return _Occurrences(counts.clip(max=2).astype(np.int8)[which], places[which])
