"""Text's shortcuts: counts of single tokens, pairs and triples, with Witten and Bell's interpolation (1991)."""

import math

import numpy as np
import torch

from tasks.answers import Answers
from tasks.batch import IGNORE
from tasks.text.windows import Windows

_NAMES = ("single_tokens", "pairs", "triples")
_MOST_TOKENS = 2**22
_STRETCHES = 64  # a longer text is sampled in about this many evenly spaced stretches


def _looked_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, otherwise: np.ndarray | int) -> np.ndarray:
    """The value of each `wanted` key among the sorted `keys`, or `otherwise` for a key that is missing."""
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], otherwise)


def _contexts(tokens: np.ndarray, before: int, size: int) -> np.ndarray:
    """Encodes the `before` tokens before each token of [rows, length] as one number, or -1 if there are fewer.

    `size` is the size of the vocabulary.
    """
    numbers = np.zeros_like(tokens)
    for distance in range(1, before + 1):
        numbers = numbers * size + np.roll(tokens, distance, axis=1)
    numbers[:, :before] = -1
    return numbers


class _Counts:
    """Counts of the tokens that follow each context of one length."""

    def __init__(self, contexts: np.ndarray, tokens: np.ndarray, size: int) -> None:
        self._size = size
        self._grams, self._counts = np.unique((contexts * size + tokens)[contexts >= 0], return_counts=True)
        self._contexts, starts, self._distinct_followers = np.unique(
            self._grams // size, return_index=True, return_counts=True
        )
        self._totals = np.add.reduceat(self._counts, starts)
        self._commonest = self._grams[np.lexsort((-self._counts, self._grams // size))[starts]] % size

    def probabilities(self, contexts: np.ndarray, tokens: np.ndarray, lower_order: np.ndarray) -> np.ndarray:
        """Each token's probability after its context, interpolated with its probability after a shorter context."""
        counts = _looked_up(self._grams, self._counts, contexts * self._size + tokens, 0)
        followers = _looked_up(self._contexts, self._distinct_followers, contexts, 1)
        totals = _looked_up(self._contexts, self._totals, contexts, 0)
        return (counts + followers * lower_order) / (totals + followers)

    def guesses(self, contexts: np.ndarray, lower_order: np.ndarray) -> np.ndarray:
        """The commonest token after each context, or the shorter context's guess if this one never occurred."""
        return _looked_up(self._contexts, self._commonest, contexts, lower_order)


class Ngrams:
    """Unigram, bigram and trigram models of the training text."""

    def __init__(self, runs: list[np.ndarray], size: int) -> None:
        """Counts the n-grams within each run of tokens. No n-gram reaches from one run into the next."""
        if sum(map(len, runs)) > _MOST_TOKENS:
            per_run = math.ceil(_STRETCHES / len(runs))
            stretches = [stretch for run in runs for stretch in np.array_split(run, per_run)]
            runs = [stretch[: _MOST_TOKENS // len(stretches)] for stretch in stretches]
        rows = [run.astype(np.int64)[None] for run in runs]
        tokens = np.hstack(rows)
        self._size = size
        self._counts = [
            _Counts(np.hstack([_contexts(row, before, size) for row in rows]), tokens, size)
            for before in range(min(len(_NAMES), max(map(len, runs))))
        ]

    def __call__(self, windows: Windows) -> dict[str, Answers]:
        """The answers and losses of each n-gram model. Like the network, they see nothing before a window."""
        tokens = windows.tokens.clamp(min=0).numpy()
        probabilities = np.full(tokens.shape, 1 / self._size)
        guesses = np.zeros_like(tokens)
        found = {}
        for before, counts in enumerate(self._counts):
            contexts = _contexts(tokens, before, self._size)
            probabilities = counts.probabilities(contexts, tokens, probabilities)
            guesses = counts.guesses(contexts, guesses)
            losses = -torch.from_numpy(probabilities).log() * (windows.tokens != IGNORE)
            found[_NAMES[before]] = Answers(torch.from_numpy(guesses[:, 1:]), losses=losses[:, 1:])
        return found
