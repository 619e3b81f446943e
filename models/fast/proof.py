"""Checks a fast path against the reference, on the very network that it is to run, before it is used."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from models.backend import Backend

Exercise = Callable[[Backend], list[list[Tensor]]]
"""Runs a small sample of everything that a trial asks of a back end, and returns the results.

Each inner list holds results of a similar scale, such as all gradients.
"""

_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}
_FLOOR = 0.01  # a fraction of a list's largest norm, below which a result is mostly rounding error


class Proof:
    """Compares back ends with the reference on one exercise. The reference's results are computed once."""

    def __init__(self, reference: Backend, exercise: Exercise) -> None:
        self._reference = reference
        self._exercise = exercise

    def holds_for(self, backend: Backend) -> bool:
        """Whether a back end reproduces the reference's results.

        An error in the reference is raised. An error in the fast path alone counts as a failure.
        """
        expected = self._expected
        try:
            return agree(self._results_of(backend), expected, self._reference.precision)
        except (RuntimeError, ValueError, IndexError):
            return False

    @cached_property
    def _expected(self) -> list[list[Tensor]]:
        return self._results_of(self._reference)

    @cached_property
    def _noise(self) -> list[Tensor]:
        """Noise to add to the weights. A layer that starts at zero would hide all that lies before it."""
        weights = list(self._reference.network.parameters())
        sizes = [weight.numel() for weight in weights]
        drawn = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(self._reference.device)
        noise = [own.view_as(weight) for own, weight in zip(drawn.split(sizes), weights, strict=True)]
        scales = [0.5 / weight.shape[-1] ** 0.5 if weight.dim() > 1 else 0.1 for weight in weights]
        torch._foreach_mul_(noise, scales)
        return noise

    def _results_of(self, backend: Backend) -> list[list[Tensor]]:
        """Runs the exercise with noise added to the weights, and then restores them."""
        weights = [parameter.data for parameter in backend.network.parameters()]
        originals = [weight.clone() for weight in weights]
        torch._foreach_add_(weights, self._noise)
        try:
            with torch.enable_grad():
                return self._exercise(backend)
        finally:
            torch._foreach_copy_(weights, originals)


def agree(found: list[list[Tensor]], expected: list[list[Tensor]], precision: torch.dtype) -> bool:
    """Whether two sets of results are equal up to rounding. Each inner list holds results of a similar scale."""
    return all(_agree(*lists, _TOLERANCE[precision]) for lists in zip(found, expected, strict=True))


def _agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    if not expected:
        return True
    norms = torch.stack(torch._foreach_norm(expected))
    if norms.isinf().any():
        # A mask has infinities. Those that match are zeroed, so that the other elements can be compared.
        matching = [right.isinf() & (own == right) for own, right in zip(found, expected, strict=True)]
        found = [own.masked_fill(same, 0) for own, same in zip(found, matching, strict=True)]
        expected = [right.masked_fill(same, 0) for right, same in zip(expected, matching, strict=True)]
        norms = torch.stack(torch._foreach_norm(expected))
    errors = torch.stack(torch._foreach_norm(torch._foreach_sub(found, expected)))
    allowed = tolerance * (norms + _FLOOR * norms.max())
    return bool((errors.isfinite() & (errors <= allowed)).all())
