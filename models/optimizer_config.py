"""The base class for the settings of a user's optimizer. This module does not import torch."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch.optim import Optimizer

OptimizerName = Literal["adamw", "muon"]


class OptimizerConfig(BaseModel):
    """An optimizer's settings. Each field is a key under `train.optimizer`, and can be searched."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        """Builds the optimizer from torch parameter groups, which have `lr` and `weight_decay` set.

        The group of the hidden matrices has `hidden` set to True, and is the only one with weight decay. The schedule
        scales the learning rate that each group has once the optimizer is built.
        """
