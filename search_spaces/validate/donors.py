"""Refuses borrowed weights that could not be had, or would not fit."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from search_spaces.load.document import Node
from search_spaces.spec.model_kinds import whole_weights
from search_spaces.spec.schema import Source, Space
from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.weights import unpack
from search_spaces.validate.arms import ArmConfigs
from tasks.errors import BadInput, suggest
from tasks.reading.files import Files, base_name

_MODELS_EXAMINED = 32

Signature = dict[str, Any]
"""All that decides whether a part fits: its tensors' shapes, and the settings that give them their meaning."""


def _signatures(configs: Iterable[TrialConfig], part: str) -> list[Signature]:
    """The signature of a part in each of the distinct models, or in a sample of them."""
    distinct = list({(config.model, config.layout): config for config in configs}.values())
    if len(distinct) > _MODELS_EXAMINED:
        distinct = [*distinct[: _MODELS_EXAMINED - 1], distinct[-1]]
    found = []
    for config in distinct:
        with torch.device("meta"):
            weights = config.part(config.model.build(config.layout).state_dict(), part)
        settings = {f"model.{name}": getattr(config.model, name) for name in sorted(config.model.meaning)}
        found.append(settings | _signature_of_weights(weights, config.layout.vocabulary_id))
    return found


def _signature_of_weights(weights: Mapping[str, torch.Tensor], vocabulary_id: str) -> Signature:
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    has_a_row_for_each_token = any(name.endswith(("tokens.weight", "head.weight")) for name in weights)
    return shapes | ({"the vocabulary": vocabulary_id} if has_a_row_for_each_token and vocabulary_id else {})


def _signature_in_file(
    name: str, part: str, borrower: TrialConfig, files: Files, node: Node
) -> tuple[Signature, dict[str, Any]]:
    """The signature of a part in a checkpoint's file, and the settings of the task that it was trained on."""
    try:
        header, parts = unpack(files.read(name), base_name(name))
    except BadInput as error:
        raise node.error(str(error)) from None
    config = header.get("config", {})
    model = config.get("model", {})
    fields = type(borrower.model).model_fields  # a setting that is newer than the file had its default there
    settings = {f"model.{key}": model.get(key, fields[key].default) for key in sorted(borrower.model.meaning)}
    weights = borrower.part(whole_weights(model, parts["model"], borrower.model, borrower.layout, files), part)
    return settings | _signature_of_weights(weights, header.get("vocabulary_id", "")), config.get("task", {})


def _first_difference(ours: Signature, theirs: Signature) -> str | None:
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return name
    return None


def _check_source(
    part: str, source: Source, borrower: ArmConfigs, configs_by_arm: Mapping[str, ArmConfigs], node: Node
) -> None:
    """Refuses a donor that is missing, has trained on the borrower's test, or whose part does not fit."""
    if source.file:
        signature, task = _signature_in_file(source.file, part, borrower.configs[0], borrower.region.files, node)
        donor = base_name(source.file)
        offered = [signature]
    elif source.arm and source.arm in configs_by_arm:
        configs = configs_by_arm[source.arm].configs
        donor = f"the arm {source.arm}"
        offered = _signatures(configs, part)
        task = configs[0].task.model_dump()
    else:
        raise node.error(f"there is no arm {source.arm} to borrow from. {suggest(source.arm or '', configs_by_arm)}")
    try:
        borrower.configs[0].task.check_unseen(task)
    except ValueError as error:
        raise node.error(f"{donor} trains on this arm's test examples: {error}.") from None
    for ours in _signatures(borrower.configs, part):
        for theirs in offered:
            if name := _first_difference(ours, theirs):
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
    _check_no_cycle(space, tree)


def _check_no_cycle(space: Space, tree: Node) -> None:
    donors_by_arm = {name: [source.arm for source in arm.donors()] for name, arm in space.arms.items()}
    try:
        graphlib.TopologicalSorter(donors_by_arm).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        raise tree.nearest(["arms", circle[0], "stages"]).error(
            f"these arms would wait on each other: {' borrows from '.join(circle)}. "
            "Let one train from scratch; for an arm's own earlier weights, use rewind."
        ) from None
