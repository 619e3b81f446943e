"""The matrix products of a training step, at 2 FLOPs a multiply-add.

They leave out embeddings, norms, softmax, biases and GELU, and count causal attention as the whole square.
A tensor is live if the backward pass needs its gradient: if it trains, or something before it does.
"""

from dataclasses import dataclass


def product(size: int, first_live: bool, second_live: bool) -> int:
    """One product forwards, and one backwards for each live factor."""
    return 2 * size * (1 + first_live + second_live)


@dataclass(frozen=True)
class Blocks:
    """Blocks that all train, or are all frozen. `live` is always said of their input."""

    width: int
    hidden: int
    pre_norm: bool
    trains: bool
    source: int = 0
    """The length of the encoder's output, for a decoder's blocks."""
    source_live: bool = False

    def memory(self, keys: int, live: bool) -> int:
        """The key and value projections."""
        return 2 * product(keys * self.width**2, self._normed(live), self.trains)

    def source_memory(self) -> int:
        return 2 * product(self.source * self.width**2, self.source_live, self.trains)

    def update(self, queries: int, keys: int, live: bool, memory_live: bool) -> int:
        """All the rest of one block."""
        total = self._attention(queries, keys, live, memory_live)
        live = live or memory_live or self.trains
        if self.source:
            total += self._attention(queries, self.source, live, self.source_live)
        return total + 2 * product(queries * self.width * self.hidden, live or self.source_live, self.trains)

    def chain(self, count: int, length: int, live: bool) -> int:
        """This many blocks, one after another."""
        first, later = (
            self.memory(length, given) + self.update(length, length, given, given)
            for given in (live, self.leaves_live(live))
        )
        return first + (count - 1) * later if count else 0

    def leaves_live(self, live: bool) -> bool:
        return live or self.trains or self.source_live

    def _normed(self, live: bool) -> bool:
        return live or (self.trains and self.pre_norm)

    def _attention(self, queries: int, keys: int, live: bool, memory_live: bool) -> int:
        asked, kept = live or self.trains, memory_live or self.trains
        projection, pairs = queries * self.width**2, queries * keys * self.width
        return (
            product(projection, self._normed(live), self.trains)
            + product(pairs, asked, kept)
            + product(pairs, asked or kept, kept)
            + product(projection, asked or kept, self.trains)
        )
