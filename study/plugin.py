"""The public names for writing a task, a model or an optimizer of your own."""

from models.base import Inputs, ModelConfig, Sizes
from models.block import Block
from models.catalog import TransformerConfig
from models.layers import Attention
from models.loop import Loop
from models.looped import Looped, State
from models.optimizer_config import OptimizerConfig
from models.transformer import Transformer
from tasks.answers import Answers, Ratio
from tasks.base import Task
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.measures import Measure
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.rows import BadRow, Rows
from tasks.reading.tables import Table

__all__ = [
    "IGNORE",
    "Answers",
    "Attention",
    "BadInput",
    "BadRow",
    "Batch",
    "Block",
    "DataFile",
    "Draws",
    "Examples",
    "Inputs",
    "Layout",
    "Loop",
    "Looped",
    "Measure",
    "ModelConfig",
    "OptimizerConfig",
    "Ratio",
    "Rows",
    "Sizes",
    "State",
    "Table",
    "Task",
    "Transformer",
    "TransformerConfig",
]
