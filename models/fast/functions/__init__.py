"""The torch functions that the tracer knows, by name. A tensor's method has the name of its function."""

from collections.abc import Callable
from typing import Any

from models.fast.functions import arithmetic, layers, views

FUNCTIONS: dict[str, Callable[..., Any]] = {**arithmetic.FUNCTIONS, **layers.FUNCTIONS, **views.FUNCTIONS}
