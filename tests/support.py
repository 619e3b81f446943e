"""What the tests share: a tiny space, and ways to run a study with and without Ray."""

import atexit
import functools
import json
import os
import pickle
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from sources import write_source

from search_spaces.spec.region import Region
from search_spaces.spec.trial import TrialConfig
from study import cli
from study.analysis.finding import Part
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.analysis.widths import next_repeat
from study.cluster.attempt import Attempt
from study.record.entries import Hardware, Launch
from study.record.folder import Folder
from study.record.names import mlflow_name
from study.record.standings import finalist, standings
from study.report.export import export
from study.report.wording import paragraphs
from study.search.planner import Planner
from study.session.options import Options
from study.session.runner import adopt, open_study
from study.tracking.mirror import STATUS
from study.tracking.store import Store, find_experiment
from study.training.checkpoint import Checkpoint, build_model
from study.training.trainer import Trainer
from tasks.draws import Draws
from tasks.reading.data_file import DataFile
from tasks.reading.files import Files

ROOT = Path(__file__).resolve().parents[1]

TINY = {
    "budget": {"steps": 8},
    "task": {"kind": "pointer", "states": 6, "max_hops": 3},
    "eval": {"examples": 48, "times": 4, "test": [{"mapping": "cycle", "hops": [4, 5]}]},
    "model": {"width": 16, "heads": {"choice": [2, 3, 4]}},
    "train": {"batch_size": 16, "lr": {"log_uniform": [1e-3, 3e-2]}},
    "arms": {
        "fixed": {"model": {"depth": 2}},
        "looped": {"model": {"loop": {"kind": "aligned", "margin": {"int": [0, 1]}}}, "train": {"optimizer": "muon"}},
    },
    "search": {"trials_per_arm": 5, "startup_trials": 2},
    "confirm": {"seeds": 2},
}


def what_it_needs(name):
    """The settings without which a shipped space does not load, or would load a tokenizer from the network."""
    corpus = ROOT / "tests" / "fixtures" / "public_surface.txt"
    text = [f"train.data={corpus}", "task.held_out=0.1"]
    if name == "retrofit":
        return [*text, f"model.source={_deep_source()}"]
    return [*text, "task.tokenizer=characters"] if name in ("looped_lm", "loop_worth") else []


@functools.cache
def _deep_source():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return write_source(Path(folder.name, "deep"), layers=30, max_position_embeddings=1024)


def write_space(folder, name="tiny", **changes):
    path = Path(folder) / f"{name}.yaml"
    path.write_text(yaml.safe_dump({**TINY, **changes}, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return path


def code_blocks(page, languages):
    """The code blocks in these languages on a page of the manual."""
    return re.findall(rf"```(?:{languages})\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def configure(dense=False, task=None, train=(), frozen=(), **model):
    return TrialConfig(
        task=task or {"kind": "pointer", "states": 7, "max_hops": 3},
        model={"width": 24, "zero_init": False, **model},
        train={"batch_size": 6, "dense_supervision": dense, **dict(train)},
        stages=[{"freeze": frozen}] if frozen else [],
        budget={"steps": 1},
    )


def batch_of(config):
    levels = config.task.levels()
    return config.task.encode(config.task.draw(Draws.at(0, "train", 0, 6), levels), config.layout, levels)


def data_file(content, name="file", files=None):
    files = files or Files()
    return DataFile.among(files, files.add_content(content.encode() if isinstance(content, str) else content, name))


def parse_examples(task, content, name):
    return task.examples_in(data_file(content, name))


def randomized(config):
    """Norms and unroll embeddings start at values that would hide a mistake."""
    model = build_model(config, 0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def resumed_at_every_step(make_trainer):
    """The results of a trial that is stored and restored after each step, and its last checkpoint."""
    results = []
    trainer = make_trainer()
    while not (results and results[-1].outcome):
        result = trainer.advance(lambda: True)
        if result.metrics:
            results.append(result)
        data = trainer.checkpoint().to_bytes()
        trainer = make_trainer()
        trainer.restore(Checkpoint.from_bytes(data))
    return results, data


class Killed(Exception):
    pass


def train_here(planner, kill_after=None, tamper=None, patient=False):
    hardware, updates = Hardware(device="cpu", threads=1, torch=str(torch.__version__)), 0
    while job := planner.next_job():
        job = pickle.loads(pickle.dumps(job))
        attempt = Attempt(job, torch.device("cpu"), hardware, Files(job.storage, trusted=job.plugins))
        while True:
            update = attempt.advance()
            if (updates := updates + 1) == kill_after:
                raise Killed
            if update.capture_failed:
                planner.go_on_without_graphs(job.trial, update)
                break
            if patient and update.storage_error:
                continue
            if not planner.record(job.trial, tamper(job, update) if tamper else update):
                break
    return True


def drive(space, out, settings=(), scale=None, name="tiny", kill_after=None, tamper=None, redo=()):
    """Runs the real planner, trainer and ledger, one trial at a time, in this process.

    `kill_after` drops that update and all after it, as a SIGKILL would.
    """
    folder = Folder(Path(out) / name)
    folder.path.mkdir(parents=True, exist_ok=True)
    reading = Options(space, scale, tuple(settings), out, name).read()
    ledger, plan = open_study(folder, reading, redo=redo)
    with closing(ledger), suppress(Killed):
        plan.study.home = str(folder.path)
        adopt(plan, reading, folder, ledger)
        train_here(Planner(ledger, folder.places(plan.study), next_repeat), kill_after, tamper)
        ledger.put_launch(Launch(started=time.time(), ended=time.time(), command="-", code="-", state="finished"))
    return folder


def answer(folder):
    return paragraphs(Findings(Results(folder)).of(Part.ANSWER))


def statements(folder):
    """All that the report says of a study, outside its sections."""
    return paragraphs(Findings(Results(folder)).all)


def report_page(folder):
    return export(Findings(Results(folder))).read_text(encoding="utf-8")


def substance(folder):
    """All of a study that must not depend on interruptions."""
    with folder.ledger() as ledger:
        trials = [
            (t.id, t.seed, t.origin, t.config, t.outcome, t.steps, t.flops, t.objective, t.rungs, t.scores)
            for t in ledger.trials()
        ]
        return trials, [(e.trial, e.step, e.stage, e.flops, e.metrics) for e in ledger.evaluations()]


NEWER_MEASURES = ("inference_flops", "state_norm", "state_change")
"""A trial that a release has scored lacks them on some slices."""


def assert_as_if_afresh(folder, rounding=0, lacking=()):
    """Each trial that counts has the scores that its point and seed give in the last space, with new donors."""
    snapshot = folder.snapshot()
    study = snapshot.study
    counting = {trial.id: trial for trial in snapshot.trials if not trial.superseded and trial.arm in study.contenders}

    @functools.cache
    def afresh(trial_id):
        trial = counting[trial_id]
        config = Region(study.contenders[trial.arm].arm, snapshot.files).config(trial.point)

        def read_donor(source):
            [donor] = {each.trial for each in trial.donors if each.arm == source.arm}
            assert counting[donor].seed == trial.seed or trial.phase == "search"
            return afresh(donor)[1][source.at]

        assignment = replace(study.assignment(trial), config=config.model_dump(mode="json"))
        trainer = Trainer(assignment, torch.device("cpu"), snapshot.files, read_donor)
        lent = {}
        for result in trainer.run():
            lent |= dict.fromkeys(result.borrowed_at, trainer.checkpoint().to_bytes())
            if result.step >= trial.steps:
                break
        return result, lent

    for trial in counting.values():
        result, _ = afresh(trial.id)
        assert trial.objective == pytest.approx(result.metrics[study.objective.name], rel=rounding, abs=0), trial.id
        scores = {
            name: score for name, score in result.scores.items() if name in trial.scores or not name.endswith(lacking)
        }
        assert trial.scores.keys() == scores.keys(), trial.id
        for name, score in scores.items():
            assert trial.scores[name].value == pytest.approx(score.value, rel=1e-5), (trial.id, name)
            assert trial.scores[name].examples == score.examples, (trial.id, name)
    for row in standings(study, snapshot.trials):
        assert len(row.scored) == row.confirm_planned
        for trial in row.scored if row.search else ():
            own = [each for each in row.search if each.search == trial.search]
            assert trial.config_id == finalist(own, study).config_id


def command(capsys, *arguments):
    """Runs a command in this process, and returns its status, output and errors."""
    status = cli.main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def command_json(capsys, *arguments):
    status, out, err = command(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def start(*arguments, cwd=None, env=None, prefix=()):
    """Starts a command as a process, with a mark by which its descendants can be found."""
    mark = uuid.uuid4().hex
    merged = {**os.environ, **(env or {}), "STUDY_TEST_MARK": mark}
    process = subprocess.Popen(
        [*map(str, prefix), sys.executable, "-m", "study", *map(str, arguments)],
        cwd=cwd,
        env={name: value for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    process.mark = mark
    return process


def finish(process, status=0, timeout=400):
    try:
        process.out, process.err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, process.err
    assert "Traceback" not in process.err or status == 1, process.err
    return process


def study(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def offspring(process):
    """The living processes that a command started."""
    found = []
    for candidate in psutil.process_iter():
        with suppress(psutil.Error):
            if candidate.environ().get("STUDY_TEST_MARK") == process.mark:
                found.append(candidate)
    return found


def workers(process):
    return [
        found
        for found in psutil.process_iter(["cmdline"])
        if "Trainable" in " ".join(found.info["cmdline"] or ()) and found in offspring(process)
    ]


def wait_for(condition, what, seconds=180, process=None):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        assert process is None or process.poll() is None, f"it ended before {what}: {process.communicate()}"
        time.sleep(0.05)
    return value


def await_end(process):
    wait_for(lambda: not offspring(process), "the processes to end", seconds=10)


def trials_of(folder):
    if not folder.ledger_path.exists():
        return []
    with folder.ledger() as ledger:
        return ledger.trials()


def text_of(pdf):
    return subprocess.run(["pdftotext", "-layout", pdf, "-"], capture_output=True, text=True, check=True).stdout


_PORTS = iter(random.Random().sample(range(20_000, 32_000), 12_000))  # below those that the system gives out


def free_port():
    """Never the same twice, as a server may not have taken the last one yet."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def artifacts_of(client, run, folder=None):
    """The client's own listing fails on a server of MLflow 2."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    repository = get_artifact_repository(run.info.artifact_uri, tracking_uri=client.tracking_uri)
    return [Path(file.path).name for file in repository.list_artifacts(folder)]


def assert_mirrored(folder, uri=None, checkpoints=True):
    """The store holds exactly the ledger's trials, metrics and checkpoints. Returns its runs by trial."""
    client, snapshot = Store.choose(folder.path.parent, uri).client(), folder.snapshot()
    runs = client.search_runs([find_experiment(client, snapshot.study, snapshot.launches)])
    [parent] = [run for run in runs if "trial" not in run.data.tags]
    children = {run.data.tags["trial"]: run for run in runs if run is not parent}
    assert len(children) == len(runs) - 1
    assert children.keys() == {trial.id for trial in snapshot.trials}
    assert parent.info.status == STATUS[snapshot.state]
    with folder.ledger() as ledger:
        for trial in snapshot.trials:
            run, curve = children[trial.id], ledger.evaluations(trial.id)
            assert run.info.run_id == ledger.run_ids()[trial.id]
            assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
            assert (run.info.status, run.data.tags["outcome"]) == (STATUS[trial.outcome], trial.outcome)
            assert run.data.params["train.lr"] == str(trial.settings["train.lr"])
            last = {
                mlflow_name(name): value
                for point in curve
                for name, value in {**point.metrics, "flops": point.flops}.items()
            }
            assert run.data.metrics == last
            history = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "val/loss"))
            assert history == [
                (point.step, point.metrics["val/loss"]) for point in curve if "val/loss" in point.metrics
            ]
            if not checkpoints:
                continue
            files = artifacts_of(client, run, "checkpoints")
            lasting = trial.checkpoints if trial.finished or snapshot.study.space.checkpoints.keep == "all" else []
            assert sorted(files) == [
                Path(checkpoint.path).name for checkpoint in lasting if not checkpoint.for_recovery
            ]
    return {**children, None: parent}
