"""A step's update: clipping, the optimizer's rules, and an average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from models import update_rules
from models.backend import Backend
from models.fast.kernel.backend import Kernel
from models.fast.kernel.optimizer import KernelUpdate, Parameter
from models.update_rules import Rate, ShippedRule, rules_for
from search_spaces.spec.schema import Train

_AVERAGED_STEPS = "averaged_steps"


class Optimizer:
    """Updates the parameters that require gradients."""

    def __init__(self, model: nn.Module, train: Train, precision: torch.dtype = torch.float32) -> None:
        self.train = train
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.rules = rules_for(model, train, precision)
        self._averages = {name: weight.detach().clone() for name, weight in self.parameters.items() if train.ema}
        self._averaged_steps = torch.zeros((), dtype=torch.int64, device=next(model.parameters()).device)
        self._is_swapped = False

    @property
    def state(self) -> dict[str, Tensor]:
        """The optimizer's whole state, under the names that it has in a checkpoint."""
        of_the_rules = {name: tensor for rule in self.rules for name, tensor in rule.state().items()}
        return of_the_rules | self._state_of_averaging()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for rule in self.rules:
            rule.restore(state)
        for name, tensor in self._state_of_averaging().items():
            tensor.copy_(state[name])

    def _state_of_averaging(self) -> dict[str, Tensor]:
        averages = {f"average.{name}": average for name, average in self._averages.items()}
        return averages | {_AVERAGED_STEPS: self._averaged_steps} if averages else {}

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: Rate) -> None:
        """Clips the gradients in place, and updates the weights. `gradients` are in the order of `parameters`."""
        if self.train.clip:
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            torch._foreach_mul_(gradients, (self.train.clip / (norm + 1e-6)).clamp(max=1.0))
        by_name = dict(zip(self.parameters, gradients, strict=True))
        for rule in self.rules:
            rule.step(by_name, lr)
        if self.train.ema:
            self._average()

    def _average(self) -> None:
        """Updates the moving average of the weights.

        It has Adam's bias correction, so the untrained weights have no part in it.
        """
        share = (1 - self.train.ema) / (1 - self.train.ema ** self._averaged_steps.add_(1).double())
        averages = list(self._averages.values())
        changes = torch._foreach_sub(list(self.parameters.values()), averages)
        torch._foreach_mul_(changes, share.float())
        torch._foreach_add_(averages, changes)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A context in which the network has the averaged weights, and the optimizer holds the raw ones."""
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
        for weight, average in zip(self.parameters.values(), self._averages.values(), strict=True):
            saved = weight.clone()
            weight.copy_(average)
            average.copy_(saved)
        self._is_swapped = not self._is_swapped


class KernelOptimizer(Optimizer):
    """An optimizer whose step is one call of the CPU kernel. It has the same state as `Optimizer`."""

    def __init__(self, kernel: Kernel, train: Train) -> None:
        super().__init__(kernel.network, train)
        self._library = kernel.library
        self._gradients: list[Tensor] | None = None

    def step(self, gradients: list[Tensor], lr: Rate) -> None:
        self.update_for(gradients)(float(lr))

    def update_for(self, gradients: list[Tensor]) -> KernelUpdate:
        """The kernel's update, bound to the addresses of these gradients."""
        if gradients is not self._gradients:  # the kernel hands the same list over at every step
            self._gradients = gradients
            self._update = KernelUpdate(
                self._library,
                [self._parameter(name, gradient) for name, gradient in zip(self.parameters, gradients, strict=True)],
                clip=self.train.clip,
                beta1=self.train.beta1,
                beta2=self.train.beta2,
                eps=update_rules.EPS,
                momentum=update_rules.MOMENTUM,
                newton_schulz=update_rules.NEWTON_SCHULZ,
                muon_scale=update_rules.MUON_SCALE,
                iterations=update_rules.NEWTON_SCHULZ_ITERATIONS,
                ema=self.train.ema,
                averaged_steps=self._averaged_steps.data_ptr() if self.train.ema else None,
            )
        return self._update

    def _parameter(self, name: str, gradient: Tensor) -> Parameter:
        [rule] = [rule for rule in self.rules if name in rule.parameters]
        assert isinstance(rule, ShippedRule)
        average = self._averages.get(name)
        return Parameter(rule.name, rule.decay, self.parameters[name], gradient, average, **rule.tensors_of(name))


def make_optimizer(backend: Backend, train: Train) -> Optimizer:
    if isinstance(backend, Kernel) and not train.has_a_plugins_optimizer:
        return KernelOptimizer(backend, train)
    return Optimizer(backend.network, train, backend.precision)
