"""How often the interval of φ covers the truth, in simulated studies with the design and the noise of loop_worth.

python benchmarks/laws.py [--studies N]
"""

import argparse
import itertools
from statistics import median

import numpy as np

from study.analysis.laws.fitting import Parameter, fit
from study.analysis.laws.runs import Runs

WIDTHS = (12, 16, 24, 32, 40)
UNROLLS = (1, 2, 4, 8)
BUDGETS = (1.5e11, 3e11, 6e11, 1.2e12)
NOISE = 0.007  # of the log loss


def simulated_runs(phi: float, seed: int, widths: tuple[int, ...] = WIDTHS, unrolls: tuple[int, ...] = UNROLLS) -> Runs:
    cells = list(itertools.product(widths, unrolls, BUDGETS))
    width, count, flops = np.transpose(cells)
    block = 8 * width**2 + 11 * width
    once, looped = 2 * block, 8 / count * block
    tokens = flops / (10 * (6 * block + 768 * width))
    truth = 1.05 + 12.5 * (once + count**phi * looped) ** -0.355 + 180 * tokens**-0.484
    noise = np.random.default_rng(seed).normal(0, NOISE, len(cells))
    cell = np.arange(len(cells))
    return Runs(np.full(len(truth), ""), truth * np.exp(noise), flops, tokens, once, looped, count, cell, flops)


def fitted_phi(runs: Runs, **options: int) -> Parameter:
    return next(parameter for parameter in fit("depth", runs, **options).parameters if parameter.name == "phi")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100)
    studies = parser.parse_args().studies
    for number, phi in enumerate((0, 0.5, 1)):
        found = [fitted_phi(simulated_runs(phi, number * studies + seed)) for seed in range(studies)]
        intervals = [(each.low, each.high) for each in found if each.low is not None and each.high is not None]
        covering = sum(low <= phi <= high for low, high in intervals)
        width = median(high - low for low, high in intervals)
        print(
            f"φ = {phi}: {covering} of {studies} intervals cover it, and their median width is {width:.2f}", flush=True
        )


if __name__ == "__main__":
    main()
