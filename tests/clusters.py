"""Real Ray nodes and servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from support import ROOT, free_port, offspring, wait_for

from study.cluster.private_ray import LOOPBACK_ENVIRONMENT
from study.record.provenance import PACKAGES

RAY = Path(sys.executable).with_name("ray")
CAN_HIDE = not subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode


def stand_in_cards(faults, bfloat16=False):
    """The environment of a node whose logical GPUs act as cards."""
    env = {"PYTHONPATH": str(ROOT / "tests" / "cluster" / "stand_in_cards"), "STAND_IN_CARDS": str(faults)}
    return env | ({"STAND_IN_BFLOAT16": "1"} if bfloat16 else {})


def listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


class Daemon:
    """A process that is ended with all that it started."""

    def __init__(self, command, log, env=None, cwd=None):
        self.mark, self.log = uuid.uuid4().hex, Path(log)
        with self.log.open("wb") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(env or {}), "STUDY_TEST_MARK": self.mark, "SPT_NOENV": "1"},
                cwd=cwd, stdout=file, stderr=file, stdin=subprocess.DEVNULL, start_new_session=True,
            )  # fmt: skip

    def await_text(self, text):
        wait_for(lambda: text in self.log.read_text() or self.process.poll() is not None, text, seconds=300)
        assert text in self.log.read_text(), self.log.read_text()
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for process in offspring(self):
            with suppress(Exception):
                process.kill()
        self.process.wait()


class RayCluster:
    """Its nodes cannot see the checkout, where the system lets a test hide it."""

    def __init__(self, env=None):
        self.home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.address, self.dashboard, self.nodes = f"127.0.0.1:{free_port()}", free_port(), []
        self.env = {
            **LOOPBACK_ENVIRONMENT,
            "HOME": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "PYTHONUNBUFFERED": "1",
            "PATH": f"{RAY.parent}{os.pathsep}{os.environ['PATH']}",
            **(env or {}),
        }

    def add(self, cpus, gpus=0, jobs=False, hidden=(), env=None, sees_the_checkout=False):
        command = [RAY, "start", "--block", "--node-ip-address=127.0.0.1", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--include-log-monitor=false"]
        if self.nodes:
            # The setting that keeps Ray on loopback also makes `ray start` refuse to join a cluster, so this
            # lifts it for that one check. The node's own processes still have it.
            join = "import sys, ray.scripts.scripts as s, ray._private.ray_constants as c, types;"
            join += "s.ray_constants = types.SimpleNamespace(**vars(c) | {'ENABLE_RAY_CLUSTER': True}); s.main()"
            command = [sys.executable, "-c", join, *command[1:], f"--address={self.address}"]
        else:
            command += ["--head", f"--port={self.address.partition(':')[2]}", f"--temp-dir={self.home}", "--no-monitor"]
            command += [f"--include-dashboard={jobs}", f"--dashboard-port={self.dashboard}"]
            command += [f"--ray-client-server-port={free_port()}"]
        if CAN_HIDE and not sees_the_checkout:
            mounts = "".join(f'mount -t tmpfs none "{folder}" && ' for folder in [*PACKAGES, *hidden])
            command = ["unshare", "-rm", "sh", "-c", f'{mounts}exec "$@"', "sh", *command]
        self.nodes.append(
            Daemon(command, self.home / f"node{len(self.nodes)}.log", self.env | (env or {}), cwd=self.home)
        )
        return self.nodes[-1].await_text("Ray runtime started")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        self.nodes = []
        shutil.rmtree(self.home, ignore_errors=True)


def team_server(data, port, *flags, env=None):
    command = [sys.executable, ROOT / "mlflow" / "start.py", "--data", data, "--port", port, *flags]
    return Daemon(command, Path(data).parent / "server.log", env)
