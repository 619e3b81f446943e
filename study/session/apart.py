"""Runs a launch in a process of its own, for a caller whose process must stay as it is.

Ray, MLflow and torch each set environment variables, loggers and signal handlers for a whole process, and Ray cannot
be started twice in one. The launch reads its options from standard input, and winds down when that is closed, as it is
when the caller ends. It reports to the caller through a pipe.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

from search_spaces.errors import BadInput
from study.record.entries import Study, Trial
from study.record.errors import StudyFailed, redact
from study.record.folder import Folder
from study.record.provenance import plain_environment, python_calling
from study.session import runner
from study.session.options import Options


def launch(options: Options, progress: runner.Progress) -> runner.Ending:
    """As `runner.launch`. After Ctrl-C, it waits for the trials to write their checkpoints."""
    reading, writing = os.pipe()
    command = [*python_calling(__name__, "module.serve(int(sys.argv[2]))"), str(writing)]
    with os.fdopen(reading, "rb") as messages:
        try:  # in a session of its own, it gets each Ctrl-C once, from us
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[writing], env=plain_environment(), start_new_session=True
            )
        finally:
            os.close(writing)
        with process:
            assert process.stdin
            pickle.dump(options, process.stdin)
            process.stdin.flush()
            return _follow(messages, process, progress)


def _follow(messages: IO[bytes], process: "subprocess.Popen[bytes]", progress: runner.Progress) -> runner.Ending:
    trials: dict[str, Trial] = {}
    interrupted = False
    signal.siginterrupt(signal.SIGINT, True)  # importing polars makes a read go on through Ctrl-C
    while True:
        try:
            name, arguments, changed = pickle.load(messages)
            trials |= changed
            if name == "return":
                return replace(arguments, signal=signal.SIGINT) if interrupted else arguments
            if name == "raise":
                break
            getattr(progress, name)(*arguments, *([trials.values()] if name == "begin" else []))
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
        except EOFError:
            progress.end()
            arguments = StudyFailed(f"The launch's process ended with status {process.wait()}. What is done is kept.")
            break
    raise arguments


class _Reporter:
    """Stands for the caller's `Progress`. Each message carries the trials that have changed since the last."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._trials: Collection[Trial] = ()
        self._sent: dict[str, tuple[int, int]] = {}

    def send(self, name: str, arguments: Any) -> None:
        changed = {
            trial.id: trial for trial in self._trials if self._sent.get(trial.id) != (trial.revision, trial.steps)
        }
        self._sent |= {trial.id: (trial.revision, trial.steps) for trial in changed.values()}
        with suppress(BrokenPipeError):  # the caller has gone
            self._pipe.write(pickle.dumps((name, arguments, changed)))
            self._pipe.flush()

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        self._trials = trials
        self.send("begin", (folder, study))

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        self.send("update", (workers, notices, last))

    def say_once(self, notice: str) -> None:
        self.send("say_once", (notice,))

    def end(self) -> None:
        self.send("end", ())


def _stop_with_the_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


def serve(pipe: int) -> None:
    os.set_inheritable(pipe, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have had it ignored
    reporter = _Reporter(os.fdopen(pipe, "wb"))
    try:
        options = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_the_caller, daemon=True).start()
        message: tuple[str, Any] = ("return", runner.launch(options, reporter))
    except (BadInput, StudyFailed, OSError, KeyboardInterrupt) as error:
        message = ("raise", error)
    except Exception:
        message = ("raise", StudyFailed(redact(traceback.format_exc())))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reporter.send(*message)
