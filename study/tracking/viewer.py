"""MLflow's UI on a store that has no server of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from study.record.errors import StudyFailed
from study.tracking.store import QUIET_ENVIRONMENT, Store
from tasks.errors import BadInput

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
_START_SECONDS = 180


@contextmanager
def writable(store: Store) -> Iterator[Store]:
    """The store, or a passing copy of one whose file is read-only. MLflow writes to a store that it only shows."""
    file = store.file
    if store.served or all(os.access(path, os.W_OK) or not path.exists() for path in (store.home, file or store.home)):
        yield store
        return
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "artifacts").symlink_to(store.home / "artifacts")
        if file and file.exists():
            shutil.copyfile(file, home / "mlflow.db")
        yield Store.local(home) if file else Store(store.uri, home)


def _free_port(wanted: int | None) -> int:
    candidates = [_USUAL_PORT, 0] if wanted is None else [wanted]  # with 0, the system picks one
    for port in candidates:
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise BadInput(f"The port {wanted} is taken. Choose another --port.")


@contextmanager
def serve(store: Store, port: int | None) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Yields the address once the server answers. One worker and no job runner keep it small."""
    port = _free_port(port)
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    environment = {**os.environ, **QUIET_ENVIRONMENT, "MLFLOW_BACKEND_STORE_URI": store.uri}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, cwd=scratch, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                with suppress(OSError), direct.open(f"http://{_HOST}:{port}/health", timeout=5):
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise StudyFailed(f"MLflow's server did not start. {store.explain(OSError(last_line))}")
                time.sleep(0.2)
            yield f"http://{_HOST}:{port}", server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
