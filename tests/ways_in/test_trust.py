"""A study that comes from someone else runs no code until its reader allows that."""

import os
import shutil
import sys

import polars as pl
import pytest
from support import code_blocks, command, drive

from study import api
from study.record.folder import Folder

PLUGIN, SPACE, *_ = code_blocks("extending.md", "python|yaml")
SMALL = ["budget.steps=4", "search.trials_per_arm=2", "confirm.seeds=2", "eval.examples=16", "eval.times=1"]
RUNS = "\nimport os\nos.environ['PLUGIN_RAN'] = 'yes'\n"


def forget_plugins(monkeypatch):
    """As a new process has."""
    for name in [name for name in sys.modules if name.startswith("study_plugin_")]:
        del sys.modules[name]
    monkeypatch.setenv("PLUGIN_RAN", "no")


def plugin_ran():

    return os.environ["PLUGIN_RAN"] == "yes"


@pytest.fixture
def received(tmp_path, monkeypatch):
    """A study with a plug-in of two files, as another user finds it."""
    forget_plugins(monkeypatch)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "author"))
    (tmp_path / "parity.py").write_text(PLUGIN + "import helper\n")
    (tmp_path / "helper.py").write_text(RUNS)
    (tmp_path / "parity.yaml").write_text(SPACE.replace("parity.py", "[parity.py, helper.py]"))
    made = drive(tmp_path / "parity.yaml", tmp_path / "sent", SMALL, name="parity")
    assert plugin_ran()
    forget_plugins(monkeypatch)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "reader"))
    return Folder(shutil.copytree(made.path, tmp_path / "received" / "parity"))


def test_its_scores_tables_and_report_are_read_without_the_plugin(received, tmp_path, capsys):
    for arguments in (["status"], ["report"], ["sync", "--tracking-uri", f"sqlite:///{tmp_path}/store.db"]):
        assert command(capsys, arguments[0], received.path, *arguments[1:])[0] == 0
    study = api.open_study(received.path)
    frames = [study.trials(), study.metrics(), study.summary(), study.comparisons()]
    assert all(len(frame) for frame in frames)
    assert study.verdicts()
    assert not plugin_ran()
    assert "study trust" in (received.path / "report.html").read_text()

    study.trust()
    assert frames[2].equals(study.summary())
    assert frames[3].equals(study.comparisons())
    assert "study trust" not in study.report().read_text()
    assert pl.read_csv(received.path / "summary.csv")["mean"].to_list() == frames[2]["mean"].to_list()


@pytest.mark.parametrize("arguments", [["evaluate", "mlp"], ["replay", "mlp-c0"]])
def test_what_needs_it_names_the_file_and_works_once_that_is_allowed(received, capsys, arguments):
    name, trial = arguments
    status, _, err = command(capsys, name, received.path, trial)
    assert status == 2
    assert "files/" in err
    assert f"study trust {received.path}" in err
    with pytest.raises(api.BadInput, match="study trust"):
        api.open_study(received.path).load_model("mlp")
    assert not plugin_ran()

    assert command(capsys, "trust", received.path)[0] == 0
    assert not plugin_ran()
    assert command(capsys, name, received.path, trial)[0] == 0
    assert plugin_ran()


def test_its_author_is_not_asked(received, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "author"))
    assert command(capsys, "evaluate", received.path, "mlp")[0] == 0


def test_trust_does_not_pass_to_an_edited_file(received, capsys):
    assert command(capsys, "trust", received.path)[0] == 0
    [stored] = [path for path in (received.path / "files").rglob("*") if path.is_file()]
    stored.write_bytes(stored.read_bytes().replace(b"import os", b"import os "))
    assert command(capsys, "evaluate", received.path, "mlp")[0] == 2
    assert not plugin_ran()


def test_a_launch_of_another_space_into_its_folder_does_not_run_it(received, tmp_path, capsys):
    space = tmp_path / "mine.yaml"
    space.write_text("budget: {steps: 4}\ntask: {kind: pointer}\neval: {examples: 16, times: 1}\narms: {mlp: {}}\n")
    place = ["--out", received.path.parent, "--name", "parity", "--dry-run"]
    assert command(capsys, "launch", "--space", "iso_flop", *place)[0] == 2
    assert command(capsys, "launch", "--space", space, "--redo", "mlp", *place)[0] == 0
    assert not plugin_ran()


@pytest.mark.parametrize(
    "arguments", [["launch", "--dry-run", "--space"], ["launch", "--name=new", "--space"], ["check"]]
)
def test_the_space_inside_it_needs_the_same_trust(received, capsys, arguments):
    status, _, error = command(capsys, *arguments, received.path / "space.yaml")
    assert status == 2
    assert f"study trust {received.path}" in error
    assert not plugin_ran()
    command(capsys, "trust", received.path)
    assert command(capsys, "launch", "--dry-run", "--space", received.path / "space.yaml")[0] == 0
