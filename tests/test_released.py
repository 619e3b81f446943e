"""What a release promised: its public surface, and the studies that it stored.

`fixtures/released` holds studies that version 0.1.0 left unfinished. Beside each are that version's initial weights
and logits for every trial, its summary, and the metrics that it had once it had continued the study to its end.
"""

import shutil

import polars as pl
import polars.testing
import pytest
import safetensors.torch
import torch
from public_surface import PROMISES, surface
from support import ROOT, command_json, drive, trials_of

from search_spaces.spec.trial import TrialConfig
from study import api
from study.record.folder import Folder
from study.training.checkpoint import build_model
from study.training.step import backend_for
from tasks.draws import Draws

RELEASED = ROOT / "tests" / "fixtures" / "released"
BACKENDS = ("reference", "torch", "auto")
COLUMNS = {
    "trials": "trial arm phase seed outcome steps flops seconds parameters objective mlflow_run_id config_id config "
    "superseded origin optimizer_flops error spared",
    "metrics": "trial stage step flops metric value",
    "summary": "arm metric mean low high seeds shortcut shortcut_name",
}


@pytest.fixture(params=["pointer", "lego", "path_star", "collatz", "plugin"])
def released(request, tmp_path):
    return Folder(shutil.copytree(RELEASED / request.param, tmp_path / request.param))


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
    polars.testing.assert_frame_equal(
        study.summary()[columns], pl.read_parquet(released.path / "summary.parquet")[columns], check_row_order=False
    )
    assert released.ledger_path.read_bytes() == before


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_stored_study_continues_to_the_end_that_its_release_reached(released, backend):
    arms = released.snapshot().study.space.arms
    flags = ["checkpoints.every_seconds=180", *(f"arms.{arm}.train.backend={backend}" for arm in arms)]
    drive(released.path / "space.yaml", released.path.parent, flags, name=released.path.name)
    assert [trial.outcome for trial in trials_of(released)] == ["completed"] * 4
    assert trials_of(released)[0].backend == ""
    assert (trials_of(released)[-1].backend == "reference") == (backend == "reference")

    # A probe is a fit of its own, which makes much of a difference in the last digits.
    steady = ~pl.col("metric").str.contains("probe|erased")
    order = ["trial", "step", "metric"]
    expected = pl.read_parquet(released.path / "finished_metrics.parquet").sort(order)
    added_since = pl.col("metric").is_in(["test/inference_flops", "test/transfer_log_ratio"])
    added_since |= pl.col("metric").str.ends_with("first_step/loss")
    found = api.open_study(released.path).metrics().filter(~added_since).sort(order)
    assert found.drop("value").equals(expected.drop("value"))
    polars.testing.assert_frame_equal(found.filter(steady), expected.filter(steady), abs_tol=1e-4)
