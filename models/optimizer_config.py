"""The settings of an optimizer of a user's own. Nothing here imports torch."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from torch.optim import Optimizer

OptimizerName = Literal["adamw", "muon"]


class OptimizerConfig(BaseModel):
    """Each field is a key under `train.optimizer`, and can be searched."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> "Optimizer":
        """`groups` are torch's parameter groups, with `lr` and `weight_decay` set.

        The group of the hidden matrices has `hidden` set to True, and is the only one that decays. The schedule scales
        whatever rate each group has once the optimizer is built.
        """
