"""Random numbers as a pure function of (stream, example), the same on every device.

Each example has its own SplitMix64 sequence. There is no generator state to save, and example 7 of a
stream is the same whichever batch it falls in, which is all that a fixed training set needs.
"""

import hashlib
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

Split = Literal["train", "val", "test"]

# SplitMix64's constants, as signed integers: torch has no arithmetic on uint64.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def key(*parts: int | str) -> int:
    """A 63-bit number that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def _shift(bits: Tensor, by: int) -> Tensor:
    """A logical right shift. Torch's `>>` would extend the sign."""
    return (bits >> by).bitwise_and_((1 << (64 - by)) - 1)


def mix(bits: Tensor) -> Tensor:
    """SplitMix64's finalizer, which hashes each int64 by itself."""
    bits = _shift(bits, 30).bitwise_xor_(bits).mul_(_FIRST_MULTIPLIER)
    bits = _shift(bits, 27).bitwise_xor_(bits).mul_(_SECOND_MULTIPLIER)
    return _shift(bits, 31).bitwise_xor_(bits)


class Draws:
    """The random numbers of some examples. Each call continues where the last one ended."""

    def __init__(self, seed: int, split: Split, examples: Tensor) -> None:
        self.split = split
        self.examples = examples  # [examples]: the index of each in its stream
        self.size = len(examples)
        self.device = examples.device
        self._seed = seed
        self._used = 0

    @cached_property
    def _state(self) -> Tensor:
        return mix(self.examples * _INCREMENT + key(self._seed, self.split))[:, None]  # [examples, 1]

    @classmethod
    def at(cls, seed: int, split: Split, step: int, size: int, device: torch.device | str = "cpu") -> "Draws":
        """The draws of one batch in a stream that never repeats."""
        return cls(seed, split, torch.arange(step * size, (step + 1) * size, device=device))

    def integers(self, below: int, count: int) -> Tensor:
        """Random integers from 0 to `below - 1`, [examples, count]."""
        return self._bits(count) % below

    def uniform(self, count: int) -> Tensor:
        """Uniform numbers in [0, 1), [examples, count]."""
        return self.integers(2**24, count) / 2**24

    def normal(self, count: int) -> Tensor:
        """Standard normal numbers, [examples, count]."""
        between_minus_one_and_one = (2 * self.integers(2**40, count).double() + 1) / 2**40 - 1
        return (between_minus_one_and_one.erfinv() * 2**0.5).float()

    def permutation(self, size: int) -> Tensor:
        """A uniform shuffle of 0 to `size - 1` for each example, [examples, size]."""
        return self._bits(size).argsort(dim=1)

    def _bits(self, count: int) -> Tensor:
        """The next `count` 63-bit numbers of each example's sequence, [examples, count]."""
        offsets = torch.arange(self._used + 1, self._used + count + 1, device=self.device)
        self._used += count
        return _shift(mix(self._state + offsets * _INCREMENT), 1)
