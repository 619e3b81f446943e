"""The kinds of operation in a graph. Each says here all that the fast paths know of it.

The kernel runs the struct of the same name in `kernel/operations.h`, and `tracing.py` says which function becomes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from models.layers import embed_fields, join_heads, split_heads
from models.positions import alibi, rotate, turns

_MOST_LANES = 16
_FEWEST_LANES = 4

Source = Literal["tokens", "positions", "hashes"]
Activation = Literal["gelu", "gelu_tanh", "silu", "sigmoid"]


class Shape(NamedTuple):
    """What one example of an operation works on."""

    positions: range
    features: int
    input_features: int
    """Of its first input."""

    @property
    def size(self) -> int:
        return len(self.positions) * self.features


class Place(NamedTuple):
    """Where torch computes an operation."""

    positions: range
    of_the_batch: Callable[[Source | Literal["values"]], Tensor]
    """Gives the batch's tensor of that name, [examples, all positions, ...]."""
    carry: Any = None


class Operation(ABC):
    works_in_place: ClassVar[bool] = False
    """Whether the kernel's output may lie where an input does, and an input's gradient where its own does."""
    reads_inputs_backwards: ClassVar[bool] = False
    """Whether the kernel's backward pass needs its inputs."""
    has_an_effect: ClassVar[bool] = False
    """Whether it is needed though nothing reads it."""

    @abstractmethod
    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        """The inputs and the result are [examples, positions, features]."""

    def reads(self, positions: range, inputs: int) -> list[range]:
        """The positions of each input that go into these positions of its own."""
        return [positions] * inputs

    def weight_and_bias(self) -> tuple[Tensor | None, Tensor | None]:
        return None, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        """The fields of the kernel's Instruction that are its own."""
        return {}

    def saved(self, shape: Shape) -> int:
        """The vectors that the kernel's forward pass keeps for the backward one."""
        return 0

    def scratch(self, shape: Shape) -> int:
        """The vectors that the kernel works in, for any number of lanes."""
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

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        indices = place.of_the_batch(self.source)[:, _as_slice(place.positions)]
        look_up = partial(F.embedding, weight=self.table)
        return look_up(indices) if indices.dim() == 2 else embed_fields(indices, look_up)

    def weight_and_bias(self) -> tuple[Tensor, None]:
        return self.table, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"variant": get_args(Source).index(self.source), "table_rows": len(self.table)}


class Values(Operation):
    """The batch's real inputs."""

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return place.of_the_batch("values")[:, _as_slice(place.positions)]


@dataclass(frozen=True, eq=False)
class AddRows(Operation):
    """Adds the row `first + step × position` of a table, or the one that `lookup` has there. The step is 0 or 1."""

    table: Tensor
    first: int
    step: int
    lookup: Tensor | None = None

    works_in_place = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        rows = _as_slice(place.positions, self.first) if self.step else self.first
        return inputs[0] + (self.table[rows] if self.lookup is None else F.embedding(self.lookup[rows], self.table))

    def weight_and_bias(self) -> tuple[Tensor, None]:
        return self.table, None

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {
            "first_row": self.first,
            "row_step": self.step,
            "lookup": None if self.lookup is None else self.lookup.data_ptr(),
        }


class Add(Operation):
    works_in_place = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return inputs[0] + inputs[1]


class Multiply(Operation):
    reads_inputs_backwards = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return inputs[0] * inputs[1]


@dataclass(frozen=True)
class Scale(Operation):
    factor: float

    works_in_place = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return inputs[0] * self.factor

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"factor": self.factor}


@dataclass(frozen=True)
class Transpose(Operation):
    """Its positions are the input's features, and its features the input's positions."""

    of_the_input: range

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return inputs[0].mT[:, _as_slice(place.positions)]

    def reads(self, positions: range, inputs: int) -> list[range]:
        return [self.of_the_input]


class Carried(Operation):
    """The state that the last segment has left."""

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return place.carry.x


class Choose(Operation):
    """The first input for an example that starts anew, and else the second."""

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return place.carry.choose(*inputs)


class Keep(Operation):
    """Leaves its input for the next segment."""

    has_an_effect = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return place.carry.x.copy_(inputs[0].detach())


class Join(Operation):
    """The features of one input, and then those of another."""

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, dim=-1)


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    weight: Tensor
    bias: Tensor | None

    reads_inputs_backwards = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return F.linear(inputs[0], self.weight, self.bias).float()  # under autocast, only products are in bfloat16

    def weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def scratch(self, shape: Shape) -> int:
        input_as_rows = len(shape.positions) * (shape.input_features + _MOST_LANES)
        weight_gradient = shape.features * (shape.input_features // _FEWEST_LANES + 1)
        return max(input_as_rows + weight_gradient, shape.features + _MOST_LANES)


@dataclass(frozen=True, eq=False)
class Norm(Operation):
    """Layer norm, or RMS norm if it has no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    reads_inputs_backwards = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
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
    function: Activation

    works_in_place = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        if self.function == "silu":
            return F.silu(inputs[0])
        if self.function == "sigmoid":
            return inputs[0].sigmoid()
        return F.gelu(inputs[0], approximate="tanh" if self.function == "gelu_tanh" else "none")

    def fields(self, shape: Shape) -> dict[str, Any]:
        return {"variant": get_args(Activation).index(self.function)}

    def saved(self, shape: Shape) -> int:
        return shape.size


@dataclass(frozen=True)
class Rotate(Operation):
    heads: int

    works_in_place = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        return rotate(inputs[0], _as_tensor(place.positions, inputs[0].device), heads=self.heads)

    def fields(self, shape: Shape) -> dict[str, Any]:
        table = _cosines_and_sines(shape.positions[-1].bit_length(), shape.features // self.heads)
        return {"heads": self.heads, "weight": table.data_ptr()}


@cache  # which also keeps it alive for the programs that point to it
def _cosines_and_sines(position_bits: int, head_width: int) -> Tensor:
    """[positions, pairs, 2]."""
    angles = turns(torch.arange(2**position_bits), head_width).float()
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


@dataclass(frozen=True)
class Attend(Operation):
    """Its inputs are the queries, the keys and the values."""

    heads: int
    causal: bool
    keys: range
    alibi: bool

    reads_inputs_backwards = True

    def in_torch(self, place: Place, inputs: list[Tensor]) -> Tensor:
        queries, keys, values = (split_heads(x, self.heads) for x in inputs)
        if self.causal and not self.alibi and place.positions == self.keys:  # a mask would rule Flash attention out
            return join_heads(F.scaled_dot_product_attention(queries, keys, values, is_causal=True))
        asking = _as_tensor(place.positions, keys.device)
        seen = _as_tensor(self.keys, keys.device)
        mask = alibi(asking, seen, self.heads).type_as(queries) if self.alibi else None
        if self.causal:
            visible = seen <= asking.T
            mask = visible if mask is None else mask.where(visible, -torch.inf)
        return join_heads(F.scaled_dot_product_attention(queries, keys, values, mask))

    def reads(self, positions: range, inputs: int) -> list[range]:
        return [positions, self.keys, self.keys]

    def fields(self, shape: Shape) -> dict[str, Any]:
        keys = {"keys": len(self.keys), "first_key": self.keys.start}
        return {"heads": self.heads, "causal": self.causal, "alibi": self.alibi, **keys}

    def saved(self, shape: Shape) -> int:
        return self.heads * self.scratch(shape)

    def scratch(self, shape: Shape) -> int:
        return len(shape.positions) * len(self.keys)
