"""The torch functions that the tracer supports, by name. A tensor method is found under the name of its function."""

from collections.abc import Callable
from typing import Any

from models.fast.functions import arithmetic, layers, views

FUNCTIONS: dict[str, Callable[..., Any]] = {**arithmetic.FUNCTIONS, **layers.FUNCTIONS, **views.FUNCTIONS}
