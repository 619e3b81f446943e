"""The old SQLite and the old MLflow server that clusters have. `make test-services` installs both."""

import os
import subprocess
import sys

import pytest
from clusters import Daemon, listening
from support import ROOT, artifacts_of, assert_mirrored, drive, free_port, study, substance, wait_for, write_space

from study.record.folder import Folder
from study.tracking.store import Store

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("old hosts")]

# This Python was built for a newer SQLite, and does not load without these two.
MISSING = 'extern "C" { void *sqlite3_serialize() { return 0; } int sqlite3_deserialize() { return 1; } }'


def test_a_study_runs_on_sqlite_3_26(tmp_path):
    subprocess.run(
        ["c++", "-shared", "-x", "c++", "-", "-o", tmp_path / "missing.so"], input=MISSING.encode(), check=True
    )
    env = {"LD_PRELOAD": f"{ROOT / '.services-old' / 'sqlite' / 'lib' / 'libsqlite3.so.0'} {tmp_path / 'missing.so'}"}
    version = [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"]
    assert subprocess.check_output(version, env=os.environ | env, text=True).startswith("3.26.")
    space = write_space(tmp_path)
    flags = ("--out", tmp_path / "runs", "--storage", tmp_path / "storage", "--max-concurrent", "1")
    process = study("launch", "--space", space, *flags, env=env)
    assert "MLflow requires SQLite >= 3.31" in process.err  # for a store of its own
    assert substance(Folder(tmp_path / "storage" / "tiny")) == substance(drive(space, tmp_path / "reference"))
    study("sync", tmp_path / "runs" / "tiny")
    assert_mirrored(Folder(tmp_path / "runs" / "tiny"))


def test_a_server_of_mlflow_2_gets_all_but_the_models_page(copied, tmp_path, monkeypatch):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    programs = ROOT / ".services-old" / "mlflow" / "bin"
    command = [programs / "mlflow", "server", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///old.db"]
    server = Daemon(command, tmp_path / "log", {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}, cwd=tmp_path)
    try:
        wait_for(lambda: listening(port), "the server")
        study("report", copied.path)
        for _ in range(2):
            study("sync", copied.path, "--tracking-uri", uri)
        runs = assert_mirrored(copied, uri)
        client = Store.choose(tmp_path, uri).client()
        parent = runs[None]
        assert "report.html" in artifacts_of(client, parent)
        assert parent.data.tags["model.looped"] == f"runs:/{runs['looped-c0'].info.run_id}/model"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        load = "import mlflow, sys; print(mlflow.pyfunc.load_model(sys.argv[1]).loader_module)"
        loaded = subprocess.check_output([sys.executable, "-c", load, parent.data.tags["model.looped"]], text=True)
        assert loaded.strip() == "study.record.pyfunc"
    finally:
        server.kill()
