"""The manual's example of a task and a model of one's own, and the Python interface."""

import json
import re
import shutil
import subprocess
import sys

import polars as pl
import pytest
from support import ROOT, code_blocks, command, command_json, drive, study, substance

from search_spaces.validate.space import read_space
from study import api
from tasks.errors import BadInput

PLUGIN, SPACE, RELU, RELU_SPACE, SHARP = code_blocks("extending.md", "python|yaml")
[NOTEBOOK] = code_blocks("python.md", "python")


def example(home, old="", new="", name="parity.py"):
    assert old in PLUGIN
    (home / name).write_text(PLUGIN.replace(old, new, 1))
    (home / "parity.yaml").write_text(SPACE.replace("parity.py", name))
    return home / "parity.yaml"


def python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, timeout=400)


@pytest.mark.slow
def test_the_example_runs_beside_files_with_our_packages_names_and_needs_no_original(tmp_path):
    (home := tmp_path / "home").mkdir()
    example(home, name="models.py")
    (home / "tasks").mkdir()
    (home / "tasks" / "__init__.py").write_text("raise SystemExit('the wrong tasks')")
    result = json.loads(study("launch", "--space", "parity.yaml", "--json", cwd=home).out)
    assert result["arms"]["mlp"]["mean"] > 0.8
    assert result["arms"]["mlp"]["shortcut_name"] == "last_bit"
    moved = shutil.move(home / "runs", tmp_path)
    shutil.rmtree(home)
    code = f"""
import study.api as api
found = api.open_study("{moved}/parity")
print(type(found.load_model("mlp").network).__name__, found.report().name)
"""
    assert python(code, tmp_path).stdout == "Network report.html\n"
    [model] = [
        path
        for path in tmp_path.glob("runs/artifacts/*/models/*/artifacts")
        if b"looped_mlp" in next(path.rglob("*.safetensors")).read_bytes()
    ]
    code = f"import mlflow; print(mlflow.pyfunc.load_model({str(model)!r})._model_impl.config.model.kind)"
    assert python(code, tmp_path).stdout == "looped_mlp\n"


def test_check_passes_the_example_and_its_space(tmp_path, capsys):
    space = example(tmp_path)
    assert command_json(capsys, "check", tmp_path / "parity.py")["problems"].keys() == {"parity", "looped_mlp"}
    assert command(capsys, "check", space)[:2] == (0, "transformer: 13 of 13 checks pass\nmlp: 13 of 13 checks pass\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count(1) % 2", "count(1) % 3", "targets are the solvers: encode gives"),
        (
            "    def build",
            "    def flops(self, *_):\n        return 5\n\n    def build",
            "FLOPs an example, and it says",
        ),
        ("    def build", "    def parameters(self, _):\n        return 5\n\n    def build", "parameters, and says"),
        ("[:, :, None]", "", "logits have the shape"),
        ("problem.bits.count", "problem.bit.count", "parity.py, line 28: AttributeError"),
    ],
)
def test_check_names_a_fault(tmp_path, capsys, old, new, message):
    example(tmp_path, old, new)
    status, out, _ = command(capsys, "check", tmp_path / "parity.py")
    assert status == 1
    assert message in out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torch as\n", r"parity\.py, line 3: SyntaxError"),
        ("import torch\n", "import nowhere\n", r"parity\.py, line 3: ModuleNotFoundError"),
        ("def solve(", "def solved(", "Parity lacks solve"),
        ('["parity"] = "parity"', '["lego"] = "lego"', "a kind that no other has"),
        ("length: int", "size: int", r"task\.length .*is not a known key"),
        ("Field(10, ge=2", "Field(12, ge=12", r"parity\.yaml, line 4: task\.length is 10, but it should be greater"),
        ("draws.integers", "draws.integer", r"parity\.py, line 22: AttributeError"),
        (PLUGIN, "x = 1", "defines no Task"),
        (", keepdim=True", "", r"A method in parity\.py returns something of the wrong type or shape"),
        ("return Layout", "Layout", r"A method in parity\.py returns"),
    ],
    ids=range(10),
)
def test_a_broken_plugin_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=message):
        read_space(example(tmp_path, old, new))


def test_a_network_with_dropout_and_tied_modules_continues_exactly(tmp_path):
    old = "    def forward(self, inputs, unrolls, every_unroll=False):\n"
    old += "        states = [self.embed(inputs.tokens).flatten(1)]"
    new = "        self.again, self.drop = self.step, nn.Dropout(0.5)\n" + old.replace("[self.", "[self.drop(self.")
    space = example(tmp_path, old, new.replace("(1)]", "(1))]"))
    flags = ["arms.transformer=null", "budget.steps=8", "eval.examples=8", "confirm.seeds=1", "search.trials_per_arm=1"]
    whole = drive(space, tmp_path / "whole", flags)
    drive(space, tmp_path, flags, kill_after=6)
    assert substance(drive(space, tmp_path, flags)) == substance(whole)
    assert whole.snapshot().trial("mlp").scores


@pytest.mark.slow
def test_the_notebook_example_runs_and_is_told_of_a_hidden_file(tmp_path):
    (tmp_path / "models.py").write_text("")
    result = python(NOTEBOOK, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "models.py has the name of one of this tool's packages" in result.stderr
    assert "no clear difference" in result.stdout
    assert re.search(r"\n\[\d+\]\n$", result.stdout)
    assert "models.py is imported as models" in python("import models, study", tmp_path).stderr


def test_a_study_as_frames_and_models(copied):
    found = api.open_study(copied.path)
    assert found.report().exists()
    assert found.state() == "finished"
    assert found.trials().equals(pl.read_parquet(copied.path / "trials.parquet"))
    assert found.metrics().equals(pl.read_parquet(copied.path / "metrics.parquet"))
    model, frame = (
        found.load_model("looped", step=4),
        pl.DataFrame({"table": [[1, 2, 0]] * 2, "start": [0, 1], "hops": [1, 2]}),
    )
    assert model.settings["model.loop.kind"] == "aligned"
    assert model.predict(frame) == model.predict(frame.to_dicts())
    assert model.predict(frame.with_columns(unrolls=pl.Series([None, 2.0])))[0] == model.predict(frame)[0]
    with pytest.raises(api.BadInput, match=r"Did you mean lr\?"):
        api.load_space("iso_flop", settings={"train.lrr": 1})


def test_the_public_names():
    from study import plugin

    manual = "".join((ROOT / "docs" / page).read_text() for page in ("extending.md", "python.md"))
    assert all(name in manual for name in plugin.__all__)
    assert all(f"`{name}" in manual and hasattr(api, name) for name in api.__all__)
    assert {"IGNORE", "Answers", "Batch", "Draws", "Inputs", "Layout", "ModelConfig", "Sizes", "Task"} <= {
        *vars(plugin)
    }
