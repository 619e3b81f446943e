"""Stretches of a text file as tokens, in the form in which a study keeps them."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from tasks.reading.content import Content
from tasks.text.spans import Stretch, merged, pieces_of
from tasks.text.tokenizers import Tokenizer

_SIZE_BYTES = 8
_PARTS = range(3)


def write_tokens(
    text: Content, stretches: Iterable[Stretch], tokenizer: Tokenizer, may_be_scored: range, out: IO[bytes]
) -> None:
    """The tokens of the stretches in a row, then what is known of them as JSON, and then the size of that JSON.

    Of the parts that `may_be_scored`, it also finds out whether the tokens give the text back.
    """
    kind = np.min_scalar_type(tokenizer.size - 1)
    counts = np.zeros((len(_PARTS), tokenizer.size), np.int64)
    lossy_parts = set()
    rows = []
    for span, part in stretches:
        count = 0
        for written, tokens in tokenizer.encode(piece.decode() for piece in pieces_of(text, span)):
            np.add.at(counts[part], tokens, 1)
            out.write(tokens.astype(kind).tobytes())
            count += len(tokens)
            if part in may_be_scored and part not in lossy_parts and not tokenizer.gives_back(written, tokens):
                lossy_parts.add(part)
        rows.append([span.start, span.stop, part, count])
    parts = [{"counts": counts[part].tolist(), "is_lossless": part not in lossy_parts} for part in _PARTS]
    facts = json.dumps({"type": kind.str, "parts": parts, "stretches": rows}).encode()
    out.write(facts + len(facts).to_bytes(_SIZE_BYTES, "little"))


def _upgrade_format_2(facts: dict[str, Any]) -> None:
    """There each part was one stretch, and only the text's start was tried for losses."""
    edges = [0, *itertools.accumulate(part["bytes"] for part in facts["parts"])]
    facts["stretches"] = [[*edges[part : part + 2], part, sum(facts["parts"][part]["counts"])] for part in _PARTS]
    for part in facts["parts"]:
        part["is_lossless"] = facts["is_lossless"]


@dataclass(frozen=True, eq=False)
class Corpus:
    """The stretches that belong to some of the parts."""

    written: memoryview
    facts: dict[str, Any]
    parts: range = _PARTS

    @classmethod
    def read(cls, written: memoryview) -> "Corpus":
        size = int.from_bytes(written[-_SIZE_BYTES:], "little")
        facts = json.loads(bytes(written[-_SIZE_BYTES - size : -_SIZE_BYTES]))
        if "stretches" not in facts:
            _upgrade_format_2(facts)
        return cls(written, facts)

    def counts(self) -> np.ndarray:
        """How often each token occurs."""
        return np.sum([self.facts["parts"][part]["counts"] for part in self.parts], axis=0)

    @property
    def is_lossless(self) -> bool:
        return all(self.facts["parts"][part]["is_lossless"] for part in self.parts)

    @cached_property
    def spans(self) -> list[range]:
        """Its bytes in the text."""
        return merged(range(start, stop) for start, stop, part, _ in self.facts["stretches"] if part in self.parts)

    @cached_property
    def every_token(self) -> np.ndarray:
        """Those of the other parts too. They lie in the study's file, and are no copy."""
        return np.frombuffer(self.written, self.facts["type"], sum(row[-1] for row in self.facts["stretches"]))

    @cached_property
    def runs(self) -> list[range]:
        """For each of the spans, the places of its tokens in `every_token`."""
        runs: list[range] = []
        place = 0
        last_stop = None
        for start, stop, part, count in self.facts["stretches"]:
            if part in self.parts:
                runs.append(range(runs.pop().start if start == last_stop else place, place + count))
                last_stop = stop
            place += count
        return runs

    def tokens(self) -> list[np.ndarray]:
        """The tokens of each span."""
        return [self.every_token[run.start : run.stop] for run in self.runs]
