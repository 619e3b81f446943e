"""Brings the operands of a traced function to one shape, as torch's broadcasting does."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from models.fast import operations
from models.fast.graph import contains
from models.fast.stand_ins import States, Unsupported, Weight, require


def number_in(operand: Any) -> float | None:
    """The value of a Python number or of a constant one-element tensor. It is None for any other operand."""
    is_a_scalar_tensor = isinstance(operand, Tensor) and operand.numel() == 1 and not operand.requires_grad
    return float(operand) if is_a_scalar_tensor or isinstance(operand, Real) else None


def as_states(operand: Any, positions: range | None = None) -> States:
    """Converts an operand to `States`. One that depends only on weights is broadcast to `positions`, if given."""
    if isinstance(operand, Weight):
        return _weight_as_states(operand, positions)
    if not isinstance(operand, States):
        raise Unsupported("an operand that is neither a state, a weight nor a number")
    if operand.uniform_dimensions is None or positions is None:
        return operand
    require(contains(operand.positions, positions), "an operation on different positions")
    return replace(operand, positions=positions, uniform_dimensions=None)


def _weight_as_states(weight: Weight, positions: range | None) -> States:
    """Records a weight as a value of the graph.

    A weight with a row for each position needs `positions`. A vector or a scalar is the same at every position.
    """
    part = weight.part
    require(part.dtype == torch.float32 and part.dim() <= 3, "a weight that is no vector or table of floats")
    features = part.shape[-1] if part.dim() else 1
    has_rows = part.numel() != features
    fits_the_positions = positions is not None and positions.step == 1 and part.shape[:-1].numel() == len(positions)
    if has_rows and not fits_the_positions:
        raise Unsupported("a weight that is computed, or whose shape does not fit its input")
    own_positions = positions or weight.recorder.all_positions
    row_step = part.expand(1, len(own_positions), features).stride(1) if has_rows else 0
    feature_step = part.stride(-1) if part.dim() else 0
    offset = int(part.storage_offset() - weight.whole.storage_offset())
    first = offset - row_step * own_positions.start  # where the row of position 0 would be
    operation = operations.Weights(weight.whole, first, row_step, feature_step, features)
    states = weight.recorder.record(operation, [], features, own_positions)
    states.node.differentiated &= weight.differentiated
    states.uniform_dimensions = part.dim() if positions is None else None
    return states


def at_the_same_positions(*operands: Any) -> list[States]:
    """The operands as `States`. Those that depend only on weights are broadcast to the positions of the others."""
    varying = (each for each in operands if isinstance(each, States) and each.uniform_dimensions is None)
    positions = next((each.positions for each in varying), None)
    return [as_states(operand, positions) for operand in operands]


def broadcast(*operands: Any) -> list[States]:
    """The operands as `States`, broadcast to the same positions and to the same number of features."""
    states = at_the_same_positions(*operands)
    features = max(each.features for each in states)
    require(all(each.features in (1, features) for each in states), "an operation on states of unlike widths")
    repeat = operations.Features(first=0, step=0, count=features)
    return [each if each.features == features else each.then(repeat, features=features) for each in states]


def check_is_the_features(x: States, dim: Any) -> None:
    """Raises Unsupported unless `dim` names the last dimension, and no other."""
    [dim] = dim if isinstance(dim, tuple | list) and len(dim) == 1 else [dim]
    require(x.ndim > 0 and dim in (-1, x.ndim - 1), "an operation across positions or examples")
