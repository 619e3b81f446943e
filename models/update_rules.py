"""The update rules (AdamW, Muon and plug-ins), and which of them each optimizer applies to which parameters.

AdamW uses torch's fused kernel through its functional interface: the classes in `torch.optim` import the
compiler, which costs a worker seconds, and `torch.optim.Muon` works in bfloat16, which is slow on most CPUs.
"""

import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from models.looped import Looped
from models.optimizer_config import OptimizerConfig, OptimizerName

EPS = 1e-8
MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
# Muon's update is multiplied by this and by the square root of the matrix's longer side. That matches the size of
# AdamW's update, so one range of learning rates serves both.
MUON_SCALE = 0.2

NamedTensors = Mapping[str, Tensor]
Rate = float | Tensor
"""A learning rate. A recorded step needs a tensor, because a Python number would be frozen into the recording."""


class Settings(Protocol):
    """The settings of training that the rules read."""

    @property
    def optimizer(self) -> OptimizerName | OptimizerConfig: ...

    @property
    def lr(self) -> float: ...

    @property
    def weight_decay(self) -> float: ...

    @property
    def beta1(self) -> float: ...

    @property
    def beta2(self) -> float: ...


class Rule(ABC):
    """Updates some of a network's parameters."""

    def __init__(self, parameters: NamedTensors) -> None:
        self.parameters = parameters

    @abstractmethod
    def step(self, gradients: NamedTensors, lr: Rate) -> None:
        """Updates the parameters in place. It may overwrite the gradients."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The optimizer state, under the keys that a checkpoint uses."""

    def restore(self, state: NamedTensors) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])


class ShippedRule(Rule):
    """A built-in rule. Its state is updated in place, so that the CPU kernel and a recorded step can work on it."""

    name: ClassVar[str]

    def __init__(self, parameters: NamedTensors, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters)
        self.settings = settings
        self.decay = decay
        self.precision = precision
        self.means = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}

    def tensors_of(self, name: str) -> dict[str, Tensor]:
        """The optimizer state of one parameter."""
        return {"mean": self.means[name]}

    def state(self) -> dict[str, Tensor]:
        return {f"{kind}.{name}": tensor for name in self.parameters for kind, tensor in self.tensors_of(name).items()}

    @staticmethod
    def flops(shape: Sequence[int]) -> int:
        """FLOPs of the matrix products that update a parameter of this shape."""
        return 0


class AdamW(ShippedRule):
    name = "adamw"

    def __init__(self, parameters: NamedTensors, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters, settings, decay, precision)
        self._squares = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self._steps = {name: parameter.new_zeros(()) for name, parameter in parameters.items()}

    def tensors_of(self, name: str) -> dict[str, Tensor]:
        return {"mean": self.means[name], "square": self._squares[name], "steps": self._steps[name]}

    def step(self, gradients: NamedTensors, lr: Rate) -> None:
        state = [list(each.values()) for each in (self.means, self._squares, self._steps)]
        own = [gradients[name] for name in self.parameters]
        betas = (self.settings.beta1, self.settings.beta2)
        adamw_step(list(self.parameters.values()), own, state, lr, self.decay, betas)


@torch.no_grad()
def adamw_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    state: Sequence[list[Tensor]],
    lr: Rate,
    decay: float,
    betas: tuple[float, float],
) -> None:
    """Takes one fused AdamW step. `state` holds the first moments, the second moments and the step counts."""
    means, squares, steps = state
    adamw(
        weights, gradients, means, squares, [], steps,
        fused=True, amsgrad=False, maximize=False, beta1=betas[0], beta2=betas[1], eps=EPS, lr=lr, weight_decay=decay,
    )  # fmt: skip


class Muon(ShippedRule):
    name = "muon"

    def __init__(self, parameters: NamedTensors, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters, settings, decay, precision)
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)  # each shape is updated as one batch
        for name, parameter in parameters.items():
            self._by_shape[parameter.shape].append(name)

    @staticmethod
    def flops(shape: Sequence[int]) -> int:
        """FLOPs of the Newton-Schulz orthogonalization, which has three matrix products in each iteration."""
        short, long = sorted(shape)
        return NEWTON_SCHULZ_ITERATIONS * 2 * short**2 * (2 * long + short)

    def step(self, gradients: NamedTensors, lr: Rate) -> None:
        for shape, names in self._by_shape.items():
            weights = [self.parameters[name] for name in names]
            means = [self.means[name] for name in names]
            updates = [gradients[name] for name in names]
            torch._foreach_lerp_(means, updates, 1 - MOMENTUM)
            torch._foreach_lerp_(updates, means, MOMENTUM)  # Nesterov
            directions = orthogonalize(torch.stack(updates), self.precision)
            torch._foreach_mul_(weights, 1 - lr * self.decay)
            scale = MUON_SCALE * math.sqrt(max(shape))
            if isinstance(lr, Tensor):
                torch._foreach_add_(weights, (directions * (-lr * scale)).unbind())
            else:
                torch._foreach_add_(weights, directions.unbind(), alpha=-lr * scale)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes the singular values of matrices [count, rows, columns] towards 1, with products in `dtype`."""
    a, b, c = NEWTON_SCHULZ
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)  # the smaller of the two Gram matrices
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.to(matrices.dtype)


class RulesByGroup(NamedTuple):
    """The update rule that an optimizer uses for each of the two parameter groups."""

    hidden: type[ShippedRule]
    """The rule for the hidden matrices, which are the only parameters with weight decay."""
    others: type[ShippedRule]


OPTIMIZERS: dict[OptimizerName, RulesByGroup] = {
    "adamw": RulesByGroup(hidden=AdamW, others=AdamW),
    "muon": RulesByGroup(hidden=Muon, others=AdamW),
}


class PluginRule(Rule):
    """Applies a user's `torch.optim.Optimizer` to all trainable parameters."""

    _LAYOUT = "plugin.layout"

    def __init__(
        self, config: OptimizerConfig, hidden: NamedTensors, others: NamedTensors, lr: float, weight_decay: float
    ) -> None:
        super().__init__({**hidden, **others})
        groups = [
            {"params": list(hidden.values()), "lr": lr, "weight_decay": weight_decay, "hidden": True},
            {"params": list(others.values()), "lr": lr, "weight_decay": 0.0, "hidden": False},
        ]
        self._optimizer = config.build([group for group in groups if group["params"]])
        self._rate_factors = [float(group["lr"]) / lr for group in self._optimizer.param_groups]
        optimized = {parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        if left_out := sum(parameter not in optimized for parameter in self.parameters.values()):
            raise ValueError(f"the optimizer {config.kind} leaves out {left_out} parameters, which would never train")

    def step(self, gradients: NamedTensors, lr: Rate) -> None:
        for group, factor in zip(self._optimizer.param_groups, self._rate_factors, strict=True):
            group["lr"] = factor * float(lr)
        memory = {name: parameter.data for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            # The optimizer may hold on to the gradient, whose memory the kernel reuses.
            parameter.grad = gradients[name].clone()
        self._optimizer.step()
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if parameter.data_ptr() != memory[name].data_ptr():  # the kernel still reads the old address
                parameter.data = memory[name].copy_(parameter.data)

    def state(self) -> dict[str, Tensor]:
        """The optimizer's state dict, as tensors alone.

        Each tensor is keyed by its index among the dict's leaves. The nesting and the other leaves are stored as JSON,
        in a tensor of bytes.
        """
        leaves, nesting = tree_flatten(self._optimizer.state_dict())
        tensors = {f"plugin.{place}": leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        plain = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        layout = json.dumps([treespec_dumps(nesting), plain]).encode()
        return tensors | {self._LAYOUT: torch.frombuffer(bytearray(layout), dtype=torch.uint8)}

    def restore(self, state: NamedTensors) -> None:
        nesting, leaves = json.loads(state[self._LAYOUT].cpu().numpy().tobytes())
        for place in range(len(leaves)):
            if f"plugin.{place}" in state:
                leaves[place] = state[f"plugin.{place}"].clone()
        self._optimizer.load_state_dict(tree_unflatten(leaves, treespec_loads(nesting)))


def rules_for(network: nn.Module, settings: Settings, precision: torch.dtype) -> list[Rule]:
    """The update rules for a network. Each parameter that requires a gradient belongs to exactly one rule."""
    hidden, others = hidden_and_others(network)
    if not hidden and not others:
        return []
    if isinstance(settings.optimizer, OptimizerConfig):
        return [PluginRule(settings.optimizer, hidden, others, settings.lr, settings.weight_decay)]
    choice = OPTIMIZERS[settings.optimizer]
    return [
        choice.others(others, settings, 0.0, precision),
        choice.hidden(hidden, settings, settings.weight_decay, precision),
    ]


def hidden_and_others(network: nn.Module) -> tuple[NamedTensors, NamedTensors]:
    """The parameters that require a gradient, in two groups: the hidden matrices, and the rest."""
    hidden: dict[str, Tensor] = {}
    others: dict[str, Tensor] = {}
    split = network.split_readout() if isinstance(network, Looped) else None
    head_parameters = set(split.head.parameters() if split else ())
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_hidden = parameter not in head_parameters and _is_a_hidden_matrix(network, name, parameter)
            group = hidden if is_hidden else others
            group[name] = parameter
    return hidden, others


def _is_a_hidden_matrix(network: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether a parameter is a matrix with "weight" in its name, outside the embeddings and any layer called head."""
    # A parametrized weight is computed from tensors that are named LAYER.parametrizations.weight.*.
    path, parametrized, own_name = name.partition(".parametrizations.")
    if not parametrized:
        path, _, own_name = name.rpartition(".")
    is_an_embedding = isinstance(network.get_submodule(path), nn.Embedding | nn.EmbeddingBag)
    is_a_head = path.rpartition(".")[2] == "head"
    is_a_matrix = parameter.dim() == 2 and not (parametrized and 1 in parameter.shape)
    return is_a_matrix and "weight" in own_name and not is_an_embedding and not is_a_head
