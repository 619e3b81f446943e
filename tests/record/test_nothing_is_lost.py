"""Copies, lost and damaged files, stores that lack something, and the disk."""

import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from support import (
    assert_mirrored,
    command,
    command_json,
    drive,
    study,
    substance,
    trials_of,
    what_it_needs,
    write_space,
)

from search_spaces.load.catalog import shipped
from study.record.folder import Folder
from study.tracking import mirror
from study.tracking.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_ray")]
SMALL = {"search": {"trials_per_arm": 2}, "confirm": {"seeds": 1}}


@pytest.fixture
def launch(tmp_path, capsys):
    space = write_space(tmp_path, **SMALL)

    def run(folder, *flags, status=0):
        found, _, err = command(
            capsys, "launch", "--space", space, "--out", folder.parent, "--name", folder.name, *flags
        )
        assert found == status, err
        return err

    return run


def files_under(path):
    return {file: file.read_bytes() for file in path.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("copy", ["runs/other", "elsewhere/tiny"])
def test_a_copy_is_a_study_of_its_own_in_mlflow_and_in_the_storage(launch, tmp_path, copy):
    uri = f"sqlite:///{tmp_path}/team.db"
    shared = ("--storage", tmp_path / "storage", "--tracking-uri", uri)
    original, copy = tmp_path / "runs" / "tiny", tmp_path / copy
    launch(original, *shared)
    shutil.copytree(original, copy)
    stored = files_under(tmp_path / "storage" / "tiny")
    runs = assert_mirrored(Folder(original), uri)

    assert "is a study of its own" in launch(copy, "--trials", "4", "--set", "checkpoints.keep=winners")
    assert files_under(tmp_path / "storage" / "tiny") == stored
    assert {name: run.info for name, run in assert_mirrored(Folder(original), uri).items()} == {
        name: run.info for name, run in runs.items()
    }
    launch(original, "--set", "confirm.seeds=2")
    assert len(assert_mirrored(Folder(original), uri)) == 1 + 8
    assert len(assert_mirrored(Folder(copy), uri)) >= 1 + 10


def test_copies_on_machines_that_cannot_see_each_other_part_ways_in_mlflow_and_not_in_one_storage(launch, tmp_path):
    uri = f"sqlite:///{tmp_path}/team.db"
    here, there = tmp_path / "runs" / "tiny", tmp_path / "there"
    launch(here, "--tracking-uri", uri)
    shutil.copytree(here, there)
    launch(here, "--trials", "3", "--storage", tmp_path / "storage")
    stored = files_under(tmp_path / "storage")
    first = Folder(here.rename(tmp_path / "runs" / "first"))
    there.rename(here)

    launch(here, "--set", "confirm.seeds=2")
    assert_mirrored(first, uri)
    assert_mirrored(Folder(here), uri)
    assert "each continued without the other" in launch(here, "--storage", tmp_path / "storage", status=2)
    assert files_under(tmp_path / "storage") == stored


@pytest.mark.parametrize("loss", [None, "report", "figure", "run", "parent run", "experiment"])
def test_a_finished_study_is_written_again_only_if_something_is_lost(launch, tmp_path, loss):
    folder = Folder(tmp_path / "runs" / "tiny")
    launch(folder.path)
    runs = assert_mirrored(folder)
    client = Store.local(folder.path.parent).client()
    figure = next(folder.path.glob("figures/*.pdf"))
    losses = {
        None: lambda: None,
        "report": (folder.path / "report.html").unlink,
        "figure": figure.unlink,
        "run": lambda: client.delete_run(runs["fixed-c0"].info.run_id),
        "parent run": lambda: client.delete_run(runs[None].info.run_id),
        "experiment": lambda: client.delete_experiment(runs[None].info.experiment_id),
    }
    losses[loss]()
    written = (folder.path / "summary.csv").stat().st_mtime_ns
    launch(folder.path)
    assert ((folder.path / "summary.csv").stat().st_mtime_ns == written) == (loss is None)
    assert (folder.path / "report.html").exists()
    assert figure.exists()
    assert_mirrored(folder)


def test_a_trial_that_has_just_started_reaches_mlflow_later(tmp_path, monkeypatch):
    folder = drive(write_space(tmp_path, **SMALL), tmp_path / "runs", kill_after=6)
    with folder.ledger() as ledger:
        running = ledger.trials()[-1]
        assert running.outcome == "running"
        ledger.put_trials(ledger.trials()[0])  # a later change must not hide the one that waits
        mirroring = mirror.Mirror(folder, ledger, Store.local(folder.path.parent))
        monkeypatch.setattr(mirror, "_SECONDS_BEFORE_A_RUNNING_TRIAL_IS_SENT", 10**6)
        mirroring.push()
        assert ledger.run_ids().keys() == {trial.id for trial in ledger.trials()} - {running.id}
        monkeypatch.setattr(mirror, "_SECONDS_BEFORE_A_RUNNING_TRIAL_IS_SENT", 0)
        mirroring.push()
        assert running.id in ledger.run_ids()


def test_a_move_is_the_same_study(launch, tmp_path):
    launch(tmp_path / "runs" / "tiny")
    before = assert_mirrored(Folder(tmp_path / "runs" / "tiny"))
    moved = (tmp_path / "runs" / "tiny").rename(tmp_path / "runs" / "renamed")
    assert "copy" not in launch(moved, "--trials", "3")
    assert assert_mirrored(Folder(moved))["fixed-s000"].info.run_id == before["fixed-s000"].info.run_id


DAMAGE = {
    "missing": lambda data: None,
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a page of zeros": lambda data: data[:-4096] + bytes(4096),
    "garbled text": lambda data: data.replace(b'"outcome"', b'"\xff\xfeutcome'),
    "garbled metrics": lambda data: data.replace(b'"train/loss":', b'"train/loss" '),
}


def damage(path, kind):
    data = DAMAGE[kind](path.read_bytes())
    path.unlink()
    if data is not None:
        path.write_bytes(data)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_lost_or_damaged_ledger_is_refused_and_nothing_is_written(copied, launch, capsys, kind):
    damage(copied.ledger_path, kind)
    before = files_under(copied.path)
    assert "ledger.db" in launch(copied.path, status=2)
    for words in (["report"], ["sync"]):
        status, _, err = command(capsys, *words, copied.path)
        assert status == 2
        assert "ledger.db" in err
    assert files_under(copied.path) == before


def test_a_ledger_comes_back_from_the_storage_and_the_storages_from_the_folder(launch, tmp_path):
    folder, flags = Folder(tmp_path / "runs" / "tiny"), ("--storage", tmp_path / "storage")
    launch(folder.path, *flags)
    whole = substance(folder)
    for kind in DAMAGE:
        for ledger in (folder.ledger_path, tmp_path / "storage" / "tiny" / "ledger.db"):
            damage(ledger, kind)
            launch(folder.path, *flags)
            assert substance(folder) == substance(Folder(tmp_path / "storage" / "tiny")) == whole
    assert len(list(folder.path.glob("ledger-replaced-*.db"))) == len(DAMAGE) - 1

    (tmp_path / "storage" / "tiny" / "ledger.db").unlink()
    assert "missing or damaged there" in launch(tmp_path / "new" / "tiny", *flags, status=2)
    (tmp_path / "storage").rename(tmp_path / "unmounted")
    assert "Mount it" in launch(folder.path, status=2)
    assert not (tmp_path / "storage").exists()


def test_sync_sends_again_what_the_store_has_lost_and_names_what_the_study_has(copied, capsys):
    command_json(capsys, "sync", copied.path)
    artifacts = copied.path.parent / "artifacts"

    def stored():
        """A model that is logged again gets a new id."""
        return sorted(re.sub(r"/m-\w+/", "/", str(path)) for path in files_under(artifacts))

    names = stored()
    shutil.rmtree(artifacts)
    command_json(capsys, "sync", copied.path)
    assert stored() == names

    shutil.rmtree(artifacts)
    (copied.path / trials_of(copied)[0].checkpoints[0].path).unlink()
    status, _, err = command(capsys, "sync", copied.path)
    assert status == 1
    assert "lacks the checkpoint step-000000002.safetensors of fixed-s000" in err
    assert len(files_under(artifacts)) == len(names) - 1


def test_a_local_store_shares_the_checkpoints_files(copied, capsys):
    command_json(capsys, "sync", copied.path)
    own = {path.stat().st_ino for path in copied.path.rglob("step-*")}
    assert own
    assert {path.stat().st_ino for path in (copied.path.parent / "artifacts").rglob("step-*")} == own


def older_store(path):
    """With the schema of some releases ago, and an experiment in it."""
    import sqlalchemy
    from alembic import command as alembic
    from mlflow.store.db.utils import _get_alembic_config
    from mlflow.store.tracking.dbmodels.initial_models import Base

    engine = sqlalchemy.create_engine(f"sqlite:///{path}")
    Base.metadata.create_all(engine)
    config = _get_alembic_config(str(engine.url))
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        alembic.upgrade(config, "+20")
        connection.exec_driver_sql("INSERT INTO experiments (name, lifecycle_stage) VALUES ('theirs', 'active')")


@pytest.mark.parametrize("given", [False, True])
def test_a_store_of_an_older_mlflow_is_left_as_it_is(copied, capsys, given):
    path = copied.path.parent / ("team.db" if given else "mlflow.db")
    older_store(path)
    before = path.read_bytes()
    flags = ["--tracking-uri", f"sqlite:///{path}"] if given else []
    status, _, err = command(capsys, "sync", copied.path, *flags)
    assert status == 1
    assert "mlflow db upgrade" in err
    assert f"move {path} away" in err
    assert path.read_bytes() == before

    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = 'of the future'")
    assert "newer MLflow" in command(capsys, "sync", copied.path, *flags)[2]
    path.write_bytes(b"no database" * 500)
    assert "It is damaged" in command(capsys, "sync", copied.path, *flags)[2]
    path.unlink()
    command_json(capsys, "sync", copied.path, *flags)


def test_a_checkpoint_for_recovery_goes_once_later_ones_are_safe(tmp_path, finished):
    space = write_space(tmp_path, checkpoints={"every_seconds": 1e-9})
    folder = drive(space, tmp_path, kill_after=8)
    assert [stored.step for stored in trials_of(folder)[0].checkpoints] == [2, 4, 6, 7]
    drive(space, tmp_path)
    on_disk = [{path.relative_to(each.path) for path in each.path.rglob("step-*")} for each in (folder, finished)]
    assert on_disk[0] == on_disk[1]


@pytest.mark.parametrize("keep", ["all", "last", "winners"])
def test_the_dry_run_bounds_the_disk(tmp_path, capsys, keep):
    space = write_space(tmp_path, checkpoints={"keep": keep}, model={"width": 32}, asha={"min_trials": 99})
    planned = command_json(capsys, "launch", "--space", space, "--out", tmp_path, "--dry-run")["most_bytes"]
    used = sum(path.stat().st_size for path in drive(space, tmp_path).path.rglob("step-*"))
    assert used <= planned <= 1.6 * used


def test_a_launch_warns_of_a_disk_that_is_too_small(tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk")
    (disk := tmp_path / "disk").mkdir()
    prefix = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=500k none {disk} && "$@"', "sh"]
    out = study("launch", "--space", write_space(tmp_path), "--out", disk, "--dry-run", prefix=prefix).out
    assert f"and {disk} has 512 kB free" in out


@pytest.mark.parametrize("name", shipped())
def test_no_paper_scale_needs_more_than_80_gb(name, capsys, tmp_path):
    flags = ["--scale", "paper", "--out", tmp_path, *(f"--set={setting}" for setting in what_it_needs(name))]
    plan = command_json(capsys, "launch", "--space", name, *flags, "--dry-run")
    assert plan["most_bytes"] < 80e9
