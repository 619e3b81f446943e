"""How a stage's difficulty rises, and what its steps cost on the way."""

import random
from collections.abc import Callable, Iterator
from statistics import fmean

from models.loop import Loop, Run
from search_spaces.spec.passes import Pass
from search_spaces.spec.schema import Train

_SIMULATED_STEPS = 512

Costs = Iterator[tuple[float, float]]
"""For each phase of a stage, its share of the stage and its mean FLOPs a step."""

StepFlops = Callable[[int, int], int]
"""Gives a step's FLOPs from its unroll count and its seed."""


def levels_at(train: Train, levels: range, progress: float) -> range:
    """The difficulties that training draws from, once this share of the stage is spent."""
    if progress >= train.curriculum:
        return levels
    return levels[: 1 + int(progress / train.curriculum * (len(levels) - 1))]


def mean_costs(
    loop: Loop, train: Train, levels: range, passes: Callable[[int, int], list[Pass]], run_flops: Callable[[Run], int]
) -> Costs:
    """The phases of a stage with their costs: exact where a step's cost is linear in its unrolls, else simulated."""

    def step_flops(unrolls: int, seed: int) -> int:
        return sum(run_flops(each.run) for each in passes(unrolls, seed))

    is_nonlinear = any(
        [loop.grow, loop.backprop, loop.distribution != "uniform", train.progressive, train.last_unrolls]
    )
    if is_nonlinear:
        return _simulated_costs(loop, train, levels, step_flops)
    return _linear_costs(loop, train, levels, step_flops)


def _linear_costs(loop: Loop, train: Train, levels: range, step_flops: StepFlops) -> Costs:
    """The costs where a step's FLOPs are linear in its unrolls, so that the mean of the extremes is the mean."""
    for part, drawn in _phases(train, levels):
        extremes = [loop.counts(drawn[0])[0], loop.counts(drawn[-1])[-1]]
        yield part, fmean(step_flops(unrolls, 0) for unrolls in extremes)


def _phases(train: Train, levels: range) -> list[tuple[float, range]]:
    """For each phase of the curriculum, its share of the stage and the difficulties that it draws."""
    rising = []
    if train.curriculum:
        for count in range(1, len(levels)):
            rising.append((train.curriculum / (len(levels) - 1), levels[:count]))
    rest = 1 - sum(part for part, _ in rising)
    return [*rising, (rest, levels)]


def _simulated_costs(loop: Loop, train: Train, levels: range, step_flops: StepFlops) -> Costs:
    """The costs as means over simulated steps, in eight phases if the difficulty or the unroll count grows."""
    generator = random.Random(0)

    def one_step(progress: float) -> int:
        level = generator.choice(levels_at(train, levels, progress))
        unrolls = loop.count(level, progress, generator.getrandbits(63))
        return step_flops(unrolls, generator.getrandbits(63))

    parts = 8 if loop.grow or train.curriculum else 1
    steps = _SIMULATED_STEPS // parts
    for part in range(parts):
        yield 1 / parts, fmean(one_step((part + step / steps) / parts) for step in range(steps))
