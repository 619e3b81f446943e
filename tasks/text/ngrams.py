"""Text's shortcuts: counts of single tokens, pairs and triples, with Witten and Bell's interpolation (1991)."""

import numpy as np
import torch

from tasks.answers import Answers
from tasks.batch import IGNORE
from tasks.text.windows import Windows

_NAMES = ("single_tokens", "pairs", "triples")
_MOST_TOKENS = 2**22
_STRETCHES = 64  # that are counted of a longer text, evenly spaced


def _looked_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray, otherwise: np.ndarray | int) -> np.ndarray:
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], otherwise)


def _contexts(tokens: np.ndarray, before: int, size: int) -> np.ndarray:
    """For each token of [rows, length], a number for so many tokens before it, or -1 if it has fewer."""
    numbers = np.zeros_like(tokens)
    for distance in range(1, before + 1):
        numbers = numbers * size + np.roll(tokens, distance, axis=1)
    numbers[:, :before] = -1
    return numbers


class _Counts:
    """Of what follows each context of one length."""

    def __init__(self, contexts: np.ndarray, tokens: np.ndarray, size: int) -> None:
        self._size = size
        self._grams, self._counts = np.unique((contexts * size + tokens)[contexts >= 0], return_counts=True)
        self._contexts, starts, self._kinds = np.unique(self._grams // size, return_index=True, return_counts=True)
        self._totals = np.add.reduceat(self._counts, starts)
        self._commonest = self._grams[np.lexsort((-self._counts, self._grams // size))[starts]] % size

    def chances(self, contexts: np.ndarray, tokens: np.ndarray, with_less_context: np.ndarray) -> np.ndarray:
        counts = _looked_up(self._grams, self._counts, contexts * self._size + tokens, 0)
        kinds = _looked_up(self._contexts, self._kinds, contexts, 1)
        return (counts + kinds * with_less_context) / (_looked_up(self._contexts, self._totals, contexts, 0) + kinds)

    def guesses(self, contexts: np.ndarray, with_less_context: np.ndarray) -> np.ndarray:
        return _looked_up(self._contexts, self._commonest, contexts, with_less_context)


class Ngrams:
    def __init__(self, runs: list[np.ndarray], size: int) -> None:
        """No pair or triple reaches from one run of tokens into the next."""
        if sum(map(len, runs)) > _MOST_TOKENS:
            stretches = [stretch for run in runs for stretch in np.array_split(run, -(-_STRETCHES // len(runs)))]
            runs = [stretch[: _MOST_TOKENS // len(stretches)] for stretch in stretches]
        rows = [run.astype(np.int64)[None] for run in runs]
        tokens = np.hstack(rows)
        self._size = size
        self._counts = [
            _Counts(np.hstack([_contexts(row, before, size) for row in rows]), tokens, size)
            for before in range(min(len(_NAMES), max(map(len, runs))))
        ]

    def __call__(self, windows: Windows) -> dict[str, Answers]:
        """Like the model, they see nothing before a window."""
        tokens = windows.tokens.clamp(min=0).numpy()
        chances = np.full(tokens.shape, 1 / self._size)
        guesses = np.zeros_like(tokens)
        found = {}
        for before, counts in enumerate(self._counts):
            contexts = _contexts(tokens, before, self._size)
            chances = counts.chances(contexts, tokens, chances)
            guesses = counts.guesses(contexts, guesses)
            losses = -torch.from_numpy(chances).log() * (windows.tokens != IGNORE)
            found[_NAMES[before]] = Answers(torch.from_numpy(guesses[:, 1:]), losses=losses[:, 1:])
        return found
