"""What a release promised: its public surface, and the studies that it stored.

`fixtures/released` holds studies that versions 0.1.0 and 0.2.0 left unfinished. Beside each are its initial weights
and logits for every trial, its summary, and the metrics that it had once it had continued the study to its end.
`text` is of format 2, with a tokenizer that has dropout and a text whose end repeats its start.
`stale` was grown under 0.2.0, which left it scores that its last space does not give.
"""

import copy
import json
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import polars.testing
import pytest
import safetensors.torch
import torch
import yaml
from public_surface import PROMISES, surface
from support import NEWER_MEASURES, ROOT, assert_as_if_afresh, command, command_json, drive, trials_of

from search_spaces.spec.slices import slices
from search_spaces.spec.trial import TrialConfig
from study import api
from study.record.copies import settle
from study.record.entries import Launch
from study.record.folder import Folder
from study.session.options import Options
from study.training.backends import backend_for
from study.training.checkpoint import Checkpoint, build_model
from study.training.scoring.eval_batches import eval_batches
from study.training.trainer import Trainer
from tasks.draws import Draws

RELEASED = ROOT / "tests" / "fixtures" / "released"
OF_0_1_0 = ("pointer", "lego", "path_star", "collatz", "plugin")
BACKENDS = ("reference", "torch", "auto")
COLUMNS = {
    "trials": "trial arm phase seed outcome steps flops seconds parameters objective mlflow_run_id config_id config "
    "superseded origin optimizer_flops error spared",
    "metrics": "trial stage step flops metric value",
    "summary": "arm metric mean low high seeds shortcut shortcut_name",
}


def copy_of(name, tmp_path):
    folder = Folder(shutil.copytree(RELEASED / name, tmp_path / name))
    api.open_study(folder.path).trust()
    return folder


@pytest.fixture(params=[*OF_0_1_0, "small_words", "borrower"])
def released(request, tmp_path):
    return copy_of(request.param, tmp_path)


def test_every_public_name_flag_and_key_stays_and_a_new_one_is_written_down():
    promised = set(PROMISES.read_text().splitlines())
    public = surface()
    assert promised - public == set()
    assert public - promised == set(), "run python tests/public_surface.py"


@pytest.mark.parametrize("table", COLUMNS)
def test_released_columns_keep_their_places(finished, table):
    columns = COLUMNS[table].split()
    assert getattr(api.open_study(finished.path), table)().columns[: len(columns)] == columns


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        (["status", "{}"], "name state message done flops seconds_left arms"),
        (["report", "{}"], "study state metric arms verdicts asha report"),
        (["replay", "{}", "fixed"], "trial steps identical largest_difference metrics"),
        (["evaluate", "{}", "fixed"], "trial step examples metrics shortcuts"),
        (["launch", "--space", "path_star", "--dry-run"], "study most_flops arms"),
        (["check", "path_star", "--scale", "smoke"], "passed problems"),
    ],
)
def test_a_commands_json_keeps_its_keys(copied, capsys, arguments, keys):
    assert set(keys.split()) <= command_json(capsys, *(word.format(copied.path) for word in arguments)).keys()


def test_a_stored_trial_keeps_its_id_initial_weights_examples_and_logits(released):
    expected = safetensors.torch.load_file(released.path / "expected.safetensors")
    snapshot = released.snapshot()
    for trial in snapshot.trials:
        config = TrialConfig.of(trial.config, snapshot.files)
        assert config.id == trial.config_id
        assert config.settings().items() >= trial.settings.items()

        initial = torch.cat([weight.flatten() for weight in build_model(config, trial.seed).state_dict().values()])
        torch.testing.assert_close(initial, expected[f"{trial.id}.initial"])

        levels = config.task.levels()
        batch = config.task.encode(config.task.draw(Draws.at(0, "test", 0, 3), levels), config.layout, levels)
        assert torch.equal(batch.tokens, expected[f"{trial.id}.tokens"])

        network = api.open_study(released.path).load_model(trial.id).network
        for backend in BACKENDS:
            logits = backend_for(network, config, backend).logits(batch, config.model.most_unrolls(config.layout), True)
            torch.testing.assert_close(logits, expected[f"{trial.id}.logits"], atol=1e-4, rtol=0)


def test_a_stored_study_keeps_its_summary_and_reading_it_changes_nothing(released):
    before = released.ledger_path.read_bytes()
    study = api.open_study(released.path)
    assert study.report().exists()
    columns = ["arm", "metric", "mean", "seeds", "shortcut", "shortcut_name"]
    summary = study.summary()
    if released.path.name in OF_0_1_0:
        summary = summary.filter(pl.col("metric") != "test/inference_flops")
    expected = pl.read_parquet(released.path / "summary.parquet")
    polars.testing.assert_frame_equal(summary[columns], expected[columns], check_row_order=False)
    assert released.ledger_path.read_bytes() == before


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_stored_study_continues_to_the_end_that_its_release_reached(released, backend):
    arms = released.snapshot().study.space.arms
    flags = ["checkpoints.every_seconds=180", *(f"arms.{arm}.train.backend={backend}" for arm in arms)]
    drive(released.path / "space.yaml", released.path.parent, flags, name=released.path.name)
    assert [trial.outcome for trial in trials_of(released)] == ["completed"] * 4
    assert trials_of(released)[0].backend == ("" if released.path.name in OF_0_1_0 else "kernel")
    is_fast = backend == "auto" and released.path.name != "plugin"
    assert trials_of(released)[-1].backend == ("kernel" if is_fast else "reference")

    # A probe is a fit of its own, which makes much of a difference in the last digits.
    steady = ~pl.col("metric").str.contains("probe|erased")
    order = ["trial", "step", "metric"]
    expected = pl.read_parquet(released.path / "finished_metrics.parquet").sort(order)
    added_since = pl.col("metric").str.contains(f"/({'|'.join(NEWER_MEASURES)}|transfer_log_ratio)$")
    added_since |= pl.col("metric").str.ends_with("first_step/loss")
    expected = expected.filter(~added_since)
    found = api.open_study(released.path).metrics().filter(~added_since).sort(order)
    assert found.drop("value").equals(expected.drop("value"))
    polars.testing.assert_frame_equal(found.filter(steady), expected.filter(steady), abs_tol=1e-4)


def test_a_stored_study_says_how_many_of_its_test_examples_it_trained_on(tmp_path):
    folder = copy_of("small_words", tmp_path)
    snapshot = folder.snapshot()
    counts = []
    for trial in (trial for trial in snapshot.trials if trial.scores):
        trainer = Trainer(snapshot.study.assignment(trial), torch.device("cpu"))
        batches = [trainer.stream.draw(0, 0, step, 0)[0] for step in range(trial.steps)]
        trained = {row for batch in batches for row in rows_in(batch)}
        [default] = slices(trainer.config.task, snapshot.study.space.eval, "test")
        tested = eval_batches(default, trainer.evaluator.splits, "test")
        counts.append(sum(row in trained for each in tested for row in rows_in(each.batch)))
    assert 0 < max(counts) < 64
    assert f"trained on {max(counts)} of the 64 test examples" in api.open_study(folder.path).report().read_text()


def rows_in(batch):
    return map(tuple, torch.cat([batch.tokens, batch.targets], dim=1).tolist())


def test_a_stored_borrower_keeps_its_start_when_its_range_widens_and_a_new_one_starts_afresh(tmp_path):
    folder = copy_of("borrower", tmp_path)
    space = yaml.safe_load((folder.path / "space.yaml").read_text())
    space["arms"]["newer"] = copy.deepcopy(space["arms"]["borrower"])
    space["arms"]["borrower"]["train"]["lr"] = {"choice": [0.01, 0.02]}
    (tmp_path / "grown.yaml").write_text(yaml.safe_dump(space))
    drive(tmp_path / "grown.yaml", tmp_path, ["checkpoints.every_seconds=180"], name="borrower")
    starts = {(trial.arm, trial.settings.get("train.shared_start")) for trial in trials_of(folder)}
    assert starts == {("donor", None), ("borrower", True), ("newer", False)}
    assert folder.snapshot().study.space.eval.splits == "streams"


def test_the_scores_that_a_release_left_stale_are_made_again_at_the_next_launch(tmp_path):
    folder = copy_of("stale", tmp_path)
    before = {trial.id: trial.scores for trial in trials_of(folder)}
    drive(folder.path / "space.yaml", tmp_path, name="stale")
    assert [trial.id for trial in trials_of(folder) if trial.superseded] == ["donor-c0", "borrower-c0"]
    other = folder.snapshot().trial("other")
    assert other.scores["test/accuracy"] == before["other-c0"]["test/accuracy"]
    assert other.scores["test/sampled/repeat_rate"].value < before["other-c0"]["test/sampled/repeat_rate"].value
    assert_as_if_afresh(folder, rounding=1e-7, lacking=NEWER_MEASURES)  # the release summed its losses in another order


def test_a_stored_text_study_goes_on_with_its_end_its_tokens_its_ids_and_a_free_optimizer(tmp_path):
    folder = copy_of("text", tmp_path)
    snapshot = folder.snapshot()
    assert [TrialConfig.of(trial.config, snapshot.files).id for trial in snapshot.trials] == [
        trial.config_id for trial in snapshot.trials
    ]
    assert api.open_study(folder.path).load_model("stack").predict([{"prompt": "the", "tokens": 3}])
    drive(folder.path / "space.yaml", tmp_path, name="text")
    order = ["trial", "step", "metric"]
    expected = pl.read_parquet(folder.path / "finished_metrics.parquet").sort(order)
    polars.testing.assert_frame_equal(api.open_study(folder.path).metrics().sort(order), expected, abs_tol=1e-4)
    assert "and are scored all the same" in str(folder.snapshot().study.data_notes)


def test_an_arm_that_a_stored_study_gains_has_the_defaults_that_the_study_began_with(tmp_path):
    folder = copy_of("text", tmp_path)
    space = yaml.safe_load((folder.path / "space.yaml").read_text())
    space["arms"]["newer"] = copy.deepcopy(space["arms"]["stack"])
    (folder.path / "grown.yaml").write_text(yaml.safe_dump(space))
    drive(folder.path / "grown.yaml", tmp_path, name="text")
    paths = ("train.charge_optimizer", "task.held_out_at", "task.unchecked")
    assert {tuple(map(trial.settings.get, paths)) for trial in trials_of(folder)} == {(False, "end", True)}
    newer, stored = (
        {name: score.value for name, score in folder.snapshot().trial(arm).scores.items()} for arm in ("newer", "stack")
    )
    assert newer == pytest.approx(stored, rel=1e-5)  # the stored trial was trained on another CPU


def change_ledger(folder, statement, *values):
    """Leaves the ledger in its release's format."""
    with closing(sqlite3.connect(folder.ledger_path)) as db, db:
        db.execute(statement, values)


@pytest.mark.parametrize("name", ["pointer", "plugin"])
def test_trials_and_checkpoints_of_0_1_0_gain_what_it_did_not_record(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    folder = Folder(shutil.copytree(RELEASED / name, tmp_path / name))
    with folder.ledger() as ledger:
        ledger.put_study(ledger.study())  # the first write upgrades the file, before the plug-in is trusted
    api.open_study(folder.path).trust()
    snapshot = folder.snapshot()
    for trial in (trial for trial in snapshot.trials if trial.scores):
        config = TrialConfig.of(trial.config, snapshot.files)
        assert trial.hardest == config.trained.hardest
        assert Checkpoint.from_bytes(folder.checkpoint(snapshot.study, trial)).state.hardest == trial.hardest
        assert trial.scores["test/inference_flops"].value == pytest.approx(config.inference_flops)


@pytest.mark.parametrize("name", ["pointer", "text"])
def test_a_stored_launch_gains_its_options_from_its_command_line(name, tmp_path):
    folder = copy_of(name, tmp_path)
    line = "python -m study.launch --space iso_flop --scale smoke --set 'ladder=[0.5, 2]' --set train.lr=0.1"
    change_ledger(folder, "INSERT INTO launches VALUES (1, ?)", json.dumps({"started": 1, "command": line, "code": ""}))
    expected = Launch(
        started=1, command=line, code="", space="iso_flop", scale="smoke", settings=["ladder=[0.5, 2]", "train.lr=0.1"]
    )
    with folder.ledger() as ledger:
        assert ledger.launches() == [expected]
        ledger.put_study(ledger.study())
        assert ledger.launches() == [expected]


@pytest.mark.parametrize("name", ["pointer", "text"])
def test_a_stored_study_of_a_shipped_space_continues_by_that_name(name, tmp_path, capsys):
    folder = copy_of(name, tmp_path)
    launch = {"started": 1, "command": Options("iso_flop", settings=("train.lr=0.5",)).command(), "code": ""}
    change_ledger(folder, "INSERT INTO launches VALUES (1, ?)", json.dumps(launch))
    flags = ["--space", "iso_flop", "--set", "train.lr=0.5", "--out", tmp_path, "--name", name, "--dry-run"]
    plan = command_json(capsys, "launch", *flags)
    assert plan["arms"].keys() == folder.snapshot().study.space.arms.keys()
    assert "begun with an earlier version of iso_flop" in str(plan["notices"])


def test_a_copy_of_a_study_that_recorded_no_home_is_a_study_of_its_own(tmp_path):
    original = copy_of("pointer", tmp_path)
    assert original.snapshot().study.name == "pointer"
    duplicate = Folder(shutil.copytree(original.path, tmp_path / "duplicate"))
    for folder, is_a_copy in ((duplicate, True), (original, False)):
        with folder.ledger() as ledger:
            assert bool(settle(folder, ledger)) == is_a_copy
    assert duplicate.snapshot().study.id != original.snapshot().study.id


def test_a_stored_study_with_true_for_a_number_opens_and_continues_once_its_file_is_mended(tmp_path, capsys):
    folder = copy_of("pointer", tmp_path)
    space = yaml.safe_load((folder.path / "space.yaml").read_text())
    slices_before = space["eval"]["test"]
    space["eval"]["test"] = [*slices_before, {"unrolls": [True, 2]}]
    statement = "UPDATE study SET entry = json_set(entry, '$.space.eval.test', json(?))"
    change_ledger(folder, statement, json.dumps(space["eval"]["test"]))
    assert api.open_study(folder.path).report().exists()

    launch = ["launch", "--space", folder.path / "space.yaml", "--out", tmp_path, "--name", "pointer", "--dry-run"]
    (folder.path / "space.yaml").write_text(yaml.safe_dump(space))
    assert "is true, but it should be a number" in command(capsys, *launch)[2]
    space["eval"]["test"] = [*slices_before, {"unrolls": [1, 2]}]
    (folder.path / "space.yaml").write_text(yaml.safe_dump(space))
    status, out, err = command(capsys, *launch)
    assert status == 0, err
    assert "Since the last launch" not in out
