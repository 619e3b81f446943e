"""Assigns each problem to a split by a hash of its identity. The assignment is the same in every study."""

from functools import cache

import torch
from torch import Tensor

from tasks.draws import Draws, Split, mix

SPLITS: tuple[Split, ...] = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)

_PARTS = 10  # one is for the test, one for validation, and the rest for training


@cache
def _multipliers(count: int) -> Tensor:
    """Fixed odd random numbers, [count]. A longer list starts with the shorter one."""
    return 2 * Draws(0, "train", torch.zeros(1, dtype=torch.int64)).integers(2**62, count)[0] + 1


def fingerprints(identity: Tensor) -> Tensor:
    """A 64-bit hash of each row of whole numbers. Zeros at a row's end do not change it."""
    rows = identity.reshape(len(identity), -1).long()
    return mix((rows * _multipliers(rows.shape[1])).sum(1) + 1)


def split_by(fingerprints: Tensor) -> Tensor:
    """The split of each fingerprint: a tenth are TEST, a tenth VAL, and the rest TRAIN."""
    return (TEST - fingerprints % _PARTS).clamp(min=TRAIN)
