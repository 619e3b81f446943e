"""Real launches: Ray, Optuna, MLflow and signals."""

import ipaddress
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys

import pytest
import torch
from support import (
    TINY,
    assert_mirrored,
    await_end,
    command,
    command_json,
    drive,
    finish,
    free_port,
    start,
    study,
    substance,
    trials_of,
    wait_for,
    workers,
    write_space,
)

from study.record.folder import Folder

KILLS = int(os.environ.get("STUDY_TEST_KILLS", "2"))
# Long enough for a signal to land inside a trial.
SLOW = {"budget": {"steps": 800}, "search": {"trials_per_arm": 4, "startup_trials": 2}, "confirm": {"seeds": 1}}


def test_a_launch_leaves_its_files_and_says_what_it_found(smoke):
    folder, process, _ = smoke
    files = {
        "ledger.db",
        "space.yaml",
        "trials.parquet",
        "metrics.parquet",
        "summary.csv",
        "verdicts.csv",
        "scaling.csv",
        "report.html",
    }
    assert files <= {path.name for path in folder.path.iterdir()}
    assert len(trials_of(folder)) == 64
    assert all(trial.finished for trial in trials_of(folder))
    assert all(words in process.out for words in ("test/accuracy", "best shortcut", "ASHA stopped", "study ui runs/"))
    assert all(
        re.match(r"Starting|No finding is possible|\d+ of 64 trials|Writing", line) for line in process.err.splitlines()
    ), process.err


def test_mlflow_holds_the_whole_study(smoke):
    folder = smoke[0]
    runs = assert_mirrored(folder)
    assert re.fullmatch(
        r"looped-s001 unrolls=\d width=\d+ heads=\d depth=\d lr=\S+ dense\S+", runs["looped-s001"].info.run_name
    )
    tags = runs["fixed-c0"].data.tags
    assert tags["hardware.threads"] == "1"
    assert tags["hardware.device"]
    assert tags["code_version"].startswith("0.")
    assert list(folder.path.parent.glob(f"artifacts/*/{runs[None].info.run_id}/artifacts/report.html"))


def test_a_trial_from_a_worker_replays_exactly(smoke, capsys):
    assert command_json(capsys, "replay", smoke[0].path, "aligned")["identical"]


def test_a_launch_keeps_to_loopback(smoke):
    if not (trace := smoke[2] / "trace").exists():
        pytest.skip("needs strace")
    text = trace.read_text(errors="replace")
    addresses = {ipaddress.ip_address(found) for found in re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', text)}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    assert "htons(53)" not in text


def test_a_launch_leaves_no_process_and_nothing_of_rays_in_the_home(smoke):
    _, process, home = smoke
    await_end(process)
    assert not list((home / "home").glob("*ray*"))
    assert not (home / "mlruns").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--space", "iso_flops"], "Did you mean iso_flop?"),
        (["--scale", "smok"], "Did you mean smoke?"),
        (["--set", "train.lrr=1"], "Did you mean lr?"),
        (["--set", "model.heads=7"], "no valid configuration"),
        (["--set", "train.lr={uniform: [2, 1]}"], "wrong way round"),
        (["--gpus-per-trial", str(torch.cuda.device_count() + 1)], "GPU on this machine"),
        (["--cpus-per-trial", "9999"], "Lower it"),
        (["--name", "../up"], "cannot name a study"),
        (["--storage", "gs://bucket"], "s3://BUCKET"),
        (["--storage", "s3://key:secret@bucket"], "takes no credentials"),
        (["--address", "http://127.0.0.1:8265"], "ray job submit"),
        (["--address", "127.0.0.1:{port}"], "No Ray cluster answers"),
        (["--out", "x/" * 300], "SQLite cannot work"),
    ],
)
def test_bad_input_starts_nothing(capsys, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    flags = [flag.replace("{port}", str(free_port())) for flag in flags]
    status, _, err = command(capsys, "launch", "--space", "iso_flop", *flags)
    assert status == 2
    assert message in err
    assert not list(tmp_path.iterdir())


def test_without_bash_a_launch_says_so_and_does_not_hang(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, err = command(capsys, "launch", "--space", "path_star")
    assert status == 2
    assert "bash, which is not on the PATH" in err
    assert not list(tmp_path.iterdir())


def test_the_launch_module_is_the_launch_command():
    result = subprocess.run(
        [sys.executable, "-m", "study.launch", "--space", "x", "--time-limit", "2"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "Write it like 90s" in result.stderr


def work_done(folder):
    return sum(len(trial.checkpoints) for trial in trials_of(folder))


@pytest.mark.slow
def test_signals_and_kills_lose_nothing(tmp_path):
    """One study through three signals, a dead worker and SIGKILLs, against one that was never disturbed."""
    size = {**SLOW, "search": {**SLOW["search"], "trials_per_arm": 4 + KILLS // 2}}
    in_segments = {"model": {"input_injection": True}, "train": {"segments": 7, "refill": True, "ema": 0.9}}
    arms = {"carried": in_segments, "looped": TINY["arms"]["looped"]}
    space, generator = write_space(tmp_path, **size, arms=arms), random.Random(0)
    reference = drive(space, tmp_path / "reference")
    out = "~/my runs/ünï/" + "deep/" * 40
    folder = Folder(tmp_path / out[2:] / "tiny")
    arguments = ("launch", "--space", space.name, "--out", out, "--max-concurrent", "1")

    def training():
        before, process = work_done(folder), start(*arguments, cwd=tmp_path, env={"HOME": str(tmp_path)})
        wait_for(lambda: work_done(folder) > before, "a new checkpoint", process=process)
        return process

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        process = training()
        os.killpg(process.pid, number)  # as a terminal or a scheduler does
        assert "same command continues" in finish(process, 128 + number).err
        await_end(process)
        assert all(t.finished or t.steps in (0, t.checkpoints and t.checkpoints[-1].step) for t in trials_of(folder))
        assert_mirrored(folder)

    for _ in range(KILLS):
        process = training()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(generator.uniform(0, 0.8 if KILLS < 10 else 0.5))
        process.kill()
        finish(process, -signal.SIGKILL)
        await_end(process)
        assert folder.snapshot().state == "interrupted"

    process = training()
    [worker] = wait_for(lambda: workers(process), "the worker", process=process)  # Ray keeps rewriting its title
    worker.kill()
    assert "is running" in study(*arguments, cwd=tmp_path, env={"HOME": str(tmp_path)}, status=2).err
    finish(process)
    assert substance(folder) == substance(reference)
    assert_mirrored(folder)


@pytest.mark.slow
def test_a_time_limit_stops_with_a_checkpoint_while_mlflow_hangs(tmp_path):
    space = write_space(tmp_path, budget={"steps": 10**7})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://ada:hunter2hunter2@127.0.0.1:{silent.getsockname()[1]}"
        for limit in ("30s", "2m"):  # a busy machine can spend the first on starting
            arguments = ("launch", "--space", space, "--out", tmp_path, "--time-limit", limit, "--json")
            process = study(*arguments, env={"MLFLOW_TRACKING_URI": uri, "MLFLOW_HTTP_REQUEST_TIMEOUT": "3"})
            if trained := [trial for trial in trials_of(Folder(tmp_path / "tiny")) if trial.steps]:
                break
    assert json.loads(process.out)["state"] == "interrupted"
    assert "time limit" in process.err
    assert "study sync" in process.err
    assert trained
    assert all(trial.checkpoints[-1].step == trial.steps for trial in trained)
    kept = b"".join(path.read_bytes() for path in (tmp_path / "tiny").rglob("*") if path.is_file())
    assert b"hunter2" not in kept + process.err.encode()


@pytest.mark.slow
def test_a_full_disk_stops_the_study_and_leaves_a_sound_ledger(tmp_path, finished):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small disk")
    (disk := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size=500k none {disk} && "$@"; status=$?; cp -r {disk} {tmp_path}/saved; exit $status'
    space = write_space(tmp_path)
    arguments = ("launch", "--space", space, "--out", disk, "--max-concurrent", "1")
    process = study(*arguments, prefix=["unshare", "-rm", "sh", "-c", script, "sh"], status=1)
    assert "free some space" in process.err
    assert "Traceback" not in process.err
    assert trials_of(Folder(tmp_path / "saved" / "tiny"))
    assert substance(drive(space, tmp_path / "saved")) == substance(finished)
