"""The interface of a looped network, and the one function that runs its loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.carry import Carry, Choose
from models.loop import Run

Patch = Mapping[int, Tensor]
"""For a number of unrolls, the tensor that replaces the state's `x` after them."""

NO_STATE_TO_CARRY = (
    "train.segments carries a loop's state past the network's forward, so that cannot be overridden or have a hook. "
    "Move that code into begin, step or read."
)


class State(NamedTuple):
    """A loop between two unrolls. `_replace` gives a changed copy. Any named tuple with `x` and `memory` serves too."""

    x: Tensor  # [examples, ...]
    memory: Any = None
    """Further tensors that the unrolls change, each with a row for each example. Segments carry them along with `x`."""
    input: Any = None
    """What `begin` has computed for all unrolls, such as the embedded input. It is neither carried nor patched."""


class SplitReadout(NamedTuple):
    """`read` as two halves. The head treats each answer by itself, so it can be given a few answers at a time."""

    features: Callable[[Any], Tensor]  # from a state to [examples, answers, width]
    head: Any
    """A module with `in_features` and `out_features`, as a linear layer has them."""


class Looped(nn.Module):
    """A network that shows its loop. A subclass defines `begin`, `step` and `read`."""

    def begin(self, inputs: Inputs) -> Any:
        """The state before the first unroll."""
        raise NotImplementedError

    def step(self, state: Any, unroll: int) -> Any:
        """The state after one more unroll. Unrolls count from 0, and from 0 again in each segment."""
        raise NotImplementedError

    def read(self, state: Any) -> Tensor:
        """The outputs of a state: [examples, answers, outputs]."""
        raise NotImplementedError

    def forward(self, inputs: Inputs, unrolls: int | Run, every_unroll: bool = False) -> Tensor:
        """The outputs after the last unroll or after each: [readouts, examples, answers, outputs]."""
        return _read_loop(self, inputs, Run.of(unrolls, every_unroll))

    def begin_run(self, inputs: Inputs, run: Run) -> Any:
        """The first state, for a network whose beginning depends on how long it will run."""
        return self.begin(inputs)

    def begin_segment(self, state: Any, choose: Choose) -> Any:
        """The state with which a segment begins. `choose` tells new examples from those of an earlier segment."""
        return state

    def attention_weights(self, state: Any) -> list[Tensor]:
        """[examples, heads, queries, keys] for each block of the unroll that led to this state."""
        return []

    def split_readout(self) -> SplitReadout | None:
        """With it, the loss on a large vocabulary is computed in blocks."""
        return None


def run_loop(
    network: Looped, inputs: Inputs, run: Run, carry: Carry | None = None, patch: Patch | None = None
) -> Iterator[Any]:
    """The state after each unroll. The loop goes no further than states are asked for.

    The examples that `carry` does not mark as fresh go on from the state that it holds.
    """
    state = network.begin_run(inputs, run)
    if carry is not None:
        state = network.begin_segment(carry.resume(state), carry.choose)
    for unroll in range(run.unrolls):
        within_the_segment = unroll % (run.segment or run.unrolls)
        if unroll > 0 and within_the_segment == 0:
            state = network.begin_segment(state, _none_is_fresh)
        with torch.set_grad_enabled(torch.is_grad_enabled() and unroll >= run.untrained):
            state = network.step(state, within_the_segment)
        if patch and unroll + 1 in patch:
            state = state._replace(x=patch[unroll + 1])
        yield state


def _none_is_fresh(if_fresh: Tensor, otherwise: Tensor) -> Tensor:
    return otherwise


def _read_loop(
    network: Looped,
    inputs: Inputs,
    run: Run,
    carry: Carry | None = None,
    read: Callable[[Any], Tensor] | None = None,
    is_settled_by: Callable[[list[Tensor]], bool] | None = None,
) -> Tensor:
    readouts = []
    for done, state in enumerate(run_loop(network, inputs, run, carry), start=1):
        if carry is not None and done == run.unrolls:
            carry.keep(state)
        if done > run.unrolls - run.readouts:
            readouts.append((read or network.read)(state))
            if is_settled_by and is_settled_by(readouts):
                break
    is_one_tensor = len(readouts) == 1 and isinstance(readouts[0], Tensor)  # whose copy would be costly for text
    return readouts[0].unsqueeze(0) if is_one_tensor else torch.stack(readouts)


def outputs_of(
    network: nn.Module,
    inputs: Inputs,
    run: Run,
    carry: Carry | None = None,
    read: Callable[[Any], Tensor] | None = None,
    is_settled_by: Callable[[list[Tensor]], bool] | None = None,
) -> Tensor:
    """Calls any network, and gives [readouts, examples, answers, outputs]. The last three arguments are for a loop.

    `carry` gives the first state and takes the last one. `read` replaces the network's own. The loop ends early once
    `is_settled_by` is true of the readouts so far.
    """
    if is_a_loop(network):
        return _read_loop(network, inputs, run, carry, read, is_settled_by)
    if carry is not None:
        raise ValueError(NO_STATE_TO_CARRY)
    if isinstance(network, Looped) and (run.untrained or run.segment):  # it hands the run on to `Looped.forward`
        return network(inputs, run)
    return network(inputs, run.unrolls, run.readouts > 1)[-run.readouts :]


def is_a_loop(network: nn.Module) -> TypeGuard[Looped]:
    """Whether calling the network does nothing but `begin`, `step` and `read`. Any other is a plain module."""
    return is_as_defined(network, Looped, "forward")


def is_as_defined(module: nn.Module, definition: type[nn.Module], method: str) -> bool:
    """Whether a module has this class's method, and no hook that could change what goes in or comes out."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    is_inherited = getattr(type(module), method, None) is getattr(definition, method) and method not in vars(module)
    return is_inherited and not any(hooks)
