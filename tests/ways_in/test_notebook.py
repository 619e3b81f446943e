"""The tool as a library: in a notebook, and in a process that has set things up for itself."""

import os
import re
import signal
import subprocess
import sys

import nbclient
import nbformat
import polars as pl
import pytest
import torch
from support import ROOT, trials_of, wait_for, write_space

from study import api
from study.cluster.private_ray import LOOPBACK_ENVIRONMENT
from study.record.folder import Folder

CHASES = [{"table": [(3 * i + row) % 6 for i in range(6)], "start": row % 6, "hops": 1 + row % 3} for row in range(600)]


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_its_progress(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    first, grown, _, by_hops, inside, patched = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "8 of 8 trials ended" in first[0].data["text/html"]
    assert "looped" in first[-1].data["text/plain"]
    assert "8 finished trials kept" in grown[0].data["text/plain"]
    assert "aligned" in grown[-1].data["text/html"]
    assert "loops: finished" in grown[-1].data["text/html"]
    assert "shape: (3, 2)" in by_hops[0].data["text/plain"]
    assert "states: [3, 1, 9, 24]" in "".join(each.text for each in inside)
    assert re.search(r"unpatched: 1 the other chase: 4\npatched .*4", "".join(each.text for each in patched))
    assert not [
        output for cell in notebook.cells for output in cell.get("outputs", []) if output.get("name") == "stderr"
    ]


_STATE = """
import logging, os, signal, sys, warnings
import matplotlib, optuna, torch
from study import api

def state():
    loggers = [logging.getLogger(name) for name in ("", "optuna", "mlflow", "ray", "urllib3")]
    return (
        dict(os.environ), os.getcwd(), list(sys.path), list(warnings.filters), dict(matplotlib.rcParams),
        [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled(),
    )
"""


def run(code, home, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=home,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_two_launches_leave_the_process_as_it_was(tmp_path):
    write_space(tmp_path, search={"trials_per_arm": 6}, confirm={"seeds": 1})
    code = """
api.launch("tiny.yaml", name="first").report()  # libraries add filters of warnings as they are imported
before = state()
study = api.launch("tiny.yaml", name="second")
study.report(), study.examples("looped"), study.load_model("looped")
assert [place for place, pair in enumerate(zip(before, state())) if pair[0] != pair[1]] == []
assert environment == dict(os.environ)
print(study.state())
"""
    assert run(f"{_STATE}\nenvironment = dict(os.environ)\n{code}", tmp_path) == "finished\n"


@pytest.mark.slow
def test_a_launch_works_on_the_ray_and_in_the_mlflow_store_that_the_caller_has_set_up(tmp_path):
    write_space(tmp_path, search={"trials_per_arm": 1}, confirm={"seeds": 1})
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    code = """
import mlflow, ray
from study import api
from study.record.folder import Folder
ray.init(num_cpus=1, include_dashboard=False)
mlflow.set_tracking_uri("sqlite:///theirs.db")
with mlflow.start_run() as own:
    study = api.launch("tiny.yaml")
    assert mlflow.active_run().info.run_id == own.info.run_id
nodes = {trial.hardware.node for trial in Folder(study.path).snapshot().trials}
print(nodes == {ray.nodes()[0]["NodeID"][:8]}, ray.get(ray.remote(lambda: 7).remote()))
print(len(mlflow.search_runs(experiment_names=["tiny"])))
"""
    assert run(code, tmp_path, HOME=str(tmp_path), **LOOPBACK_ENVIRONMENT) == "True 7\n5\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_launch_winds_down_when_its_caller_is_interrupted_or_killed(tmp_path, number):
    write_space(tmp_path, budget={"steps": 10**7})
    code = "import signal; from study import api; signal.signal(2, signal.default_int_handler); api.launch('tiny.yaml')"
    folder = Folder(tmp_path / "runs" / "tiny")
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as caller:
        wait_for(lambda: any(trial.steps for trial in trials_of(folder)), "a step", process=caller)
        caller.send_signal(number)
        _, err = caller.communicate(timeout=120)
    wait_for(lambda: not folder.running(), "the launch to end")
    assert folder.snapshot().launches[-1].state == "interrupted"
    assert trials_of(folder)[0].checkpoints
    assert err.strip().endswith("KeyboardInterrupt") == (number == signal.SIGINT)


def test_bad_input_reaches_the_caller_as_such(tmp_path):
    with pytest.raises(api.BadInput, match=r"--redo names loopd, which is not an arm\. Did you mean looped"):
        api.launch(write_space(tmp_path), out=tmp_path, redo="loopd")


def test_logits_and_states_have_a_row_for_each_unroll_and_agree_with_predict(finished):
    model = api.open_study(finished.path).load_model("looped")
    margin = model.settings["model.loop.margin"]
    logits = model.logits(CHASES)
    states = model.states(pl.DataFrame(CHASES), unrolls=2)
    assert logits.shape == (3 + margin, 600, 1, 6)
    assert states.shape == (2, 600, 8, 16)
    assert not states.requires_grad
    torch.testing.assert_close(model.network.head(model.network.head_norm(states[:, :, -1:])), logits[:2])
    answers = [int(logits[chase["hops"] + margin - 1, row].argmax()) for row, chase in enumerate(CHASES)]
    assert model.predict(CHASES) == answers
    assert model.predict(CHASES[7]) == answers[7:8]


def test_a_verdict_is_a_sentence(finished):
    [sentence] = api.open_study(finished.path).verdicts()
    assert sentence.startswith("At 8 steps, there is no clear difference between the configuration found for ")


def test_predict_works_in_batches(finished):
    model = api.open_study(finished.path).load_model("fixed")
    calls = []
    with model.network.register_forward_hook(lambda *_: calls.append(1)):
        model.predict(CHASES)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([CHASES[0], {**CHASES[0], "start": 6}], "Example 2: a table of 6 entries"),
        ([{**CHASES[0], "hops": 10**30}], "Example 1"),
        ([{**CHASES[0], "table": [[1], 2]}], "Example 1"),
        ([{**CHASES[0], "unroll": 3}], "unroll is not a known key"),
        ([{**CHASES[0], "unrolls": True}], "unrolls should be a whole number"),
        ([{**CHASES[0], "unrolls": float("inf")}], "unrolls should be a whole number"),
        ([[1, 2]], "it is a list, and should be a dict"),
        (None, "should be a data frame or a list of dicts"),
        ("table", "should be a data frame or a list of dicts"),
    ],
)
@pytest.mark.parametrize("method", ["predict", "logits", "states"])
def test_bad_examples_are_bad_input(finished, method, examples, message):
    with pytest.raises(api.BadInput, match=message):
        getattr(api.open_study(finished.path).load_model("fixed"), method)(examples)


@pytest.mark.parametrize("name", [None, "cycle_hops_5", "function_hops_2"])
def test_the_examples_of_a_slice_give_its_score(finished, name):
    study = api.open_study(finished.path)
    frame = study.examples("looped", name)
    score = finished.snapshot().trial("looped").scores["/".join(filter(None, ["test", name, "accuracy"]))]
    assert frame.columns[:4] == ["input", "target", "answer", "correct"]
    assert (len(frame), frame["correct"].mean()) == (score.examples, pytest.approx(score.value))
    assert study.load_model("looped").predict(frame["input"].to_list()) == frame["answer"].to_list()
    assert frame["correct"].equals(frame["target"] == frame["answer"], check_names=False)
    with pytest.raises(api.BadInput, match=r"Did you mean cycle_hops_5\?"):
        study.examples("looped", "cycle_hop_5")
