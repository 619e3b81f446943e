"""The passes through the loop that one training step makes."""

import random
from typing import NamedTuple

from models.base import ModelConfig
from models.loop import Run
from search_spaces.spec.schema import Train


class Pass(NamedTuple):
    """One forward and backward pass through the loop."""

    run: Run
    weight: float = 1.0
    """The weight of this pass's loss in the step's loss."""
    is_the_last: bool = True


def passes(model: ModelConfig, train: Train, unrolls: int, readable: bool, seed: int = 0) -> list[Pass]:
    """The passes of one training step: one, or two with the progressive loss.

    `readable` says that the model can be read after each unroll. `seed` draws the unrolls of the progressive loss.
    """

    def run(count: int, untrained: int = 0) -> Run:
        readouts = train.last_unrolls or (count if train.dense_supervision else 1)
        if model.loop.halts:
            readouts = count
        untrained = max(untrained, count - (model.loop.backprop or count))
        return Run(count, min(readouts, count) if readable else 1, untrained)

    if not train.progressive or model.loop.halts or unrolls == 1:
        return [Pass(run(unrolls))]
    # The progressive loss of Bansal et al., arXiv 2202.05826: some unrolls without gradients, and then some with.
    generator = random.Random(seed)
    skipped = generator.randrange(unrolls)
    trained = generator.randint(1, unrolls - skipped)
    progressive = Pass(run(skipped + trained, skipped), train.progressive)
    if train.progressive == 1:
        return [progressive]
    return [progressive._replace(is_the_last=False), Pass(run(unrolls), 1 - train.progressive)]
