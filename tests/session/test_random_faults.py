"""A study under random kills, copies, moves, damaged files, outages and growth.

Each launch is the real command in a process of its own, which trains without Ray. STUDY_TEST_FAULTS sets how many
faults there are, and STUDY_TEST_SEED which.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support import TINY, assert_mirrored, drive, free_port, substance, train_here, write_space

from study import cli
from study.cluster import attempt, executor
from study.record import lease, ledger, storage
from study.record.folder import Folder
from study.report import export
from study.tracking.store import Store
from study.training import device

FAULTS = int(os.environ.get("STUDY_TEST_FAULTS", "8"))
SEED = int(os.environ.get("STUDY_TEST_SEED", "0"))
FAULTS_A_WORLD = 8
SPACE = {"search": {"trials_per_arm": 3, "startup_trials": 2}, "checkpoints": {"every_seconds": 1e-9}}

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "mlflow.store.tracking.sqlalchemy_store", "mlflow.pyfunc"])


def launch_apart(arguments, log, kill_at, outage):
    """A kill or an outage comes just before the given write, be that of a file or of the ledger."""
    device.prepare(threads=1, gpu=False)
    executor.on_ray = lambda planner, *_: train_here(planner, patient=True)
    export.render = lambda results: {"report.html": b"a report"}
    lease.BEAT_SECONDS = attempt.RETRY_SECONDS = 0.2
    writes = itertools.count()

    def counted(write):
        def wrapper(*arguments, **options):
            if threading.current_thread() is threading.main_thread() and next(writes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments, **options)

        return wrapper

    storage.write_whole = counted(storage.write_whole)
    for name in (name for name in vars(ledger.Ledger) if name.startswith("put_")):
        setattr(ledger.Ledger, name, counted(getattr(ledger.Ledger, name)))
    if outage:
        fails = iter(outage)
        write = storage.Storage.write

        def unreliable(self, path, data):
            if path.startswith("checkpoints/") and next(fails, False):
                raise OSError("the storage is away")
            write(self, path, data)

        storage.Storage.write = unreliable
    with log.open("w") as file, contextlib.redirect_stderr(file), contextlib.redirect_stdout(file):
        status = cli.main(arguments)
    os._exit(status)


@dataclass
class Copy:
    path: Path
    arms: int = 0
    """How many it has gained."""
    seeds: int = 1
    backup: bytes | None = None
    """The content of the study's ledger, from before it was damaged."""


@dataclass
class World:
    home: Path
    generator: random.Random
    has_storage: bool
    copies: list[Copy] = field(default_factory=list)
    names = itertools.count()

    def space(self, copy):
        arms = TINY["arms"] | {f"added{number}": {"model": {"depth": 1 + number}} for number in range(copy.arms)}
        return write_space(self.home, **SPACE, arms=arms, confirm={"seeds": copy.seeds})

    def launch(self, copy, kill_at=None, outage=(), uri=None):
        words = ["launch", "--space", self.space(copy), "--out", copy.path.parent, "--name", copy.path.name]
        words += [
            "--tracking-uri",
            uri or self.uri,
            *(["--storage", self.home / "storage"] if self.has_storage else []),
        ]
        others = {other.path: self.state(other) for other in self.copies if other is not copy}
        log = self.home / "log"
        process = PROCESSES.Process(target=launch_apart, args=(list(map(str, words)), log, kill_at, outage))
        process.start()
        process.join(300)
        assert others == {other.path: self.state(other) for other in self.copies if other is not copy}
        said = log.read_text()
        if process.exitcode == 2 and copy.backup:
            assert "ledger.db" in said, said
            (copy.path / "ledger.db").write_bytes(copy.backup)  # as the message advises
            copy.backup = None
            return self.launch(copy, kill_at, outage, uri)
        assert process.exitcode in (0, -signal.SIGKILL if kill_at is not None else 0), said
        if process.exitcode == 0:
            copy.backup = None
            reference = self.home / f"reference-{copy.arms}-{copy.seeds}"
            assert in_order(Folder(copy.path)) == in_order(drive(self.space(copy), reference))
        return process.exitcode

    @property
    def uri(self):
        return f"sqlite:///{self.home.parent}/team.db"

    def state(self, copy):
        """Its files, and all that it has in the storage and in MLflow."""
        places = [copy.path]
        runs = []
        if not copy.backup and (copy.path / "ledger.db").exists():
            study = Folder(copy.path).snapshot(running=False).study
            if study.home == str(copy.path) or not Path(study.home or "").exists():
                places = [Path(place.location) for place in Folder(copy.path).places(study)]
                runs = self.runs(study.id)
        files = {path: path.read_bytes() for place in places for path in place.rglob("[!.]*") if path.is_file()}
        return files, runs

    def runs(self, study_id):
        query = (
            "SELECT run_uuid, status, lifecycle_stage, key, value FROM runs JOIN tags USING (run_uuid) "
            "WHERE run_uuid IN (SELECT run_uuid FROM tags WHERE key = 'study.id' AND value = ?)"
        )
        with contextlib.closing(sqlite3.connect(self.home.parent / "team.db")) as db:
            return sorted(db.execute(query, [study_id]).fetchall())

    def new_path(self):
        return self.home / "runs" / f"study{next(self.names)}"

    def kill(self, copy):
        self.launch(copy, kill_at=self.generator.randrange(self.generator.choice([12, 150])))

    def copy(self, copy):
        twin = Copy(shutil.copytree(copy.path, self.new_path()), copy.arms, copy.seeds, copy.backup)
        self.copies.append(twin)
        self.grow(twin)
        self.launch(twin, kill_at=self.generator.randrange(40, 150))

    def move(self, copy):
        copy.path = copy.path.rename(self.new_path())
        self.launch(copy, kill_at=self.generator.randrange(40, 150))

    def grow(self, copy):
        if self.generator.random() < 0.5:
            copy.arms += 1
        else:
            copy.seeds += 1

    def damage(self, copy):
        folder = Folder(copy.path)
        places = [Path(place.location) for place in folder.places(folder.snapshot(running=False).study)]
        pattern = self.generator.choice(["ledger.db", "ledger.db", "space.yaml", "checkpoints/*/step-*"])
        path = self.generator.choice(sorted(path for place in places for path in place.glob(pattern)) or [None])
        if path is None:
            return
        data = path.read_bytes()
        copy.backup = data if path == folder.ledger_path else None
        path.unlink()
        cut = self.generator.randrange(len(data) // 4096 + 1) * 4096
        damaged = self.generator.choice([None, data[: cut // 2], data[:cut] + bytes(4096) + data[cut + 4096 :]])
        if damaged is not None:
            path.write_bytes(damaged)
        self.launch(copy)

    def storage_outage(self, copy):
        self.grow(copy)
        self.launch(copy, outage=[self.generator.random() < 0.5 for _ in range(12)])

    def mlflow_outage(self, copy):
        self.grow(copy)
        self.launch(copy, uri=f"http://127.0.0.1:{free_port()}")


def in_order(folder):
    """A grown study has trained its trials in another order."""
    trials, evaluations = substance(folder)
    return sorted(trials, key=lambda trial: trial[0]), evaluations


@pytest.mark.parametrize("number", range(FAULTS // FAULTS_A_WORLD))
@pytest.mark.slow
def test_it_ends_with_the_unbroken_result_and_changes_no_other_study(number, tmp_path_factory):
    home = tmp_path_factory.mktemp("faults") / "world"
    home.mkdir()
    generator = random.Random(f"{SEED} {number}")
    world = World(home, generator, has_storage=number % 2 == 0)
    world.copies.append(Copy(world.new_path()))
    Store.choose(home, world.uri).client().search_experiments()
    world.launch(world.copies[0], kill_at=generator.randrange(40, 100))
    faults = [World.kill, World.copy, World.move, World.grow, World.damage, World.storage_outage, World.mlflow_outage]
    for fault in generator.sample([*faults, World.kill, World.damage], FAULTS_A_WORLD):
        print(fault.__name__)
        fault(world, generator.choice(world.copies))
    for copy in world.copies:
        assert world.launch(copy) == 0
    for copy in world.copies:
        assert_mirrored(Folder(copy.path), world.uri, checkpoints=False)
