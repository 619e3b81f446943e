"""The rules that turn gradients into changes of the weights, and which parameters each optimizer gives to which.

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
# Times the root of a matrix's longer side, this gives Muon's update AdamW's size, so one range of rates serves both.
MUON_SCALE = 0.2

Named = Mapping[str, Tensor]
Rate = float | Tensor
"""A step that is recorded needs a tensor, as a number would be frozen."""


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

    def __init__(self, parameters: Named) -> None:
        self.parameters = parameters

    @abstractmethod
    def step(self, gradients: Named, lr: Rate) -> None:
        """It may overwrite the gradients."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All that it remembers, under the names that a checkpoint has."""

    def restore(self, state: Named) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])


class ShippedRule(Rule):
    """A rule whose state stays in the same memory, so that the kernel and a recorded step can work on it."""

    name: ClassVar[str]

    def __init__(self, parameters: Named, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters)
        self.settings = settings
        self.decay = decay
        self.precision = precision
        self.means = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}

    def tensors_of(self, name: str) -> dict[str, Tensor]:
        """What it remembers of one parameter."""
        return {"mean": self.means[name]}

    def state(self) -> dict[str, Tensor]:
        return {f"{kind}.{name}": tensor for name in self.parameters for kind, tensor in self.tensors_of(name).items()}

    @staticmethod
    def flops(shape: Sequence[int]) -> int:
        """FLOPs of the matrix products that update a parameter of this shape."""
        return 0


class AdamW(ShippedRule):
    name = "adamw"

    def __init__(self, parameters: Named, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters, settings, decay, precision)
        self._squares = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self._steps = {name: parameter.new_zeros(()) for name, parameter in parameters.items()}

    def tensors_of(self, name: str) -> dict[str, Tensor]:
        return {"mean": self.means[name], "square": self._squares[name], "steps": self._steps[name]}

    def step(self, gradients: Named, lr: Rate) -> None:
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
    """`state` is the weights' means, squares and step counts."""
    means, squares, steps = state
    adamw(
        weights, gradients, means, squares, [], steps,
        fused=True, amsgrad=False, maximize=False, beta1=betas[0], beta2=betas[1], eps=EPS, lr=lr, weight_decay=decay,
    )  # fmt: skip


class Muon(ShippedRule):
    name = "muon"

    def __init__(self, parameters: Named, settings: Settings, decay: float, precision: torch.dtype) -> None:
        super().__init__(parameters, settings, decay, precision)
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)  # each is updated as one batch
        for name, parameter in parameters.items():
            self._by_shape[parameter.shape].append(name)

    @staticmethod
    def flops(shape: Sequence[int]) -> int:
        """Each iteration of the orthogonalization has three products."""
        short, long = sorted(shape)
        return NEWTON_SCHULZ_ITERATIONS * 2 * short**2 * (2 * long + short)

    def step(self, gradients: Named, lr: Rate) -> None:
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
    """Pushes the singular values of [count, rows, columns] towards 1, with products in `dtype`."""
    a, b, c = NEWTON_SCHULZ
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.to(matrices.dtype)


class Choice(NamedTuple):
    hidden: type[ShippedRule]
    """For the hidden matrices, which are the only parameters that decay."""
    others: type[ShippedRule]


OPTIMIZERS: dict[OptimizerName, Choice] = {
    "adamw": Choice(hidden=AdamW, others=AdamW),
    "muon": Choice(hidden=Muon, others=AdamW),
}


class PluginRule(Rule):
    """Any `torch.optim.Optimizer`, on all parameters."""

    _LAYOUT = "plugin.layout"

    def __init__(self, config: OptimizerConfig, hidden: Named, others: Named, lr: float, weight_decay: float) -> None:
        super().__init__({**hidden, **others})
        groups = [
            {"params": list(hidden.values()), "lr": lr, "weight_decay": weight_decay, "hidden": True},
            {"params": list(others.values()), "lr": lr, "weight_decay": 0.0, "hidden": False},
        ]
        self._optimizer = config.build([group for group in groups if group["params"]])
        self._rate_factors = [float(group["lr"]) / lr for group in self._optimizer.param_groups]
        held = {parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        if left_out := sum(parameter not in held for parameter in self.parameters.values()):
            raise ValueError(f"the optimizer {config.kind} leaves out {left_out} parameters, which would never train")

    def step(self, gradients: Named, lr: Rate) -> None:
        for group, factor in zip(self._optimizer.param_groups, self._rate_factors, strict=True):
            group["lr"] = factor * float(lr)
        memory = {name: parameter.data for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            parameter.grad = gradients[name].clone()  # it may keep the gradient, and the kernel uses that memory again
        self._optimizer.step()
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if parameter.data_ptr() != memory[name].data_ptr():  # the kernel reads the weight where it was
                parameter.data = memory[name].copy_(parameter.data)

    def state(self) -> dict[str, Tensor]:
        """The tensors of torch's state dict by their place in it, and the rest of it as the bytes of a JSON text."""
        leaves, nesting = tree_flatten(self._optimizer.state_dict())
        tensors = {f"plugin.{place}": leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        plain = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        layout = json.dumps([treespec_dumps(nesting), plain]).encode()
        return tensors | {self._LAYOUT: torch.frombuffer(bytearray(layout), dtype=torch.uint8)}

    def restore(self, state: Named) -> None:
        nesting, leaves = json.loads(state[self._LAYOUT].cpu().numpy().tobytes())
        for place in range(len(leaves)):
            if f"plugin.{place}" in state:
                leaves[place] = state[f"plugin.{place}"].clone()
        self._optimizer.load_state_dict(tree_unflatten(leaves, treespec_loads(nesting)))


def rules_for(network: nn.Module, settings: Settings, precision: torch.dtype) -> list[Rule]:
    """Each parameter that requires a gradient belongs to exactly one of them."""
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


def hidden_and_others(network: nn.Module) -> tuple[Named, Named]:
    """The parameters that require a gradient, in two groups: the hidden matrices, and the rest."""
    hidden: dict[str, Tensor] = {}
    others: dict[str, Tensor] = {}
    split = network.split_readout() if isinstance(network, Looped) else None
    of_the_head = set(split.head.parameters() if split else ())
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_hidden = parameter not in of_the_head and _is_a_hidden_matrix(network, name, parameter)
            group = hidden if is_hidden else others
            group[name] = parameter
    return hidden, others


def _is_a_hidden_matrix(network: nn.Module, name: str, parameter: Tensor) -> bool:
    """That is any matrix which is called a weight, except those of embeddings and of a layer called head."""
    # A parametrization keeps what it computes a weight from under LAYER.parametrizations.weight.
    path, computed, own_name = name.partition(".parametrizations.")
    if not computed:
        path, _, own_name = name.rpartition(".")
    is_hidden = not isinstance(network.get_submodule(path), nn.Embedding | nn.EmbeddingBag)
    is_hidden &= path.rpartition(".")[2] != "head"
    is_a_matrix = parameter.dim() == 2 and not (computed and 1 in parameter.shape)
    return is_hidden and is_a_matrix and "weight" in own_name
