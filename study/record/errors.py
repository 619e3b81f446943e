"""Failures of a study, and error text that is safe to keep."""

import os
import re
from collections.abc import Iterable

_SECRET_VARIABLE = re.compile(r"(MLFLOW|AWS|RAY|PG).*(PASSWORD|TOKEN|SECRET|SECRET_ACCESS_KEY|SECRET_KEY)")
_USER = re.compile(r"(?<=://)(?:[^\s/@:]*:\S*|[^\s/]+)@")
_QUERY = re.compile(r"(?i)(?<=[?&;])([\w-]*(?:pass|pwd|token|secret|signature|credential|key|odbc)[\w-]*=)[^\s&'\"]+")


class StudyFailed(RuntimeError):
    """The study cannot go on, for a reason that the message gives. What it has done is kept."""


def redact(text: str) -> str:
    """The text without the credentials that addresses and the environment can hold."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1***", _USER.sub("", text))


def summarize(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """An error's type and first line, without credentials or any of the `secrets`."""
    lines = str(error).strip().splitlines()
    text = redact(lines[0] if lines else "")
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return f"{type(error).__name__}: {text}"[:400]
