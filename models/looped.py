"""The interface of a looped network, and the one function that runs its loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from models.base import Inputs
from models.carry import Carry, Choose
from models.loop import Run

Patch = Mapping[int, Tensor]
"""Activation patches: each maps a number of unrolls to the tensor that replaces the state's `x` after them."""

NO_STATE_TO_CARRY = (
    "train.segments carries a loop's state past the network's forward, so that cannot be overridden or have a hook. "
    "Move that code into begin, step or read."
)


class State(NamedTuple):
    """A loop's state between two unrolls.

    `_replace` gives a changed copy. Any named tuple with the fields `x` and `memory` can serve as a state too.
    """

    x: Tensor  # [examples, ...]
    memory: Any = None
    """Further tensors that the unrolls change, each with a row for each example. Segments carry them along with `x`."""
    input: Any = None
    """What `begin` has computed for all unrolls, such as the embedded input. It is neither carried nor patched."""


class SplitReadout(NamedTuple):
    """A network's `read`, split into the features and the head.

    The head treats each answer independently, so it can be given a few answers at a time.
    """

    features: Callable[[Any], Tensor]  # from a state to [examples, answers, width]
    head: Any
    """A module with `in_features` and `out_features`, as a linear layer has them."""


class Looped(nn.Module):
    """A network whose loop the trainer can run unroll by unroll. A subclass defines `begin`, `step` and `read`."""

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
        """The state before the first unroll. Override it if that state depends on the length of the run."""
        return self.begin(inputs)

    def begin_segment(self, state: Any, choose: Choose) -> Any:
        """The state with which a segment begins. `choose` separates fresh examples from those that continue."""
        return state

    def attention_weights(self, state: Any) -> list[Tensor]:
        """The attention weights [examples, heads, queries, keys] of each block in the unroll that led to `state`."""
        return []

    def split_readout(self) -> SplitReadout | None:
        """`read` as features and a head, or None. The split lets a large vocabulary's loss be computed in blocks."""
        return None


def run_loop(
    network: Looped, inputs: Inputs, run: Run, carry: Carry | None = None, patch: Patch | None = None
) -> Iterator[Any]:
    """Yields the state after each unroll. An unroll is computed only when its state is requested.

    The examples that `carry` does not mark as fresh continue from the state that it holds.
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
    """Runs the loop and stacks its readouts. `outputs_of` describes the arguments."""
    readouts = []
    for done, state in enumerate(run_loop(network, inputs, run, carry), start=1):
        if carry is not None and done == run.unrolls:
            carry.keep(state)
        if done > run.unrolls - run.readouts:
            readouts.append((read or network.read)(state))
            if is_settled_by and is_settled_by(readouts):
                break
    if len(readouts) == 1 and isinstance(readouts[0], Tensor):
        return readouts[0].unsqueeze(0)  # `stack` would copy the logits, which is costly with a large vocabulary
    return torch.stack(readouts)


def outputs_of(
    network: nn.Module,
    inputs: Inputs,
    run: Run,
    carry: Carry | None = None,
    read: Callable[[Any], Tensor] | None = None,
    is_settled_by: Callable[[list[Tensor]], bool] | None = None,
) -> Tensor:
    """Runs any network, looped or plain, and returns [readouts, examples, answers, outputs].

    The last three arguments apply only to a loop. `carry` supplies the first state and receives the last one. `read`
    replaces the network's `read`. The loop ends early once `is_settled_by` is true of the readouts so far.
    """
    if is_a_loop(network):
        return _read_loop(network, inputs, run, carry, read, is_settled_by)
    if carry is not None:
        raise ValueError(NO_STATE_TO_CARRY)
    # Its own forward passes the run to `Looped.forward`.
    if isinstance(network, Looped) and (run.untrained or run.segment):
        return network(inputs, run)
    return network(inputs, run.unrolls, run.readouts > 1)[-run.readouts :]


def is_a_loop(network: nn.Module) -> TypeGuard[Looped]:
    """Whether calling the network does nothing but `begin`, `step` and `read`. If not, it is run as a plain module."""
    return is_as_defined(network, Looped, "forward")


def is_as_defined(module: nn.Module, definition: type[nn.Module], method: str) -> bool:
    """Whether `module` inherits `method` unchanged from `definition`, and has no forward or backward hook."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    is_inherited = getattr(type(module), method, None) is getattr(definition, method) and method not in vars(module)
    return is_inherited and not any(hooks)
