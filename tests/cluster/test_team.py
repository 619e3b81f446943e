"""A cluster with S3 storage and a team's MLflow server on PostgreSQL."""

import json
import runpy
import shutil
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import boto3
import pytest
from clusters import RAY, Daemon, RayCluster, listening, team_server
from support import (
    ROOT,
    TINY,
    assert_mirrored,
    command_json,
    drive,
    finish,
    free_port,
    start,
    study,
    substance,
    trials_of,
    wait_for,
    write_space,
)

from study.record.folder import Folder

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("clusters")]

SECRET = "a-secret-for-the-tests"
# With the kernel, a study would be over before a server has stopped and started.
SLOWLY = {**TINY["train"], "backend": "reference"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """SeaweedFS with one bucket. Yields the environment that reaches it."""
    home, port = tmp_path_factory.mktemp("s3"), free_port()
    keys = [{"accessKey": "tester", "secretKey": SECRET}]
    identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    words = ["weed", "server", f"-dir={home}", "-ip=127.0.0.1", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    words += ["-master.telemetry=false", "-volume.minFreeSpace=1MiB", "-s3", f"-s3.config={home / 's3.json'}"]
    words += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    words += [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    server = Daemon(words, home / "log", cwd=home)
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            wait_for(lambda: listening(port), "S3")
            boto3.client("s3").create_bucket(Bucket="team")
            boto3.client("s3").put_object(Bucket="team", Key="ready", Body=b"yes")
            yield env
    finally:
        server.kill()


class Tracking:
    def __init__(self, home):
        self.data, self.port = home / "data", free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        self.server = team_server(self.data, self.port, "--artifacts", "s3://team/artifacts")
        self.server.await_text("Ready")


@pytest.fixture(scope="module")
def tracking(s3):
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        Path(home).chmod(0o755)  # under root, PostgreSQL runs as another user
        tracking = Tracking(Path(home))
        try:
            tracking.start()
            tracking.password = (tracking.data / "admin-password").read_text()
            patch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
            patch.setenv("MLFLOW_TRACKING_PASSWORD", tracking.password)
            yield tracking
        finally:
            tracking.server.stop()


def test_only_a_server_on_the_loopback_can_go_without_authentication():
    read_settings = runpy.run_path(str(ROOT / "mlflow" / "start.py"))["read_settings"]
    assert (read_settings([]).host, read_settings([]).auth) == ("127.0.0.1", True)
    assert not read_settings(["--no-auth"]).auth
    for opened in (["--host", "0.0.0.0"], ["--allowed-hosts", "mlflow.test"]):
        assert read_settings(["--no-auth", *opened]).auth


def test_the_server_turns_strangers_away(tracking):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{tracking.uri}/api/2.0/mlflow/experiments/get?experiment_id=0")


def test_storage_that_cannot_be_used_is_refused_before_training(s3, tmp_path):
    arguments = ("launch", "--space", write_space(tmp_path), "--out", tmp_path, "--storage", "s3://team/studies")
    error = study(*arguments, env={"AWS_SECRET_ACCESS_KEY": "the-wrong-secret"}, status=2).err
    assert "Cannot use the storage" in error
    assert not (tmp_path / "tiny" / "ledger.db").exists()


def ended(folder):
    return sum(trial.finished for trial in trials_of(folder))


def test_a_study_outlasts_a_node_and_the_tracking_server(s3, tracking, tmp_path, capsys):
    space, folder = write_space(tmp_path, "outage", budget={"steps": 1200}, train=SLOWLY), Folder(tmp_path / "outage")
    with RayCluster() as cluster:
        cluster.add(cpus=0)
        doomed, _ = cluster.add(cpus=1), cluster.add(cpus=1)
        flags = ("--address", cluster.address, "--storage", "s3://team/studies", "--tracking-uri", tracking.uri)
        process = start("launch", "--space", space, "--out", tmp_path, *flags, env=cluster.env)

        def mirrored():
            with folder.ledger() as ledger:
                return ledger.run_ids()

        wait_for(lambda: ended(folder) >= 1 and mirrored(), "the first runs", process=process)
        tracking.server.stop()
        wait_for(lambda: all(t.checkpoints for t in trials_of(folder)), "both nodes to be mid-trial", process=process)
        doomed.kill()
        before = ended(folder)
        wait_for(lambda: ended(folder) > before, "training to go on", process=process)
        tracking.start()
        finish(process)
    trials = trials_of(folder)
    assert len(trials) == 14
    assert {trial.outcome for trial in trials} <= {"completed", "pruned"}
    assert "is behind" in process.err
    assert not list(folder.path.glob("checkpoints"))
    assert_mirrored(folder, tracking.uri)
    assert command_json(capsys, "evaluate", folder.path, "looped")["step"] == 1200
    kept = b"".join(path.read_bytes() for path in folder.path.rglob("*") if path.is_file()) + process.err.encode()
    assert SECRET.encode() not in kept
    assert tracking.password.encode() not in kept


def test_a_study_whose_head_is_lost_is_finished_by_a_job_on_a_new_cluster(s3, tracking, tmp_path):
    space = write_space(tmp_path, "lost", budget={"steps": 400}, train=SLOWLY)
    flags = ("--storage", "s3://team/studies", "--tracking-uri", tracking.uri, "--max-concurrent", "1")
    first = Folder(tmp_path / "first" / "lost")
    with RayCluster() as cluster:
        cluster.add(cpus=1)
        process = start(
            "launch",
            "--space",
            space,
            "--out",
            first.path.parent,
            "--address",
            cluster.address,
            *flags,
            env=cluster.env,
        )
        wait_for(lambda: trials_of(first), "the first trial", process=process)
        assert (
            "running elsewhere" in study("launch", "--space", space, "--out", tmp_path / "rival", *flags, status=2).err
        )
        wait_for(lambda: ended(first) >= 6, "some trials", process=process)
        process.kill()
    done_before = {trial.id: trial.ended for trial in trials_of(first)[:2]}
    shutil.rmtree(first.path.parent)

    (job := tmp_path / "job").mkdir()
    for name in ("study", "search_spaces", "models", "tasks"):
        shutil.copytree(ROOT / name, job / name)
    shutil.copy(space, job)
    with RayCluster() as cluster:
        cluster.add(cpus=1, jobs=True)
        submit = [RAY, "job", "submit", f"--address=http://127.0.0.1:{cluster.dashboard}", f"--working-dir={job}", "--"]
        client = Daemon(
            [*submit, "python", "-m", "study.launch", "--space", space.name, *flags], tmp_path / "job.log", cluster.env
        )
        assert client.process.wait(400) == 0, client.log.read_text()
        assert "Continuing lost" in client.log.read_text(), client.log.read_text()

    study("launch", "--space", space, "--out", tmp_path / "fetched", *flags)  # the job's folder is gone too
    folder = Folder(tmp_path / "fetched" / "lost")
    assert {trial.id: trial.ended for trial in trials_of(folder)[:2]} == done_before
    assert substance(folder) == substance(drive(space, tmp_path / "reference"))
    assert_mirrored(folder, tracking.uri)
