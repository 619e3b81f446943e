"""A user's model: counted for them, made of our blocks, in several files, and checked before it trains."""

import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, command, command_json, drive, study, substance, trials_of
from test_plugin import PLUGIN, RELU, RELU_SPACE, SHARP, SPACE, example

from search_spaces.spec.schema import Eval
from search_spaces.validate.space import read_space
from study import api
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.errors import BadInput

QUICK = ["arms.transformer=null", "budget.steps=8", "eval.examples=8", "confirm.seeds=1", "search.trials_per_arm=1"]
FORMULAS = """
    def parameters(self, sizes):
        width = self.per_token * sizes.length
        return sizes.vocabulary * self.per_token + (width + 1) * (width + sizes.outputs)

    def flops(self, sizes, unrolls, every_unroll):
        width = self.per_token * sizes.length
        return 2 * width * (unrolls * width + (unrolls if every_unroll else 1) * sizes.outputs)
"""
FORWARD = "    def forward(self, inputs, unrolls, every_unroll=False):\n"


def with_more(home, text):
    space = example(home)
    (home / "parity.py").write_text(PLUGIN + text)
    return space


def trainer_of(space, arm, *flags):
    valid = read_space(space, None, flags)
    config = valid.configs_by_arm[arm].configs[-1]
    return Trainer(Assignment(config.model_dump(), 0, Eval(examples=8)), torch.device("cpu"), valid.files)


@pytest.mark.parametrize("dense", ["false", "true"])
def test_what_is_counted_is_what_the_formulas_give(tmp_path, dense):
    def sizes(space):
        configs = read_space(space, None, [f"arms.mlp.train.dense_supervision={dense}"]).configs_by_arm["mlp"].configs
        return [(each.model.has_formula("flops"), each.parameters, each.flops) for each in configs]

    counted = sizes(example(tmp_path))
    assert [(True, *rest) for _, *rest in counted] == sizes(with_more(tmp_path, FORMULAS))
    assert not counted[0][0]
    assert len(set(counted)) == 3


def test_a_formula_that_is_wrong_for_some_settings_is_not_what_those_are_charged(tmp_path):
    def charged(space):
        trainer = trainer_of(space, "mlp")
        trainer.train_steps()
        return trainer.state.flops

    counted = charged(example(tmp_path))
    assert charged(with_more(tmp_path, FORMULAS.replace("(unrolls * width", "(width"))) == counted


@pytest.mark.slow
def test_a_launch_refuses_wrong_flops_before_any_trial(tmp_path):
    space = with_more(tmp_path, FORMULAS.replace("2 * width", "8.2 * width"))
    process = study("launch", "--space", space, "--out", tmp_path, status=2)
    assert "The arm mlp fails the check that the flops are counted right" in process.err
    assert api.open_study(tmp_path / "parity").trials().is_empty()


def test_a_changed_attention_layer_is_what_trains_and_is_counted(tmp_path, capsys):
    shutil.copy(ROOT / "examples" / "relu_attention.py", tmp_path)
    (space := tmp_path / "relu.yaml").write_text(
        "plugin: relu_attention.py\nbudget: {steps: 3}\ntask: {kind: path_star}\nconfirm: {seeds: 1}\n"
        "arms:\n  ours: {model: &sizes {width: 8, zero_init: false, loop: {unrolls: 2}}}\n"
        "  relu: {model: {<<: *sizes, kind: relu_transformer}}"
    )
    assert command_json(capsys, "check", space)["passed"]
    ours, relu = trials_of(drive(space, tmp_path))
    assert (ours.parameters, ours.flops) == (relu.parameters, relu.flops)
    assert ours.objective != relu.objective
    assert (ours.backend, relu.backend) == ("kernel", "reference")

    source = (tmp_path / "relu_attention.py").read_text()
    (tmp_path / "relu_attention.py").write_text(
        source.replace("scores.relu() / scores.shape[-1]", "scores.softmax(-1)")
    )
    with pytest.raises(
        BadInput, match=r"the plug-in of relu has changed\. To train again what that touches, add --redo relu\."
    ):
        drive(space, tmp_path)
    *_, again = trials_of(drive(space, tmp_path, redo=("relu",)))
    assert again.arm == "relu"
    assert again.objective == pytest.approx(ours.objective, rel=1e-4)


def test_the_manuals_layer_with_a_parameter_joins_a_study_from_a_further_file(tmp_path):
    (tmp_path / "relu_attention.py").write_text(RELU)
    (space := tmp_path / "relu.yaml").write_text(RELU_SPACE)
    quick = ["budget.steps=4", "confirm.seeds=1"]
    before = trials_of(drive(space, tmp_path, quick))

    imports = "import torch\nfrom torch import nn\n" + RELU.partition("class")[0]
    (tmp_path / "sharp.py").write_text(imports + SHARP)
    grown = RELU_SPACE.replace("relu_attention.py", "[relu_attention.py, sharp.py]")
    space.write_text(grown + "  sharp:\n    model: {<<: *shared, kind: sharp_transformer, sharpness: 3}\n")
    folder = drive(space, tmp_path, quick)
    *kept, sharp = trials_of(folder)
    assert kept == before
    assert sharp.outcome == "completed"
    assert sharp.parameters == before[0].parameters + 1
    network = api.open_study(folder.path).load_model("sharp").network
    [sharpness] = [value for name, value in network.state_dict().items() if name.endswith("sharpness")]
    assert 0 < abs(sharpness - 3) < 0.1


def test_settings_that_an_arm_of_another_kind_does_not_get_are_named(tmp_path, capsys):
    (tmp_path / "relu_attention.py").write_text(RELU)
    (space := tmp_path / "relu.yaml").write_text(RELU_SPACE + "model: {width: 16, heads: 2}\n")
    [notice] = command_json(capsys, "launch", "--space", space, "--dry-run")["notices"]
    assert notice.startswith("The arm relu has a model of another kind, so it does not get the top level's heads.")
    out = command(capsys, "launch", "--space", space, "--dry-run")[1]
    assert "* model.heads: 2" in out
    assert "  model.width: 32" in out


def test_a_network_adds_a_loss_of_its_own(tmp_path):
    penalty = "    def extra_loss(self):\n        return 3 * self.step.bias.sum()\n\n"
    steps = []
    for new in (FORWARD, penalty + FORWARD):
        trainer = trainer_of(example(tmp_path, FORWARD, new), "mlp")
        step = trainer.learner.step(*trainer.stream.draw(0, 0, 0, 0))
        steps.append((step.loss, dict(zip(trainer.optimizer.parameters, step.gradients, strict=True))["step.bias"]))
    torch.testing.assert_close(steps[1], (steps[0][0] + 3 * trainer.model.step.bias.sum(), steps[0][1] + 3))


@pytest.mark.parametrize("stages", [[], ["stages=[{}, {freeze: [step]}]"]])
def test_a_parameter_without_a_gradient_stays_as_it_is_across_a_resume(tmp_path, stages):
    space = example(tmp_path, FORWARD, "        self.embed.weight.requires_grad_(False)\n\n" + FORWARD)
    with (tmp_path / "parity.py").open("a") as file:
        file.write("\n    def parts(self):\n        return {name: (name,) for name in ('embed', 'step', 'head')}\n")
    whole = drive(space, tmp_path / "whole", QUICK + stages)
    drive(space, tmp_path, QUICK + stages, kill_after=6)
    assert substance(drive(space, tmp_path, QUICK + stages)) == substance(whole)
    found = api.open_study(whole.path)
    first, last = (found.load_model("mlp-s000", step).network.embed.weight for step in (2, 8))
    assert torch.equal(first, last)
    assert whole.snapshot().trial("mlp").scores


def test_a_setting_can_be_a_list(tmp_path):
    space = example(tmp_path, "    length: int", "    weights: list[int] = [1, 2]\n    length: int")
    assert drive(space, tmp_path, QUICK).snapshot().trial("mlp").config["task"]["weights"] == [1, 2]


def test_digits_in_a_text_setting_stay_text(tmp_path):
    space = example(tmp_path, "    length: int", '    code: str = ""\n    length: int')
    space.write_text(
        SPACE.replace("length: 10}", 'length: "10", code: {choice: ["007", 1e3]}}\neval: {task: {code: "01"}}')
    )
    valid = read_space(space)
    assert {each.task.code for each in valid.configs_by_arm["mlp"].configs} == {"007", "1e3"}
    folder = drive(space, tmp_path, QUICK)
    assert read_space(folder.path / "space.yaml").space.eval.task == {"code": "01"}


def test_an_os_error_in_a_plugin_costs_only_its_trial(tmp_path):
    space = example(
        tmp_path,
        FORWARD,
        FORWARD + "        if unrolls == 2 and len(inputs.tokens) > 2:\n            open('/nowhere')\n",
    )
    trials = trials_of(drive(space, tmp_path, [*QUICK, "search.trials_per_arm=3"]))
    [failed] = [trial for trial in trials if trial.outcome == "failed"]
    assert failed.error.startswith("FileNotFoundError")
    assert trials[-1].scores


def in_several_files(home):
    """The task imports a module beside it and one in a package. A script lies beside them."""
    (home / "code" / "parts").mkdir(parents=True)
    source = PLUGIN.replace("import torch\n", "import torch\nimport models\nfrom parts.sizes import BITS\n")
    (home / "code" / "parity.py").write_text(source.replace("vocabulary=2", "vocabulary=BITS * models.ONE"))
    (home / "code" / "models.py").write_text("ONE = 1\n")
    (home / "code" / "parts" / "__init__.py").write_text("from . import base\n")
    (home / "code" / "parts" / "base.py").write_text("TWO = 2\n")
    (home / "code" / "parts" / "sizes.py").write_text("from .base import TWO as BITS\n")
    (home / "code" / "run.py").write_text("raise SystemExit('a script was run')\n")
    (home / "parity.yaml").write_text(SPACE.replace("parity.py", "code"))
    return home / "parity.yaml"


@pytest.mark.slow
def test_a_folder_of_files_trains_on_workers_and_needs_no_original(tmp_path, capsys):
    space = in_several_files(tmp_path)
    assert command_json(capsys, "check", tmp_path / "code")["passed"]
    study("launch", "--space", space, *(f"--set={flag}" for flag in QUICK), cwd=tmp_path)
    shutil.rmtree(tmp_path / "code")
    assert command_json(capsys, "replay", tmp_path / "runs" / "parity", "mlp")["identical"]
    assert read_space(tmp_path / "runs" / "parity" / "space.yaml").space.arms.keys() == {"mlp"}
    assert sys.modules["models"].__file__.startswith(str(ROOT))
    assert "parts" not in sys.modules


def test_a_file_that_is_imported_and_not_named_is_refused_with_the_remedy(tmp_path, capsys):
    space = example(tmp_path, "import torch\n", "import torch\nimport helpers\n")
    (tmp_path / "helpers.py").write_text("1 / 0\n")
    status, _, err = command(capsys, "check", tmp_path / "parity.py")
    assert status == 2
    assert "line 4: the workers will not have helpers. Give plugin: [parity.py, helpers.py]" in err
    with pytest.raises(BadInput, match=r"helpers\.py, line 1: ZeroDivisionError"):
        read_space(space, None, [f"plugin=[{tmp_path}/parity.py, {tmp_path}/helpers.py]"])


def test_the_gpt2_example_trains_every_matrix_of_its_blocks_with_muon_on_files(tmp_path):
    home = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    subprocess.run([sys.executable, home / "path_star_files.py"], check=True)
    flags = ["model.layers=1", "budget.steps=4", "confirm.seeds=1", "eval.times=1"]
    optimizer = trainer_of(home / "gpt2.yaml", "forwards", *flags).optimizer
    matrices = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    [muon] = [rule for rule in optimizer.rules if rule.name == "muon"]
    assert list(muon.parameters) == [f"body.h.0.{name}.weight" for name in matrices]
    folder = drive(home / "gpt2.yaml", tmp_path, flags)
    assert folder.snapshot().trial("backwards").scores["test/accuracy"].examples == 500
    assert not folder.snapshot().study.data_notes
