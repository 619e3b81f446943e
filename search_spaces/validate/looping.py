"""Refuses a loop that a user's network would ignore, or whose state cannot be carried."""

import torch
from torch import Tensor

from models.backend import Backend
from models.base import ModelConfig
from models.loop import Loop
from models.looped import NO_STATE_TO_CARRY, is_a_loop
from search_spaces.load.document import Node
from search_spaces.spec.examples import SCORED
from search_spaces.spec.model_kinds import MODELS
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.arms import ArmConfigs
from tasks.errors import BadInput


def check_unrolls_matter(name: str, found: ArmConfigs, evaluation: Eval, tree: Node) -> None:
    config = max(found.configs, key=_most_unrolls)
    model = config.model
    if model.kind in MODELS:
        return

    if any(each.train.segments > 1 for each in found.configs):
        with torch.random.fork_rng(devices=[]):
            network = model.build(config.layout)
        if not is_a_loop(network):
            raise tree.nearest(["arms", name, "train", "segments"]).error(f"In the arm {name}, {NO_STATE_TO_CARRY}")

    def no_effect(setting: str, place: list[str], unrolls: int) -> BadInput:
        return tree.nearest(place).error(
            f"{setting} has no effect in the arm {name}: its network gives the same logits for 1 unroll as for "
            f"{unrolls}. Make it repeat its layers as often as its argument unrolls says, or remove the setting."
        )

    trained = _most_unrolls(config)
    # A network may also take a fixed count from its settings.
    single_pass = model.model_copy(update={"loop": Loop()}) if model.loop.kind == "fixed" else model
    if trained > 1 and _ignores_unrolls(config, single_pass, trained):
        raise no_effect("model.loop", ["arms", name, "model", "loop"], trained)
    for split in SCORED:
        asked = max((count for part in slices(config.task, evaluation, split) for count in part.unrolls), default=1)
        if asked > 1 and _ignores_unrolls(config, model, asked):
            raise no_effect("a slice's unrolls", ["eval", split], asked)


def _most_unrolls(config: TrialConfig) -> int:
    return config.scored_unrolls(config.trained.hardest)


def _ignores_unrolls(config: TrialConfig, single_pass: ModelConfig, unrolls: int) -> bool:
    """Whether the network gives the same logits with `unrolls` as that of `single_pass` gives with one."""
    try:
        return torch.equal(_logits(config, single_pass, 1), _logits(config, config.model, unrolls))
    except Exception:  # a user's network that fails at some count does not ignore it
        return False


def _logits(config: TrialConfig, model: ModelConfig, unrolls: int) -> Tensor:
    """The logits of a randomly perturbed network on one example. Every call draws the same weights."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = model.build(config.layout).eval()
        for parameter in network.parameters():  # a layer that starts at zero would hide the loop
            parameter.add_(0.1 * torch.randn_like(parameter))
        return Backend(network).logits(config.example(), unrolls)
