"""Failures of a study, and error text that is safe to keep."""

import os
import re

_SECRET_VARIABLE = re.compile(r"(MLFLOW|AWS|RAY|PG).*(PASSWORD|TOKEN|SECRET|SECRET_ACCESS_KEY|SECRET_KEY)")
_USER = re.compile(r"(?<=://)(?:[^\s/@:]*:\S*|[^\s/]+)@")
_QUERY = re.compile(r"(?i)(?<=[?&;])([\w-]*(?:password|token|secret|signature|credential)[\w-]*=)[^\s&'\"]+")


class StudyFailed(RuntimeError):
    """The study cannot go on, for a reason that the message gives. What it has done is kept."""


def redact(text: str) -> str:
    """The text without the credentials that addresses and the environment can hold."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1***", _USER.sub("", text))


def summarize(error: BaseException) -> str:
    """One line, without credentials."""
    lines = str(error).strip().splitlines()
    return redact(f"{type(error).__name__}: {lines[0] if lines else ''}")[:400]
