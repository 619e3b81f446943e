"""Refuses training that would not go as it is written."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any

from search_spaces.load.document import Node
from search_spaces.load.messages import show
from search_spaces.spec.ladder import Contender
from search_spaces.spec.paths import flatten
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs

_OFF_AT_ZERO = ("train.replay", "train.curriculum", "train.progressive", "model.loop.grow")


def _switches_off(path: str, value: Any) -> bool:
    """Whether the value turns its setting off. That is no mistake, even where the setting has no effect."""
    return value is False or (value == 0 and path in _OFF_AT_ZERO)


def check_effects(by_arm: Mapping[str, ArmConfigs], trees: Mapping[str, Node]) -> None:
    """Refuses a written setting that has no effect in any arm that it reaches."""
    complaints: dict[tuple[str, str], str] = {}  # by the place and the path of the setting
    effective = set()
    for name, found in by_arm.items():
        idle = found.idle_everywhere()
        for path, value in found.region.written.items():
            setting = (trees[name].nearest(path.split(".")).where, path)
            if path in idle and not _switches_off(path, value):
                message = f"{path} (set to {show(value)}) has no effect in the arm {name}: {idle[path]}. Remove it."
                complaints.setdefault(setting, message)
            else:
                effective.add(setting)
    for (where, path), message in complaints.items():
        if (where, path) not in effective:
            raise Node(None, where).error(message)


def check_stages(name: str, found: ArmConfigs, node: Node) -> None:
    """Refuses a stage that would get no step, and a replay buffer that only the first stage has."""
    config = found.configs[0]
    ends = [config.budget.units(end) for end in config.stage_ends]
    for number in range(1, len(ends)):
        if ends[number] == ends[number - 1]:
            raise node.error(f"stage {number} of the arm {name} would get no step. Raise its share, or the budget.")
    has_a_buffer = any(each.replay(number) for each in found.configs for number in range(len(ends)))
    if config.stages and config.stages[0].replay and not has_a_buffer:
        raise node.error("replay has no effect in the first stage. Give it to the stages that replay earlier ones.")


def check_effects_in_choices(family: str, found: ArmConfigs, arm: Node) -> None:
    """Refuses a setting inside a choice of mappings that has no effect in any of the arm's configurations."""
    idle = found.idle_everywhere()
    for path, axis in found.region.ranges.items():
        for choice in (choice for choice in axis.choices if isinstance(choice, dict)):
            for inner, value in flatten(choice, f"{path}.").items():
                if inner in idle and not _switches_off(inner, value):
                    message = f"{inner} (set to {show(value)}) has no effect in the arm {family}: {idle[inner]}."
                    raise arm.nearest(path.split(".")).error(f"{message} Remove it.")


def check_budget(name: str, contender: Contender, found: ArmConfigs, node: Node) -> None:
    """Refuses a budget, or a stage's part of it, that is less than one step.

    A step is never cut short, so such a trial would spend more than its budget, or skip a stage.
    """
    if not contender.arm.budget.trains:
        return
    if full_steps := contender.at_full_budget.budget.steps:
        steps = full_steps * contender.share
        if steps < 1:
            raise node.error(f"the arm {name} would get {steps:g} steps. Raise the budget or the share.")
        return
    for config in sorted(found.configs, key=TrialConfig.costliest_step, reverse=True):
        step = config.costliest_step()
        for stage, (start, end) in enumerate(pairwise([Fraction(0), *config.stage_ends])):
            flops = float((end - start) * config.budget.amount)
            if flops < step:
                part = f"stage {stage} of " if config.stages else ""
                raise node.error(
                    f"{part}the arm {name} has {flops:.3g} FLOPs, and one step can take {step:.3g}. "
                    "Raise the budget, or lower the batch size or the model's size."
                )
