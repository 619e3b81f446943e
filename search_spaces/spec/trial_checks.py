"""Checks that a trial's loop, its way of training and its stages fit together. Each raises ValueError."""

from collections.abc import Callable
from fractions import Fraction

from models.base import ModelConfig
from search_spaces.spec.counted import builds_a_looped
from search_spaces.spec.schema import Stage, Train, share
from tasks.batch import Batch, Layout
from tasks.errors import suggest


def check_loop(model: ModelConfig, train: Train, layout: Layout, example: Callable[[], Batch]) -> None:
    """Refuses a way of training that the model's loop cannot take. `example` makes a batch of the task."""
    loop = model.loop
    needs_the_state = {
        "loop.backprop": loop.backprop,
        "train.progressive": train.progressive,
        "train.segments": train.segments > 1,
    }
    for setting, is_on in needs_the_state.items():
        if is_on and not builds_a_looped(model, layout):
            raise ValueError(
                f"{setting} cuts the gradient at the state between two unrolls, and the network of "
                f"{model.kind} shows none. Make it a Looped"
            )
    if loop.may_end_early and layout.count_digits and train.micro_batch:
        raise ValueError("with act, a loss on the count lasts until the whole batch halts, so it has no micro_batch")
    if train.segments > 1:
        _check_segments(model, train, example)
    if layout.count_digits and not loop.halts:
        raise ValueError("a loss on the count needs a loop of kind halting")


def _check_segments(model: ModelConfig, train: Train, example: Callable[[], Batch]) -> None:
    model.check_takes_segments()
    reasons = {
        "aligned": "the examples of a batch would need different counts",
        "halting": "each decides when an example is done. train.refill lets solved ones go early",
    }
    if reason := reasons.get(model.loop.kind):
        raise ValueError(f"train.segments does not go with a loop of kind {model.loop.kind}: {reason}")
    if train.progressive:
        raise ValueError("train.segments and train.progressive each say which state a step starts from: keep one")
    if train.refill and example().targets.is_floating_point():
        raise ValueError("train.refill lets an example go once it is exactly right, which real answers never are")


def check_parts(model: ModelConfig, stage: Stage, number: int, start: Fraction, trains: bool) -> None:
    """Checks the parts of the model that a stage borrows, rewinds, resets and freezes.

    `start` is the share of the budget at which the stage begins, and `trains` says whether the budget has any step.
    """
    parts = model.parts()
    replaced = [*stage.borrow, *stage.rewind, *stage.reset]
    for part in [*replaced, *stage.freeze]:
        if part not in parts:
            hint = suggest(part, parts).rstrip(".") if parts else "It names none"
            raise ValueError(f"stage {number} names {part}, which is no part of the model. {hint}")
        if replaced.count(part) > 1:
            raise ValueError(f"stage {number} gives {part} new weights twice")
    together = model.inseparable()
    for named in (stage.borrow, stage.rewind, stage.reset, stage.freeze):
        if together.intersection(named) and not together.issubset(named):
            raise ValueError(f"{' and '.join(sorted(together))} share weights, and stage {number} names only one")
    if parts and parts.keys() <= {*stage.freeze} and trains:
        raise ValueError(f"stage {number} freezes every part, so nothing would train")
    for point in stage.rewind.values():
        if number == 0 or share(point) > start:
            raise ValueError(f"stage {number} can rewind only to a point of an earlier stage")
