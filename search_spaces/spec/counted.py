"""Sizes that are counted in the network that a model's `build` method gives, where no formula has them."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from models.backend import forward_of
from models.base import ModelConfig
from models.catalog import MODELS
from models.counter import flops_of
from models.loop import Run
from models.muon import hidden_matrices, muon_flops
from tasks.batch import Batch, Layout


class _Subject:
    """A model at one size. Settings may hold lists, which have no hash."""

    def __init__(self, model: ModelConfig, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self._key = (type(model), model.model_dump_json(), repr(layout))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Subject) and self._key == other._key


@lru_cache(maxsize=1)
def _network(subject: _Subject) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return subject.model.build(subject.layout).train()


@lru_cache(maxsize=4096)
def _parameters(subject: _Subject) -> int:
    return sum(parameter.numel() for parameter in _network(subject).parameters())


@lru_cache(maxsize=4096)
def _flops(
    subject: _Subject,
    shape: tuple[int, ...],
    answers: int,
    own_positions: bool,
    run: Run,
    frozen: tuple[str, ...] | None,
) -> int:
    network = _network(subject)
    positions = torch.zeros(1, shape[0], dtype=torch.int64) if own_positions else None
    batch = Batch(
        torch.zeros(1, *shape, dtype=torch.int64), torch.zeros(1, answers, dtype=torch.int64), positions=positions
    )
    named = network.named_parameters()
    held = [each for name, each in named if each.requires_grad and subject.model.is_in(name, frozen or ())]
    for parameter in held:
        parameter.requires_grad_(False)
    try:
        trained = [] if frozen is None else [each for each in network.parameters() if each.requires_grad]
        return flops_of(lambda: forward_of(network)(batch, run), trained)
    finally:
        for parameter in held:
            parameter.requires_grad_(True)


@lru_cache(maxsize=4096)
def _muon_flops_by_matrix(subject: _Subject) -> dict[str, int]:
    if subject.model.kind in MODELS:
        with torch.device("meta"), _WithoutInitialValues():  # only a user's `build` may need real tensors
            network = subject.model.build(subject.layout)
    else:
        network = _network(subject)
    matrices = {name: network.get_parameter(name) for name in hidden_matrices(network)}
    return {name: muon_flops(matrix.shape) for name, matrix in matrices.items() if matrix.requires_grad}


class _WithoutInitialValues(TorchFunctionMode):
    """Skips what changes a tensor in place. On the meta device that has no effect, and imports the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def counted_muon_flops(model: ModelConfig, layout: Layout, frozen: Collection[str]) -> int:
    """FLOPs of one step of Muon, which leaves out the `frozen` parts."""
    by_matrix = _muon_flops_by_matrix(_Subject(model, layout))
    return sum(flops for name, flops in by_matrix.items() if not frozen or not model.is_in(name, frozen))


def counted_parameters(model: ModelConfig, layout: Layout) -> int:
    return _parameters(_Subject(model, layout))


def counted_flops(model: ModelConfig, layout: Layout, like: Batch, run: Run, frozen: Collection[str] | None) -> int:
    """Of one example with the shapes of these. `frozen` is None for the forward pass alone."""
    shapes = (tuple(like.tokens.shape[1:]), like.answers, like.positions is not None)
    return _flops(_Subject(model, layout), *shapes, run, None if frozen is None else tuple(frozen))
