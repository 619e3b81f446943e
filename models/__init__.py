"""The networks, each with its settings and its parameter and FLOP counts."""

from models.base import ModelConfig
from models.config import TransformerConfig
from models.encoder_decoder import EncoderDecoderConfig

MODELS: dict[str, type[ModelConfig]] = {"transformer": TransformerConfig, "encoder_decoder": EncoderDecoderConfig}
