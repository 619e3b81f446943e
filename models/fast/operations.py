"""The operations of a graph. Each class holds all that the fast paths know about its operation.

The kernel runs the struct of the same name in `kernel/operations.h` or a header beside it. `functions/` says which
torch calls are traced to which operation. A "vector" is a SIMD vector of the kernel, with one example in each lane.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from models.fast import onednn
from models.layers import embed_fields, join_heads, split_heads
from models.positions import alibi, rotary_angles, rotate

_MOST_LANES = 16
_FEWEST_LANES = 4
# These two must equal the constants of the same names in `kernel/linear.h` and `kernel/attention.h`.
_POSITIONS_AT_ONCE = 24
_QUERIES_AT_ONCE = 12
# If a head has more attention weights than this, the backward pass recomputes them, so that they stay in the CPU cache.
_MOST_SAVED_WEIGHTS = 128**2

Source = Literal["tokens", "positions", "hashes"]
Activation = Literal[
    "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "relu", "softplus", "clamp",
    "exp", "log", "sqrt", "length", "reciprocal", "abs",
]  # fmt: skip
"""The elementwise functions. `length` is a square root whose derivative at 0 is 0, as in torch's norms."""


class Shape(NamedTuple):
    """The size of an operation's output and input, for one example."""

    positions: range
    features: int
    input_features: int
    """The features of the operation's first input."""

    @property
    def size(self) -> int:
        return len(self.positions) * self.features


class TorchContext(NamedTuple):
    """What an operation needs besides its inputs to run in torch: its positions, the batch and the carry."""

    positions: range
    batch_tensor: Callable[[Source | Literal["values"]], Tensor]
    """Gives the batch's tensor of that name, [examples, all positions, ...]."""
    carry: Any = None

    @property
    def examples(self) -> int:
        return len(self.batch_tensor("tokens"))


class Operation(ABC):
    works_in_place: ClassVar[bool] = False
    """Whether the kernel may write the output over an input, and an input's gradient over the output's gradient."""
    backward_needs_inputs: ClassVar[bool] = False
    """Whether the kernel's backward pass needs its inputs."""
    has_side_effect: ClassVar[bool] = False
    """Whether the operation must run even if nothing reads its output."""

    @abstractmethod
    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        """Computes the operation in torch. The inputs and the result are [examples, positions, features]."""

    def reads(self, positions: range, inputs: int) -> list[range]:
        """For each of the `inputs` inputs, the positions that are needed to compute the output at `positions`."""
        return [positions] * inputs

    def looks_ahead_to(self) -> int:
        """One past the last position that the operation reads, if an output depends on later positions. Otherwise 0."""
        return 0

    def flops(self, shape: Shape) -> int:
        """The FLOPs of one example's matrix products in the forward pass."""
        return 0

    def weight_and_bias(self) -> tuple[Tensor | None, Tensor | None]:
        return None, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        """The values of the `Instruction` fields that are specific to this operation."""
        return {}

    def saved(self, shape: Shape) -> int:
        """The number of vectors that the kernel's forward pass saves for the backward pass."""
        return 0

    def scratch(self, shape: Shape) -> int:
        """The number of vectors of scratch memory that the kernel needs. It suffices for any number of lanes."""
        return 3 * shape.features + _MOST_LANES


def _as_slice(positions: range, shift: int = 0) -> slice:
    return slice(shift + positions.start, shift + positions.stop, positions.step)


def _as_tensor(positions: range, device: torch.device) -> Tensor:
    return torch.arange(positions.start, positions.stop, positions.step, device=device)[None]


@dataclass(frozen=True, eq=False)
class Embed(Operation):
    """The sum of a table's rows, one for each field of a position."""

    table: Tensor
    source: Source

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        indices = context.batch_tensor(self.source)[:, _as_slice(context.positions)]
        look_up = partial(F.embedding, weight=self.table)
        return look_up(indices) if indices.dim() == 2 else embed_fields(indices, look_up)

    def weight_and_bias(self) -> tuple[Tensor, None]:
        return self.table, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"variant": get_args(Source).index(self.source), "table_rows": len(self.table)}


class Values(Operation):
    """The batch's real-valued inputs."""

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return context.batch_tensor("values")[:, _as_slice(context.positions)]


@dataclass(frozen=True, eq=False)
class AddRows(Operation):
    """Adds a row of a table at each position.

    The row's index is `first + step × position`, where `step` is 0 or 1. With a `lookup`, that index is looked up in it
    first.
    """

    table: Tensor
    first: int
    step: int
    lookup: Tensor | None = None

    works_in_place = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        rows = _as_slice(context.positions, self.first) if self.step else self.first
        return inputs[0] + (self.table[rows] if self.lookup is None else F.embedding(self.lookup[rows], self.table))

    def weight_and_bias(self) -> tuple[Tensor, None]:
        return self.table, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {
            "first_row": self.first,
            "row_step": self.step,
            "lookup": None if self.lookup is None else self.lookup.data_ptr(),
        }


@dataclass(frozen=True, eq=False)
class Weights(Operation):
    """A weight as a value that all examples share.

    The value at a position and a feature is the weight's element `first + row_step × position + step × feature`.
    """

    weight: Tensor
    first: int
    row_step: int
    step: int
    features: int

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        positions = context.positions
        size = (len(positions) if self.row_step else 1, self.features)
        offset = self.weight.storage_offset() + self.first + self.row_step * positions.start
        rows = self.weight.as_strided(size, (self.row_step * positions.step, self.step), offset)
        return rows.expand(context.examples, len(positions), self.features)

    def weight_and_bias(self) -> tuple[Tensor, None]:
        return self.weight, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"first_row": self.first, "row_step": self.row_step, "feature_step": self.step}


@dataclass(frozen=True)
class Fill(Operation):
    """A constant, at every position and feature."""

    value: float
    features: int

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        size = (context.examples, len(context.positions), self.features)
        return torch.full(size, float(self.value), device=context.batch_tensor("tokens").device)

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"shift": self.value}


@dataclass(frozen=True)
class Features(Operation):
    """Selects the input's features `first + step × i`, for i below `count`. A step of 0 repeats one feature."""

    first: int
    step: int
    count: int

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        last = self.first + self.step * (self.count - 1)
        return inputs[0][..., self.first : last + 1 : self.step or 1].expand(-1, -1, self.count)

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"first_feature": self.first, "feature_step": self.step}


class Sum(Operation):
    """The sum over the input's features."""

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return inputs[0].sum(-1, keepdim=True)


@dataclass(frozen=True)
class Add(Operation):
    """The first input plus `factor` times the second."""

    factor: float

    works_in_place = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return torch.add(inputs[0], inputs[1], alpha=self.factor)

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"factor": self.factor}


class Multiply(Operation):
    backward_needs_inputs = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return inputs[0] * inputs[1]


@dataclass(frozen=True)
class Scale(Operation):
    """The input times `factor`, plus `shift`."""

    factor: float
    shift: float = 0

    works_in_place = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        if not self.shift:
            return inputs[0] * self.factor
        return inputs[0] + self.shift if self.factor == 1 else inputs[0] * self.factor + self.shift

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"factor": self.factor, "shift": self.shift}


@dataclass(frozen=True)
class Transpose(Operation):
    """Swaps the input's positions and features."""

    input_positions: range

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return inputs[0].mT[:, _as_slice(context.positions)]

    def reads(self, positions: range, inputs: int) -> list[range]:
        return [self.input_positions]

    def looks_ahead_to(self) -> int:
        return sys.maxsize


class Carried(Operation):
    """The state that the previous segment has left."""

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return context.carry.x


class Choose(Operation):
    """The first input for a fresh example, and the second for one that continues from an earlier segment."""

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return context.carry.choose(*inputs)


class Keep(Operation):
    """Stores the input as the state that the next segment starts from."""

    has_side_effect = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return context.carry.x.copy_(inputs[0].detach())

    def looks_ahead_to(self) -> int:
        return sys.maxsize  # the next segment gets every position


class Join(Operation):
    """Concatenates the features of two inputs."""

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, dim=-1)


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    weight: Tensor
    bias: Tensor | None

    backward_needs_inputs = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        # Under autocast the product is bfloat16, and every value of a graph must be float32.
        return onednn.linear(inputs[0], self.weight, self.bias).float()

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def flops(self, shape: Shape) -> int:
        return 2 * shape.size * shape.input_features

    def scratch(self, shape: Shape) -> int:
        input_as_rows = len(shape.positions) * (shape.input_features + _MOST_LANES)
        weight_or_its_gradient = (shape.features + 1) * (shape.input_features // _FEWEST_LANES + 1)
        in_bfloat16 = max(len(shape.positions), _POSITIONS_AT_ONCE) * (shape.features + shape.input_features)
        return input_as_rows + weight_or_its_gradient + in_bfloat16


@dataclass(frozen=True, eq=False)
class Norm(Operation):
    """Layer norm, or RMS norm if it has no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    backward_needs_inputs = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        if self.bias is None:
            return F.rms_norm(inputs[0], self.weight.shape, self.weight, self.eps)
        return F.layer_norm(inputs[0], self.weight.shape, self.weight, self.bias, self.eps)

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"eps": self.eps}

    def saved(self, shape: Shape) -> int:
        return 2 * len(shape.positions)


@dataclass(frozen=True)
class Activate(Operation):
    """An elementwise function. `low` and `high` are the limits of `clamp`."""

    function: Activation
    low: float = -math.inf
    high: float = math.inf

    works_in_place = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        [x] = inputs
        match self.function:
            case "gelu" | "gelu_tanh":
                return F.gelu(x, approximate="tanh" if self.function == "gelu_tanh" else "none")
            case "silu" | "softplus":
                return getattr(F, self.function)(x)
            case "clamp":
                return x.clamp(self.low, self.high)
            case "length":
                return x.masked_fill(x == 0, 1).sqrt().masked_fill(x == 0, 0)
        return getattr(x, self.function)()

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"variant": get_args(Activation).index(self.function), "low": self.low, "high": self.high}

    def saved(self, shape: Shape) -> int:
        return shape.size


@dataclass(frozen=True)
class Rotate(Operation):
    """Applies rotary position embeddings."""

    heads: int

    works_in_place = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        return rotate(inputs[0], _as_tensor(context.positions, inputs[0].device), heads=self.heads)

    def fields(self, shape: Shape) -> dict[str, Any]:
        table = _cosines_and_sines(shape.positions[-1].bit_length(), shape.features // self.heads)
        return {"heads": self.heads, "weight": table.data_ptr()}


@cache  # the cache also keeps each table alive for the programs that point to it
def _cosines_and_sines(position_bits: int, head_width: int) -> Tensor:
    """The cosine and the sine of each rotary angle: [2 ** position_bits, pairs, 2]."""
    angles = rotary_angles(torch.arange(2**position_bits), head_width).float()
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


@dataclass(frozen=True)
class Attend(Operation):
    """Multi-head attention. The inputs are queries, keys and values. The field `keys` has the keys' positions."""

    heads: int
    causal: bool
    keys: range
    alibi: bool

    backward_needs_inputs = True

    def in_torch(self, context: TorchContext, inputs: list[Tensor]) -> Tensor:
        queries, keys, values = (split_heads(x, self.heads) for x in inputs)
        # An explicit mask would rule out FlashAttention.
        if self.causal and not self.alibi and context.positions == self.keys:
            return join_heads(F.scaled_dot_product_attention(queries, keys, values, is_causal=True))
        query_positions = _as_tensor(context.positions, keys.device)
        key_positions = _as_tensor(self.keys, keys.device)
        mask = alibi(query_positions, key_positions, self.heads).type_as(queries) if self.alibi else None
        if self.causal:
            visible = key_positions <= query_positions.T
            mask = visible if mask is None else mask.where(visible, -torch.inf)
        return join_heads(F.scaled_dot_product_attention(queries, keys, values, mask))

    def reads(self, positions: range, inputs: int) -> list[range]:
        return [positions, self.keys, self.keys]

    def fields(self, shape: Shape) -> dict[str, Any]:
        keys = {"keys": len(self.keys), "first_key": self.keys.start}
        return {"heads": self.heads, "causal": self.causal, "alibi": self.alibi, **keys}

    def looks_ahead_to(self) -> int:
        return 0 if self.causal else self.keys.stop

    def flops(self, shape: Shape) -> int:
        return (2 if self.causal else 4) * shape.size * len(self.keys)

    def saved(self, shape: Shape) -> int:
        weights = len(shape.positions) * len(self.keys)
        return self.heads * weights if weights <= _MOST_SAVED_WEIGHTS else 0

    def scratch(self, shape: Shape) -> int:
        return 2 * _QUERIES_AT_ONCE * len(self.keys)  # the attention weights of a block of queries, and their gradients
