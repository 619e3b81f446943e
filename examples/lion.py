"""An optimizer of your own: Lion (Chen et al., arXiv 2302.06675). Use it with `train: {optimizer: {kind: lion}}`."""

from typing import Any, Literal

import torch

from study.plugin import OptimizerConfig


class Lion(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(weight.grad.lerp(mean, group["beta1"]).sign(), alpha=group["lr"])
                mean.lerp_(weight.grad, 1 - group["beta2"])


class LionConfig(OptimizerConfig):
    kind: Literal["lion"] = "lion"
    beta1: float = 0.9
    beta2: float = 0.99

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Lion(groups, {"beta1": self.beta1, "beta2": self.beta2})
