"""Counts parameters and FLOPs in the network that a model's `build` method gives, where no formula has them."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from models.base import ModelConfig
from models.catalog import TransformerConfig
from models.counter import counting_flops, flops_of
from models.loop import Run
from models.looped import Looped, is_a_loop, outputs_of
from models.optimizer_config import OptimizerConfig
from models.token_exit import can_exit_by_token
from models.update_rules import OPTIMIZERS, PluginRule, Settings, hidden_and_others
from search_spaces.spec.model_kinds import MODELS
from tasks.batch import Batch, Layout

Shape = tuple[int, ...]

_STEPS_COUNTED = 10  # of a plug-in's optimizer, which may do some of its work only every few steps


class _SizedModel:
    """A model's settings with a layout, as a cache key. The settings may hold lists, so their JSON is hashed."""

    def __init__(self, model: ModelConfig, layout: Layout) -> None:
        self.model = model
        self.layout = layout
        self._key = (type(model), model.model_dump_json(), repr(layout))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SizedModel) and self._key == other._key


@lru_cache(maxsize=1)
def _network(sized: _SizedModel) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return sized.model.build(sized.layout).train()


@lru_cache(maxsize=4096)
def _parameters(sized: _SizedModel) -> int:
    return sum(parameter.numel() for parameter in _network(sized).parameters())


@lru_cache(maxsize=4096)
def _flops(
    sized: _SizedModel,
    shape: tuple[int, ...],
    answers: int,
    own_positions: bool,
    run: Run,
    frozen: tuple[str, ...] | None,
) -> int:
    """FLOPs of one example whose tokens have this shape. `frozen` is None for the forward pass alone."""
    network = _network(sized)
    positions = torch.zeros(1, shape[0], dtype=torch.int64) if own_positions else None
    values = torch.zeros(1, shape[0], sized.layout.channels) if sized.layout.channels else None
    tokens = torch.zeros(1, *shape, dtype=torch.int64)
    batch = Batch(tokens, torch.zeros(1, answers, dtype=torch.int64), positions=positions, values=values)
    named = network.named_parameters()
    to_freeze = [each for name, each in named if each.requires_grad and sized.model.is_in(name, frozen or ())]
    for parameter in to_freeze:
        parameter.requires_grad_(False)
    try:
        trained = [] if frozen is None else [each for each in network.parameters() if each.requires_grad]
        return flops_of(lambda: outputs_of(network, batch, run), trained)
    finally:
        for parameter in to_freeze:
            parameter.requires_grad_(True)


@lru_cache(maxsize=4096)
def _trained_shapes(sized: _SizedModel) -> tuple[dict[str, Shape], ...]:
    """The shapes of the hidden matrices that train, and those of the other parameters that do, by name."""
    if sized.model.kind in MODELS:
        with torch.device("meta"), _WithoutInitialValues():  # only a user's `build` may need real tensors
            network = sized.model.build(sized.layout)
    else:
        network = _network(sized)
    groups = hidden_and_others(network)
    return tuple({name: tuple(parameter.shape) for name, parameter in group.items()} for group in groups)


class _WithoutInitialValues(TorchFunctionMode):
    """Skips in-place operations, which on the meta device have no effect and would import the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def counted_optimizer_flops(model: ModelConfig, layout: Layout, settings: Settings, frozen: Collection[str]) -> int:
    """FLOPs of the matrix products in one update, which leaves out the `frozen` parts."""
    optimizer = settings.optimizer
    if not isinstance(optimizer, OptimizerConfig) and not any(rule.flops((2, 2)) for rule in OPTIMIZERS[optimizer]):
        return 0  # without building the network
    groups = tuple(
        tuple(shape for name, shape in group.items() if not frozen or not model.is_in(name, frozen))
        for group in _trained_shapes(_SizedModel(model, layout))
    )
    if isinstance(optimizer, OptimizerConfig):
        return _flops_of_a_plugin(type(optimizer), _with_default_floats(optimizer).model_dump_json(), groups)
    return sum(
        rule.flops(shape) for rule, shapes in zip(OPTIMIZERS[optimizer], groups, strict=True) for shape in shapes
    )


def _with_default_floats(optimizer: OptimizerConfig) -> OptimizerConfig:
    """The optimizer with its float settings at their defaults, so that a search over a momentum counts only once."""
    fields = type(optimizer).model_fields.items()
    return optimizer.model_copy(update={name: field.default for name, field in fields if type(field.default) is float})


@lru_cache(maxsize=4096)
def _flops_of_a_plugin(kind: type[OptimizerConfig], settings: str, groups: tuple[tuple[Shape, ...], ...]) -> int:
    """The mean FLOPs of a step of a plug-in's optimizer, counted on random weights. `settings` are its JSON."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        hidden, others = (
            {f"{group}.{place}": nn.Parameter(torch.randn(shape)) for place, shape in enumerate(shapes)}
            for group, shapes in enumerate(groups)
        )
        rule = PluginRule(kind.model_validate_json(settings), hidden, others, lr=1e-3, weight_decay=0.01)
        with counting_flops() as counter, torch.no_grad():
            for _ in range(_STEPS_COUNTED):
                rule.step({name: torch.randn_like(weight) for name, weight in rule.parameters.items()}, 1e-3)
    return counter.get_total_flops() // _STEPS_COUNTED


def builds_a_looped(model: ModelConfig, layout: Layout) -> bool:
    """Whether the model's network is a `Looped`."""
    return model.kind in MODELS or _builds_a_looped(_SizedModel(model, layout))


@lru_cache(maxsize=4096)
def _builds_a_looped(sized: _SizedModel) -> bool:
    return isinstance(_network(sized), Looped)


def shows_its_states(model: ModelConfig, layout: Layout) -> bool:
    """Whether calling the model's network does nothing but run a `Looped`'s loop."""
    return model.kind in MODELS or _shows_its_states(_SizedModel(model, layout))


@lru_cache(maxsize=4096)
def _shows_its_states(sized: _SizedModel) -> bool:
    return is_a_loop(_network(sized))


def exits_by_token(model: ModelConfig, layout: Layout) -> bool:
    """Whether the model's network can stop each position of an example at an unroll of its own."""
    return isinstance(model, TransformerConfig) and can_exit_by_token(_network(_SizedModel(model, layout)))


def counted_parameters(model: ModelConfig, layout: Layout) -> int:
    return _parameters(_SizedModel(model, layout))


def counted_parameters_in(model: ModelConfig, layout: Layout, parts: Collection[str]) -> int:
    """The number of trainable parameters in these parts of the model."""
    groups = _trained_shapes(_SizedModel(model, layout)) if parts else ()
    return sum(math.prod(shape) for group in groups for name, shape in group.items() if model.is_in(name, parts))


def counted_flops(model: ModelConfig, layout: Layout, like: Batch, run: Run, frozen: Collection[str] | None) -> int:
    """FLOPs of one example that has the shapes of the batch `like`. `frozen` is None for the forward pass alone."""
    shapes = (tuple(like.tokens.shape[1:]), like.answers, like.positions is not None)
    return _flops(_SizedModel(model, layout), *shapes, run, None if frozen is None else tuple(frozen))
