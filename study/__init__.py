"""Compares transformer designs at equal compute."""

__version__ = "0.1.0"
