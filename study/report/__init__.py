"""The report: its HTML page, its sections and figures, the sentences of its findings, and their LaTeX export."""

import os
import sys
from contextlib import suppress


def _import_matplotlib() -> None:
    """Imports matplotlib even if MPLBACKEND names a backend that is not installed, as it can in a notebook.

    A plain import would fail then, although the report's figures need no backend.
    """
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
