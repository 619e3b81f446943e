"""A fast path is taken only once it has given the reference's results, on the very network that it is to run."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from models.backend import Backend

Exercise = Callable[[Backend], list[list[Tensor]]]
"""Does a little of all that a trial will ask of a back end. Each list has results of one scale, such as gradients."""

_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}
_FLOOR = 0.01  # of the largest result in a list: what cancels out to less is mostly rounding


class Proof:
    def __init__(self, reference: Backend, exercise: Exercise) -> None:
        self._reference = reference
        self._exercise = exercise

    def holds_for(self, backend: Backend) -> bool:
        """An error of the reference's is raised. One of the fast path's alone counts against it."""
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
        """For the weights. A layer that starts at zero would hide all that lies before it."""
        weights = list(self._reference.network.parameters())
        sizes = [weight.numel() for weight in weights]
        drawn = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(self._reference.device)
        noise = [own.view_as(weight) for own, weight in zip(drawn.split(sizes), weights, strict=True)]
        torch._foreach_mul_(noise, [0.5 / weight.shape[-1] ** 0.5 if weight.dim() > 1 else 0.1 for weight in weights])
        return noise

    def _results_of(self, backend: Backend) -> list[list[Tensor]]:
        weights = [parameter.data for parameter in backend.network.parameters()]
        kept = [weight.clone() for weight in weights]
        torch._foreach_add_(weights, self._noise)
        try:
            with torch.enable_grad():
                return self._exercise(backend)
        finally:
            torch._foreach_copy_(weights, kept)


def agree(found: list[list[Tensor]], expected: list[list[Tensor]], precision: torch.dtype) -> bool:
    """Up to rounding. Each inner list has results of one scale."""
    return all(_agree(*lists, _TOLERANCE[precision]) for lists in zip(found, expected, strict=True))


def _agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    if not expected:
        return True
    sizes = torch.stack(torch._foreach_norm(expected))
    if sizes.isinf().any():  # as in a mask. Both must have the same infinities, and the rest is compared
        is_the_same = [right.isinf() & (own == right) for own, right in zip(found, expected, strict=True)]
        found = [own.masked_fill(same, 0) for own, same in zip(found, is_the_same, strict=True)]
        expected = [right.masked_fill(same, 0) for right, same in zip(expected, is_the_same, strict=True)]
        sizes = torch.stack(torch._foreach_norm(expected))
    errors = torch.stack(torch._foreach_norm(torch._foreach_sub(found, expected)))
    return bool((errors.isfinite() & (errors <= tolerance * (sizes + _FLOOR * sizes.max()))).all())
