"""Words and pictures: the report's page, its sections and figures, and LaTeX."""

import os
import sys
from contextlib import suppress


def _import_matplotlib() -> None:
    """Our figures need no back end, but its import fails on one that is not installed, as a notebook's may not be."""
    if "matplotlib" in sys.modules or not (backend := os.environ.get("MPLBACKEND")):
        return
    del os.environ["MPLBACKEND"]
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend  # for the caller's own plots


_import_matplotlib()
