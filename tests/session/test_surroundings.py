"""Where and how a user runs a study changes nothing about it."""

import json
import os
import sqlite3
import subprocess
import sys
import sysconfig
import venv
from collections import UserDict, UserList
from contextlib import closing
from types import MappingProxyType

import pytest
from support import (
    ROOT,
    assert_mirrored,
    await_end,
    command,
    drive,
    finish,
    offspring,
    start,
    study,
    substance,
    trials_of,
    wait_for,
    write_space,
)

from study import api
from study.record.folder import Folder
from study.tracking.store import Store

ONE_TRIAL = {
    "arms": {"main": {}},
    "model": {"width": 8},
    "train": {"batch_size": 8},
    "search": {},
    "confirm": {"seeds": 1},
}
ODD = {"PYTHONOPTIMIZE": "2", "MPLBACKEND": "module://not_installed.backend_inline"}


def python_in(folder):
    """The interpreter of a new virtual environment in that folder, which has this one's packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    return folder / "bin" / "python"


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        ["-m", "study.launch", "--space", "tiny.yaml"],
        ["-c", "from study import api; api.launch('tiny.yaml')"],
    ],
    ids=["command", "python"],
)
def test_a_launch_gives_the_same_from_an_odd_path_with_odd_variables(tmp_path, way):
    home = tmp_path / "my work (2)"
    python = python_in(home / "my env")
    space = write_space(home, **ONE_TRIAL)
    ran = subprocess.run([python, *way], cwd=home, env=os.environ | ODD, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert "Traceback" not in ran.stderr, ran.stderr
    folder = Folder(home / "runs" / "tiny")
    assert "<svg" in (folder.path / "report.html").read_text() or any((folder.path / "figures").iterdir())
    assert substance(folder) == substance(drive(space, tmp_path))


@pytest.mark.slow
def test_the_users_matplotlib_settings_do_not_reach_the_figures(copied, tmp_path):
    def figures(**variables):
        study("report", copied.path, env=variables)
        return {path.name: path.read_bytes() for path in (copied.path / "figures").glob("*.svg")}

    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.size: 30\naxes.facecolor: black\n")
    usual = figures()
    assert usual
    assert figures(MATPLOTLIBRC=str(tmp_path), MPLBACKEND="no_such_backend") == usual


def test_settings_can_be_any_mapping_at_any_depth(tmp_path):
    space = write_space(tmp_path)
    plain = {"model": {"width": 24, "heads": {"choice": [2, 3]}}}
    wrapped = UserDict(model=MappingProxyType({"width": 24, "heads": UserDict(choice=UserList([2, 3]))}))
    assert api.load_space(space, settings=wrapped).arms == api.load_space(space, settings=plain).arms
    assert api.load_space(space, settings=wrapped).arms["fixed"]["model"]["width"] == 24


@pytest.mark.slow
def test_a_space_keeps_its_files_when_the_current_folder_changes(tmp_path, monkeypatch):
    for name, rows in {"here": "1 2 0,0,1\n", "there": "1 2 0,0,1\n1 2 0,1,1\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.csv").write_text(rows)
    write_space(tmp_path / "here", **ONE_TRIAL, task={"kind": "pointer", "states": 3, "max_hops": 1}, eval={})
    monkeypatch.chdir(tmp_path / "here")
    space = api.load_space("tiny.yaml", settings={"eval.test_data": "test.csv"})
    monkeypatch.chdir(tmp_path / "there")
    assert len(api.launch(space).examples("main")) == 1


OPEN_A_STORE = """
import json, sys, pathlib, mlflow
from study.tracking.store import Store
print(flush=True)
input()
client = Store.choose(pathlib.Path(sys.argv[1]), sys.argv[2]).client()
print(json.dumps([each.name for each in client.search_experiments()]))
"""


@pytest.mark.slow
def test_two_studies_in_different_folders_can_make_one_store_at_once(tmp_path):
    processes = []
    for name in "ab":
        (tmp_path / name).mkdir()
        arguments = [sys.executable, "-c", OPEN_A_STORE, tmp_path / name, f"sqlite:///{tmp_path}/store.db"]
        processes.append(subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [json.loads(process.communicate(timeout=200)[0]) for process in processes] == [["Default"]] * 2


def test_sync_mends_a_store_that_was_left_half_made(copied, tmp_path, capsys):
    """Its tables are all there, and nothing says so. MLflow then tries to make them again, and fails."""
    Store.choose(tmp_path, f"sqlite:///{tmp_path}/whole.db").client()
    with (
        closing(sqlite3.connect(tmp_path / "whole.db")) as whole,
        closing(sqlite3.connect(tmp_path / "half.db")) as half,
    ):
        whole.backup(half)
        half.executescript("DELETE FROM experiments; DELETE FROM alembic_version; DROP TABLE params;")
    uri = f"sqlite:///{tmp_path}/half.db"
    assert command(capsys, "sync", copied.path, "--tracking-uri", uri)[0] == 0
    assert_mirrored(copied, uri)
    assert len(list(tmp_path.glob("half.db.half-made-*"))) == 1


def test_trials_get_a_new_parent_run_if_theirs_was_deleted(copied, capsys):
    assert command(capsys, "sync", copied.path)[0] == 0
    before = assert_mirrored(copied)
    Store.choose(copied.path.parent, None).client().delete_run(before[None].info.run_id)
    assert command(capsys, "sync", copied.path)[0] == 0
    after = assert_mirrored(copied)
    changed = [trial for trial, run in after.items() if run.info.run_id != before[trial].info.run_id]
    assert changed == [None]


@pytest.mark.slow
def test_a_plugin_trains_on_a_text_with_a_library_from_a_relative_pythonpath(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "own_library.py").touch()
    (tmp_path / "gated.py").write_text((ROOT / "examples" / "gated_update.py").read_text() + "import own_library\n")
    settings = {"task": {"kind": "text"}, "model": {"kind": "gated", "width": 8}, "eval": {"times": 1}}
    write_space(tmp_path, **ONE_TRIAL | settings | {"train": {"data": str(ROOT / "LICENSE")}}, plugin="gated.py")
    study("launch", "--space", "tiny.yaml", cwd=tmp_path, env={"PYTHONPATH": "lib"})
    assert [trial.outcome for trial in trials_of(Folder(tmp_path / "runs" / "tiny"))] == ["completed"]


@pytest.mark.slow
def test_a_launch_ends_when_its_own_ray_dies(tmp_path):
    space = write_space(tmp_path, **ONE_TRIAL, budget={"steps": 10**7})
    process = start("launch", "--space", space, cwd=tmp_path)
    folder = Folder(tmp_path / "runs" / "tiny")
    wait_for(lambda: any(trial.steps for trial in trials_of(folder)), "a step", process=process)
    [own] = [each for each in offspring(process) if each.name() == "raylet"]
    own.kill()
    assert "own Ray has died" in finish(process, status=1, timeout=120).err
    assert folder.snapshot().state == "failed"
    await_end(process)


@pytest.mark.slow
def test_a_full_tmpdir_is_named(tmp_path):
    (tmp_path / "scratch").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none "$TMPDIR" && exec "$@"', "-"]
    environment = {"TMPDIR": str(tmp_path / "scratch")}
    process = study("launch", "--space", write_space(tmp_path), cwd=tmp_path, env=environment, prefix=mount, status=2)
    assert f"{tmp_path / 'scratch'} is full" in process.err
