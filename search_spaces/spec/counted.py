"""A user's model that has only a `build` method gets its sizes from the network that this builds."""

from collections.abc import Collection
from functools import lru_cache

import torch
from torch import nn

from models.backend import forward_of
from models.base import ModelConfig
from models.counter import flops_of
from models.loop import Run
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
        return subject.model.build(subject.layout)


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


def counted_parameters(model: ModelConfig, layout: Layout) -> int:
    return _parameters(_Subject(model, layout))


def counted_flops(model: ModelConfig, layout: Layout, like: Batch, run: Run, frozen: Collection[str] | None) -> int:
    """Of one example with the shapes of these. `frozen` is None for the forward pass alone."""
    shapes = (tuple(like.tokens.shape[1:]), like.answers, like.positions is not None)
    return _flops(_Subject(model, layout), *shapes, run, None if frozen is None else tuple(frozen))
