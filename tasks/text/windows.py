"""A split's examples of text: windows on a corpus. No window crosses the edge of a span."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.batch import IGNORE
from tasks.draws import Split
from tasks.errors import BadInput
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.text.corpus import Corpus


class Windows(NamedTuple):
    tokens: Tensor  # [examples, context + 1], with IGNORE after a span's end
    bytes_a_token: Tensor  # [examples]: the split's mean bytes per token, or NaN if the tokens lose text


@dataclass(eq=False)
class TextExamples(Examples):
    """The windows of a split.

    Training has one at every token. Scored windows do not overlap, so each token is predicted once.
    """

    file: DataFile
    corpus: Corpus
    context: int
    has_bits_per_byte: Callable[[Corpus], bool]
    split: Split = "test"

    unit = "bytes"

    def __post_init__(self) -> None:
        self.source = self.file.name
        self._starts, self._stops = np.array([(run.start, run.stop) for run in self.corpus.runs]).reshape(-1, 2).T
        lengths = self._stops - self._starts
        self.token_count = int(lengths.sum())
        self._bytes_a_token = self.size / max(1, self.token_count) if self.has_bits_per_byte(self.corpus) else math.nan
        self._stride = 1 if self.split == "train" else self.context
        targets = lengths - 1  # every token of a run but its first
        scored_windows = (targets + self.context - 1) // self.context  # the last may be short
        windows = lengths - self.context if self.split == "train" else scored_windows
        self._first_rows = np.r_[0, windows.clip(min=0).cumsum()].astype(np.int64)
        self.rows_by_level = {1: range(self._first_rows[-1])} if self._first_rows[-1] else {}

    @property
    def size(self) -> int:
        return sum(map(len, self.corpus.spans))

    def at(self, rows: slice | Tensor) -> Windows:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows.numpy()
        runs = np.searchsorted(self._first_rows, numbers, side="right") - 1
        starts = self._starts[runs] + self._stride * (numbers - self._first_rows[runs])
        places = starts[:, None] + np.arange(self.context + 1)
        tokens = self.corpus.every_token.take(places, mode="clip").astype(np.int64)
        tokens[places >= self._stops[runs, None]] = IGNORE
        return Windows(torch.from_numpy(tokens), torch.full([len(tokens)], self._bytes_a_token, dtype=torch.float64))

    def portion(self, split: Split, cut_off: tuple[Split, ...], split_of: Callable[[Any], Tensor]) -> "TextExamples":
        # The splits that are cut off take the last of the three parts, in order. Training has the parts before them.
        first_cut = 3 - len(cut_off)
        if split in cut_off:
            part = first_cut + cut_off.index(split)
            parts = range(part, part + 1)
        else:
            parts = range(first_cut)
        own = replace(self, corpus=replace(self.corpus, parts=parts), split=split)
        if split == "train" and not len(own):
            longest = max(map(len, own.corpus.runs), default=0)
            raise BadInput(
                f"{self.source} has at most {longest:,} tokens in a row to train on, and task.context is "
                f"{self.context:,}. Give a longer text, or a shorter context."
            )
        return own
