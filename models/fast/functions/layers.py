"""Traces embeddings, linear layers, norms and attention."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from models.fast import operations
from models.fast.functions.operands import as_states
from models.fast.stand_ins import Indices, StandIn, States, Weight, require
from models.initial_state import InitialState

_PLAIN_LOOKUP = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}


def _tensor_of(weight: Any, *shape: int) -> Tensor:
    """The real tensor behind a weight's stand-in. The kernel reads its raw memory, so it must have this shape."""
    require(isinstance(weight, Weight) and weight.part is weight.whole, "a weight that is computed")
    require(weight.shape == shape and weight.dtype == torch.float32, "a weight whose shape does not fit its input")
    return weight.whole


def _check_lookup(options: Mapping[str, Any]) -> None:
    for name, usual in _PLAIN_LOOKUP.items():
        require(options.get(name, usual) == usual, f"an embedding with {name}")


def _embedding(indices: Indices | Tensor, weight: Weight, **options: Any) -> StandIn:
    _check_lookup(options)
    table = _tensor_of(weight, *weight.shape[:2])
    if isinstance(indices, Indices):
        return indices.recorder.record(operations.Embed(table, indices.source), [], table.shape[1], indices.positions)
    # These indices are constants that the traced code has made, such as the unroll's number or the positions.
    rows = indices.flatten().tolist()
    require(rows == list(range(max(0, rows[0]), rows[-1] + 1)), "an embedding of rows that are not consecutive")
    return weight[rows[0] : rows[-1] + 1].view(*indices.shape, table.shape[1])


def _embed_fields(indices: Indices, embedding: nn.Module) -> States:
    require(type(embedding) is nn.Embedding, "fields that no plain table embeds")
    return embedding(replace(indices, fields=()))


def _table_for(x: States, embedding: Any) -> Tensor:
    """The weight of an embedding whose rows are added to x."""
    require(type(embedding) is nn.Embedding, "positions or unrolls that no plain table embeds")
    require(x.uniform_dimensions is None, "positions that are added to weights")
    _check_lookup(vars(embedding))
    return _tensor_of(embedding.weight, len(embedding.weight), x.features)


def _add_rows_at(x: States, embedding: nn.Module, rows: Weight) -> States:
    table = _table_for(x, embedding)
    lookup = rows.part
    fits_the_input = lookup.shape == (len(x.positions),) and lookup.is_contiguous() and x.positions.step == 1
    fits_the_table = lookup.dtype == torch.int64 and int(lookup.min()) >= 0 and int(lookup.max()) < len(table)
    require(fits_the_input and fits_the_table, "coordinates that do not fit its input")
    return x.then(operations.AddRows(table, -x.positions.start, 1, lookup))


def _add_rows(x: States, embedding: nn.Module, first: int, step: int) -> States:
    table = _table_for(x, embedding)
    require(x.positions.step == 1 or not step, "positions with gaps")
    require(first >= 0 and first + step * (len(x.positions) - 1) < len(table), "more positions than their table has")
    return x.then(operations.AddRows(table, first - step * x.positions.start, step))


def _hashed_rows(state: InitialState, tokens: Indices) -> Indices:
    is_the_only_one = tokens.recorder.hashes in (None, state.hashed_rows)
    require(is_the_only_one and tokens.positions == tokens.recorder.all_positions, "several first states")
    tokens.recorder.hashes = state.hashed_rows
    return replace(tokens, source="hashes", fields=())


def _linear(x: Any, weight: Weight, bias: Weight | None = None) -> States:
    x = as_states(x)
    outputs = weight.shape[0]
    own_bias = None if bias is None else _tensor_of(bias, outputs)
    return x.then(operations.Linear(_tensor_of(weight, outputs, x.features), own_bias), features=outputs)


def _weight_or_constant(weight: Weight | None, value: float, x: States) -> Tensor:
    """A norm's weight or bias, or a vector filled with `value` if the norm has none."""
    return torch.full([x.features], value, device=x.device) if weight is None else _tensor_of(weight, x.features)


def _norm_input(x: Any, shape: Any) -> States:
    x = as_states(x)
    require(tuple(shape) == (x.features,), "a norm across positions")
    return x


def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> States:
    x = _norm_input(x, shape)
    return x.then(operations.Norm(_weight_or_constant(weight, 1.0, x), _weight_or_constant(bias, 0.0, x), eps))


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> States:
    x = _norm_input(x, shape)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return x.then(operations.Norm(_weight_or_constant(weight, 1.0, x), None, eps))


def _check_default_positions(positions: Any, x: States) -> None:
    """Raises Unsupported unless the position ids are spaced as the tokens are, since a graph stores no others."""
    require(not isinstance(positions, StandIn), "rotary positions or ALiBi with a batch's own positions")
    steps = positions.flatten().diff().tolist()
    require(steps == [x.positions.step] * (len(x.positions) - 1), "rotary positions or ALiBi with positions of its own")


def _rotate(x: States, positions: Any, heads: int) -> States:
    _check_default_positions(positions, x)
    require(x.features % (2 * heads) == 0, "heads of uneven width")
    return x.then(operations.Rotate(heads))


def _attend(queries: States, keys: States, values: States, heads: int, causal: bool, alibi_positions: Any) -> States:
    if alibi_positions:
        _check_default_positions(alibi_positions[0], queries)
    width = queries.features
    require(keys.features == values.features == width and width % heads == 0, "heads of unlike widths")
    require(keys.positions == values.positions and keys.positions.step == 1, "keys with gaps")
    require(not causal or queries.positions == keys.positions, "causal attention to other positions")
    operation = operations.Attend(heads, causal, keys.positions, alibi=bool(alibi_positions))
    return queries.recorder.record(operation, [queries, keys, values], width, queries.positions)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "embed_fields": _embed_fields,
    "add_rows": _add_rows,
    "add_rows_at": _add_rows_at,
    "hashed_rows": _hashed_rows,
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "rotate": _rotate,
    "attend": _attend,
}
