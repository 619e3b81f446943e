"""What a trained loop costs in use, and whether its state settles."""

import itertools
from collections import Counter

import pytest
import torch
from support import ROOT, command, drive, report_page, statements, trials_of, write_space

from search_spaces.validate.space import read_space
from study import api
from study.analysis.costs import size_of
from study.analysis.results import Results

TEXT = {
    "task": {"kind": "text", "context": 8, "held_out": 0.2},
    "train": {"data": str(ROOT / "LICENSE"), "batch_size": 4},
    "model": {"width": 8, "heads": 2, "loop": {"unrolls": 2}},
    "confirm": {"seeds": 2, "metric": "test/loss"},
    "arms": None,
}


def test_every_test_slice_has_its_cost_and_the_report_has_one_figure_of_them(tmp_path):
    slices = [{"unrolls": [1, 2, 4]}, {"temperature": 1}, {"exit": {"kl": 0.1, "per_token": True}, "unrolls": 4}]
    folder = drive(write_space(tmp_path, **TEXT, eval={"times": 1, "test": slices}), tmp_path)
    costs = {
        name.split("/")[1]: score.value
        for name, score in trials_of(folder)[0].scores.items()
        if name.endswith("inference_flops")
    }
    assert costs["unrolls_2"] == costs["temperature_1"] == costs["inference_flops"]
    assert costs["unrolls_4"] - costs["unrolls_2"] == pytest.approx(2 * (costs["unrolls_2"] - costs["unrolls_1"]))
    assert costs["exit_kl_0.1_per_token.unrolls_4"] > costs["unrolls_2"]
    page = report_page(folder)
    assert "FLOPs of one token" in page
    assert "Whether the loop settles" in page
    assert any("has not settled by 4 unrolls" in text for text in statements(folder))


def test_a_users_loop_gets_the_norm_and_the_change_of_its_state(tmp_path):
    own = {"plugin": str(ROOT / "examples" / "looped_gru.py"), "arms": None, "train": {"batch_size": 4}}
    model = {"kind": "looped_gru", "width": 8, "loop": {"unrolls": 2}}
    evaluation = {"examples": 24, "times": 1, "test": [{"unrolls": [2, 3]}]}
    folder = drive(write_space(tmp_path, **own, model=model, eval=evaluation), tmp_path)
    results = api.open_study(folder.path)
    states = results.load_model("main").states(results.examples("main"), unrolls=3).flatten(2, -2)
    norms = states[2].norm(dim=-1).mean(1)
    changes = (states[2] - states[1]).norm(dim=-1).mean(1) / norms
    scores = folder.snapshot().trial("main").scores
    found = [scores[f"test/unrolls_3/{name}"].value for name in ("state_norm", "state_change")]
    torch.testing.assert_close(torch.tensor(found), torch.stack([norms.mean(), changes.mean()]))


def test_a_loop_whose_blocks_are_still_the_identity_has_settled(tmp_path):
    untrained = TEXT | {"budget": {"steps": 0}}
    folder = drive(write_space(tmp_path, **untrained, eval={"test": [{"unrolls": [2, 8]}]}), tmp_path)
    assert any("has settled by 8 unrolls" in text for text in statements(folder))


def test_a_search_is_held_to_a_cost_of_inference_at_every_budget(tmp_path):
    model = {"width": {"choice": [8, 16]}, "heads": 2, "loop": {"unrolls": {"int": [1, 4]}}}
    limited = TEXT | {"model": model, "ladder": [0.5], "constraints": {"inference_flops": {"max": 70_000}}}
    valid = read_space(write_space(tmp_path, **limited, eval={}))
    for found in valid.configs_by_arm.values():
        sizes = {(config.model.width, config.model.loop.unrolls) for config in found.configs}
        assert sizes == {(8, 1), (8, 2), (8, 3), (8, 4), (16, 1)}


@pytest.mark.parametrize(
    ("cause", "exit", "changes"),
    [
        ("read from left to right", {"kl": 0.1, "per_token": True}, {}),
        ("needs a confidence or a kl", {"per_token": True}, TEXT),
        (
            "the keys and values of a transformer",
            {"kl": 0.1, "per_token": True},
            {"task": {"kind": "collatz"}, "model": {"kind": "encoder_decoder"}, "arms": None},
        ),
    ],
)
def test_an_exit_for_each_token_that_cannot_be_taken_is_refused(tmp_path, capsys, cause, exit, changes):
    space = write_space(tmp_path, **changes, eval={"test": [{"exit": exit}]})
    status, _, error = command(capsys, "launch", "--space", space, "--dry-run")
    assert status == 2
    assert cause in error


def test_a_token_costs_a_share_of_the_window_that_is_scored(tmp_path):
    longer = TEXT | {"model": TEXT["model"] | {"positions": "rotary"}}
    results = Results(drive(write_space(tmp_path, **longer, eval={"times": 1, "task": {"context": 32}}), tmp_path))
    of_a_window = results.winner("main").scores["test/inference_flops"].value
    assert size_of(results, results.runs("main")).inference_flops == pytest.approx(of_a_window / 32)


def test_a_limit_on_a_files_examples_keeps_the_shares_of_its_difficulties(tmp_path):
    tables = [" ".join(map(str, table)) for table in itertools.islice(itertools.permutations(range(6)), 0, None, 3)]
    rows = [f"{table},0,{1 if number < 180 else 2}" for number, table in enumerate(tables[:200])]
    (tmp_path / "test.csv").write_text("\n".join(["table,start,hops", *rows]), encoding="utf-8")
    evaluation = {"times": 1, "test_data": "test.csv", "most_examples": {"test": 50}}
    folder = drive(write_space(tmp_path, arms=None, model={"width": 8}, train={}, eval=evaluation), tmp_path)
    examples = api.open_study(folder.path).examples("main")
    assert Counter(problem["hops"] for problem in examples["input"]) == {1: 45, 2: 5}
