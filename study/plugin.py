"""The public names for a task or a model of your own."""

from models.base import Inputs, ModelConfig, Sizes
from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws
from tasks.measures import Measure

__all__ = ["IGNORE", "Answers", "Batch", "Draws", "Inputs", "Layout", "Measure", "ModelConfig", "Sizes", "Task"]
