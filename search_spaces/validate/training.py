"""Refuses training that would not go as it is written."""

from collections.abc import Mapping
from typing import Any

from search_spaces.load.document import Node
from search_spaces.load.messages import show
from search_spaces.validate.arms import ArmConfigs

_OFF_AT_ZERO = ("train.replay", "train.curriculum", "train.progressive", "model.loop.grow")


def switches_off(path: str, value: Any) -> bool:
    """It is no mistake to switch off what has no effect anyway."""
    return value is False or (value == 0 and path in _OFF_AT_ZERO)


def check_effects(by_arm: Mapping[str, ArmConfigs], trees: Mapping[str, Node]) -> None:
    """Refuses a written setting that has no effect in any arm that it reaches."""
    complaints: dict[tuple[str, str], str] = {}  # by the place and the path of the setting
    effective = set()
    for name, found in by_arm.items():
        idle = found.idle_everywhere()
        for path, value in found.region.written.items():
            setting = (trees[name].nearest(path.split(".")).where, path)
            if path in idle and not switches_off(path, value):
                message = f"{path} (set to {show(value)}) has no effect in the arm {name}: {idle[path]}. Remove it."
                complaints.setdefault(setting, message)
            else:
                effective.add(setting)
    for (where, path), message in complaints.items():
        if (where, path) not in effective:
            raise Node(None, where).error(message)


def check_stages(name: str, found: ArmConfigs, node: Node) -> None:
    config = found.configs[0]
    ends = [config.budget.units(end) for end in config.stage_ends]
    for number in range(1, len(ends)):
        if ends[number] == ends[number - 1]:
            raise node.error(f"stage {number} of the arm {name} would get no step. Raise its share, or the budget.")
    has_a_buffer = any(each.replay(number) for each in found.configs for number in range(len(ends)))
    if config.stages and config.stages[0].replay and not has_a_buffer:
        raise node.error("replay has no effect in the first stage. Give it to the stages that replay earlier ones.")
