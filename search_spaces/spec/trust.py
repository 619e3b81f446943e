"""The plug-ins that this user allows to run. Each is an empty file in the user's settings, named by its hash."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from tasks.errors import BadInput


class Untrusted(BadInput):
    """Something needs a study's plug-in, which this user has not allowed to run."""


def _record(sources: Mapping[str, bytes]) -> Path:
    """The path of the file whose existence says that a plug-in with these sources is trusted."""
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111 (it never raises)
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
    return Path(settings, "loopstudy", "trusted", digest)


def is_trusted(sources: Mapping[str, bytes]) -> bool:
    return os.path.isfile(_record(sources))  # noqa: PTH113 (it never raises)


def trust(sources: Mapping[str, bytes]) -> None:
    """Records that a plug-in with these sources may run. Raises OSError if it cannot."""
    record = _record(sources)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()
