"""The formulas of the laws. C is FLOPs, N parameters, D tokens and r unrolls.

    compute   E + A·C^−γ, with A and γ for each family
    size      E + A·N^−α + B·D^−β                       (Hoffmann et al., arXiv 2203.15556)
    depth     the same, with N = N_once + r^φ·N_looped  (arXiv 2604.21106)

C, N and D are taken relative to a typical run, and A and B as logarithms. That keeps a fit well conditioned.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from search_spaces.spec.laws import LawName
from study.analysis.laws.runs import Runs

_EXPONENT = (0.0, 3.0)
_LOG_FACTOR = (-20.0, 10.0)
_PHI = (-3.0, 3.0)


class Quantity(NamedTuple):
    """A number that a fit reports."""

    name: str
    family: str | None
    made_of: tuple[int, ...]
    """The indices of the unknowns that the quantity depends on."""
    extent: float
    """The width of the range that the quantity can lie in."""


class Form(Protocol):
    """A law as a function of a vector of unknowns. The first unknown is E, the irreducible loss."""

    bounds: np.ndarray  # [unknowns, 2]
    unidentifiable: set[int]
    """The indices of the unknowns that runs of these designs cannot determine, whatever their losses."""
    quantities: list[Quantity]

    def starts(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """[count, unknowns]: plausible vectors to begin a fit from."""

    def inputs(self, runs: Runs) -> np.ndarray:
        """[runs, columns]: what `predict` needs of these runs."""

    def predict(self, unknowns: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's predicted loss as [runs], and its derivatives as [runs, unknowns]."""

    def values(self, unknowns: np.ndarray) -> list[float]:
        """The value of each of the `quantities`."""

    def factors(self, unknowns: np.ndarray) -> dict[str, float]:
        """The coefficients A and B, converted from relative to absolute counts of FLOPs, parameters and tokens."""


class ComputeLaw:
    """The law `compute`. The unknowns are E, then each family's log A, and then each family's γ."""

    def __init__(self, runs: Runs, baseline: str | None) -> None:
        self._families = runs.families
        count = len(self._families)
        self._baseline = self._families.index(baseline) if baseline in self._families else 0
        self._mean_log_flops = np.log(runs.flops).mean()
        self._least_loss = runs.loss.min()
        self._mean_loss = runs.loss.mean()
        self.bounds = np.array([(0, self._least_loss), *[_LOG_FACTOR] * count, *[_EXPONENT] * count])
        self.unidentifiable: set[int] = set()
        first_gamma = 1 + count
        self.quantities = [Quantity("E", None, (0,), self._least_loss)]
        for number, family in enumerate(self._families):
            self.quantities.append(Quantity("gamma", family, (first_gamma + number,), _EXPONENT[1]))
        for number, family in enumerate(self._families):
            if number != self._baseline:
                both = (first_gamma + number, first_gamma + self._baseline)
                self.quantities.append(Quantity("gamma_gain", family, both, _EXPONENT[1]))

    def starts(self, generator: np.random.Generator, count: int) -> np.ndarray:
        floor = generator.uniform(0.05, 0.95, (count, 1)) * self._least_loss
        gamma = generator.uniform(0.03, 0.6, (count, 1))
        families = len(self._families)
        return np.hstack([floor, np.log(self._mean_loss - floor).repeat(families, 1), gamma.repeat(families, 1)])

    def inputs(self, runs: Runs) -> np.ndarray:
        return np.column_stack(
            [np.log(runs.flops) - self._mean_log_flops, *(runs.family == family for family in self._families)]
        )

    def predict(self, unknowns: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_flops, is_of_family = inputs[:, :1], inputs[:, 1:]
        log_factors, gammas = np.split(unknowns[1:], 2)
        terms = is_of_family * np.exp(log_factors - gammas * log_flops)  # [runs, families]
        return unknowns[0] + terms.sum(1), np.hstack([np.ones_like(log_flops), terms, -terms * log_flops])

    def values(self, unknowns: np.ndarray) -> list[float]:
        gammas = unknowns[1 + len(self._families) :]
        return [unknowns[0], *gammas, *np.delete(gammas - gammas[self._baseline], self._baseline)]

    def factors(self, unknowns: np.ndarray) -> dict[str, float]:
        log_factors, gammas = np.split(unknowns[1:], 2)
        names = (f"A of {family}" for family in self._families)
        return dict(zip(names, np.exp(log_factors + gammas * self._mean_log_flops).tolist(), strict=True))


class SizeLaw:
    """The laws `size` and `depth`. The unknowns are E, log A, α, log B, β and, for `depth`, φ."""

    def __init__(self, runs: Runs, has_unrolls: bool) -> None:
        self._has_unrolls = has_unrolls
        self._typical_size = np.exp(np.log(runs.parameters).mean())
        self._typical_tokens = np.exp(np.log(runs.tokens).mean())
        self._least_loss = runs.loss.min()
        self._mean_loss = runs.loss.mean()
        bounds = [(0, self._least_loss), _LOG_FACTOR, _EXPONENT, _LOG_FACTOR, _EXPONENT]
        self.bounds = np.array([*bounds, _PHI] if has_unrolls else bounds)
        self.unidentifiable = set()
        self.quantities = [
            Quantity("E", None, (0,), self._least_loss),
            Quantity("alpha", None, (2,), _EXPONENT[1]),
            Quantity("beta", None, (4,), _EXPONENT[1]),
            Quantity("size_exponent", None, (2, 4), 1),
        ]
        if has_unrolls:
            self.quantities.append(Quantity("phi", None, (5,), _PHI[1] - _PHI[0]))
            unroll_counts = set(runs.unrolls)
            designs = set(zip(runs.unrolls, runs.parameters, strict=True))
            if len(unroll_counts) == 1:
                self.unidentifiable = {5}  # φ
            elif len(designs) == len(unroll_counts):
                # With one size for each unroll count, the effects of size and of unrolls are confounded.
                self.unidentifiable = {0, 2, 5}  # E, α and φ

    def starts(self, generator: np.random.Generator, count: int) -> np.ndarray:
        floor = generator.uniform(0.05, 0.95, count) * self._least_loss
        share = generator.uniform(0.2, 0.8, count)
        log_a, log_b = (np.log(fraction * (self._mean_loss - floor)) for fraction in (share, 1 - share))
        alpha, beta = generator.uniform(0.1, 1, (2, count))
        phi = generator.uniform(0, 1, count)
        columns = [floor, log_a, alpha, log_b, beta]
        return np.column_stack([*columns, phi] if self._has_unrolls else columns)

    def inputs(self, runs: Runs) -> np.ndarray:
        sizes = (runs.parameters_once / self._typical_size, runs.parameters_looped / self._typical_size)
        return np.column_stack([*sizes, np.log(runs.unrolls), np.log(runs.tokens / self._typical_tokens)])

    def predict(self, unknowns: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        once, looped, log_unrolls, log_tokens = inputs.T
        floor, log_a, alpha, log_b, beta = unknowns[:5]
        in_the_loop = looped * np.exp(unknowns[5] * log_unrolls) if self._has_unrolls else looped
        size = once + in_the_loop
        log_size = np.log(size)
        size_term = np.exp(log_a - alpha * log_size)
        data_term = np.exp(log_b - beta * log_tokens)
        derivatives = [np.ones_like(size), size_term, -size_term * log_size, data_term, -data_term * log_tokens]
        if self._has_unrolls:
            derivatives.append(-size_term * alpha * in_the_loop / size * log_unrolls)
        return floor + size_term + data_term, np.column_stack(derivatives)

    def values(self, unknowns: np.ndarray) -> list[float]:
        floor, _, alpha, _, beta, *phi = unknowns
        return [floor, alpha, beta, beta / (alpha + beta), *phi]

    def factors(self, unknowns: np.ndarray) -> dict[str, float]:
        _, log_a, alpha, log_b, beta = unknowns[:5]
        return {
            "A": float(np.exp(log_a) * self._typical_size**alpha),
            "B": float(np.exp(log_b) * self._typical_tokens**beta),
        }


def form_of(law: LawName, runs: Runs, baseline: str | None = None) -> Form:
    return ComputeLaw(runs, baseline) if law == "compute" else SizeLaw(runs, has_unrolls=law == "depth")


def strata(law: LawName, runs: Runs) -> Sequence[np.ndarray]:
    """The groups of cells that the bootstrap resamples separately, so that no resample loses a family's curve."""
    if law == "compute":
        return [np.unique(runs.cell[runs.family == family]) for family in runs.families]
    return [np.unique(runs.cell)]
