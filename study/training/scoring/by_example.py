"""What each test example adds to a score, as text for the ledger. With it, arms are compared example by example."""

import base64
import zlib
from functools import lru_cache

import numpy as np

_MOST_VALUES = 4096  # beyond that, neighbors are kept as their mean, which pairs as well


def pack(values: np.ndarray) -> str:
    """Each value is kept as its distance from the mean. NaN marks an example that does not count."""
    counted = ~np.isnan(values)
    effects = np.where(counted, values - values[counted].mean(), 0) / counted.mean()
    size = -(-len(effects) // _MOST_VALUES)
    sums = np.add.reduceat(effects, np.arange(0, len(effects), size))
    return base64.b64encode(zlib.compress((sums * (len(sums) / len(effects))).astype("<f4").tobytes())).decode()


@lru_cache(maxsize=2048)
def unpack(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f4")


def telling_rise(rise: float, error: float) -> float:
    """A curve's rise between two scores with this standard error, for working out how far its crossing can move.

    A rise within the error tells nothing of the slope. It then counts as one that the error moves half-way along.
    """
    return max(abs(rise), 2 * error)
