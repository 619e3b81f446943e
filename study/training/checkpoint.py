"""A checkpoint: one safetensors file with a JSON header, so that nothing is ever unpickled.

Tensors are named `PART.NAME`, and the weights are the part `model`. The bytes depend only on the trial's state.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from search_spaces.errors import BadInput
from search_spaces.trial import TrialConfig

FORMAT = 1


@dataclass(frozen=True)
class Header:
    config: dict[str, Any]
    seed: int
    step: int
    flops: int
    evaluated_step: int
    """The step of the last evaluation."""
    stage_start: int = 0
    """The step at which the current stage began."""
    history: list[Any] = field(default_factory=list)
    """The test scores that the continual metrics are made from."""
    curve: list[list[float]] = field(default_factory=list)
    """The test scores that the time to a threshold is found from."""
    stage: int = 0
    """The last one that was begun."""
    optimizer_flops: int = 0
    donors: dict[str, list[int]] = field(default_factory=dict)
    """The steps and the FLOPs that went into each donor of borrowed weights."""


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    parts: dict[str, dict[str, Tensor]]

    def to_bytes(self) -> bytes:
        tensors = {
            f"{part}.{name}": tensor.detach().cpu().contiguous()
            for part, named in self.parts.items()
            for name, tensor in named.items()
        }
        header = json.dumps({"format": FORMAT, **asdict(self.header)}, sort_keys=True)
        return safetensors.torch.save(tensors, {"study": header})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load(data)
            header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["study"])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise BadInput(f"This is not a study's checkpoint, or it is damaged: {error}") from None
        if (version := header.pop("format")) > FORMAT:
            raise BadInput(f"The checkpoint has format {version}, and this version reads up to {FORMAT}. Upgrade it.")
        parts: dict[str, dict[str, Tensor]] = {}
        for path, tensor in tensors.items():
            part, _, name = path.partition(".")
            parts.setdefault(part, {})[name] = tensor
        return cls(Header(**header), parts)

    def load_model(self, device: torch.device | str = "cpu") -> tuple[nn.Module, TrialConfig]:
        config = TrialConfig.model_validate(self.header.config)
        model = build_model(config, self.header.seed)
        model.load_state_dict(self.parts["model"])
        return model.to(device).eval(), config


def build_model(config: TrialConfig, seed: int) -> nn.Module:
    """The untrained network. It is drawn on the CPU, so that a seed means the same on every device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return config.model.build(config.layout)
