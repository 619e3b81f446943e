"""A user's text as a name that a file system or MLflow takes. Texts that differ get names that differ."""

import hashlib
import re

_LONGEST_IN_MLFLOW = 240


def _marked(safe: str, text: str) -> str:
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def file_name(text: str) -> str:
    return _marked(re.sub(r"[^a-z0-9_-]+", "_", text.lower())[:60].lstrip("-"), text)


def mlflow_name(text: str) -> str:
    """Of a metric or a parameter. MLflow wants few symbols, and a path that has no empty part, . or .. in it."""
    parts = re.sub(r"[^\w/. :-]+", "_", text)[:_LONGEST_IN_MLFLOW].split("/")
    return _marked("/".join(part if part.strip(".") else "_" for part in parts).lstrip("."), text)
