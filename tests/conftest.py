import os
import pickle
import shutil

import pytest
import torch
from hypothesis import settings
from support import ROOT, drive, study, train_here, write_space

from study.cluster import executor
from study.cluster.plugin_checks import check_plugins
from study.record.folder import Folder
from study.tracking.store import QUIET_ENVIRONMENT
from study.training import device

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# No test may reach a store, a cluster or a cloud account of whoever runs it.
for name in [name for name in os.environ if name.startswith(("MLFLOW_", "RAY_", "AWS_"))]:
    del os.environ[name]
os.environ.update(QUIET_ENVIRONMENT, AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
device.prepare(threads=1, gpu=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path_factory, monkeypatch):
    """A command without --out uses ./runs, which in a checkout holds the studies of whoever runs the tests."""
    monkeypatch.chdir(tmp_path_factory.mktemp("current"))


@pytest.fixture(autouse=True, scope="session")
def with_settings_of_its_own(tmp_path_factory):
    """A launch notes there which plug-ins the user trusts."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("settings"))


@pytest.fixture(autouse=True)
def no_store_for_the_next_test():
    """`mlflow.set_tracking_uri` sets this variable, and a later launch would inherit it."""
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A real launch of the shipped study, with its network calls traced where strace exists."""
    home = tmp_path_factory.mktemp("smoke")
    (home / "home").mkdir()
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-e", "signal=none", "-o", home / "trace"]
    bare = {**dict.fromkeys(QUIET_ENVIRONMENT), "HOME": str(home / "home")}  # the product must set these itself
    process = study(
        "launch", "--space", "iso_flop", "--scale", "smoke",
        cwd=home, env=bare, prefix=trace if shutil.which("strace") else [],
    )  # fmt: skip
    return Folder(home / "runs" / "iso_flop-smoke"), process, home


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A small study, run without Ray. Copy it before changing it."""
    home = tmp_path_factory.mktemp("finished")
    return drive(write_space(home), home / "runs")


@pytest.fixture
def copied(finished, tmp_path):
    return Folder(shutil.copytree(finished.path, tmp_path / "runs" / finished.path.name))


@pytest.fixture
def stored(tmp_path):
    """The study of format version 1."""
    return Folder(shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", tmp_path / "runs" / "format_1"))


@pytest.fixture
def without_ray(monkeypatch):
    """A launch in this process is the real one, but does itself what it would send to Ray's nodes."""

    def here(function, *arguments):
        return function(*pickle.loads(pickle.dumps(arguments)))

    def execute(planner, request, valid, stop, tick):
        check_plugins(planner, valid, here)
        return train_here(planner)

    monkeypatch.setattr(executor, "on_ray", execute)
