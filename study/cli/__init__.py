"""The command line. It imports a command only once it is chosen, so that `--help` is instant."""

import importlib
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from study.cli.arguments import build_parser
from study.record.errors import StudyFailed, redact, summarize
from study.record.provenance import plain_environment, python_calling
from study.session.signs_of_life import showing_progress
from tasks.errors import BadInput


def _exit_on_signal(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _restart_without_optimization(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with one that has no -O flag, which drops docstrings that Ray needs, and assertions."""
    command = python_calling(__name__, "sys.exit(module.main(sys.argv[2:]))")
    os.execve(command[0], [*command, *arguments], plain_environment())


def _has_its_own_display(parsed: Namespace) -> bool:
    """Whether the command shows by itself that it is at work, or waits for the user."""
    if parsed.command == "launch":
        return not (parsed.dry_run or parsed.estimate)
    return parsed.command in ("replay", "ui")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status: 2 for bad input, 1 for a failure, and 128 + N for signal N."""
    parsed = build_parser().parse_args(arguments)
    if sys.flags.optimize:
        _restart_without_optimization(sys.argv[1:] if arguments is None else arguments)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    signal.signal(signal.SIGUSR1, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = importlib.import_module(f"study.cli.{parsed.command}")
        with nullcontext() if _has_its_own_display(parsed) else showing_progress(f"study {parsed.command}"):
            status = int(command.run(parsed))
        sys.stdout.flush()
        return status
    except (BadInput, StudyFailed) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except BrokenPipeError:  # The reader, such as `head`, has what it wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"error: {summarize(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
