"""The commands that work on a stored study."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import mlflow
import pandas as pd
import polars as pl
import pytest
from mlflow.tracking._tracking_service import utils
from support import (
    ROOT,
    assert_mirrored,
    code_blocks,
    command,
    command_json,
    drive,
    free_port,
    study,
    substance,
    trials_of,
    write_space,
)

from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study import api
from study.record.errors import redact
from study.record.folder import Folder
from study.tracking.store import Store
from study.training.scoring.eval_batches import eval_batches


def test_replay_gives_every_trials_numbers_exactly(finished, capsys):
    for trial in trials_of(finished):
        replayed = command_json(capsys, "replay", finished.path, trial.id)
        assert (replayed["identical"], replayed["steps"]) == (True, trial.steps)


def test_replay_notices_a_difference(copied, capsys):
    with closing(sqlite3.connect(copied.ledger_path)) as db, db:
        db.execute("""UPDATE evaluations SET metrics = json_set(metrics, '$."val/loss"', 0)""")
    assert not command_json(capsys, "replay", copied.path, "fixed")["identical"]


def test_evaluate_gives_the_studys_own_scores(finished, capsys):
    scores = finished.snapshot().trial("looped").scores
    found = command_json(capsys, "evaluate", finished.path, "looped")
    assert found["examples"] == 48
    assert found["metrics"] == {name: score.value for name, score in scores.items()}
    cycle = command_json(
        capsys, "evaluate", finished.path, "looped", "--set", "task.mapping=cycle", "--set", "task.hops=5"
    )
    assert cycle["metrics"]["test/loss"] == scores["test/cycle_hops_5/loss"].value


def test_evaluate_on_other_settings(finished, capsys):
    def evaluate(*settings):
        return command_json(capsys, "evaluate", finished.path, "fixed", *(f"--set={setting}" for setting in settings))

    small = evaluate("task.states=4", "task.hops=200", "eval.examples=10")
    assert small["examples"] == 10
    assert small["shortcuts"]["test/accuracy"]["name"]
    several, one = evaluate("unrolls=[1, 20]")["metrics"], evaluate("model.loop.unrolls=20")["metrics"]
    assert one["test/loss"] == pytest.approx(several["test/unrolls_20/loss"], rel=1e-4)
    assert one["test/loss"] != pytest.approx(several["test/unrolls_1/loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "{}", "fixed", "--set", "task.states=7"], "at most 6 states"),
        (["evaluate", "{}", "fixed", "--set", "task.hop=7"], "Did you mean hops?"),
        (["evaluate", "{}", "fixed", "--set", "model.width=8"], "are fixed"),
        (["evaluate", "{}", "fixed", "--set", "unrolls=0"], "greater than or equal to 1"),
        (["evaluate", "{}", "fixed", "--step", "3"], "at the steps 2, 4, 8"),
        (["replay", "{}", "fixd"], "Did you mean fixed?"),
        (["status", "{}/.."], "not a study's folder"),
        (["sync", "{}", "--tracking-uri", "mlruns"], "cannot track to mlruns"),
        (["ui", "{}"], "study sync"),
        (["spaces", "iso_flops"], "Did you mean iso_flop?"),
    ],
)
def test_bad_input_says_what_to_change(copied, capsys, arguments, message):
    status, _, err = command(capsys, *(argument.format(copied.path) for argument in arguments))
    assert status == 2
    assert message in err


def test_status_needs_neither_torch_nor_ray(finished):
    code = (
        "import sys; from study.cli import main; main(sys.argv[1:]); print({'torch', 'ray', 'mlflow'} & {*sys.modules})"
    )
    out = subprocess.run([sys.executable, "-c", code, "status", finished.path], capture_output=True, text=True).stdout
    assert "tiny: finished" in out
    assert "14 of 14 trials ended" in out
    assert out.endswith("set()\n")


@pytest.mark.slow
def test_sync_fills_a_store_catches_up_and_follows_a_move(tmp_path, capsys):
    home = tmp_path / "50% a?b #é"
    space = write_space(tmp_path)
    folder = drive(space, home, kill_after=7)
    command_json(capsys, "sync", folder.path)
    before = assert_mirrored(folder)
    assert before["looped-s000"].info.status == "KILLED"

    moved = tmp_path / "moved"
    home.rename(moved)
    utils._artifact_repos_cache.clear()  # a new process has none
    folder = drive(space, moved)
    for _ in range(2):
        command_json(capsys, "sync", folder.path)
    after = assert_mirrored(folder)
    assert all(after[trial].info.run_id == run.info.run_id for trial, run in before.items())
    assert pl.read_parquet(folder.path / "trials.parquet")["mlflow_run_id"][0] == after["fixed-s000"].info.run_id

    drive(space, moved, ["checkpoints.keep=winners"])
    command_json(capsys, "sync", folder.path)
    assert_mirrored(folder)
    assert not home.exists()


@pytest.mark.slow
def test_a_store_that_is_ahead_of_a_restored_ledger_is_put_right(tmp_path, capsys):
    space = write_space(tmp_path)
    folder = drive(space, tmp_path, kill_after=6)
    older = folder.ledger_path.read_bytes()
    drive(space, tmp_path, ["search.trials_per_arm=7"])
    command_json(capsys, "sync", folder.path)
    folder.ledger_path.write_bytes(older)
    drive(space, tmp_path)
    command_json(capsys, "sync", folder.path)
    assert_mirrored(folder)


@pytest.mark.slow
def test_a_later_sync_leaves_the_duration_and_the_models_as_they_were(copied, capsys):
    def synced():
        command_json(capsys, "sync", copied.path)
        parent = assert_mirrored(copied)[None].info
        models = Store.choose(copied.path.parent).client().search_logged_models([parent.experiment_id])
        return parent.end_time, sorted((model.name, model.model_id) for model in models)

    ended, models = synced()
    assert ended == int(1000 * max(trial.ended for trial in trials_of(copied)))
    assert [name for name, _ in models] == ["fixed", "looped"]
    assert synced() == (ended, models)
    drive(copied.path / "space.yaml", copied.path.parent, ["arms.fixed=null"])
    assert synced()[1] == models  # no model is ever deleted


@pytest.mark.slow
def test_the_manuals_way_to_load_a_model_works_after_a_move(copied, capsys, tmp_path):
    command_json(capsys, "sync", copied.path)
    (home := tmp_path / "moved").mkdir()
    copied.path.parent.rename(home / "runs")
    study("sync", "runs/tiny", cwd=home)
    [code] = code_blocks("mlflow.md", "python")
    code = code.replace("iso_flop-smoke", "tiny")
    out = subprocess.run([sys.executable, "-c", code], cwd=home, capture_output=True, text=True, check=True).stdout
    assert json.loads(out) == api.open_study(home / "runs" / "tiny").load_model("looped").predict(
        [{"table": [2, 0, 3, 1], "start": 0, "hops": 2}]
    )


def test_a_winner_is_an_mlflow_model(copied, capsys):
    command_json(capsys, "sync", copied.path)
    mlflow.set_tracking_uri(Store.choose(copied.path.parent).uri)
    model = mlflow.pyfunc.load_model(assert_mirrored(copied)[None].data.tags["model.looped"])

    snapshot = copied.snapshot()
    trial = snapshot.trial("looped")
    config = TrialConfig.model_validate(trial.config)
    evaluation = list(
        eval_batches(slices(config.task, snapshot.study.space.eval, "test")[0], Splits(config, Eval()), "test")
    )
    frame = pd.concat(
        pd.DataFrame({k: v.tolist() for k, v in examples.problems._asdict().items()}) for examples in evaluation
    )
    targets = [target for examples in evaluation for target in examples.batch.targets[:, 0].tolist()]
    right = sum(answer == target for answer, target in zip(model.predict(frame), targets, strict=True))
    assert right / 48 == trial.scores["test/accuracy"].value
    with pytest.raises(ValueError, match="Example 1: a table of 2 entries"):
        model.predict([{"table": [0, 5], "start": 0, "hops": 1}])


def test_sync_with_a_dead_server_names_it_without_credentials(copied, capsys):
    uri = f"http://ada:hunter2hunter2@127.0.0.1:{free_port()}"
    status, out, err = command(capsys, "sync", copied.path, "--tracking-uri", uri)
    assert status == 1
    assert "http://127.0.0.1" in err
    assert "hunter2" not in out + err


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("postgresql://ada:p@ss/w@db:5432/x failed", "postgresql://db:5432/x failed"),
        ("https://token@host/path", "https://host/path"),
        ("postgresql://db/x?user=a&password=pw&port=1", "postgresql://db/x?user=a&password=***&port=1"),
        ("sqlite:////home/a@b/mlflow.db", "sqlite:////home/a@b/mlflow.db"),
        ("--set task.hop_token=false", "--set task.hop_token=false"),
        ("denied for s3cr3t-s3cr3t", "denied for ***"),
    ],
)
def test_credentials_are_removed_and_nothing_else(text, safe, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cr3t-s3cr3t")
    assert redact(text) == safe


def test_a_study_of_format_1_opens_whole(stored, capsys):
    assert command_json(capsys, "status", stored.path)["state"] == "interrupted"
    command_json(capsys, "sync", stored.path)
    assert_mirrored(stored)
    expected = ROOT / "tests" / "fixtures" / "format_1"
    for name in ("trials", "metrics"):
        then, now = (
            pl.read_parquet(home / f"{name}.parquet").drop("mlflow_run_id", "config", strict=False)
            for home in (expected, stored.path)
        )
        assert now.select(then.columns).equals(then)
    configs = [pl.read_parquet(home / "trials.parquet")["config"] for home in (expected, stored.path)]
    for then, now in zip(*(map(json.loads, each) for each in configs), strict=True):
        assert now == then | {"train": then["train"] | {"charge_optimizer": False}}
    recorded = {name: score.value for name, score in stored.snapshot().trial("fixed").scores.items()}
    scored = command_json(capsys, "evaluate", stored.path, "fixed")["metrics"]
    assert {name: scored[name] for name in recorded} == pytest.approx(recorded, abs=1e-4)
    assert command_json(capsys, "replay", stored.path, "looped")["largest_difference"] < 1e-3  # on any CPU


def test_a_study_of_format_1_continues(stored):
    before = substance(stored)[1]
    drive(stored.path / "space.yaml", stored.path.parent, name="format_1")
    assert all(trial.finished for trial in trials_of(stored))
    assert all(evaluation in substance(stored)[1] for evaluation in before)


def test_a_newer_or_damaged_ledger_is_refused(copied, capsys):
    with closing(sqlite3.connect(copied.ledger_path)) as db:
        db.execute("PRAGMA user_version = 99")
    status, _, err = command(capsys, "status", copied.path)
    assert status == 2
    assert "format version 99" in err
    assert "Upgrade" in err
    copied.ledger_path.write_text("no database" * 50)
    status, _, err = command(capsys, "report", copied.path)
    assert status == 2
    assert "not a ledger" in err


def test_a_renamed_study_opens(copied, tmp_path, capsys):
    moved = Folder(shutil.move(copied.path, tmp_path / "other name"))
    assert command_json(capsys, "evaluate", moved.path, "fixed")["step"] == 8


def test_a_study_goes_on_when_nobody_reads_its_progress(finished):
    code = """
import sys
from study.cli.progress import Progress
from study.record.folder import Folder
snapshot = Folder(sys.argv[1]).snapshot()
sys.stdin.read()
Progress().begin(Folder(sys.argv[1]), snapshot.study, snapshot.trials)
print("still here")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, finished.path], **pipes) as process:
        process.stderr.close()
        process.stdin.close()
        assert process.stdout.read() == b"still here\n"
