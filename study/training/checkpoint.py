"""A checkpoint: a trial's whole state. The same state always gives the same bytes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from search_spaces.spec.trial import TrialConfig
from search_spaces.spec.weights import Parts, pack, unpack
from tasks.draws import key
from tasks.reading.files import Files


@dataclass
class TrialState:
    """A trial's state apart from its tensors. This is a checkpoint's header, so its fields must keep their names."""

    config: dict[str, Any]
    seed: int
    step: int = 0
    flops: int = 0
    evaluated_step: int = 0
    """The step of the last evaluation."""
    stage_start: int = 0
    """The step at which the current stage began."""
    history: list[Any] = field(default_factory=list)
    """The test scores that the continual metrics are made from: for each evaluation, a `continual.Entry` as a list."""
    curve: list[list[float]] = field(default_factory=list)
    """The test curve, as [step, FLOPs, score], from which the time to a threshold is computed."""
    stage: int = 0
    """The last stage that was begun."""
    optimizer_flops: int = 0
    donors: dict[str, list[int]] = field(default_factory=dict)
    """For each donor, the steps and the FLOPs of its training up to the last point that was borrowed."""
    hardest: int = 0
    """The greatest difficulty that the trial or its donors train on."""
    splits: str = "held_out"
    """The study's `eval.splits`."""
    vocabulary_id: str = ""
    """The layout's `vocabulary_id`, which a borrower in another study checks."""
    scored_files: dict[str, Any] = field(default_factory=dict)
    """The settings of `eval` that name files, from which a borrower in another study learns what was held out."""


@dataclass(frozen=True)
class Checkpoint:
    state: TrialState
    parts: Parts

    def to_bytes(self) -> bytes:
        return pack(asdict(self.state), self.parts)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        header, parts = unpack(data)
        return cls(TrialState(**header), parts)

    def load_model(self, files: Files, device: torch.device | str = "cpu") -> tuple[nn.Module, TrialConfig]:
        """Returns the trained network in eval mode, and its configuration."""
        config = TrialConfig.of(self.state.config, files)
        model = build_model(config, self.state.seed)
        load_weights(model, config, self.parts["model"])
        return model.to(device).eval(), config


def stored_weights(model: nn.Module, config: TrialConfig) -> dict[str, Tensor]:
    """The network's tensors that go into a checkpoint. They are the network's own, and not copies."""
    left_out = _left_out(model, config)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in left_out}


def load_weights(model: nn.Module, config: TrialConfig, weights: Mapping[str, Tensor]) -> None:
    """Puts the tensors of a checkpoint into the network."""
    model.load_state_dict({**_left_out(model, config), **weights})


def _left_out(model: nn.Module, config: TrialConfig) -> dict[str, Tensor]:
    """The weights that checkpoints omit: a pretrained model's unchanged ones, and the second name of a tied one."""
    if not config.model.is_pretrained:
        return {}
    stored = {name for name, _ in model.named_parameters() if not config.model.is_in(name, config.unchanged_parts)}
    return {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if name not in stored}


def build_model(config: TrialConfig, seed: int) -> nn.Module:
    """Builds the untrained network. Weights are drawn on the CPU, so a seed gives the same ones on any device."""
    # A borrower has the same seed as its donor, so it would otherwise start from the same weights.
    if config.borrows and not config.train.shared_start:
        seed = key(seed, "borrower")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return config.model.build(config.layout).train()  # `from_pretrained` leaves a network in eval mode
