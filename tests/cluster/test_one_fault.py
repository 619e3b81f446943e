"""One fault costs one thing: an item that MLflow refuses, storage that fails, a hung worker, a closed terminal."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from clusters import Daemon
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric
from support import (
    assert_mirrored,
    command,
    command_json,
    drive,
    finish,
    free_port,
    start,
    statements,
    substance,
    trials_of,
    wait_for,
    workers,
    write_space,
)

from study.record.folder import Folder
from study.record.names import mlflow_name

PLUGIN = """
from typing import Literal

from study.plugin import Measure
from tasks.pointer import Pointer


class Odd(Pointer):
    kind: Literal["odd"] = "odd"

    def score(self, problems, targets, answers, levels):
        scores = super().score(problems, targets, answers, levels)
        wrong = scores["accuracy"] < 1
        miss = (answers.tokens - targets).abs()[:, 0].float().masked_fill(~wrong, float("nan"))
        return scores | {"error (%)": 100.0 * wrong, "miss": miss}

    def measures(self):
        return super().measures() | {"miss": Measure(better="lower")}
"""


@given(st.text("a/. (%)@é\n", min_size=1, max_size=8) | st.just("a" * 300))
def test_mlflow_takes_every_name(name):
    _validate_metric(mlflow_name(name), 0.0, 0, 0)
    assert mlflow_name("test/cycle_hops_4.unrolls_2/accuracy") == "test/cycle_hops_4.unrolls_2/accuracy"


def test_an_undefined_objective_is_no_divergence_and_an_odd_name_reaches_mlflow(tmp_path, capsys):
    """How far a wrong answer is off is undefined for a model that makes no mistake."""
    (tmp_path / "odd.py").write_text(PLUGIN)
    space = write_space(
        tmp_path,
        plugin="odd.py",
        budget={"steps": 200},
        task={"kind": "odd", "states": 3, "max_hops": 1},
        eval={"examples": 48},
        model={"width": 16},
        train={"lr": {"choice": [1e-9, 1e-8, 1e-7, 2e-2]}},
        arms=None,
        objective={"metric": "val/miss"},
        asha=False,
    )
    folder = drive(space, tmp_path)
    assert {trial.outcome for trial in trials_of(folder)} == {"completed"}
    assert folder.snapshot().trial("main").scores["test/accuracy"].value == 1
    assert any("val/miss was undefined" in caveat for caveat in statements(folder))
    command_json(capsys, "sync", folder.path)
    assert assert_mirrored(folder)["main-c0"].data.metrics[mlflow_name("test/error (%)")] == 0


@contextmanager
def plain_server(home):
    """MLflow's own, through which artifacts pass."""
    home.mkdir()
    words = [sys.executable, "-m", "mlflow", "server", "--port", port := free_port(), "--workers", "1"]
    server = Daemon([*words, "--backend-store-uri", f"sqlite:///{home}/mlflow.db"], home / "log", cwd=home)
    try:
        server.await_text("Application startup complete")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()


@contextmanager
def proxy(target, interfere):
    """`interfere` sees each request's method and path, and can give a status in place of the server's answer."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, data = interfere(self.command, self.path), b"{}"
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
                try:
                    reply = urllib.request.urlopen(
                        urllib.request.Request(target + self.path, body or None, headers, method=self.command)
                    )
                except urllib.error.HTTPError as error:
                    reply = error
                status, data = reply.status, reply.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_an_upload_that_is_refused_costs_only_itself_and_a_slow_one_nothing(tmp_path, capsys, monkeypatch):
    folder = drive(write_space(tmp_path, search={"trials_per_arm": 1}, confirm={"seeds": 1}), tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
    uploads = []

    def interfere(method, path):
        if method == "PUT" and "step-" in path:
            uploads.append(path)
            time.sleep(6 if len(uploads) == 2 else 0)
            return 413 if len(uploads) == 1 else None

    with plain_server(tmp_path / "server") as address, proxy(address, interfere) as uri:
        status, _, err = command(capsys, "sync", folder.path, "--tracking-uri", uri)
        assert status == 1
        assert "lacks the checkpoint step-000000002.safetensors of fixed-s000 (" in err
        assert "413" in err
        assert "more" not in err
        assert len(uploads) == 12
        command_json(capsys, "sync", folder.path)
        assert uploads[12:] == uploads[:1]
        assert_mirrored(folder, uri)


SLOW = {"budget": {"steps": 1500}, "search": {"trials_per_arm": 3}, "confirm": {"seeds": 1}}


def said(process, path, words):
    wait_for(lambda: words in path.read_text(), words, process=process)


@pytest.mark.slow
def test_a_study_outlasts_storage_that_is_gone_for_a_while_and_a_worker_that_hangs(tmp_path):
    space = write_space(tmp_path, **SLOW)
    folder, storage, log = Folder(tmp_path / "runs" / "tiny"), tmp_path / "storage", tmp_path / "log"
    log.touch()
    flags = ("--out", folder.path.parent, "--storage", storage, "--max-concurrent", "1", "--patience", "20s")
    process = start("launch", "--space", space, *flags, prefix=["sh", "-c", f'exec "$@" 2> {log}', "sh"])
    wait_for(lambda: any(trial.checkpoints for trial in trials_of(folder)), "a checkpoint", process=process)
    [worker] = wait_for(lambda: workers(process), "the worker", process=process)

    with frozen(worker, psutil.Process(process.pid)):  # so that nobody is in the middle of a write
        storage.rename(tmp_path / "away")
        storage.touch()
    said(process, log, "The storage fails")
    storage.unlink()
    (tmp_path / "away").rename(storage)

    ended = sum(trial.finished for trial in trials_of(folder))
    wait_for(lambda: sum(trial.finished for trial in trials_of(folder)) > ended, "a trial's end", process=process)
    worker.suspend()
    said(process, log, "No word from the worker")
    said(process, log, "was given up")
    finish(process)
    assert substance(folder) == substance(drive(space, tmp_path / "reference"))
    assert_mirrored(folder)


@contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    yield
    for process in processes:
        process.resume()


@pytest.mark.slow
def test_a_terminal_that_closes_stops_the_study_with_its_work_kept(tmp_path):
    space = write_space(tmp_path, budget={"steps": 10**7})
    folder = Folder(tmp_path / "tiny")
    screen, terminal = pty.openpty()
    words = ["setsid", "--ctty", sys.executable, "-m", "study", "launch", "--space", space, "--out", tmp_path]
    process = subprocess.Popen(
        words, stdin=terminal, stdout=terminal, stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )  # fmt: skip
    os.close(terminal)
    try:
        while not any(trial.steps for trial in trials_of(folder)):
            os.read(screen, 65536)
        os.close(screen)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert folder.snapshot().launches[0].state == "interrupted"
    assert (folder.path / "report.html").exists()
    assert all(trial.checkpoints[-1].step == trial.steps for trial in trials_of(folder) if trial.steps)


LITTERING = """
import threading, time
from study.cluster.connection import connect
from study.cluster.request import Request

def litter(cycles):
    while cycles:
        cycles.pop()
        kept = [[] for _ in range(20_000)]  # which starts the collector
        time.sleep(0.0005)

with connect(Request()):
    import gc, ray

    gc.freeze()
    gc.set_threshold(100, 1, 1)
    cycles = [[ray.put(number)] for number in range(300)]
    for cycle in cycles:
        cycle.append(cycle)
    threading.Thread(target=litter, args=[cycles], daemon=True).start()
"""


@pytest.mark.slow
def test_a_thread_that_collects_garbage_while_ray_shuts_down_does_not_end_the_process():
    """The mirror's thread does so, while Tune's handles are garbage."""
    subprocess.run([sys.executable, "-c", LITTERING], check=True, timeout=200)
