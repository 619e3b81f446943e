"""What the trainer needs from a network, and what a network needs from a task."""

from abc import abstractmethod
from collections.abc import Collection
from typing import ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from models.loop import Loop, Run


class Sizes(Protocol):
    """What a network is built for: a task's layout."""

    @property
    def vocabulary(self) -> int:
        """How many different tokens there are."""

    @property
    def length(self) -> int:
        """The positions of an input."""

    @property
    def outputs(self) -> int:
        """The outputs of each answer. In a halting loop the last one is the gate."""

    @property
    def channels(self) -> int:
        """The real numbers of each position, beside its token."""

    @property
    def answers(self) -> int:
        """How many positions are read: every `stride`th of the last `answers * stride`."""

    @property
    def hardest(self) -> int:
        """The greatest difficulty in training."""

    @property
    def stride(self) -> int: ...

    @property
    def ordered(self) -> bool:
        """Whether positions mean something."""

    @property
    def causal(self) -> bool:
        """Whether no position may see a later one."""

    @property
    def grid(self) -> tuple[tuple[int, ...], ...]:
        """For each coordinate, its value from 0 at every position."""


class Inputs(Protocol):
    """What a network is given: a task's batch."""

    @property
    def tokens(self) -> Tensor:
        """[examples, length], or [examples, length, fields] where a position is the sum of several tokens."""

    @property
    def positions(self) -> Tensor | None:
        """[examples, length], where they are not 0, 1, 2, ..."""

    @property
    def values(self) -> Tensor | None:
        """[examples, length, channels], if the task has real inputs."""

    @property
    def answers(self) -> int:
        """How many positions of these inputs are read."""


class ModelConfig(BaseModel):
    """A network's settings.

    The network is a `Looped`, or a plain module that is called as `network(batch, unrolls, every_unroll)`. That returns
    [readouts, examples, answers, outputs], with one readout, or one for each unroll if `every_unroll`.
    If the task is causal, no position may see a later one.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str
    loop: Loop = Field(Loop(), description="How often the looped part is applied.")

    meaning: ClassVar[frozenset[str]] = frozenset()
    """Settings that change what weights mean and not their shapes, so a donor must share them."""
    sets_the_gate_bias: ClassVar[bool] = False
    is_pretrained: ClassVar[bool] = False
    """Whether `build` gives the same weights for every seed. A checkpoint then leaves out those that never change."""

    @abstractmethod
    def build(self, sizes: Sizes) -> nn.Module:
        """The network, initialized from torch's global generator."""

    def parameters(self, sizes: Sizes) -> int:
        """Without it, they are counted in the built network. A formula is sooner, which tells in a large space."""
        raise NotImplementedError

    def parameters_in(self, sizes: Sizes, parts: Collection[str]) -> int | None:
        """The parameters of some parts. Where it gives None, they are counted in the built network."""
        return None

    def classes(self, of_the_task: int) -> int:
        """The outputs of each answer that the loss is taken over. A given head can have more than the task needs."""
        return of_the_task

    def flops(self, sizes: Sizes, unrolls: int, every_unroll: bool) -> int:
        """The matrix products of one example's forward pass, at 2 FLOPs a multiply-add. It is optional too."""
        raise NotImplementedError

    def has_formula(self, count: Literal["parameters", "flops"]) -> bool:
        """Whether it has a formula that holds for the network that it builds."""
        return getattr(type(self), count) is not getattr(ModelConfig, count)

    def parts(self) -> dict[str, tuple[str, ...]]:
        """What can be frozen, reset or borrowed: each part's name, with the network's modules that make it up."""
        return {}

    def inseparable(self) -> set[str]:
        """Parts that share weights."""
        return set()

    def is_in(self, tensor: str, parts: Collection[str]) -> bool:
        """Whether the network's tensor of this name belongs to one of these parts."""
        modules = self.parts()
        return any(f"{tensor}.".startswith(f"{module}.") for part in parts for module in modules.get(part, ()))

    def training_flops(self, sizes: Sizes, unrolls: int, every_unroll: bool, frozen: Collection[str] = ()) -> int:
        """Those of the forward and the backward pass. A network with parts counts the frozen ones for less."""
        return 3 * self.flops(sizes, unrolls, every_unroll)

    def run_flops(self, sizes: Sizes, run: Run, frozen: Collection[str] | None) -> int | None:
        """FLOPs of one example's forward and backward pass, or of the forward pass alone if `frozen` is None.

        This is the only method that the trainer asks. Where it gives None, the network is run and its FLOPs counted.
        """
        if not self.has_formula("flops") or run.untrained or run.readouts not in (1, run.unrolls):
            return None
        if frozen is None:
            return self.flops(sizes, run.unrolls, run.readouts > 1)
        return self.training_flops(sizes, run.unrolls, run.readouts > 1, frozen)

    def tied_to_length(self, sizes: Sizes) -> str:
        """Why the network takes no longer input than it was built for, with the remedy. Empty if it takes any."""
        return f"{self.kind} does not say in tied_to_length() that it takes others"

    def check_takes_length(self, sizes: Sizes, length: int) -> None:
        """Raises ValueError if it takes not even shorter inputs than it was built for, and these are such."""

    def check_fits(self, sizes: Sizes) -> None:
        """Raises ValueError if the network cannot be built for a task of these sizes."""

    def check_takes_segments(self) -> None:
        """Raises ValueError if its loop cannot go on from the state that an earlier step has left."""

    def most_unrolls(self, sizes: Sizes) -> int:
        """In training."""
        return self.loop.counts(sizes.hardest)[-1]

    @property
    def passes_through_shorter_runs(self) -> bool:
        """Whether the readout after each unroll is what a run of that many unrolls would end on."""
        return True

    def most_readouts(self, sizes: Sizes) -> int:
        """How many unrolls dense supervision can put a loss on."""
        return self.most_unrolls(sizes)

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        idle = self.loop.idle_settings()
        if not self.sets_the_gate_bias:
            idle.setdefault("gate_bias", f"the network of {self.kind} sets its own starting weights")
        if self.most_unrolls(sizes) <= (self.loop.backprop or 1):
            idle |= dict.fromkeys(("backprop", "grow"), "the loop has no more unrolls than get gradients anyway")
        return {f"loop.{name}": reason for name, reason in idle.items()}
