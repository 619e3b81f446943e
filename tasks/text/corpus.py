"""A text file as tokens, and the windows on them that are a split's examples."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.batch import IGNORE
from tasks.draws import Split
from tasks.errors import BadInput
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.text import Decoder
from tasks.text.tokenizers import Tokenizer

_SIZE_BYTES = 8
_CHARACTERS_TRIED = 4096


class Windows(NamedTuple):
    tokens: Tensor  # [examples, context + 1], with IGNORE after the text's end
    bytes_a_token: Tensor  # [examples]: the mean of their split


def write_tokens(file: DataFile, tokenizer: Tokenizer, held_out: float, out: IO[bytes]) -> None:
    """The tokens of three parts in a row, then what is known of them as JSON, and then that text's size.

    The last two parts are each the share `held_out` of the file's bytes, so they are the same text for any tokenizer.
    """
    content = file.content()
    decoder = Decoder(content, file.name)
    kind = np.min_scalar_type(tokenizer.size - 1)
    parts = []
    start = ""

    def counted(pieces: Iterable[str], part: dict[str, Any]) -> Iterator[str]:
        nonlocal start
        for piece in pieces:
            start = start or piece[:_CHARACTERS_TRIED]
            part["bytes"] += len(piece.encode())
            yield piece

    for stop in (int((1 - 2 * held_out) * len(content)), int((1 - held_out) * len(content)), len(content)):
        part: dict[str, Any] = {"bytes": 0}
        counts = np.zeros(tokenizer.size, np.int64)
        for tokens in tokenizer.encode(counted(decoder.up_to(stop), part)):
            counts += np.bincount(tokens, minlength=tokenizer.size)
            out.write(tokens.astype(kind).tobytes())
        parts.append(part | {"counts": counts.tolist()})
    is_lossless = tokenizer.decode(np.concatenate(list(tokenizer.encode([start]))).tolist()) == start
    facts = json.dumps({"type": kind.str, "parts": parts, "is_lossless": is_lossless}).encode()
    out.write(facts + len(facts).to_bytes(_SIZE_BYTES, "little"))


@dataclass(frozen=True, eq=False)
class Corpus:
    """Some of those parts."""

    written: memoryview
    facts: dict[str, Any]
    parts: range = range(3)

    @classmethod
    def read(cls, written: memoryview) -> "Corpus":
        size = int.from_bytes(written[-_SIZE_BYTES:], "little")
        return cls(written, json.loads(bytes(written[-_SIZE_BYTES - size : -_SIZE_BYTES])))

    def counts(self, parts: range | None = None) -> np.ndarray:
        """How often each token occurs."""
        every = np.array([part["counts"] for part in self.facts["parts"]])
        return every[self.parts if parts is None else parts].sum(0)

    @property
    def size_in_bytes(self) -> int:
        return sum(self.facts["parts"][part]["bytes"] for part in self.parts)

    def tokens(self) -> np.ndarray:
        """They lie in the file, and are no copy."""
        kind = np.dtype(self.facts["type"])
        before = int(self.counts(range(self.parts.start)).sum())
        return np.frombuffer(self.written, kind, int(self.counts().sum()), before * kind.itemsize)

    def has(self, tokens: np.ndarray) -> bool:
        """Whether these occur in it, in a row."""
        own = self.tokens()
        first = int(self.counts(range(self.parts.start)).sum()) * own.itemsize
        content: Any = self.written.obj
        return bool(content.find(tokens.tobytes(), first, first + own.nbytes) >= 0)


class TextExamples(Examples):
    """Training has a window at every token. Scored windows do not overlap, so each token is predicted once."""

    def __init__(self, corpus: Corpus, context: int, source: str, split: Split = "test") -> None:
        self.corpus = corpus
        self.source = source
        self._context = context
        self.tokens = corpus.tokens()
        self._bytes_a_token = corpus.size_in_bytes / max(1, len(self.tokens))
        self._stride = 1 if split == "train" else context
        count = len(self.tokens) - context if split == "train" else -(-(len(self.tokens) - 1) // context)
        self.rows_by_level = {1: range(count)} if count > 0 else {}

    def at(self, rows: slice | Tensor) -> Windows:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows.numpy()
        places = self._stride * numbers[:, None] + np.arange(self._context + 1)
        tokens = self.tokens.take(places, mode="clip").astype(np.int64)
        tokens[places >= len(self.tokens)] = IGNORE
        return Windows(torch.from_numpy(tokens), torch.full([len(tokens)], self._bytes_a_token, dtype=torch.float64))

    def portion(self, split: Split, cut_off: tuple[Split, ...], split_of: Callable[[Any], Tensor]) -> "TextExamples":
        first_cut = 3 - len(cut_off)
        parts = range(first_cut, 3)[cut_off.index(split) :][:1] if split in cut_off else range(first_cut)
        own = TextExamples(Corpus(self.corpus.written, self.corpus.facts, parts), self._context, self.source, split)
        if split == "train" and not len(own):
            raise BadInput(
                f"{self.source} has {len(own.tokens):,} tokens to train on, and task.context is {self._context:,}. "
                "Give a longer text, or a shorter context."
            )
        return own
