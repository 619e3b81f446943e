"""Refuses borrowed weights that could not be had, or would not fit."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from search_spaces.errors import BadInput, suggest
from search_spaces.load.document import Node
from search_spaces.spec.files import Files, base_name
from search_spaces.spec.schema import Source, Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.weights import unpack
from search_spaces.validate.arms import ArmConfigs

_MODELS_EXAMINED = 32

Fit = dict[str, Any]
"""All that decides whether a part fits: its tensors' shapes, and the settings that give them their meaning."""


def _fits(configs: Iterable[TrialConfig], part: str) -> list[Fit]:
    distinct = list({(config.model, config.layout): config for config in configs}.values())
    found = []
    for config in [*distinct[: _MODELS_EXAMINED - 1], *distinct[_MODELS_EXAMINED - 1 :][-1:]]:
        with torch.device("meta"):
            weights = config.part(config.model.build(config.layout).state_dict(), part)
        settings = {f"model.{name}": getattr(config.model, name) for name in sorted(config.model.meaning)}
        found.append(settings | {name: list(weight.shape) for name, weight in weights.items()})
    return found


def _from_file(name: str, part: str, taker: TrialConfig, files: Files, node: Node) -> tuple[Fit, dict[str, Any]]:
    """The part, and the settings of the task that it was trained on."""
    try:
        header, parts = unpack(files.read(name), base_name(name))
    except BadInput as error:
        raise node.error(str(error)) from None
    model, task = (header.get("config", {}).get(section, {}) for section in ("model", "task"))
    settings = {f"model.{key}": model.get(key) for key in sorted(taker.model.meaning)}
    shapes = {key: list(weight.shape) for key, weight in taker.part(parts.get("model", {}), part).items()}
    return settings | shapes, task


def _check_source(
    part: str, source: Source, taker: ArmConfigs, configs_by_arm: Mapping[str, ArmConfigs], node: Node
) -> None:
    if source.file:
        fit, task = _from_file(source.file, part, taker.configs[0], taker.region.files, node)
        donor, offered = base_name(source.file), [fit]
    elif source.arm and source.arm in configs_by_arm:
        configs = configs_by_arm[source.arm].configs
        donor, offered, task = f"the arm {source.arm}", _fits(configs, part), configs[0].task.model_dump()
    else:
        raise node.error(f"there is no arm {source.arm} to borrow from. {suggest(source.arm or '', configs_by_arm)}")
    try:
        taker.configs[0].task.check_unseen(task)
    except ValueError as error:
        raise node.error(f"{donor} trains on this arm's test examples: {error}.") from None
    for ours in _fits(taker.configs, part):
        for theirs in offered:
            if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
                raise node.error(
                    f"the {part} of {donor} does not fit: {name} is {theirs.get(name, 'missing')} there and "
                    f"{ours.get(name, 'missing')} here. Give both the same sizes, with no range over them."
                )


def check_donors(space: Space, configs_by_arm: Mapping[str, ArmConfigs], tree: Node) -> None:
    for name, arm in space.arms.items():
        for number, stage in enumerate(arm.stages):
            for part, source in stage.borrow.items():
                node = tree.nearest(["arms", name, "stages", number, "borrow", part])
                _check_source(part, source, configs_by_arm[name], configs_by_arm, node)
    try:
        graphlib.TopologicalSorter({name: [s.arm for s in arm.donors()] for name, arm in space.arms.items()}).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        raise tree.nearest(["arms", circle[0], "stages"]).error(
            f"these arms would wait on each other: {' borrows from '.join(circle)}. "
            "Let one train from scratch; for an arm's own earlier weights, use rewind."
        ) from None
