"""A cluster of the user's, with logical GPUs."""

from collections import Counter

import pytest
import torch
from clusters import CAN_HIDE, RayCluster, stand_in_cards
from support import ROOT, finish, offspring, start, trials_of, wait_for, write_space

from study.cluster.nodes import CHECK_SECONDS
from study.record.folder import Folder
from tasks.reading.content import SMALL

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("clusters")]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder that the GPU node does not share."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(autouse=True)
def with_sound_cards(faults):
    for fault in faults.iterdir():
        fault.unlink()


@pytest.fixture(scope="module")
def cluster(private, faults):
    with RayCluster() as cluster:
        cluster.add(cpus=2)
        cluster.add(cpus=8, gpus=2, hidden=[private], env=stand_in_cards(faults))
        yield cluster


def launch(cluster, home, *flags, **changes):
    space = write_space(home, **{"budget": {"steps": 10**7}, **changes})
    return start("launch", "--space", space, "--out", home, "--address", cluster.address, *flags, env=cluster.env)


def placed(process, home, count):
    def running():
        return [trial.hardware for trial in trials_of(Folder(home / "tiny")) if trial.steps]

    wait_for(lambda: len(running()) >= count, "the trials to train", process=process)
    process.terminate()
    finish(process, 143)
    assert len(trials_of(Folder(home / "tiny"))) == count
    assert not offspring(process)
    return running()


@pytest.mark.parametrize(
    ("flags", "cards", "threads"),
    [
        (["--gpus-per-trial", "0.25", "--max-concurrent", "2"], {("0",): 1, ("1",): 1}, 1),
        (["--gpus-per-trial", "0.5"], {("0",): 2, ("1",): 2}, 1),
        (["--gpus-per-trial", "2", "--cpus-per-trial", "2"], {("0", "1"): 1}, 2),
    ],
)
def test_trials_are_packed_and_placed_as_asked(cluster, tmp_path, flags, cards, threads):
    hardware = placed(launch(cluster, tmp_path, *flags), tmp_path, sum(cards.values()))
    assert Counter(tuple(sorted(own.gpus)) for own in hardware) == cards
    assert {own.threads for own in hardware} == {threads}
    assert len({own.node for own in hardware}) == 1


def test_trials_share_a_card_as_measured_also_with_a_plugin_and_a_large_file(cluster, tmp_path):
    (tmp_path / "words.txt").write_text("one two three four five six" + " " * SMALL)
    own = {
        "plugin": str(ROOT / "examples" / "word_list.py"),
        "task": {"kind": "first_in_order", "words": "words.txt"},
        "eval": {"examples": 8},
    }
    hardware = placed(launch(cluster, tmp_path, "--cpus-per-trial", "2", **own), tmp_path, 4)
    assert Counter(tuple(each.gpus) for each in hardware) == {("0",): 2, ("1",): 2}
    assert {each.threads for each in hardware} == {2}


def test_a_request_that_no_node_meets_is_an_error(cluster, tmp_path):
    error = finish(launch(cluster, tmp_path, "--gpus-per-trial", "3"), 2).err
    assert "8 CPUs and 2 GPUs" in error
    assert "--wait-for-nodes" in error


@pytest.mark.skipif(not CAN_HIDE, reason="needs to hide a folder from a node")
def test_a_folder_that_a_node_lacks_is_refused_before_training(cluster, private):
    assert "Give --storage" in finish(launch(cluster, private), 2).err
    assert not trials_of(Folder(private / "tiny"))


ECC = "CUDA error: uncorrectable ECC error encountered"
SHORT = {"budget": {"steps": 600}, "search": {"trials_per_arm": 4}, "asha": False}


def test_a_card_that_breaks_is_named_and_left_out_and_its_trials_run_again(cluster, faults, tmp_path):
    folder = Folder(tmp_path / "tiny")
    process = launch(cluster, tmp_path, "--gpus-per-trial", "1", **SHORT | {"search": {"trials_per_arm": 500}})

    def cards_in_use():
        return {trial.hardware.gpus[0] for trial in trials_of(folder) if trial.steps}

    wait_for(lambda: len(cards_in_use()) == 2, "both cards to train", process=process)
    (faults / "0").write_text(ECC)
    notice = next(line for line in process.stderr if "known-good" in line)
    assert "The GPU 0 of the node 127.0.0.1" in notice
    assert "uncorrectable ECC" in notice
    begun = len(trials_of(folder))
    wait_for(lambda: all(trial.finished for trial in trials_of(folder)[:begun]), "its trials", process=process)
    process.terminate()
    finish(process, 143)
    assert {trial.outcome for trial in trials_of(folder)[:begun]} == {"completed"}


def test_with_every_card_broken_the_study_goes_on_on_the_cpus(cluster, faults, tmp_path):
    for card in "01":
        (faults / card).write_text(ECC)
    process = finish(launch(cluster, tmp_path, "--max-concurrent", "2", **SHORT))
    assert "No GPU can be used" in process.err
    trials = trials_of(Folder(tmp_path / "tiny"))
    assert {(trial.outcome, bool(trial.hardware.gpus)) for trial in trials} == {("completed", False)}


BUG = """
from typing import Literal

from study.plugin import Transformer, TransformerConfig


class Buggy(Transformer):
    def update(self, old, new, unroll):
        if new.shape[0] == 13 and new.requires_grad:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return new


class BuggyConfig(TransformerConfig):
    kind: Literal["buggy"] = "buggy"
    network_class = Buggy
"""


def test_a_plugins_own_cuda_error_fails_its_trial_and_bans_no_card(cluster, tmp_path):
    (tmp_path / "bug.py").write_text(BUG)
    arms = {"sound": {}, "buggy": {"plugin": "bug.py", "model": {"kind": "buggy", "width": 16}, "train.batch_size": 13}}
    space = {"arms": arms, "model": {"width": 16}, "train": {}, "budget": {"steps": 50}, "confirm": {"seeds": 1}}
    process = finish(launch(cluster, tmp_path, "--gpus-per-trial", "1", **space), 1)
    trials = {trial.arm: trial for trial in trials_of(Folder(tmp_path / "tiny"))}
    assert (trials["sound"].outcome, trials["buggy"].outcome) == ("completed", "failed")
    assert "device-side assert" in trials["buggy"].cause
    assert "left out" not in process.err


def test_beside_cards_the_launch_says_how_to_use_the_idle_cores(cluster, tmp_path):
    process = launch(cluster, tmp_path, "--max-concurrent", "2")
    placed(process, tmp_path, 2)
    assert "8 of 10 cores idle. With --gpus-per-trial 0" in process.err


def test_it_can_wait_for_a_node(cluster, faults, tmp_path):
    process = launch(cluster, tmp_path, "--gpus-per-trial", "3", "--wait-for-nodes", "--max-concurrent", "1")
    wait_for(lambda: trials_of(Folder(tmp_path / "tiny")), "a trial to wait", process=process)
    cluster.add(cpus=1, gpus=3, env=stand_in_cards(faults))
    assert len(placed(process, tmp_path, 1)[0].gpus) == 3


@pytest.mark.skipif(not CAN_HIDE, reason="needs to hide a folder from a node")
def test_a_node_that_joins_late_without_the_folder_is_left_out(tmp_path):
    space = write_space(tmp_path, budget={"steps": 1000}, search={"trials_per_arm": 500})
    (out := tmp_path / "runs").mkdir()
    folder = Folder(out / "tiny")
    with RayCluster() as cluster:
        cluster.add(cpus=1)
        process = start("launch", "--space", space, "--out", out, "--address", cluster.address, env=cluster.env)
        wait_for(lambda: any(trial.steps for trial in trials_of(folder)), "a step", process=process)
        cluster.add(cpus=1, hidden=[out])
        notice = next(line for line in process.stderr if "The study goes on without it" in line)
        begun = len(trials_of(folder))
        wait_for(lambda: sum(trial.finished for trial in trials_of(folder)) > begun, "more trials", process=process)
        process.terminate()
        finish(process, 143)
    assert "cannot use" in notice
    trials = trials_of(folder)[: begun + 1]
    assert {trial.outcome for trial in trials} <= {"completed", "pruned"}
    assert len({trial.hardware.node for trial in trials}) == 1
    assert all((folder.path / stored.path).exists() for trial in trials for stored in trial.checkpoints)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a card")
def test_ten_cores_and_one_unusable_card_run_ten_trials_at_once(tmp_path):
    with RayCluster() as cluster:
        cluster.add(cpus=8)
        cluster.add(cpus=2, gpus=1)
        process = launch(cluster, tmp_path)
        hardware = placed(process, tmp_path, 10)
    assert sorted(Counter(own.node for own in hardware).values()) == [2, 8]
    assert process.err.count("The GPUs of the node 127.0.0.1 count for nothing") == 1


def test_workers_that_scale_up_from_zero_use_their_cards_and_one_precision(tmp_path, faults):
    folder = Folder(tmp_path / "tiny")
    with RayCluster() as cluster:
        cluster.add(cpus=0)
        process = launch(cluster, tmp_path, "--wait-for-nodes", budget={"steps": 10**7})
        wait_for(lambda: trials_of(folder), "a trial to wait", process=process)
        for count, bfloat16 in enumerate([True, False], 1):
            cluster.add(cpus=1, gpus=1, env=stand_in_cards(faults, bfloat16))
            wait_for(lambda n=count: sum(bool(t.steps) for t in trials_of(folder)) == n, "a step", process=process)
        process.terminate()
        finish(process, 143)
    trained = [(trial.hardware.gpus, trial.precision) for trial in trials_of(folder) if trial.steps]
    assert trained == [(["0"], "bfloat16")] * len(trained)


@pytest.mark.skipif(not CAN_HIDE, reason="needs to hide a folder from a node")
def test_the_wait_for_nodes_ends_if_those_that_arrive_all_fail(tmp_path):
    (out := tmp_path / "runs").mkdir()
    with RayCluster() as cluster:
        cluster.add(cpus=0)
        process = launch(cluster, out, "--wait-for-nodes", "--patience", "10s")
        wait_for(lambda: trials_of(Folder(out / "tiny")), "a trial to wait", process=process)
        cluster.add(cpus=1, hidden=[out])
        finish(process, 1)
    assert "No node can train, and 1 failed their check" in process.err
    assert "Give --storage" in process.err


def test_a_node_has_as_long_for_its_check_as_ray_gives_a_runtime_env():
    from ray._private.ray_constants import DEFAULT_RUNTIME_ENV_TIMEOUT_SECONDS

    assert CHECK_SECONDS > DEFAULT_RUNTIME_ENV_TIMEOUT_SECONDS
