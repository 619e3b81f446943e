"""The lease that lets one launch at a time write to a study's folder, and to its storage."""

import shutil
import time

import pytest
from support import wait_for

from study.record import lease, ledger_backup
from study.record.folder import LEDGER, Folder
from study.record.ledger_backup import LedgerBackup, seconds_between_copies
from study.record.storage import SPACE, Storage
from tasks.errors import BadInput

LEASE = "lease"
NEVER = 3600.0


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)


@pytest.fixture
def storage(tmp_path):
    storage = Storage(str(tmp_path / "storage"))
    storage.write(SPACE, b"")
    return storage


@pytest.fixture
def elsewhere(stored, tmp_path):
    """A copy of the study, as another machine has it in its own folder."""
    return Folder(shutil.copytree(stored.path, tmp_path / "elsewhere"))


def change(folder):
    with folder.ledger() as ledger:
        ledger.put_study(ledger.study())


def test_a_live_holder_keeps_a_second_launch_out(stored, elsewhere, storage, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 200)  # so that a busy machine does not make the holder look dead
    with LedgerBackup(stored, storage, "here") as holder:
        with pytest.raises(BadInput, match="is running elsewhere"), LedgerBackup(elsewhere, storage, "there"):
            pass
        assert not holder.lease.lost


def test_it_does_so_in_a_shared_folder_whose_file_lock_does_not_reach(stored, monkeypatch):
    monkeypatch.setattr(lease, "SILENT_BEATS", 200)
    with stored.lock() as held:
        (stored.path / ".lock").rename(stored.path / "the other machine's lock")
        (stored.path / ".lock").touch()
        assert stored.snapshot().state == "running"
        with pytest.raises(BadInput, match="is running elsewhere"), stored.lock():
            pass
        assert not held.lost
    assert not stored.running()


def test_a_dead_holders_lease_is_taken_over(stored, storage):
    storage.write(LEASE, b"dead there 7")
    with LedgerBackup(stored, storage, "here") as successor:
        assert not storage.read(LEASE).startswith(b"dead")
        successor.start()
        assert storage.exists(LEDGER)
    assert not successor.lease.lost


def test_a_holder_of_the_same_file_lock_is_not_waited_for(stored, storage, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", NEVER)
    storage.write(LEASE, b"dead here 7")
    with LedgerBackup(stored, storage, "here"):
        assert not storage.read(LEASE).startswith(b"dead")


@pytest.mark.parametrize("successor_has_left", [False, True])
def test_a_displaced_holder_leaves_the_copy_and_the_lease_alone(stored, storage, monkeypatch, successor_has_left):
    monkeypatch.setattr(lease, "BEAT_SECONDS", NEVER)
    with LedgerBackup(stored, storage, "here") as holder:
        holder.start()
        copy = storage.read(LEDGER)
        storage.write(LEASE, b"successor there 1")
        if successor_has_left:
            storage.delete(LEASE)
        change(stored)
    assert holder.lease.lost
    assert storage.read(LEDGER) == copy
    assert storage.find(LEASE) == (None if successor_has_left else b"successor there 1")


def test_storage_that_is_gone_for_a_while_displaces_nobody_and_takes_no_file(stored, storage, tmp_path, monkeypatch):
    with LedgerBackup(stored, storage, "here") as holder:
        holder.start()
        with holder.lease._renewing:
            (tmp_path / "storage").rename(tmp_path / "away")
        wait_for(lambda: holder.problem, "the outage to show")
        assert not (tmp_path / "storage").exists()
        (tmp_path / "away").rename(tmp_path / "storage")
        wait_for(lambda: not holder.problem, "its end")
    assert not holder.lease.lost


def test_a_clean_exit_frees_the_lease_and_leaves_the_last_change(stored, elsewhere, storage):
    with LedgerBackup(stored, storage, "here") as holder:
        holder.start()
        assert storage.exists(LEASE)
        change(stored)
    assert not storage.exists(LEASE)
    with LedgerBackup(elsewhere, storage, "there"), stored.ledger() as first, elsewhere.ledger() as second:
        assert second.changes() == first.changes()


@pytest.mark.parametrize("megabytes", [0.1, 3, 20, 300])
def test_the_ledgers_copies_stay_under_a_gigabyte_an_hour(megabytes):
    assert megabytes * 3600 / seconds_between_copies(int(megabytes * 1e6)) < 1000


def test_a_large_ledger_waits_for_its_next_copy_unless_that_is_urgent(copied, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_backup, "seconds_between_copies", lambda size: 3600)
    signals = []
    with LedgerBackup(copied, Storage(str(tmp_path / "storage")), "lock") as copying, copied.ledger() as ledger:
        copying.start(is_urgent=lambda: bool(signals))
        stored = tmp_path / "storage" / "ledger.db"
        first = stored.read_bytes()
        ledger.put_study(ledger.study())
        time.sleep(0.5)
        assert stored.read_bytes() == first
        signals.append(15)
        wait_for(lambda: stored.read_bytes() != first, "the copy")
