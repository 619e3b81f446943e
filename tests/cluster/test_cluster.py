"""A cluster of the user's, with logical GPUs."""

from collections import Counter

import pytest
import torch
from clusters import CAN_HIDE, RayCluster
from support import finish, offspring, start, trials_of, wait_for, write_space

from study.record.folder import Folder

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("clusters")]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder that the GPU node does not share."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def cluster(private):
    with RayCluster() as cluster:
        cluster.add(cpus=2)
        cluster.add(cpus=8, gpus=2, hidden=[private])
        yield cluster


def launch(cluster, home, *flags):
    space = write_space(home, budget={"steps": 10**7})
    return start("launch", "--space", space, "--out", home, "--address", cluster.address, *flags, env=cluster.env)


def placed(process, home, count):
    def running():
        return [trial.hardware for trial in trials_of(Folder(home / "tiny")) if trial.steps]

    wait_for(lambda: len(running()) >= count, "the trials to train", process=process)
    process.terminate()
    finish(process, 143)
    assert process.err.count("Ray gave a trial a GPU, and it trains on the CPU") == (not torch.cuda.is_available())
    assert len(trials_of(Folder(home / "tiny"))) == count and not offspring(process)
    return running()


@pytest.mark.parametrize(
    ("flags", "cards", "threads"),
    [
        (["--cpus-per-trial", "2"], {("0",): 2, ("1",): 2}, 2),
        (["--gpus-per-trial", "1"], {("0",): 1, ("1",): 1}, 1),
        (["--gpus-per-trial", "0.5"], {("0",): 2, ("1",): 2}, 1),
        (["--gpus-per-trial", "2", "--cpus-per-trial", "2"], {("0", "1"): 1}, 2),
    ],
)
def test_trials_are_packed_and_placed_as_asked(cluster, tmp_path, flags, cards, threads):
    hardware = placed(launch(cluster, tmp_path, *flags), tmp_path, sum(cards.values()))
    assert Counter(tuple(sorted(own.gpus)) for own in hardware) == cards
    assert {own.threads for own in hardware} == {threads} and len({own.node for own in hardware}) == 1


def test_a_request_that_no_node_meets_is_an_error(cluster, tmp_path):
    error = finish(launch(cluster, tmp_path, "--gpus-per-trial", "3"), 2).err
    assert "8 CPUs and 2 GPUs" in error and "--wait-for-nodes" in error


@pytest.mark.skipif(not CAN_HIDE, reason="needs to hide a folder from a node")
def test_a_folder_that_a_node_lacks_is_refused_before_training(cluster, private):
    assert "Give --storage" in finish(launch(cluster, private), 2).err
    assert not trials_of(Folder(private / "tiny"))


def test_it_can_wait_for_a_node(cluster, tmp_path):
    process = launch(cluster, tmp_path, "--gpus-per-trial", "3", "--wait-for-nodes", "--max-concurrent", "1")
    wait_for(lambda: trials_of(Folder(tmp_path / "tiny")), "a trial to wait", process=process)
    cluster.add(cpus=1, gpus=3)
    assert len(placed(process, tmp_path, 1)[0].gpus) == 3


@pytest.mark.skipif(not CAN_HIDE, reason="needs to hide a folder from a node")
def test_a_node_that_joins_late_without_the_folder_is_left_out(tmp_path):
    space = write_space(tmp_path, budget={"steps": 3000}, search={"trials_per_arm": 8})
    (out := tmp_path / "runs").mkdir()
    folder = Folder(out / "tiny")
    with RayCluster() as cluster:
        cluster.add(cpus=1)
        process = start("launch", "--space", space, "--out", out, "--address", cluster.address, env=cluster.env)
        wait_for(lambda: any(trial.steps for trial in trials_of(folder)), "a step", process=process)
        cluster.add(cpus=1, hidden=[out])
        finish(process)
    assert "cannot use" in process.err and "The study goes on without it" in process.err
    trials = trials_of(folder)
    assert {trial.outcome for trial in trials} <= {"completed", "pruned"}
    assert len({trial.hardware.node for trial in trials}) == 1
    assert all((folder.path / stored.path).exists() for trial in trials for stored in trial.checkpoints)
