"""Starts a team's MLflow server on PostgreSQL, with artifacts that pass through the server.

It runs a private PostgreSQL in the data folder, unless MLFLOW_BACKEND_STORE_URI names a database.
"""

import argparse
import ipaddress
import os
import pwd
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from study.tracking.store import QUIET_ENVIRONMENT

HERE = Path(__file__).resolve().parent
_START_SECONDS = 300


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def read_settings(arguments: list[str]) -> argparse.Namespace:
    """The settings in settings.toml, each of which a flag of the same name overrides."""
    defaults = tomllib.loads((HERE / "settings.toml").read_text(encoding="utf-8-sig"))
    defaults["data"] = str(HERE / Path(defaults["data"]).expanduser())
    parser = argparse.ArgumentParser(description=__doc__, epilog="settings.toml explains each flag.")
    for name, value in defaults.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            parser.add_argument(flag, default=value, action=argparse.BooleanOptionalAction)
        else:
            parser.add_argument(flag, default=value, type=type(value))
    settings = parser.parse_args(arguments)
    settings.data = Path(settings.data).expanduser().resolve()
    if "://" not in settings.artifacts:
        settings.artifacts = Path(settings.artifacts or settings.data / "artifacts").expanduser().resolve().as_uri()
    if settings.allowed_hosts or not is_loopback(settings.host):  # other machines can reach the server
        settings.auth = True
    return settings


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def postgres_program(name: str) -> str:
    """The path of one of PostgreSQL's programs, such as `initdb`."""
    if on_path := shutil.which(name):
        return on_path
    # Debian keeps the server's programs off the PATH, in a folder for each version.
    versions = list(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if not versions:
        fail("PostgreSQL is not installed. Install it, or set MLFLOW_BACKEND_STORE_URI to a database.")
    return str(max(versions, key=lambda path: float(path.parts[-3])))


@contextmanager
def running(command: list[str], stop: signal.Signals, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a command for the length of a `with` block, and then ends its process group with the signal `stop`."""
    process = subprocess.Popen(command, process_group=0, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, stop)
        process.wait()


@contextmanager
def private_postgres(data: Path) -> Iterator[str]:
    """Runs PostgreSQL in the data folder, and yields its URI. It has no TCP port, only its owner's Unix socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, (data / "postgres.log").open("ab") as log:
        options: dict[str, Any] = {"cwd": "/", "stdout": log, "stderr": log}
        files = data / "postgres"
        files.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            owner = next((user for user in pwd.getpwall() if user.pw_name == "postgres"), pwd.getpwnam("nobody"))
            options |= {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}
            for folder in (files, sockets):
                os.chown(folder, owner.pw_uid, owner.pw_gid)
        create = [postgres_program("initdb"), "-D", str(files), "-U", "mlflow", "-A", "trust", "-E", "UTF8"]
        if not (files / "PG_VERSION").exists():
            created = subprocess.run(create, check=False, **options)
            if created.returncode:
                advice = "Run as root, it needs a folder open to other users."
                fail(f"PostgreSQL cannot set {files} up; see {log.name}. {advice}")
        serve = [postgres_program("postgres"), "-D", str(files), "-k", sockets, "-p", "5432", "-c", "listen_addresses="]
        ready = [postgres_program("pg_isready"), "-q", "-h", sockets, "-p", "5432"]
        with running(serve, signal.SIGINT, **options) as server:
            while subprocess.run(ready, check=False).returncode:
                if server.poll() is not None:
                    fail(f"PostgreSQL did not start; see {log.name}.")
                time.sleep(0.2)
            yield f"postgresql+psycopg2://mlflow@/postgres?host={sockets}&port=5432"


def secret(path: Path) -> str:
    """The random secret in this file. The file is created on first use, readable by its owner alone."""
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(24))
    return path.read_text().strip()


def authentication(data: Path, database: str, scratch: Path) -> dict[str, str]:
    """The environment that turns on MLflow's authentication, whose users are kept in the same database."""
    config = scratch / "auth.ini"
    config.write_text(
        "[mlflow]\ndefault_permission = READ\nadmin_username = admin\nauth_cache_ttl_seconds = 30\n"
        f"database_uri = {database.replace('%', '%%')}\n"
    )
    return {
        "MLFLOW_AUTH_CONFIG_PATH": str(config),
        "MLFLOW_AUTH_ADMIN_PASSWORD": secret(data / "admin-password"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secret(data / "secret-key"),
    }


def wait_until_ready(address: str, server: "subprocess.Popen[bytes]", log: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"{address}/health", timeout=5):
            return
        time.sleep(0.3)
    fail(f"MLflow did not start; see {log}.")


def server_command(settings: argparse.Namespace) -> list[str]:
    command = [sys.executable, "-m", "mlflow", "server", "--host", settings.host, "--port", str(settings.port)]
    command += ["--workers", str(settings.workers)]
    command += ["--serve-artifacts", "--artifacts-destination", settings.artifacts]
    if settings.allowed_hosts:
        names = [name.strip() for name in [*settings.allowed_hosts.split(","), "localhost", "127.0.0.1"]]
        hosts = [host for name in names for host in (name, f"{name}:{settings.port}")]
        origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
        command += ["--allowed-hosts", ",".join(hosts), "--cors-allowed-origins", ",".join(origins)]
    if settings.auth:
        command += ["--app-name", "basic-auth"]
    return command


def main() -> int:
    settings = read_settings(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        socket.create_server((settings.host, settings.port)).close()
        settings.data.mkdir(parents=True, exist_ok=True)
    except (OSError, OverflowError) as error:
        fail(f"Cannot serve {settings.data} on {settings.host}:{settings.port}: {error}")
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        database = os.environ.get("MLFLOW_BACKEND_STORE_URI") or stack.enter_context(private_postgres(settings.data))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Secrets are passed in the environment, as every user of a machine can read a command line.
        environment = {**os.environ, **QUIET_ENVIRONMENT, "MLFLOW_BACKEND_STORE_URI": database}
        if settings.auth:
            environment |= authentication(settings.data, database, scratch)
        command = server_command(settings)
        log_path = settings.data / "mlflow.log"
        log_path.touch(mode=0o600)
        log = stack.enter_context(log_path.open("ab"))
        server = stack.enter_context(
            running(command, signal.SIGTERM, env=environment, cwd=scratch, stdout=log, stderr=log)
        )
        host = "127.0.0.1" if settings.host == "0.0.0.0" else settings.host
        address = f"http://{host}:{settings.port}"
        wait_until_ready(address, server, log.name)
        if settings.auth:
            password = shlex.quote(str(settings.data / "admin-password"))
            print(f"Sign in as admin, with the password in {password}. For a launch:")
            print(f'export MLFLOW_TRACKING_USERNAME=admin MLFLOW_TRACKING_PASSWORD="$(cat {password})"')
        print(f"Ready: export MLFLOW_TRACKING_URI={address}", flush=True)
        return server.wait()
    return 0


if __name__ == "__main__":
    sys.exit(main())
