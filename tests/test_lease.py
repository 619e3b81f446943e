"""The lease that lets one launch at a time write to a study's storage."""

import shutil

import pytest
from support import wait_for

from search_spaces.errors import BadInput
from study.record import replica
from study.record.folder import LEDGER, Folder
from study.record.replica import Replica
from study.record.storage import Storage

LEASE = "lease"
NEVER = 3600.0


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(replica, "_BEAT_SECONDS", 0.05)


@pytest.fixture
def storage(tmp_path):
    return Storage(str(tmp_path / "storage"))


@pytest.fixture
def elsewhere(stored, tmp_path):
    """The same study in the folder of another machine."""
    return Folder(shutil.copytree(stored.path, tmp_path / "elsewhere"))


def change(folder):
    with folder.ledger() as ledger:
        ledger.put_study(ledger.study())


def test_a_live_holder_keeps_a_second_launch_out(stored, elsewhere, storage, monkeypatch):
    monkeypatch.setattr(replica, "_SILENT_BEATS", 200)  # so that a busy machine does not make the holder look dead
    with Replica(stored, storage) as holder:
        with pytest.raises(BadInput, match="is running elsewhere"), Replica(elsewhere, storage):
            pass
        assert not holder.displaced


def test_a_dead_holders_lease_is_taken_over(stored, storage):
    storage.write(LEASE, b"dead 7")
    with Replica(stored, storage) as successor:
        assert not storage.read(LEASE).startswith(b"dead")
        wait_for(lambda: storage.exists(LEDGER), "the ledger's copy", seconds=20)
    assert not successor.displaced


def test_a_displaced_holder_leaves_the_copy_and_the_lease_alone(stored, elsewhere, storage, monkeypatch):
    # The test makes this holder's beats itself, so that it can be silent for as long as a takeover needs.
    monkeypatch.setattr(replica, "_BEAT_SECONDS", NEVER)
    monkeypatch.setattr(replica, "_SILENT_BEATS", 0)
    successor = Replica(elsewhere, storage)
    with Replica(stored, storage) as holder:
        successor.__enter__()
        successor._copy()
        lease = storage.read(LEASE)
        copy = storage.read(LEDGER)

        change(stored)
        holder._copy()
        assert holder.displaced
    assert storage.read(LEDGER) == copy
    assert storage.read(LEASE) == lease
    successor.__exit__()
    assert not successor.displaced


def test_a_holder_that_is_displaced_just_before_its_exit_leaves_the_lease_alone(stored, storage, monkeypatch):
    monkeypatch.setattr(replica, "_BEAT_SECONDS", NEVER)
    with Replica(stored, storage) as holder:
        storage.write(LEASE, b"successor 1")
    assert holder.displaced
    assert not storage.exists(LEDGER)
    assert storage.read(LEASE) == b"successor 1"


def test_a_clean_exit_frees_the_lease_and_leaves_the_last_change(stored, elsewhere, storage):
    with Replica(stored, storage):
        assert storage.exists(LEASE)
        change(stored)
    assert not storage.exists(LEASE)
    with Replica(elsewhere, storage), stored.ledger() as first, elsewhere.ledger() as second:
        assert second.changes() == first.changes()
