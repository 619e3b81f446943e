"""Compares transformer designs at equal compute. `study.api` is the Python interface."""

import os
import sys
from importlib.util import find_spec

__version__ = "0.3.0"


def _prefer_own_packages() -> list[str]:
    """Python looks in the current folder first, where a researcher may well have a models.py or a tasks/.

    Returns the files that would have been imported in place of our packages.
    """
    root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # noqa: PTH120
    shadowed = []
    for name in ("models", "tasks", "search_spaces"):
        spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
        origin = os.path.realpath(spec.origin) if spec and spec.origin else name
        own = os.path.join(root, name, "__init__.py")  # noqa: PTH118
        # On a cluster Ray puts each package in a folder of its own, so ours may not be under the root.
        if origin != own and os.path.exists(own):  # noqa: PTH110
            if name in sys.modules:
                raise ImportError(f"{origin} is imported as {name}, and this tool needs that name. Rename it.")
            shadowed.append(origin)
    if shadowed:
        sys.path.insert(0, root)
    return shadowed


SHADOWED = _prefer_own_packages()
