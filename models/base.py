"""What the trainer needs from a network, and what a network needs from a task."""

from abc import abstractmethod
from collections.abc import Collection
from typing import ClassVar, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from models.loop import Loop, Run


class Sizes(Protocol):
    """The sizes that a network is built for. A task's layout provides them."""

    @property
    def vocabulary(self) -> int:
        """How many different tokens there are."""

    @property
    def length(self) -> int:
        """The number of positions in an input."""

    @property
    def outputs(self) -> int:
        """The number of outputs for each answer. In a halting loop the last output is the halting gate."""

    @property
    def channels(self) -> int:
        """The number of real-valued inputs that each position has besides its token."""

    @property
    def answers(self) -> int:
        """How many positions are read: every `stride`th of the last `answers * stride`."""

    @property
    def hardest(self) -> int:
        """The greatest difficulty in training."""

    @property
    def stride(self) -> int:
        """The distance between two positions that are read."""

    @property
    def ordered(self) -> bool:
        """Whether the order of the tokens carries information."""

    @property
    def causal(self) -> bool:
        """Whether no position may see a later one."""

    @property
    def grid(self) -> tuple[tuple[int, ...], ...]:
        """The positions' grid coordinates: for each axis, such as the row, every position's index along it."""


class Inputs(Protocol):
    """The input of a network. A task's batch provides it."""

    @property
    def tokens(self) -> Tensor:
        """Token ids: [examples, length], or [examples, length, fields] if a position sums several embeddings."""

    @property
    def positions(self) -> Tensor | None:
        """Position ids [examples, length], or None if they are 0, 1, 2, ..."""

    @property
    def values(self) -> Tensor | None:
        """Real-valued inputs [examples, length, channels], or None if the task has none."""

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
    """Settings that change what weights mean but not their shapes. A model that lends its weights must share them."""
    sets_the_gate_bias: ClassVar[bool] = False
    """Whether `build` applies the setting `loop.gate_bias`."""
    is_pretrained: ClassVar[bool] = False
    """Whether `build` gives the same weights for every seed. Checkpoints then omit the weights that never change."""

    @abstractmethod
    def build(self, sizes: Sizes) -> nn.Module:
        """The network, initialized from torch's global generator."""

    def parameters(self, sizes: Sizes) -> int:
        """The number of parameters, by formula.

        This method is optional. Without it the network is built and its parameters are counted, which is slow in a
        large search space.
        """
        raise NotImplementedError

    def parameters_in(self, sizes: Sizes, parts: Collection[str]) -> int | None:
        """The number of parameters in these parts, or None to have them counted in the built network."""
        return None

    def classes(self, of_the_task: int) -> int:
        """The number of classes that the loss is taken over. A pretrained head can have more than the task needs."""
        return of_the_task

    def flops(self, sizes: Sizes, unrolls: int, every_unroll: bool) -> int:
        """FLOPs of the matrix products in one example's forward pass, at 2 FLOPs a multiply-add.

        This method is optional. Without it the network is run and its FLOPs are counted.
        """
        raise NotImplementedError

    def has_formula(self, count: Literal["parameters", "flops"]) -> bool:
        """Whether the config has a formula for this count that is valid for the network that it builds."""
        return getattr(type(self), count) is not getattr(ModelConfig, count)

    def parts(self) -> dict[str, tuple[str, ...]]:
        """The parts that can be frozen, reset or borrowed: each part's name, with the names of its modules."""
        return {}

    def inseparable(self) -> set[str]:
        """The names of the parts that share weights with each other."""
        return set()

    def is_in(self, tensor: str, parts: Collection[str]) -> bool:
        """Whether the network's tensor of this name belongs to one of these parts."""
        modules = self.parts()
        return any(f"{tensor}.".startswith(f"{module}.") for part in parts for module in modules.get(part, ()))

    def training_flops(self, sizes: Sizes, unrolls: int, every_unroll: bool, frozen: Collection[str] = ()) -> int:
        """FLOPs of one example's forward and backward pass. An override can count less for the `frozen` parts."""
        return 3 * self.flops(sizes, unrolls, every_unroll)

    def run_flops(self, sizes: Sizes, run: Run, frozen: Collection[str] | None) -> int | None:
        """FLOPs of one example's forward and backward pass, or of the forward pass alone if `frozen` is None.

        The trainer calls no other FLOP method. If the result is None, it runs the network and counts the FLOPs.
        """
        formula_covers_the_run = not run.untrained and run.readouts in (1, run.unrolls)
        if not self.has_formula("flops") or not formula_covers_the_run:
            return None
        if frozen is None:
            return self.flops(sizes, run.unrolls, run.readouts > 1)
        return self.training_flops(sizes, run.unrolls, run.readouts > 1, frozen)

    def tied_to_length(self, sizes: Sizes) -> str:
        """Why the network accepts no longer input than it was built for, with the remedy. Empty if it accepts any."""
        return f"{self.kind} does not say in tied_to_length() that it takes others"

    def check_takes_length(self, sizes: Sizes, length: int) -> None:
        """Raises ValueError if `length` is not the length that the network was built for, and it accepts no other."""

    def check_fits(self, sizes: Sizes) -> None:
        """Raises ValueError if the network cannot be built for a task of these sizes."""

    def check_takes_segments(self) -> None:
        """Raises ValueError if the loop cannot continue from the state that an earlier training step has left."""

    def most_unrolls(self, sizes: Sizes) -> int:
        """The largest number of unrolls in a training step."""
        return self.loop.counts(sizes.hardest)[-1]

    @property
    def passes_through_shorter_runs(self) -> bool:
        """Whether the readout after unroll n of a longer run equals the final readout of a run of n unrolls."""
        return True

    def most_readouts(self, sizes: Sizes) -> int:
        """How many unrolls dense supervision can put a loss on."""
        return self.most_unrolls(sizes)

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        """The settings that have no effect given the other settings, each with the reason."""
        idle = self.loop.idle_settings()
        if not self.sets_the_gate_bias:
            idle.setdefault("gate_bias", f"the network of {self.kind} sets its own starting weights")
        if self.most_unrolls(sizes) <= (self.loop.backprop or 1):
            idle |= dict.fromkeys(("backprop", "grow"), "the loop has no more unrolls than get gradients anyway")
        return {f"loop.{name}": reason for name, reason in idle.items()}
