"""AdamW, Muon on the hidden matrices, and an average of the weights.

These use torch's fused kernel through its functional interface: the classes in `torch.optim` import the
compiler, which costs a worker seconds, and `torch.optim.Muon` works in bfloat16, which is slow on most CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from models.backend import Backend
from models.fast.kernel.backend import Kernel
from models.fast.kernel.optimizer import KernelUpdate, Parameter
from models.muon import NEWTON_SCHULZ_ITERATIONS, hidden_matrices, muon_flops
from search_spaces.spec.schema import Train

_BETA1 = 0.9
_BETA2 = 0.99
_EPS = 1e-8
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Times the root of a matrix's longer side, this gives Muon's update AdamW's size, so one range of rates serves both.
_MUON_SCALE = 0.2
_AVERAGED_STEPS = "averaged_steps"

Rate = float | Tensor
"""A step that is recorded needs a tensor, as a number would be frozen."""


def learning_rate(train: Train, before: float, after: float) -> float:
    """The rate of a step that takes the share of the budget spent from `before` to `after`."""
    if after < train.warmup:
        return train.lr * after / train.warmup
    done = max(0.0, before - train.warmup) / (1 - train.warmup)
    if train.schedule == "cosine":
        return train.lr * ((1 + math.cos(math.pi * done)) / 2)
    if train.schedule == "linear":
        return train.lr * (1 - done)
    return train.lr


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes the singular values of [count, rows, columns] towards 1, with products in `dtype`."""
    a, b, c = _NEWTON_SCHULZ
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.to(matrices.dtype)


@torch.no_grad()
def adamw_step(
    weights: list[Tensor], gradients: list[Tensor], state: Sequence[list[Tensor]], lr: Rate, decay: float
) -> None:
    """`state` is the weights' means, squares and step counts."""
    means, squares, steps = state
    adamw(
        weights, gradients, means, squares, [], steps,
        fused=True, amsgrad=False, maximize=False, beta1=_BETA1, beta2=_BETA2, eps=_EPS, lr=lr, weight_decay=decay,
    )  # fmt: skip


class Optimizer:
    """Updates the parameters that require gradients. `state` holds all that it remembers."""

    def __init__(self, model: nn.Module, train: Train, precision: torch.dtype = torch.float32) -> None:
        self.train = train
        self.precision = precision
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.hidden = [name for name in hidden_matrices(model) if name in self.parameters]
        """The matrices that decay, and that Muon updates."""
        self._others = [name for name in self.parameters if name not in self.hidden]
        self._muon_groups: dict[tuple[int, ...], list[str]] = defaultdict(list)  # by shape, updated as one batch
        self.state: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            if train.optimizer == "muon" and name in self.hidden:
                self._muon_groups[parameter.shape].append(name)
            else:
                self.state[f"square.{name}"] = torch.zeros_like(parameter)
                self.state[f"steps.{name}"] = parameter.new_zeros(())
        if train.ema:
            self.state |= {f"average.{name}": weight.detach().clone() for name, weight in self.parameters.items()}
            self.state[_AVERAGED_STEPS] = torch.zeros((), dtype=torch.int64, device=next(model.parameters()).device)
        self._is_swapped = False
        self.flops = sum(len(names) * muon_flops(shape) for shape, names in self._muon_groups.items())
        """FLOPs of the matrix products of one step."""

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: Rate) -> None:
        """`gradients` are in the order of `parameters`, and are overwritten."""
        if self.train.clip:
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            torch._foreach_mul_(gradients, (self.train.clip / (norm + 1e-6)).clamp(max=1.0))
        by_name = dict(zip(self.parameters, gradients, strict=True))
        self._adamw(self._others, by_name, lr, decay=0.0)
        if self.train.optimizer == "adamw":
            self._adamw(self.hidden, by_name, lr, self.train.weight_decay)
        for names in self._muon_groups.values():
            self._muon(names, by_name, lr)
        if self.train.ema:
            self._average()

    def _average(self) -> None:
        """As Adam's means are, it is corrected for its start, so the untrained weights have no part in it."""
        share = (1 - self.train.ema) / (1 - self.train.ema ** self.state[_AVERAGED_STEPS].add_(1).double())
        changes = torch._foreach_sub(list(self.parameters.values()), self._averages())
        torch._foreach_mul_(changes, share.float())
        torch._foreach_add_(self._averages(), changes)

    def _averages(self) -> list[Tensor]:
        return [self.state[f"average.{name}"] for name in self.parameters]

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside it, the weights and their averages have changed places."""
        if not self.train.ema or self._is_swapped:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for weight, average in zip(self.parameters.values(), self._averages(), strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)
        self._is_swapped = not self._is_swapped

    def _adamw(self, names: list[str], gradients: dict[str, Tensor], lr: Rate, decay: float) -> None:
        state = [[self.state[f"{kind}.{name}"] for name in names] for kind in ("mean", "square", "steps")]
        adamw_step([self.parameters[name] for name in names], [gradients[name] for name in names], state, lr, decay)

    def _muon(self, names: list[str], gradients: dict[str, Tensor], lr: Rate) -> None:
        weights = [self.parameters[name] for name in names]
        means = [self.state[f"mean.{name}"] for name in names]
        updates = [gradients[name] for name in names]
        torch._foreach_lerp_(means, updates, 1 - _MOMENTUM)
        torch._foreach_lerp_(updates, means, _MOMENTUM)  # Nesterov
        directions = orthogonalize(torch.stack(updates), self.precision)
        torch._foreach_mul_(weights, 1 - lr * self.train.weight_decay)
        scale = _MUON_SCALE * math.sqrt(max(directions.shape[1:]))
        if isinstance(lr, Tensor):
            torch._foreach_add_(weights, (directions * (-lr * scale)).unbind())
        else:
            torch._foreach_add_(weights, directions.unbind(), alpha=-lr * scale)


class KernelOptimizer(Optimizer):
    """The same step on the same state, as one call of the CPU kernel."""

    def __init__(self, kernel: Kernel, train: Train) -> None:
        super().__init__(kernel.network, train)
        self._library = kernel.library
        self._gradients: list[Tensor] | None = None

    def step(self, gradients: list[Tensor], lr: Rate) -> None:
        self.update_for(gradients)(float(lr))

    def update_for(self, gradients: list[Tensor]) -> KernelUpdate:
        if gradients is not self._gradients:  # the kernel hands the same list over at every step
            self._gradients = gradients
            self._update = KernelUpdate(
                self._library,
                [self._parameter(name, gradient) for name, gradient in zip(self.parameters, gradients, strict=True)],
                clip=self.train.clip,
                beta1=_BETA1,
                beta2=_BETA2,
                eps=_EPS,
                momentum=_MOMENTUM,
                newton_schulz=_NEWTON_SCHULZ,
                muon_scale=_MUON_SCALE,
                iterations=NEWTON_SCHULZ_ITERATIONS,
                ema=self.train.ema,
                averaged_steps=self.state[_AVERAGED_STEPS].data_ptr() if self.train.ema else None,
            )
        return self._update

    def _parameter(self, name: str, gradient: Tensor) -> Parameter:
        return Parameter(
            weight=self.parameters[name],
            gradient=gradient,
            mean=self.state[f"mean.{name}"],
            square=self.state.get(f"square.{name}"),
            steps=self.state.get(f"steps.{name}"),
            average=self.state.get(f"average.{name}"),
            decay=self.train.weight_decay if name in self.hidden else 0.0,
        )


def make_optimizer(backend: Backend, train: Train) -> Optimizer:
    if isinstance(backend, Kernel):
        return KernelOptimizer(backend, train)
    return Optimizer(backend.network, train, backend.precision)
