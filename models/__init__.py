"""The networks, each with its settings and its parameter and FLOP counts."""

from models.base import ModelConfig
from models.config import TransformerConfig

MODELS: dict[str, type[ModelConfig]] = {"transformer": TransformerConfig}
