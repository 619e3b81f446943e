"""Runs a launch in a process of its own, for a caller whose process must stay as it is.

Ray, MLflow and torch each set environment variables, loggers and signal handlers for a whole process, and Ray cannot
be started twice in one. The two talk through a pipe, and the launch winds down when that is closed, as it is when the
caller ends.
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
from typing import Any

from study.cluster.executor import on_ray
from study.record.entries import Study, Trial
from study.record.errors import StudyFailed, redact
from study.record.folder import Folder
from study.record.provenance import plain_environment, python_calling
from study.session import runner
from study.session.options import Options
from tasks.errors import BadInput


def launch(options: Options, progress: runner.Progress) -> runner.Ending:
    """As `runner.launch`. After Ctrl-C, it waits for the trials to write their checkpoints."""
    ours, theirs = Pipe()
    command = [*python_calling(__name__, "module.serve(int(sys.argv[2]))"), str(theirs.fileno())]
    with theirs:  # in a session of its own, it gets each Ctrl-C once, from us
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=plain_environment(),
            start_new_session=True,
        )
    with process, ours:
        ours.send(options)
        return _follow(ours, process, progress)


def _follow(pipe: Connection, process: "subprocess.Popen[bytes]", progress: runner.Progress) -> runner.Ending:
    trials: dict[str, Trial] = {}
    interrupted = False
    signal.siginterrupt(signal.SIGINT, True)  # importing polars makes a read go on through Ctrl-C
    while True:
        try:
            name, arguments, changed = pipe.recv()
            trials |= changed
            if name == "return":
                return replace(arguments, signal=signal.SIGINT) if interrupted else arguments
            if name == "raise":
                break
            getattr(progress, name)(*arguments, *([trials.values()] if name == "begin" else []))
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
        except (EOFError, ConnectionResetError):
            progress.end()
            arguments = StudyFailed(f"The launch's process ended with status {process.wait()}. What is done is kept.")
            break
    raise arguments


class _Reporter:
    """Stands for the caller's `Progress`. Each message carries the trials that have changed since the last."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._trials: Collection[Trial] = ()
        self._sent: dict[str, tuple[int, int]] = {}

    def send(self, name: str, arguments: Any) -> None:
        changed = {
            trial.id: trial for trial in self._trials if self._sent.get(trial.id) != (trial.revision, trial.steps)
        }
        self._sent |= {trial.id: (trial.revision, trial.steps) for trial in changed.values()}
        with suppress(ConnectionError):  # the caller has gone
            self._pipe.send((name, arguments, changed))

    def begin(self, folder: Folder, study: Study, trials: Collection[Trial]) -> None:
        self._trials = trials
        self.send("begin", (folder, study))

    def update(self, workers: int, notices: list[str], last: bool = False) -> None:
        self.send("update", (workers, notices, last))

    def say_once(self, notice: str) -> None:
        self.send("say_once", (notice,))

    def end(self) -> None:
        self.send("end", ())


def _stop_with_the_caller(pipe: Connection) -> None:
    pipe.poll(None)  # it sends nothing more, so this is its end
    os.kill(os.getpid(), signal.SIGINT)


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have had it ignored
    reporter = _Reporter(pipe)
    try:
        options = pipe.recv()
        threading.Thread(target=_stop_with_the_caller, args=[pipe], daemon=True).start()
        message: tuple[str, Any] = ("return", runner.launch(options, reporter, on_ray))
    except (BadInput, StudyFailed, OSError, KeyboardInterrupt) as error:
        message = ("raise", error)
    except Exception:
        message = ("raise", StudyFailed(redact(traceback.format_exc())))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reporter.send(*message)
