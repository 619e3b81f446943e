"""A supervisor process that runs a private Ray on loopback for as long as its standard input stays open.

The system closes that pipe when the launch ends, even by SIGKILL, and the supervisor then ends all of Ray.

The supervisor has its own HOME, for two reasons. A Ray head asks cloud metadata addresses where it runs, unless it
finds a cluster launcher's file in HOME. And it would leave a token in the user's home.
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

_LEAST_SCRATCH_BYTES = 20 * 10**6  # for Ray's logs and sockets, and Tune's record
_ERROR_PREFIX = "error"  # begins the line that the supervisor prints in place of an address
DIED = "The launch's own Ray has died, perhaps for lack of memory or of room in TMPDIR."
USER_HOME = "STUDY_USER_HOME"  # the environment variable that tells workers the user's real HOME
LOOPBACK_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def usable_cpus() -> int:
    """The number of CPUs that this process may use. Under Slurm or taskset, that is not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start(gpus: int, code: Path) -> "subprocess.Popen[str]":
    """Starts the supervisor, which prints Ray's address once it is up. Call this before importing Ray.

    `code` is the folder that holds our packages.
    """
    os.environ.update(LOOPBACK_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray's sockets lie in here, and a socket's path has at most 107 bytes.
    usual = tempfile.gettempdir()
    scratch = usual if len(usual) <= 18 and _needs_no_quoting(usual) else "/tmp"
    for folder in (usual, scratch):
        _check_has_room(folder)
    home = Path(tempfile.mkdtemp(prefix="study-", dir=scratch))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    user_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = os.pathsep.join([str(code), *map(os.path.abspath, user_paths)])  # Ray runs in another folder
    environment = {**os.environ, "HOME": str(home), USER_HOME: str(Path.home()), "PYTHONPATH": paths}
    environment.setdefault("PYTHONUSERBASE", site.getuserbase())
    environment.pop("RAY_ADDRESS", None)
    with (home / "private_ray.log").open("w") as log:
        return subprocess.Popen(
            [_python(home), "-m", __name__, str(gpus)],
            env=environment, cwd=home, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            start_new_session=True,  # Ctrl-C is for the launch, which needs Ray to wind down
        )  # fmt: skip


def read_address(supervisor: "subprocess.Popen[str]") -> str:
    """Waits for the private Ray to start, and returns its address. Raises RuntimeError if it does not start."""
    line = supervisor.stdout.readline().strip() if supervisor.stdout else ""
    if not line or line.startswith(_ERROR_PREFIX):
        raise RuntimeError(f"it did not start. {line}")
    return line


def _check_has_room(folder: str) -> None:
    if (free := shutil.disk_usage(folder).free) < _LEAST_SCRATCH_BYTES:
        raise BadInput(
            f"{folder} is full: Ray needs {_LEAST_SCRATCH_BYTES // 10**6} MB there, and {free / 10**6:.1f} are free. "
            "Free some space, or set TMPDIR to a short path elsewhere."
        )


def _needs_no_quoting(path: str) -> bool:
    return shlex.quote(path) == path


def _python(home: Path) -> str:
    """A path to this interpreter that is safe in a shell command, where Ray puts it without quotes.

    An interpreter whose path has a space or a bracket is reached through a link in `home`.
    """
    python = Path(sys.executable)
    if _needs_no_quoting(sys.executable):
        return sys.executable
    (home / "environment").symlink_to(python.parents[1])
    return str(home / "environment" / python.parent.name / python.name)


def _kill_ray_when_stdin_closes(home: Path) -> None:
    with suppress(OSError):
        os.read(0, 1)
    processes = psutil.Process().children(recursive=True)
    for process in psutil.process_iter():  # orphans are no longer our children, but are still in our session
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
    watcher = threading.Thread(target=_kill_ray_when_stdin_closes, args=[home])
    watcher.start()
    to_the_launch = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever Ray prints goes to the log
    try:
        import ray
        from ray._private.utils import get_num_cpus  # it knows a container's limit, but not the CPU affinity

        context = ray.init(
            address="local",
            num_cpus=max(1, min(usable_cpus(), int(get_num_cpus()))),
            num_gpus=int(sys.argv[1]),
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            _temp_dir=str(home / "r"),  # Ray opens this folder to every user, but `home` stays private
        )
        print(context.address_info["gcs_address"], file=to_the_launch, flush=True)
    except Exception as error:
        print(f"{_ERROR_PREFIX} {error!r}", file=to_the_launch, flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
