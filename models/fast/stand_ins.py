"""Objects that take the place of tensors while a network is traced.

A stand-in holds no values. Each torch function, method or operator that is applied to it is looked up by name in its
recorder's table, which adds nodes to the graph. Whatever is not in that table raises Unsupported.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from models.fast.graph import Node
from models.fast.operations import Operation, Source


class Unsupported(Exception):
    """The network does something that a graph cannot hold."""


def require(holds: bool, unsupported_feature: str) -> None:
    """Raises Unsupported unless `holds`. The feature is a noun phrase that completes "it has ..."."""
    if not holds:
        raise Unsupported(unsupported_feature)


class Recorder:
    """Collects the nodes of one trace."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], length: int, device: torch.device) -> None:
        self.functions = functions
        self.all_positions = range(length)
        self.device = device
        self.nodes: list[Node] = []
        self.hashes: Callable[[Tensor], Tensor] | None = None

    def record(self, operation: Operation, inputs: list["States"], features: int, positions: range) -> "States":
        """Appends a node to the graph, and returns the stand-in for its value."""
        node = Node(operation, tuple(each.node for each in inputs), features, positions, torch.is_grad_enabled())
        self.nodes.append(node)
        return States(self, positions, node)

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Applies the torch function of this name. A trailing underscore asks for its in-place form."""
        if name in self.functions:
            return self.functions[name](*arguments, **options)
        require(name.removesuffix("_") in self.functions, f"the operation {name}")
        require(isinstance(arguments[0], States), "a weight that is changed in place")
        return arguments[0].become(self.call(name.removesuffix("_"), *arguments, **options))


class _BatchSize:
    """The batch dimension of a stand-in's shape. One graph serves every batch size, so no code may depend on it."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("code that depends on the size of the batch")

    __eq__ = __ne__ = __bool__ = __hash__ = _refuse


BATCH_SIZE = _BatchSize()


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.recorder.call(name, self, *others)


def _reflected_operator(name: str) -> Callable[..., Any]:
    return lambda self, other: self.recorder.call(name, other, self)


@dataclass(eq=False)
class StandIn:
    """The base class of the stand-ins. It sends operators, methods and torch functions to the recorder."""

    recorder: Recorder

    __array_ufunc__ = None  # makes a NumPy scalar defer to the stand-in's reflected operator
    __add__, __radd__, __iadd__ = _operator("add"), _reflected_operator("add"), _operator("add_")
    __sub__, __rsub__, __isub__ = _operator("sub"), _reflected_operator("sub"), _operator("sub_")
    __mul__, __rmul__, __imul__ = _operator("mul"), _reflected_operator("mul"), _operator("mul_")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div"), _reflected_operator("div"), _operator("div_")
    __pow__, __ipow__ = _operator("pow"), _operator("pow_")
    __neg__ = _operator("neg")
    __abs__ = _operator("abs")
    __getitem__ = _operator("getitem")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("code that depends on a tensor's values")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = _refuse
    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        raise Unsupported("a loop over the examples of a batch")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        require(name.removesuffix("_") in self.recorder.functions, f"the operation {name}")
        return partial(self.recorder.call, name, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        candidates = arguments if isinstance(arguments and arguments[0], StandIn) else tree_leaves((arguments, options))
        stand_in = next(each for each in candidates if isinstance(each, StandIn))
        return stand_in.recorder.call(function.__name__, *arguments, **(options or {}))

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def shape(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Indices(StandIn):
    """A stand-in for integer ids of the batch: [examples, positions], or [examples, positions, fields]."""

    positions: range
    source: Source
    fields: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return (BATCH_SIZE, len(self.positions), *self.fields)


@dataclass(eq=False)
class Weight(StandIn):
    """A stand-in for a parameter or a buffer of the network, or for a view of one."""

    whole: Tensor
    part: Tensor
    """The view, which shares the memory of `whole`."""
    differentiated: bool = True
    """False for a view that was taken without gradients."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.part.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.part.dtype

    def __len__(self) -> int:
        return len(self.part)

    def __iter__(self) -> Iterator["Weight"]:
        return (self[row] for row in range(len(self)))


@dataclass(eq=False)
class States(StandIn):
    """A stand-in for activations: [examples, positions, features]."""

    positions: range
    node: Node
    uniform_dimensions: int | None = None
    """The number of dimensions of a value that depends only on weights, and so is uniform over the positions.

    It is None for any other value.
    """
    shares_memory: bool = False
    """Whether the real tensor would be a view of another, or would have a view."""

    dtype = torch.float32

    @property
    def features(self) -> int:
        return self.node.features

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.uniform_dimensions is None:
            return (BATCH_SIZE, len(self.positions), self.features)
        return (1, 1, self.features)[3 - self.uniform_dimensions :]

    @property
    def mT(self) -> "States":
        return self.transpose(-1, -2)

    def then(self, operation: Operation, *others: "States", features: int | None = None) -> "States":
        """Records an operation that computes each position from the same position of its inputs."""
        require(all(other.positions == self.positions for other in others), "an operation on different positions")
        result = self.recorder.record(operation, [self, *others], features or self.features, self.positions)
        dimensions = [each.uniform_dimensions for each in (self, *others)]
        if None not in dimensions:
            result.uniform_dimensions = max(filter(None, dimensions), default=0)
        return result

    def viewed_as(self, view: "States") -> "States":
        """Marks this stand-in and `view` as sharing memory, as their tensors would in torch, and returns `view`."""
        self.shares_memory = view.shares_memory = True
        return view

    def become(self, result: "States") -> "States":
        """Emulates an in-place operation: every reference to this stand-in now sees `result`."""
        require(not self.shares_memory, "a change in place of a tensor that has a view")
        require(torch.is_grad_enabled() or not self.node.differentiated, "a change in place without a gradient")
        is_alike = (result.positions, result.features) == (self.positions, self.features)
        require(is_alike and result.uniform_dimensions == self.uniform_dimensions, "a change in place of a shape")
        self.node = result.node
        return self


@dataclass(eq=False)
class Squeezed(StandIn):
    """A stand-in for the result of a reduction without `keepdim`: [examples, positions]."""

    states: States

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.states.shape[:-1]
