"""What was asked is what runs, or the launch says why not, at once and without a traceback."""

import cProfile
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    TINY,
    assert_mirrored,
    command,
    command_json,
    drive,
    finish,
    start,
    study,
    trials_of,
    wait_for,
    write_space,
)

from search_spaces.validate.space import read_space
from study.record.folder import Folder

BASE = """
budget: {steps: 10}
task: {kind: pointer, states: 8, max_hops: 2}
model: {width: 16}
"""


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        (tmp_path / "space.yaml").write_text(BASE)
        try:
            return command(capsys, "launch", "--space", "space.yaml", "--dry-run", *flags)
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["budget={flops: 1000}"], "has 1e+03 FLOPs, and one step can take"),
        (["budget={flops: 1e9}", "stages=[{share: 1}, {share: 0.001}, {share: 1}]"], "stage 1 of the arm main has"),
        (["budget={flops: 1e9}", "ladder=[0.001]"], "the arm main-budget_0.001 has 1e+06 FLOPs"),
        (["ladder=[0.01]"], "would get 0.1 steps"),
        (["arms.a={budget: {times: 0.01}}"], "would get 0.1 steps"),
        (["arms.a={budget: {times: twice, steps: 3}}"], "budget.times (set to twice) is not a known key"),
        *(
            ([setting], "is true, but it should be a number")
            for setting in (
                "budget.steps=true",
                "confirm.seeds=yes",
                "eval.examples=true",
                "eval.task.hops=true",
                "eval.test=[{hops: [2, true]}]",
                "eval.test=[{unrolls: true}]",
                "eval.test=[{exit: {confidence: true}}]",
                "stages=[{share: true}, {}]",
                "stages=[{task: {max_hops: true}}, {}]",
                "model.loop={choice: [{unrolls: 2}, {unrolls: true}]}",
                "constraints.parameters.min=true",
                "train.lr={choice: [0.1, true]}",
                "train.micro_batch=true",
                "published.scores.test/accuracy=true",
            )
        ),
        (["train.lrr=null"], "Did you mean lr?"),
        (["search.repaets=null"], "Did you mean repeats?"),
        (["model.loop.margin=2", "model.loop={kind: dynamic}"], "margin=2: another flag, an arm or a sweep replaces"),
        (["asha.first_rung=0.5", "asha=false"], "would change nothing"),
        (["published.scores.test/acuracy=0.5"], "Did you mean test/accuracy?"),
        (["published.scores.test/functoin_hops_2/accuracy=0.5"], "Did you mean test/function_hops_2/accuracy?"),
        (["published.score.test/accuracy=0.5"], "Did you mean scores?"),
        (["arms={a: {}, a-c0: {}}"], "the name of a trial of the arm a"),
        (["arms={a: {}, a-r1-s003: {}}"], "the name of a trial of the arm a"),
        (
            ["model.loop={choice: [{unrolls: 2, margin: 2}, {unrolls: 3, margin: 2}]}"],
            "margin (set to 2) has no effect",
        ),
        (["model.depth={min: 1, max: 4}"], "write {int: [1, 4]}"),
        (["model.depth={low: 2, high: 8, step: 2}"], "write {int: [2, 8], step: 2}"),
        (["model.depth=range(1, 5)"], "write {int: [1, 4]}"),
        (["model.heads=1,2,4"], "write {choice: [1, 2, 4]}"),
        (["model.width={values: [16, 32]}"], "write {choice: [16, 32]}"),
        (["train.optimizer=choice(adamw, muon)"], "write {choice: [adamw, muon]}"),
        (["train.lr={distribution: log_uniform_values, min: 1e-4, max: 1e-2}"], "write {log_uniform: [0.0001, 0.01]}"),
        (["train.lr=tune.loguniform(1e-4, 1e-2)"], "write {log_uniform: [0.0001, 0.01]}"),
        (["train.weight_decay=interval(0, 0.1)"], "write {uniform: [0, 0.1]}"),
        (["train.weight_decay=0,1"], "with a decimal point"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused(dry_run, settings, message):
    status, _, err = dry_run(*(f"--set={setting}" for setting in settings))
    assert status == 2, err
    assert message in err, err


@pytest.mark.parametrize(
    "settings",
    [
        ["arms.a={train: {curriculum: 0}}", "task.max_hops=1"],
        [
            "task.max_hops=1",
            "stages=[{}, {task: {max_hops: 3}}]",
            "model.loop.kind=aligned",
            "train.dense_supervision=true",
        ],
        [
            "model.width=8",
            "model.width=12",
            "train.lr=null",
            "model.unroll_norm=false",
            "eval.test=[{hop_token: true}]",
        ],
        ["arms={a: {}, b: {budget: {times: 2}}}", "arms.a.budget.times=3", "arms.c={}", "asha=true"],
        ["published.scores.test/cycle_hops_64/accuracy=0.4", "published.scores.test/function_hops_64/accuracy=0.4"],
    ],
)
def test_a_valid_space_is_taken(dry_run, settings):
    status, _, err = dry_run(*(f"--set={setting}" for setting in settings))
    assert status == 0, err


def test_dense_supervision_has_its_effect_in_a_later_stage(tmp_path):
    def losses(dense):
        settings = {"task": {**TINY["task"], "max_hops": 1}, "stages": [{}, {"task": {"max_hops": 3}}], "arms": None}
        model = {"width": 16, "loop": {"kind": "aligned"}}
        space = write_space(tmp_path, **settings, model=model, train={"dense_supervision": dense})
        folder = drive(space, tmp_path / str(dense))
        with folder.ledger() as ledger:
            return [point.metrics["val/loss"] for point in ledger.evaluations("main-c0")]

    with_it, without = losses(True), losses(False)
    assert with_it[0] == pytest.approx(without[0])
    assert with_it[-1] != pytest.approx(without[-1])


@pytest.mark.usefixtures("without_ray")
def test_a_stored_study_goes_on_with_what_would_refuse_a_new_one_until_it_is_edited(tmp_path, capsys, monkeypatch):
    space = write_space(tmp_path, arms={"a": {}, "a-c0": {}}, confirm={"seeds": 1}, search={"trials_per_arm": 1})
    with monkeypatch.context() as patch:
        patch.setattr("search_spaces.validate.space.check_names", lambda *_: None)
        drive(space, tmp_path, kill_after=3)
    launch = ["launch", "--space", space, "--out", tmp_path]

    status, _, err = command(capsys, *launch, "--trials", "2", "--set", "train.backend=reference")
    assert status == 0, err
    assert "A new study would be refused for this" in err
    for flags in (["--set", "arms.b={}"], ["--set", "ladder=[0.5]"], ["--name", "new"]):
        status, _, err = command(capsys, *launch, *flags)
        assert status == 2
        assert "the name of a trial of the arm a" in err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", ""], "it is empty"),
        (["--storage", ""], "it is empty"),
        (["--gpus-per-trial", "64"], "GPU on this machine"),
        (["--cpus-per-trial", "9999"], "Lower it"),
        (["--storage", "gs://bucket"], "s3://BUCKET"),
        (["--storage", "s3://[x"], "s3://BUCKET"),
        (["--storage", "~nouser/x"], "a user that this machine does not have"),
        (["--out", "~nouser/x"], "a user that this machine does not have"),
        (["--out", "space.yaml/runs"], "is no folder that you may write"),
        (["--address", "127.0.0.1:²"], "HOST:PORT"),
        (["--tracking-uri", "sqlite:///~nouser/x"], "a user that this machine does not have"),
        (["--tracking-uri", "http://127.0.0.1:²"], "no usable address"),
        (["--tracking-uri", "http://[x"], "no usable address"),
        (["--tracking-uri", "databricks"], "cannot track to databricks"),
        (["--tracking-uri", "databricks://profile"], "cannot track to databricks"),
        (["--tracking-uri", "postgresql+pg8000://127.0.0.1/x"], "pip install 'pg8000'"),
        (["--estimate", "--set", "model={width: 16384, depth: 3}"], "--estimate cannot train main on this machine"),
    ],
)
def test_the_dry_run_refuses_the_flags_that_a_launch_refuses(dry_run, flags, message):
    status, _, err = dry_run(*flags)
    assert status == 2, err
    assert message in err, err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "eval.times=3"], "has no effect here"),
        (["--set", "eval.test=[{hops: 4}]", "--set", "unrolls=2"], "would change nothing"),
        (["--data", "x", "--set", "eval.examples=2"], "would change nothing"),
        (["--data", "~nouser/x"], "a user that this machine does not have"),
    ],
)
def test_evaluate_passes_over_no_flag(finished, capsys, flags, message):
    status, _, err = command(capsys, "evaluate", finished.path, "fixed", *flags)
    assert status == 2, err
    assert message in err, err
    with pytest.raises(SystemExit):
        command(capsys, "evaluate", finished.path, "fixed", "--data", "")


def test_a_winning_default_is_shown(tmp_path, capsys):
    task = {"kind": "pointer", "states": 8, "max_hops": 1}
    model = {"width": 32, "mlp_width": {"choice": [None]}}
    folder = drive(write_space(tmp_path, task=task, model=model, train={}, arms=None, eval={"examples": 8}), tmp_path)
    assert "mlp_width=null" in command(capsys, "report", folder.path)[1]
    assert ">model.mlp_width</td>" in (folder.path / "report.html").read_text()
    command_json(capsys, "sync", folder.path)
    assert assert_mirrored(folder)["main-c0"].data.params["model.mlp_width"] == "null"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or (os.cpu_count() or 1) < 2, reason="needs CPUs to leave out")
@pytest.mark.slow
def test_a_private_ray_keeps_to_the_cpus_that_it_may_use_and_to_a_folder_that_is_shut(tmp_path):
    space = write_space(tmp_path, budget={"steps": 10**7})
    folder = Folder(tmp_path / "tiny")
    process = start(
        "launch", "--space", space, "--out", tmp_path, prefix=["taskset", "-c", min(os.sched_getaffinity(0))]
    )
    wait_for(lambda: any(trial.steps for trial in trials_of(folder)), "a step", process=process)
    [supervisor] = [each for each in psutil.Process(process.pid).children() if "private_ray" in each.cmdline()[2]]
    assert stat.S_IMODE(Path(supervisor.cwd()).stat().st_mode) == 0o700
    process.terminate()
    finish(process, 143)
    assert folder.snapshot().launches[0].workers == len(trials_of(folder)) == 1


@pytest.mark.slow
def test_a_read_only_study_has_a_report_and_a_ui_that_ends_on_ctrl_c(copied, capsys, monkeypatch):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("needs to mount a folder read-only")
    command_json(capsys, "sync", copied.path)
    home = copied.path.parent
    script = f'mount --bind {home} {home} && mount -o remount,bind,ro {home} && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", script, "sh"]
    report = Path(json.loads(study("report", copied.path, "--json", prefix=prefix).out)["report"])
    assert "<h1>" in report.read_text()
    assert not report.is_relative_to(home)
    shutil.rmtree(report.parent)
    assert "read-only" in study("sync", copied.path, prefix=prefix, status=2).err

    process = start("ui", copied.path, "--json", "--port", "0", prefix=prefix)
    try:
        address, _, token = json.loads(process.stdout.readline())["url"].partition("#")[0].partition("/?token=")
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
        assert len(assert_mirrored(copied, address)) == 15
    finally:
        process.send_signal(signal.SIGINT)
        finish(process, 130)


_MEASURED = """
import re, sys
from study.cli import main
status = main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())  # ru_maxrss would count the parent's
print(status, int(peak[1]) // 1024)
"""


def megabytes(*arguments):
    """The peak memory of a command whose data may take no more than 2 GB."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    words = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, preexec_fn=limit)
    assert result.stdout.split()[-2:-1] == ["0"], result.stderr
    return int(result.stdout.split()[-1])


@pytest.mark.slow
def test_the_memory_of_scoring_does_not_grow_with_the_hops(finished):
    def peak(examples, hops):
        settings = ("--set", f"eval.examples={examples}", "--set", f"task.hops={hops}")
        return megabytes("evaluate", finished.path, "fixed", *settings)

    allowed = peak(10240, 10) + 100
    assert peak(10240, 10_100) < allowed
    assert peak(2048, 100_000) < allowed


def test_the_dry_run_makes_few_calls_for_each_hop_count(tmp_path):
    def calls(hops):
        with cProfile.Profile() as profile:
            read_space(write_space(tmp_path, task={**TINY["task"], "max_hops": hops}))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(640) < 10 * calls(64)
    assert megabytes("launch", "--space", write_space(tmp_path), "--set", "task.max_hops=4096", "--dry-run") < 1000


@pytest.mark.parametrize("train", [{"ema": 0.9}, {"segments": 4, "batch_size": 256, "dense_supervision": True}])
def test_the_dry_runs_bound_on_the_disk_holds(tmp_path, capsys, train):
    model = {"width": 64, "loop": {"unrolls": 2}}
    settings = {"model": model, "train": train, "arms": None, "asha": False, "confirm": {"seeds": 1}}
    space = write_space(tmp_path, **settings, budget={"steps": 2})
    bound = command_json(capsys, "launch", "--dry-run", "--space", space)["most_bytes"]
    [trial] = trials_of(drive(space, tmp_path))
    assert 0.8 * bound < sum(checkpoint.size for checkpoint in trial.checkpoints) <= bound
