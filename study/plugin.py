"""The public names for a task or a model of your own."""

from models.base import Inputs, ModelConfig, Sizes
from tasks.base import IGNORE, Answers, Batch, Layout, Task
from tasks.draws import Draws

__all__ = ["IGNORE", "Answers", "Batch", "Draws", "Inputs", "Layout", "ModelConfig", "Sizes", "Task"]
