"""Each test example's contribution to a score, as text for the ledger. It lets arms be compared example by example."""

import base64
import math
import zlib
from functools import lru_cache

import numpy as np

_MOST_VALUES = 4096  # with more examples, neighbors are averaged in blocks, which can be paired just as well


def pack(values: np.ndarray) -> str:
    """Encodes each example's deviation from the mean as text. NaN marks an example that does not count."""
    counted = ~np.isnan(values)
    deviations = np.where(counted, values - values[counted].mean(), 0) / counted.mean()  # [examples]
    block_size = math.ceil(len(deviations) / _MOST_VALUES)
    sums = np.add.reduceat(deviations, np.arange(0, len(deviations), block_size))  # [blocks]
    means = sums * (len(sums) / len(deviations))
    return base64.b64encode(zlib.compress(means.astype("<f4").tobytes())).decode()


@lru_cache(maxsize=2048)
def unpack(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f4")


def telling_rise(rise: float, error: float) -> float:
    """The rise between two scores of a curve, for estimating how far noise moves the point where it crosses a level.

    `error` is a score's standard error. A rise within the noise says nothing about the slope, so the rise counts as at
    least twice the error. One error then moves the crossing by at most half the way between the two scores.
    """
    return max(abs(rise), 2 * error)
