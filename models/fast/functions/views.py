"""Traces indexing, concatenation, and the functions that change a tensor's shape or type but not its values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from models.fast import operations
from models.fast.functions.operands import as_states, at_the_same_positions, broadcast, check_is_the_features
from models.fast.stand_ins import BATCH_SIZE, Indices, Squeezed, StandIn, States, Unsupported, Weight, require

_ALL = slice(None)


def _view_of_a_weight(weight: Weight, view: Callable[[Tensor], Tensor]) -> Weight:
    part = view(weight.part)
    require(part.untyped_storage().data_ptr() == weight.whole.untyped_storage().data_ptr(), "a copy of a weight")
    return replace(weight, part=part, differentiated=weight.differentiated and torch.is_grad_enabled())


def _getitem(x: StandIn, index: Any) -> Any:
    if isinstance(x, Weight):
        return _view_of_a_weight(x, lambda part: part[index])
    parts = _without_an_ellipsis(index if isinstance(index, tuple) else (index,), x.ndim)
    if isinstance(x, States) and x.uniform_dimensions is not None:
        return _index_uniform_states(x, parts)
    match x, parts:
        case States(), (None, *rest) if all(part == _ALL for part in rest):
            return _Readouts([x])  # the only readout, as `torch.stack` would give it
        case Squeezed(), (examples, positions, None) if examples == positions == _ALL:
            return x.states
        case Indices(), (examples, slice() as positions, *rest) if all(part == _ALL for part in (examples, *rest)):
            return replace(x, positions=x.positions[positions])
        case States(), (examples, slice() as positions, slice() as features) if examples == _ALL:
            require(len(x.positions[positions]) > 0, "an empty slice")
            return x.viewed_as(_slice_features(replace(x, positions=x.positions[positions]), features))
    raise Unsupported("an index that is no slice of positions or of features")


def _without_an_ellipsis(parts: tuple[Any, ...], dimensions: int) -> tuple[Any, ...]:
    """The index with its ellipsis, written or implied, expanded to a full slice for each remaining dimension."""
    require(all(part is None or part is ... or isinstance(part, int | slice) for part in parts), "a tensor as an index")
    parts = parts if ... in parts else (*parts, ...)
    given = sum(part not in (None, ...) for part in parts)
    place = parts.index(...)
    return (*parts[:place], *[_ALL] * (dimensions - given), *parts[place + 1 :])


def _index_uniform_states(x: States, parts: tuple[Any, ...]) -> States:
    """Indexes states that depend only on weights. Indexing a real tensor shows which features the index selects."""
    picked = torch.arange(x.features).view(x.shape)[parts]
    require(picked.dim() <= 3 and picked.numel() == (picked.shape[-1] if picked.dim() else 1), "a column of weights")
    first, *later = picked.flatten().tolist()
    features = slice(first, first + 1) if not later else slice(first, later[-1] + 1, later[0] - first)
    return x.viewed_as(replace(_slice_features(x, features), uniform_dimensions=picked.dim()))


def _slice_features(x: States, which: slice) -> States:
    picked = range(x.features)[which]
    require(len(picked) > 0, "an empty slice")
    loses_its_gradient = x.node.differentiated and not torch.is_grad_enabled()
    if len(picked) == x.features and not loses_its_gradient:
        return x
    return x.then(operations.Features(picked.start, picked.step, len(picked)), features=len(picked))


def _unsqueeze(x: StandIn, dim: int) -> Any:
    return x[(*[_ALL] * (dim % (x.ndim + 1)), None)]


def _split(x: Any, sizes: int | Sequence[int], dim: int = 0) -> tuple[Any, ...]:
    check_is_the_features(x, dim)
    pieces = torch.arange(x.shape[-1]).split(sizes)
    return tuple(x[..., int(piece[0]) : int(piece[-1]) + 1] for piece in pieces)


def _cat(parts: Sequence[Any], dim: int = 0) -> States:
    def join(first: States, second: States) -> States:
        return first.then(operations.Join(), second, features=first.features + second.features)

    states = at_the_same_positions(*parts)
    check_is_the_features(states[0], dim)
    return reduce(join, states) if len(states) > 1 else states[0].clone()


def _stack(readouts: Sequence[States], dim: int = 0) -> list[States]:
    """Traces `torch.stack`, which is supported only for the network's readouts."""
    require(dim == 0, "a stack of states")
    return _Readouts(readouts)


class _Readouts(list[States]):
    """A stack of readouts, [readouts, examples, answers, outputs].

    It refuses + and *, which a list would take for concatenation and repetition.
    """

    def _refuse(self, _: Any) -> Any:
        raise Unsupported("arithmetic on a stack of states")

    __add__ = __iadd__ = __mul__ = __rmul__ = __imul__ = _refuse


def _transpose(x: States, first: int, second: int) -> States:
    is_plain = isinstance(x, States) and x.uniform_dimensions is None
    require(is_plain and {first % 3, second % 3} == {1, 2}, "a transposition of anything but positions and features")
    return x.viewed_as(x.recorder.record(operations.Transpose(x.positions), [x], len(x.positions), range(x.features)))


def _reshaped(method: str, x: StandIn, *arguments: Any) -> Any:
    if isinstance(x, Weight):
        return _view_of_a_weight(x, lambda part: getattr(part, method)(*arguments))
    require(isinstance(x, States) and x.uniform_dimensions is not None, f"the operation {method} on a state")
    shape = getattr(torch.empty(x.shape), method)(*arguments).shape
    require(len(shape) <= 3 and shape[:-1].numel() == 1, "a column of weights")
    return x.viewed_as(replace(x, uniform_dimensions=len(shape)))  # type: ignore[call-arg]


def _expand(x: Any, *sizes: Any) -> States:
    """Traces the expansion of a vector of weights to [examples, positions, features]."""
    examples, length, features = sizes[0] if len(sizes) == 1 else sizes
    all_positions = x.recorder.all_positions
    require(examples is BATCH_SIZE and length == len(all_positions), "an expansion to another shape than the input's")
    states = as_states(x, all_positions)
    require(features in (-1, states.features), "an expansion of the features")
    return _marked_as_a_view(states)


def _marked_as_a_view(view: States) -> States:
    return replace(view, shares_memory=True)


def _filled_like(value: float, x: Any) -> States:
    x = as_states(x)
    with torch.no_grad():
        filled = x.recorder.record(operations.Fill(value, x.features), [], x.features, x.positions)
    return replace(filled, uniform_dimensions=x.uniform_dimensions)


def _detach(x: Any) -> States:
    x = as_states(x)
    with torch.no_grad():
        return x.viewed_as(x.clone())


def _as_float32(x: Any, *like: Any, **options: Any) -> Any:
    """Traces `to`, `type_as` and similar casts. All values of a graph are float32, so no other type is supported."""
    for target in (x, *like, *options.values()):
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", torch.float32)
        require(dtype == torch.float32, "a type other than float32")
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getitem": _getitem,
    "unsqueeze": _unsqueeze,
    "split": _split,
    "chunk": lambda x, chunks, dim=0: _split(x, -(-x.shape[-1] // chunks), dim),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": _stack,
    "transpose": _transpose,
    **{method: partial(_reshaped, method) for method in ("view", "reshape", "squeeze", "flatten")},
    "expand": _expand,
    "expand_as": lambda x, other: _marked_as_a_view(broadcast(x, other)[0]),
    "zeros_like": partial(_filled_like, 0),
    "ones_like": partial(_filled_like, 1),
    "full_like": lambda x, fill_value: _filled_like(float(fill_value), x),
    "clone": lambda x: as_states(x).then(operations.Scale(1)),
    "detach": _detach,
    **dict.fromkeys(("to", "type", "type_as", "float", "contiguous"), _as_float32),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
}
