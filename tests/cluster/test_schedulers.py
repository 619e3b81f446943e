"""A study as Slurm, `ray symmetric-run`, `ray job` and KubeRay start and stop it."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing

import pytest
import yaml
from clusters import RAY, Daemon, RayCluster, listening
from support import ROOT, free_port, trials_of, wait_for, write_space

from study.cli.arguments import build_parser
from study.record.folder import Folder
from study.record.ledger import Ledger

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("schedulers")]

ENDLESS = {"budget": {"steps": 10**7}}


@pytest.fixture
def machine(tmp_path):
    """Starts commands that find stand-ins for `ray` and for Slurm's, and ends all that they start."""
    programs = {
        "ray": f'exec {sys.executable} {ROOT / "tests" / "cluster" / "stand_in_ray.py"} "$@"',
        "scontrol": "printf 'localhost\\nlocalhost\\n'",
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    }
    (tmp_path / "bin").mkdir()
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    with RayCluster() as cluster:
        env = cluster.env | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{cluster.env['PATH']}"}
        env |= {"RAY_TMPDIR": str(cluster.home), "RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT": "200"}

        def run(*command, **more):
            cluster.nodes.append(Daemon(command, tmp_path / f"{len(cluster.nodes)}.log", env | more, cwd=tmp_path))
            return cluster.nodes[-1]

        yield run


def await_two_nodes(daemon, folder):
    def nodes():
        assert daemon.process.poll() is None, daemon.log.read_text()
        return {trial.hardware.node for trial in trials_of(folder) if trial.steps}

    wait_for(lambda: len(nodes()) == 2, "both nodes to train", seconds=300)


def test_the_slurm_script_uses_every_node_and_checkpoints_at_the_warning(machine, tmp_path):
    job = next(number for number in range(10_000) if not listening(20_000 + number))
    granted = {"SLURM_JOB_NODELIST": "two", "SLURM_JOB_ID": str(job), "SLURM_CPUS_PER_TASK": "1"}
    script = machine("bash", ROOT / "examples" / "slurm.sh", "--space", write_space(tmp_path, **ENDLESS), **granted)
    folder = Folder(tmp_path / "runs" / "tiny")
    await_two_nodes(script, folder)
    script.process.send_signal(signal.SIGUSR1)
    assert script.process.wait(120) == 128 + signal.SIGUSR1
    assert folder.snapshot().state == "interrupted"
    assert [trial.checkpoints[-1].step - trial.steps for trial in trials_of(folder)] == [0, 0]


def test_under_symmetric_run_the_launch_joins_that_cluster_and_checkpoints_at_a_signal(machine, tmp_path):
    port = free_port()
    command = ["ray", "symmetric-run", f"--address=127.0.0.1:{port}", "--min-nodes=2", "--num-cpus=1", "--"]
    command += ["python", "-m", "study.launch", "--space", write_space(tmp_path, **ENDLESS)]
    head = machine(*command)
    wait_for(lambda: "Head node started" in head.log.read_text(), "the head")
    machine(*command, STAND_IN_WORKER_NODE="1")
    folder = Folder(tmp_path / "runs" / "tiny")
    await_two_nodes(head, folder)
    head.process.send_signal(signal.SIGUSR1)  # which it does not pass on
    wait_for(lambda: not folder.running(), "the launch to end")
    assert folder.snapshot().launches[-1].state == "interrupted"
    assert [trial.checkpoints[-1].step - trial.steps for trial in trials_of(folder)] == [0, 0]


def test_a_job_that_is_stopped_leaves_its_record_in_the_storage(tmp_path):
    """Ray kills it three seconds after the signal, long before it has written a report."""
    space = write_space(tmp_path, **ENDLESS)
    folder = Folder(tmp_path / "runs" / "tiny")
    with RayCluster() as cluster:
        cluster.add(cpus=1, jobs=True, sees_the_checkout=True)
        at = f"--address=http://127.0.0.1:{cluster.dashboard}"
        launch = ["python", "-m", "study.launch", "--space", space, "--out", folder.path.parent]
        launch += ["--storage", tmp_path / "storage"]
        options = {"env": os.environ | cluster.env, "check": True, "capture_output": True}
        subprocess.run([RAY, "job", "submit", at, "--no-wait", "--submission-id=it", "--", *launch], **options)
        wait_for(lambda: folder.ledger_path.exists() and folder.snapshot().launches, "the launch")
        wait_for(lambda: any(trial.seconds > 8 for trial in trials_of(folder)), "some steps")
        subprocess.run([RAY, "job", "stop", at, "it"], **options)
    with closing(Ledger(tmp_path / "storage" / "tiny" / "ledger.db")) as stored, folder.ledger() as own:
        assert stored.trials()[0].steps > 0
        assert own.changes() - stored.changes() <= 2  # the kill can fall between a write and its copy


def test_the_kuberay_job_runs_a_launch_whose_trials_fit_its_workers():
    job = yaml.safe_load((ROOT / "examples" / "kuberay.yaml").read_text())["spec"]
    launch = build_parser().parse_args(["launch", *shlex.split(job["entrypoint"])[3:]])
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert launch.wait_for_nodes
    assert launch.max_concurrent == group["maxReplicas"] * int(limits["cpu"])
    assert launch.max_concurrent * launch.gpus_per_trial == group["maxReplicas"] * int(limits["nvidia.com/gpu"])
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
