"""The public names for a task or a model of your own."""

from models.base import Inputs, ModelConfig, Sizes
from models.block import Block
from models.catalog import TransformerConfig
from models.layers import Attention
from models.loop import Loop
from models.transformer import Transformer
from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws
from tasks.measures import Measure

__all__ = [
    "IGNORE",
    "Answers",
    "Attention",
    "Batch",
    "Block",
    "Draws",
    "Inputs",
    "Layout",
    "Loop",
    "Measure",
    "ModelConfig",
    "Sizes",
    "Task",
    "Transformer",
    "TransformerConfig",
]
