"""Which code is running, and how to run the same in another process."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from study import __version__

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = [ROOT / name for name in ("study", "search_spaces", "models", "tasks")]


@cache
def code_version() -> str:
    """The version, the commit if this is a checkout, and a digest of the source that tells edits apart."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cpp", ".h")):
            digest.update(path.read_bytes())
    commit = ""
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
            commit = "git." + subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return f"{__version__}+" + ".".join(filter(None, [commit, f"source.{digest.hexdigest()[:8]}"]))


def python_calling(module: str, statement: str) -> list[str]:
    """A command that runs `statement` with one of our modules imported as `module`.

    Further arguments start at `sys.argv[2]`.
    """
    code = f"import sys; sys.path.insert(0, sys.argv[1]); import {module} as module; {statement}"
    return [sys.executable, "-P", "-c", code, str(ROOT)]


def plain_environment() -> dict[str, str]:
    """The environment for a subprocess, without PYTHONOPTIMIZE.

    That variable drops docstrings, without which Ray cannot be imported, and a plug-in's assertions.
    """
    return {name: value for name, value in os.environ.items() if name != "PYTHONOPTIMIZE"}
