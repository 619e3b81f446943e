"""AdamW, and Muon on the hidden matrices.

These use torch's fused kernel through its functional interface: the classes in `torch.optim` import the
compiler, which costs a worker seconds, and `torch.optim.Muon` works in bfloat16, which is slow on most CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from search_spaces.schema import Train
from study.training.device import fast_dtype

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def learning_rate(train: Train, before: float, after: float) -> float:
    """The rate of a step that takes the share of the budget spent from `before` to `after`."""
    if after < train.warmup:
        return train.lr * after / train.warmup
    done = max(0.0, before - train.warmup) / (1 - train.warmup)
    decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return train.lr * decay[train.schedule]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Pushes the singular values of [count, rows, columns] towards 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x, tall = x.to(fast_dtype(x.device)), x.shape[1] > x.shape[2]
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.to(matrices.dtype)


@torch.no_grad()
def adamw_step(
    weights: list[Tensor], gradients: list[Tensor], state: Sequence[list[Tensor]], lr: float, decay: float
) -> None:
    """`state` is the weights' means, squares and step counts."""
    means, squares, steps = state
    adamw(
        weights, gradients, means, squares, [], steps,
        fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.99, eps=1e-8, lr=lr, weight_decay=decay,
    )  # fmt: skip


class Optimizer:
    """Updates the parameters that require gradients. `state` holds all that it remembers."""

    def __init__(self, model: nn.Module, train: Train) -> None:
        self.train = train
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        hidden = [
            f"{name}.weight"
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
            and name.rpartition(".")[2] != "head"
            and f"{name}.weight" in self.parameters
        ]
        self._decayed = hidden if train.optimizer == "adamw" else []
        self._undecayed = [name for name in self.parameters if name not in hidden]
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)  # Muon's, updated as one batch
        self.state: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            if train.optimizer == "muon" and name in hidden:
                self._by_shape[parameter.shape].append(name)
            else:
                self.state[f"square.{name}"] = torch.zeros_like(parameter)
                self.state[f"steps.{name}"] = parameter.new_zeros(())

    @property
    def flops(self) -> int:
        """The matrix products of one step. They are outside the budget."""
        return sum(
            len(names) * _ITERATIONS * 2 * min(shape) ** 2 * (2 * max(shape) + min(shape))
            for shape, names in self._by_shape.items()
        )

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: float) -> None:
        """`gradients` are in the order of `parameters`, and are overwritten."""
        if self.train.clip:
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            torch._foreach_mul_(gradients, (self.train.clip / (norm + 1e-6)).clamp(max=1.0))
        by_name = dict(zip(self.parameters, gradients, strict=True))
        self._adamw(self._decayed, by_name, lr, self.train.weight_decay)
        self._adamw(self._undecayed, by_name, lr, 0.0)
        for names in self._by_shape.values():
            self._muon(names, by_name, lr)

    def _adamw(self, names: list[str], gradients: dict[str, Tensor], lr: float, decay: float) -> None:
        state = [[self.state[f"{of}.{name}"] for name in names] for of in ("mean", "square", "steps")]
        adamw_step([self.parameters[name] for name in names], [gradients[name] for name in names], state, lr, decay)

    def _muon(self, names: list[str], gradients: dict[str, Tensor], lr: float) -> None:
        weights: list[Tensor] = [self.parameters[name] for name in names]
        means, updates = [self.state[f"mean.{name}"] for name in names], [gradients[name] for name in names]
        torch._foreach_lerp_(means, updates, 1 - _MOMENTUM)
        torch._foreach_lerp_(updates, means, _MOMENTUM)  # Nesterov
        directions = orthogonalize(torch.stack(updates))
        torch._foreach_mul_(weights, 1 - lr * self.train.weight_decay)
        # This factor gives an update the size of AdamW's, so that one range of rates serves both.
        scale = 0.2 * math.sqrt(max(directions.shape[1:]))
        torch._foreach_add_(weights, directions.unbind(), alpha=-lr * scale)
