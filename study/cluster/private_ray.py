"""A supervisor process that holds a private Ray on loopback for as long as its standard input stays open.

The system closes that pipe when the launch ends, even by SIGKILL, and the supervisor then ends all of Ray.
It has its own HOME, because a Ray head asks cloud metadata addresses where it runs unless it finds a cluster
launcher's file there, and would leave a token in the user's home.
"""

import os
import secrets
import shlex
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tasks.errors import BadInput

_LEAST_SCRATCH_BYTES = 20 * 10**6  # for its logs and sockets, and Tune's record
DIED = "The launch's own Ray has died, perhaps for lack of memory or of room in TMPDIR."
USER_HOME = "STUDY_USER_HOME"
LOOPBACK_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def usable_cpus() -> int:
    """Under Slurm or taskset, a process may use only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start(gpus: int, code: Path) -> "subprocess.Popen[str]":
    """Starts the supervisor, which prints Ray's address once it is up. Call it before importing Ray."""
    os.environ.update(LOOPBACK_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray's sockets lie in here, and a socket's path has at most 107 bytes.
    usual = tempfile.gettempdir()
    scratch = usual if len(usual) <= 18 and _is_one_word(usual) else "/tmp"
    for folder in (usual, scratch):
        _check_has_room(folder)
    home = Path(tempfile.mkdtemp(prefix="study-", dir=scratch))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    own_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = os.pathsep.join([str(code), *map(os.path.abspath, own_paths)])  # Ray runs in another folder
    environment = {**os.environ, "HOME": str(home), USER_HOME: str(Path.home()), "PYTHONPATH": paths}
    environment.setdefault("PYTHONUSERBASE", site.getuserbase())
    environment.pop("RAY_ADDRESS", None)
    with (home / "private_ray.log").open("w") as log:
        return subprocess.Popen(
            [_python(home), "-m", __name__, str(gpus)],
            env=environment, cwd=home, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            start_new_session=True,  # Ctrl-C is for the launch, which needs Ray to wind down
        )  # fmt: skip


def _check_has_room(folder: str) -> None:
    if (free := shutil.disk_usage(folder).free) < _LEAST_SCRATCH_BYTES:
        raise BadInput(
            f"{folder} is full: Ray needs {_LEAST_SCRATCH_BYTES // 10**6} MB there, and {free / 10**6:.1f} are free. "
            "Free some space, or set TMPDIR to a short path elsewhere."
        )


def _is_one_word(path: str) -> bool:
    return shlex.quote(path) == path


def _python(home: Path) -> str:
    """Ray gives a shell the interpreter's path unquoted, so one with a space or a bracket is reached through a link."""
    python = Path(sys.executable)
    if _is_one_word(sys.executable):
        return sys.executable
    (home / "environment").symlink_to(python.parents[1])
    return str(home / "environment" / python.parent.name / python.name)


def _end_with_input(home: Path) -> None:
    with suppress(OSError):
        os.read(0, 1)
    processes = psutil.Process().children(recursive=True)
    for process in psutil.process_iter():  # those whose parent died are still in our session
        with suppress(OSError):
            if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                processes.append(process)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(home, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    home = Path.cwd()
    watcher = threading.Thread(target=_end_with_input, args=[home])
    watcher.start()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        import ray
        from ray._private.utils import get_num_cpus  # it knows a container's limit, and not the process's

        context = ray.init(
            address="local",
            num_cpus=max(1, min(usable_cpus(), int(get_num_cpus()))),
            num_gpus=int(sys.argv[1]),
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            _temp_dir=str(home / "r"),  # Ray opens this folder to every user, and the one around it stays shut
        )
        print(context.address_info["gcs_address"], file=answer, flush=True)
    except Exception as error:
        print(f"error {error!r}", file=answer, flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
