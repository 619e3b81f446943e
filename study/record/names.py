"""Turns a user's text into a name that a file system or MLflow takes. Different texts get different names."""

import hashlib
import re

_LONGEST_IN_MLFLOW = 240


def _with_hash_if_changed(safe: str, text: str) -> str:
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def file_name(text: str) -> str:
    return _with_hash_if_changed(re.sub(r"[^a-z0-9_-]+", "_", text.lower())[:60].lstrip("-"), text)


def mlflow_name(text: str) -> str:
    """The name of a metric or a parameter in MLflow, which allows few symbols, and no empty, . or .. path part."""
    parts = re.sub(r"[^\w/. :-]+", "_", text)[:_LONGEST_IN_MLFLOW].split("/")
    return _with_hash_if_changed("/".join(part if part.strip(".") else "_" for part in parts).lstrip("."), text)
