"""Traces arithmetic, activations, and sums over the features."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from models.fast import operations
from models.fast.functions.operands import as_states, broadcast, check_is_the_features, number_in
from models.fast.stand_ins import Squeezed, States, require


def _add(first: Any, second: Any, alpha: float = 1) -> States:
    """Traces first + alpha × second. Either operand may be a number."""
    if (number := number_in(second)) is not None:
        return as_states(first).then(operations.Scale(1, shift=alpha * number))
    if (number := number_in(first)) is not None:
        return as_states(second).then(operations.Scale(alpha, shift=number))
    first, second = broadcast(first, second)
    return first.then(operations.Add(float(alpha)), second)


def _multiply(first: Any, second: Any) -> States:
    for tensor, other in ((first, second), (second, first)):
        if (number := number_in(other)) is not None:
            return as_states(tensor).then(operations.Scale(number))
    first, second = broadcast(first, second)
    return first.then(operations.Multiply(), second)


def _divide(numerator: Any, denominator: Any) -> States:
    number = number_in(denominator)
    return _multiply(numerator, _activate("reciprocal", denominator) if number is None else 1 / number)


def _power(x: Any, exponent: Any) -> States:
    exponent = number_in(exponent)
    require(exponent in (-2, -1, -0.5, 0.5, 1, 2, 3, 4), f"a power of {exponent}")
    if exponent < 0:
        return _activate("reciprocal", _power(x, -exponent))
    if exponent == 0.5:
        return _activate("sqrt", x)
    if exponent == 1:
        return _multiply(x, 1)
    return _multiply(x, x if exponent == 2 else _power(x, exponent - 1))


def _activate(function: operations.Activation, x: Any, inplace: bool = False) -> States:
    result = as_states(x).then(operations.Activate(function))
    return x.become(result) if inplace else result


def _leaky_relu(x: Any, negative_slope: float = 0.01, inplace: bool = False) -> States:
    result = _add(negative_slope * x, x.relu(), alpha=1 - negative_slope)
    return x.become(result) if inplace else result


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> States:
    require((beta, threshold) == (1, 20), "a softplus with options")
    return _activate("softplus", x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> States:
    low = -math.inf if min is None else float(min)
    high = math.inf if max is None else float(max)
    return as_states(x).then(operations.Activate("clamp", low, high))


def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(not (training and p), "dropout")
    return x


def _sum(x: States, dim: Any) -> States:
    check_is_the_features(x, dim)
    return x.then(operations.Sum(), features=1)


def _mean(x: States, dim: Any) -> States:
    return _sum(x, dim) / x.features


def _variance(x: States, dim: Any, unbiased: bool = True, correction: int | None = None) -> States:
    degrees_of_freedom = x.features - (unbiased if correction is None else correction)
    return _sum((x - _mean(x, dim)) ** 2, dim) / degrees_of_freedom


def _length(x: States, dim: Any, p: Any = 2, ord: Any = 2, out: None = None, dtype: None = None) -> States:
    """Traces the Euclidean norm. Some torch functions call the norm's order `p`, and others `ord`."""
    require(p in (2, "fro") and ord in (2, None) and out is dtype is None, "a norm that is not Euclidean")
    return _activate("length", _sum(x**2, dim))


def _reduced(reduce: Callable[..., States], x: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """Applies a reduction over the features, and drops that dimension unless `keepdim` is set."""
    result = reduce(as_states(x), dim, **options)
    if keepdim:
        return result
    if result.uniform_dimensions is not None:
        return replace(result, uniform_dimensions=result.uniform_dimensions - 1)
    return Squeezed(result.recorder, result)


def _norm(x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    return _reduced(_length, x, dim, keepdim, p=p, **options)


def _standard_deviation(x: States, dim: Any, **options: Any) -> States:
    return _activate("length", _variance(x, dim, **options))


def _normalize(x: Any, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> States:
    return x / _norm(x, p, dim, keepdim=True, out=out).clamp(min=eps)


_PLAIN_ACTIVATIONS: tuple[operations.Activation, ...] = (
    *("silu", "sigmoid", "tanh", "relu"),
    *("exp", "log", "sqrt", "reciprocal", "abs"),
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda first, second, alpha=1: _add(first, second, -alpha),
    "mul": _multiply,
    "div": _divide,
    "neg": lambda x: x * -1,
    "pow": _power,
    "square": lambda x: x**2,
    "rsqrt": lambda x: x**-0.5,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, first, second, value=1: _add(x, first * second, value),
    **{name: partial(_activate, name) for name in _PLAIN_ACTIVATIONS},
    "gelu": lambda x, approximate="none": _activate("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "dropout": _dropout,
    "sum": partial(_reduced, _sum),
    "mean": partial(_reduced, _mean),
    "var": lambda x, dim=None, **options: _reduced(_variance, x, dim, **options),
    "std": lambda x, dim=None, **options: _reduced(_standard_deviation, x, dim, **options),
    "norm": _norm,
    "linalg_norm": lambda x, ord=None, **options: _reduced(_length, x, ord=ord, **options),
    "linalg_vector_norm": lambda x, ord=2, **options: _reduced(_length, x, ord=ord, **options),
    "normalize": _normalize,
}
