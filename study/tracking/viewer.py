"""MLflow's UI on a store that has no server of its own."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from study.record.errors import StudyFailed
from study.record.provenance import python_calling
from study.tracking import private_server
from study.tracking.private_server import TOKEN_VARIABLE
from study.tracking.store import QUIET_ENVIRONMENT, Store
from tasks.errors import BadInput

_HOST = "127.0.0.1"
_USUAL_PORT = 5000
_START_SECONDS = 180


@contextmanager
def writable(store: Store) -> Iterator[Store]:
    """Yields the store, or a temporary copy if it is read-only. MLflow writes even to a store that it only shows."""
    file = store.file
    paths = [store.home, file] if file else [store.home]
    if store.served or all(os.access(path, os.W_OK) or not path.exists() for path in paths):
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


class Serving(NamedTuple):
    """A running MLflow server. It has a `token` and a `process` only if we have started it."""

    address: str
    token: str = ""
    process: "subprocess.Popen[bytes] | None" = None

    def link(self, path: str) -> str:
        query = f"?token={self.token}" if self.token else ""
        return f"{self.address.rstrip('/')}/{query}{path}"


@contextmanager
def serve(store: Store, port: int | None) -> Iterator[Serving]:
    """Runs a private MLflow server on loopback for the length of a `with` block, which begins once it answers."""
    port = _free_port(port)
    token = secrets.token_urlsafe(24)
    environment = {**os.environ, **QUIET_ENVIRONMENT, "MLFLOW_BACKEND_STORE_URI": store.uri, TOKEN_VARIABLE: token}
    command = python_calling(private_server.__name__, "module.main(sys.argv[2], int(sys.argv[3]), sys.argv[4])")
    command += [_HOST, str(port), (store.home / "artifacts").as_uri()]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, env=environment, cwd="/", stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        )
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
            yield Serving(f"http://{_HOST}:{port}", token, server)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.communicate()
