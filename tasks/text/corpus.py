"""A tokenized text file, in the form in which a study caches it."""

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
    """Writes the tokens of all stretches, then their metadata as JSON, and then the size of that JSON.

    For the parts in `may_be_scored`, it also checks whether decoding the tokens gives the text back.
    """
    dtype = np.min_scalar_type(tokenizer.size - 1)
    counts = np.zeros((len(_PARTS), tokenizer.size), np.int64)
    lossy_parts = set()
    rows = []
    for span, part in stretches:
        count = 0
        for written, tokens in tokenizer.encode(piece.decode() for piece in pieces_of(text, span)):
            np.add.at(counts[part], tokens, 1)
            out.write(tokens.astype(dtype).tobytes())
            count += len(tokens)
            if part in may_be_scored and part not in lossy_parts and not tokenizer.gives_back(written, tokens):
                lossy_parts.add(part)
        rows.append([span.start, span.stop, part, count])
    parts = [{"counts": counts[part].tolist(), "is_lossless": part not in lossy_parts} for part in _PARTS]
    metadata = json.dumps({"type": dtype.str, "parts": parts, "stretches": rows}).encode()
    out.write(metadata + len(metadata).to_bytes(_SIZE_BYTES, "little"))


def _upgrade_format_2(metadata: dict[str, Any]) -> None:
    """Upgrades metadata in place. In format 2 each part was one stretch, and one flag said if all were lossless."""
    edges = [0, *itertools.accumulate(part["bytes"] for part in metadata["parts"])]
    metadata["stretches"] = [[*edges[part : part + 2], part, sum(metadata["parts"][part]["counts"])] for part in _PARTS]
    for part in metadata["parts"]:
        part["is_lossless"] = metadata["is_lossless"]


@dataclass(frozen=True, eq=False)
class Corpus:
    """A view of what `write_tokens` wrote, limited to the stretches of some parts."""

    written: memoryview
    metadata: dict[str, Any]
    parts: range = _PARTS

    @classmethod
    def read(cls, written: memoryview) -> "Corpus":
        size = int.from_bytes(written[-_SIZE_BYTES:], "little")
        metadata = json.loads(bytes(written[-_SIZE_BYTES - size : -_SIZE_BYTES]))
        if "stretches" not in metadata:
            _upgrade_format_2(metadata)
        return cls(written, metadata)

    def counts(self) -> np.ndarray:
        """How often each token occurs."""
        return np.sum([self.metadata["parts"][part]["counts"] for part in self.parts], axis=0)

    @property
    def is_lossless(self) -> bool:
        """Whether decoding the tokens gives the text back."""
        return all(self.metadata["parts"][part]["is_lossless"] for part in self.parts)

    @cached_property
    def spans(self) -> list[range]:
        """The ranges of the text's bytes that these parts cover."""
        return merged(range(start, stop) for start, stop, part, _ in self.metadata["stretches"] if part in self.parts)

    @cached_property
    def every_token(self) -> np.ndarray:
        """The tokens of all parts, also those outside this view. They are read from the study's file without a copy."""
        return np.frombuffer(self.written, self.metadata["type"], sum(row[-1] for row in self.metadata["stretches"]))

    @cached_property
    def runs(self) -> list[range]:
        """For each of the spans, the range of its tokens in `every_token`."""
        runs: list[range] = []
        place = 0
        last_stop = None
        for start, stop, part, count in self.metadata["stretches"]:
            if part in self.parts:
                continues_the_last_run = start == last_stop
                first = runs.pop().start if continues_the_last_run else place
                runs.append(range(first, place + count))
                last_stop = stop
            place += count
        return runs

    def tokens(self) -> list[np.ndarray]:
        """The tokens of each span."""
        return [self.every_token[run.start : run.stop] for run in self.runs]
