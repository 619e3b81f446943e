"""Runs a launch in a subprocess, so that the caller's process, such as a notebook's, stays as it is.

Ray, MLflow and torch each set environment variables, loggers and signal handlers for a whole process, and Ray cannot
be started twice in one process. The caller and the subprocess talk through a pipe. The launch stops when that pipe is
closed, as it is when the caller ends.
"""

import os
import signal
import subprocess
import threading
import traceback
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from study.cluster.executor import on_ray
from study.record.entries import Study, Trial
from study.record.errors import StudyFailed, redact
from study.record.folder import Folder
from study.record.provenance import plain_environment, python_calling
from study.session import runner
from study.session.options import Options
from tasks.errors import BadInput


class _Message(NamedTuple):
    """What the subprocess sends to the caller."""

    kind: str
    """`return`, `raise`, or the name of the `Progress` method to call."""
    content: Any
    """The launch's `Ending`, its exception, or the method's arguments."""
    changed_trials: dict[str, Trial]
    """The trials that have changed since the last message, by id."""


def launch(options: Options, progress: runner.Progress) -> runner.Ending:
    """Calls `runner.launch` in a subprocess. After Ctrl-C, it waits for the trials to write their checkpoints."""
    parent_end, child_end = Pipe()
    command = [*python_calling(__name__, "module.subprocess_main(int(sys.argv[2]))"), str(child_end.fileno())]
    with child_end:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[child_end.fileno()],
            env=plain_environment(),
            start_new_session=True,  # so that it gets each Ctrl-C once, from us, and not from the terminal too
        )
    with process, parent_end:
        parent_end.send(options)
        return _relay_progress(parent_end, process, progress)


def _relay_progress(pipe: Connection, process: "subprocess.Popen[bytes]", progress: runner.Progress) -> runner.Ending:
    """Passes the subprocess's messages on to `progress`, and then returns or raises what the launch did."""
    trials: dict[str, Trial] = {}
    interrupted = False
    signal.siginterrupt(signal.SIGINT, True)  # once polars is imported, Ctrl-C would not interrupt a read
    while True:
        try:
            kind, content, changed_trials = pipe.recv()
            trials |= changed_trials
            if kind == "return":
                return replace(content, signal=signal.SIGINT) if interrupted else content
            if kind == "raise":
                error = content  # raised outside the `try`, as it may be a KeyboardInterrupt
                break
            if kind == "begin":
                folder, study = content
                progress.begin(folder, study, trials.values())
            else:
                getattr(progress, kind)(*content)
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
        except (EOFError, ConnectionResetError):
            progress.end()
            error = StudyFailed(f"The launch's process ended with status {process.wait()}. What is done is kept.")
            break
    raise error


class _PipeProgress:
    """The subprocess's `Progress`, which sends every call through the pipe to the caller's."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._trials: Collection[Trial] = ()
        self._sent_versions: dict[str, tuple[int, int]] = {}  # by trial id: its revision and its steps

    def send(self, kind: str, content: Any) -> None:
        changed = {}
        for trial in self._trials:
            version = (trial.revision, trial.steps)
            if self._sent_versions.get(trial.id) != version:
                self._sent_versions[trial.id] = version
                changed[trial.id] = trial
        with suppress(ConnectionError):  # the caller has gone
            self._pipe.send(_Message(kind, content, changed))

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        self._trials = trials
        self.send("begin", (folder, study))

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        self.send("update", (workers, notices, last))

    def say_once(self, notice: str) -> None:
        self.send("say_once", (notice,))

    def end(self) -> None:
        self.send("end", ())


def _interrupt_when_the_caller_ends(pipe: Connection) -> None:
    pipe.poll(None)  # the caller sends nothing after the options, so this returns only when the pipe closes
    os.kill(os.getpid(), signal.SIGINT)


def subprocess_main(descriptor: int) -> None:
    """Runs the launch inside the subprocess. `descriptor` is the file descriptor of its end of the pipe."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have had it ignored
    progress = _PipeProgress(pipe)
    try:
        options = pipe.recv()
        threading.Thread(target=_interrupt_when_the_caller_ends, args=[pipe], daemon=True).start()
        message: tuple[str, Any] = ("return", runner.launch(options, progress, on_ray))
    except (BadInput, StudyFailed, OSError, KeyboardInterrupt) as error:
        message = ("raise", error)
    except Exception:
        message = ("raise", StudyFailed(redact(traceback.format_exc())))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    progress.send(*message)
