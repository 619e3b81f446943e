"""Whole studies of a pretrained model: what they store, what they find, and what a user can do with them."""

import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import torch
import yaml
from clusters import RayCluster
from sources import librarys_model, story, with_layers, write_source
from support import (
    ROOT,
    assert_mirrored,
    command,
    command_json,
    drive,
    finish,
    report_page,
    resumed_at_every_step,
    start,
    statements,
    study,
    trials_of,
    wait_for,
)
from tokenizers import Tokenizer
from torch.nn import functional as F

from search_spaces.validate.space import read_space
from study import api
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.record.folder import Folder
from study.report.next_step import next_step
from study.training.checkpoint import Checkpoint
from study.training.interface import Assignment
from study.training.trainer import Trainer

ALL_BUT_THE_LOOP = [{"freeze": ["embeddings", "stem", "coda", "head"]}]
TWICE = {"stem": 2, "depth": 2, "loop": {"unrolls": 2}}


def write(folder, source, book, model=(), train=(), **changes):
    space = {
        "budget": {"steps": 0},
        "task": {"kind": "text", "context": 16},
        "eval": {"times": 2},
        "train": {"data": str(book), "batch_size": 4, **dict(train)},
        "model": {"kind": "pretrained", "source": str(source), **dict(model)},
        "confirm": {"metric": "test/loss", "seeds": 1},
    }
    path = folder / "space.yaml"
    path.write_text(yaml.safe_dump(space | changes, sort_keys=False), encoding="utf-8")
    return path


def frozen_search(folder, source, book, **changes):
    looped = {"stem": {"int": [1, 6]}, "depth": {"int": [1, 2]}, "loop": {"unrolls": 2}}
    arms = {"original": {}, "twice": {"model": TWICE}, "searched": {"model": looped}}
    confirm = {"metric": "test/loss", "baseline": "original"}
    return write(folder, source, book, arms=arms, confirm=confirm, **{"search": {"trials_per_arm": 3}} | changes)


@pytest.fixture(scope="module")
def frozen(tmp_path_factory, source, book):
    folder = tmp_path_factory.mktemp("frozen")
    return drive(frozen_search(folder, source(), book), folder)


def test_a_configuration_that_draws_nothing_is_scored_once(frozen):
    confirming = [trial.arm for trial in trials_of(frozen) if trial.phase == "confirm"]
    assert sorted(confirming) == ["original", "searched", "twice"]
    assert {(trial.outcome, trial.steps, trial.flops) for trial in trials_of(frozen)} == {("completed", 0, 0)}


def test_its_score_is_the_librarys_loss(frozen, source):
    results = api.open_study(frozen.path)
    tokenizer = Tokenizer.from_file(str(source() / "tokenizer.json"))
    [trial] = [trial for trial in trials_of(frozen) if trial.arm == "original"]
    trainer = Trainer(frozen.snapshot().study.assignment(trial), torch.device("cpu"), frozen.snapshot().files)
    [(part, _), *_] = (trainer.test(ended=True) and trainer.evaluator._cached).keys()
    [examples] = trainer.evaluator._cached[part, "test"]
    with torch.no_grad():
        logits = librarys_model(source())(examples.batch.tokens).logits
    expected = F.cross_entropy(logits.flatten(0, 1), examples.batch.targets.flatten())
    assert trial.scores["test/loss"].value == pytest.approx(float(expected), abs=1e-5)
    assert results.examples("original")["target"][0] == tokenizer.decode(examples.batch.targets[0].tolist())


def test_two_such_get_a_paired_verdict_without_seeds(frozen):
    [row] = api.open_study(frozen.path).comparisons().filter(arm="twice").to_dicts()
    assert row["p"] is not None
    assert row["low"] < row["difference"] < row["high"]
    summary = api.open_study(frozen.path).summary().filter(arm="original", metric="test/loss").to_dicts()[0]
    assert row["high"] - row["low"] < summary["high"] - summary["low"]
    assert not any("No finding is possible" in text for text in statements(frozen))


def test_the_report_has_the_windows_and_the_two_warnings(frozen):
    page = report_page(frozen)
    assert "The windows that were tried" in page
    assert "may have seen the test text" in page
    assert "times the FLOPs of its source" in page


def test_the_next_step_repeats_the_search_although_it_trains_no_flops(frozen):
    step = next_step(Findings(Results(frozen)))
    assert step.arguments[-2:] == ("--set", "search.repeats=5")
    assert "That takes about" in step.advice


def test_repeated_searches_are_the_unit(tmp_path, source, book):
    folder = drive(frozen_search(tmp_path, source(), book, search={"trials_per_arm": 2, "repeats": 3}), tmp_path)
    results = api.open_study(folder.path)
    assert results.summary().filter(metric="test/loss")["seeds"].to_list() == [1, 1, 3]
    assert results.comparisons().filter(arm="searched")["scope"].item() == "designs"


def test_a_frozen_trials_checkpoint_has_no_tensor(frozen):
    for trial in trials_of(frozen):
        parts = Checkpoint.from_bytes(frozen.checkpoint(frozen.snapshot().study, trial)).parts
        assert {name for part in parts.values() for name in part} == {"loss_sum"}


def test_a_study_goes_on_without_the_original_folder(tmp_path, source, book):
    own = shutil.copytree(source(), tmp_path / "model")
    folder = drive(frozen_search(tmp_path, own, book), tmp_path)
    shutil.rmtree(own)
    drive(folder.path / "space.yaml", tmp_path, ["search.trials_per_arm=4"])
    assert sum(trial.phase == "search" for trial in trials_of(folder)) == 4
    assert len(list(folder.path.glob("files/*/*.tar"))) == 1


def test_a_later_change_on_the_hub_changes_nothing(tmp_path, source, book, monkeypatch):
    def publish(architecture, commit):
        snapshot = shutil.copytree(source(architecture), tmp_path / commit)
        monkeypatch.setattr("search_spaces.spec.source_file._download", lambda name, revision: snapshot)

    space = write(tmp_path, "someone/model", book)
    publish("llama", "1111")
    folder = drive(space, tmp_path)
    publish("qwen3", "2222")
    drive(space, tmp_path)
    [trial] = trials_of(folder)
    assert trial.settings["model.source"].endswith("/someone--model@1111.tar")
    assert any("someone--model@1111" in text for text in statements(folder))


def test_a_search_can_choose_among_sources(tmp_path, source, book):
    sources = [str(source()), str(source("gpt2")), str(source(start_token=True))]
    space = write(tmp_path, "", book, {"source": {"choice": sources}}, objective={"metric": "val/bits_per_byte"})
    folder = drive(space, tmp_path, ["confirm.metric=test/bits_per_byte"])
    assert len({trial.settings["model.source"] for trial in trials_of(folder)}) == 3
    assert {trial.outcome for trial in trials_of(folder)} == {"completed"}


def test_predict_writes_what_the_library_does(frozen, source):
    tokenizer = Tokenizer.from_file(str(source() / "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode("the cat").ids])
    theirs = with_layers(source(), [0, 1, 2, 3, 2, 3, 4, 5])
    tokens = theirs.generate(prompt, max_new_tokens=8, min_new_tokens=8, do_sample=False, use_cache=False)[0]
    model = api.open_study(frozen.path).load_model("twice")
    lengths = []
    model.network.stem[0].register_forward_hook(lambda layer, inputs, output: lengths.append(output.shape[1]))
    [written] = model.predict([{"prompt": "the cat", "tokens": 8, "temperature": 0}])
    assert "the cat" + written == tokenizer.decode(tokens.tolist(), skip_special_tokens=False)
    assert lengths == [prompt.shape[1], *[1] * 7]


def test_text_with_the_cache_equals_text_without_it_beyond_the_context(frozen, monkeypatch):
    model = api.open_study(frozen.path).load_model("twice")
    request = [{"prompt": "my aunt", "tokens": 24, "seed": 3}]
    cached = model.predict(request)
    monkeypatch.delattr(type(model.network), "decoding")
    assert model.predict(request) == cached


def test_run_gives_the_states_and_patches_them(frozen):
    model = api.open_study(frozen.path).load_model("twice")
    first, second = (model.run([{"prompt": prompt}]) for prompt in ("1 2", "3 4"))
    patched = model.run([{"prompt": "1 2"}], patch={1: second.states[0]})
    assert not torch.allclose(first.logits[1], second.logits[1])
    torch.testing.assert_close(patched.logits[1], second.logits[1])


WAYS_OF_TRAINING = {
    "the_loop_alone": {"stages": ALL_BUT_THE_LOOP},
    "muon_on_everything": {"train": {"optimizer": "muon", "ema": 0.5, "micro_batch": 3}},
    "dense": {"model": {"loop": {"kind": "dynamic", "max_unrolls": 3}}, "train": {"dense_supervision": True}},
    "halting": {"model": {"loop": {"kind": "halting", "max_unrolls": 3}}, "stages": ALL_BUT_THE_LOOP},
    "progressive": {"model": {"loop": {"unrolls": 3, "backprop": 2}, "tied": False}, "train": {"progressive": 0.5}},
    "segments": {"model": {"input_injection": "concat"}, "train": {"segments": 2, "refill": True}},
    "stages": {"stages": [*ALL_BUT_THE_LOOP, {"freeze": ["embeddings", "head", "stem"], "reset": ["looped"]}]},
    "a_plugins_optimizer": {"plugin": str(ROOT / "examples" / "lion.py"), "train": {"optimizer": {"kind": "lion"}}},
}


def trainer_of(space):
    valid = read_space(space)
    [config] = valid.configs_by_arm["main"].configs
    assignment = Assignment(config.model_dump(mode="json"), 0, valid.space.eval)
    return lambda: Trainer(assignment, torch.device("cpu"), valid.files)


@pytest.mark.parametrize("way", WAYS_OF_TRAINING)
def test_a_trial_that_is_resumed_at_every_step_ends_as_an_unbroken_one(tmp_path, source, book, way):
    changes = dict(
        WAYS_OF_TRAINING[way], budget={"steps": 4}, eval={"times": 2, "most_examples": {"val": 4, "test": 4}}
    )
    model = TWICE | changes.pop("model", {})
    make = trainer_of(write(tmp_path, source("gpt2"), book, model, **changes))  # it has dropout
    unbroken = make()
    results = list(unbroken.run())
    assert results[-1].outcome == "completed"
    assert resumed_at_every_step(make) == (results, unbroken.checkpoint().to_bytes())


def test_a_frozen_part_is_in_no_checkpoint_and_has_no_optimizer_state(tmp_path, source, book):
    trainer = trainer_of(write(tmp_path, source(), book, TWICE, budget={"steps": 2}, stages=ALL_BUT_THE_LOOP))()
    trainer.train_steps()
    parts = trainer.checkpoint().parts
    assert all(name.startswith("looped.") for name in parts["model"])
    assert {name.partition(".")[2] for name in parts["optimizer"]} == parts["model"].keys()
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_tied_embeddings_are_stored_once_and_stay_tied(tmp_path, source, book):
    folder = drive(write(tmp_path, source(), book, budget={"steps": 2}), tmp_path)
    weights = Checkpoint.from_bytes(folder.checkpoint(folder.snapshot().study, trials_of(folder)[0])).parts["model"]
    assert sum(weight.numel() for weight in weights.values()) == trials_of(folder)[0].parameters
    library = api.open_study(folder.path).load_model("main").network.readout.ends.model
    assert library.get_input_embeddings().weight is library.get_output_embeddings().weight


@pytest.fixture(scope="module")
def healed(tmp_path_factory, source, book):
    folder = tmp_path_factory.mktemp("healed")
    cut = {"stem": 1, "skip": 1, "depth": 2, "loop": {"unrolls": 2}}
    everything = {part: {"arm": "cut"} for part in ("embeddings", "stem", "looped", "coda", "head")}
    arms = {
        "original": {"budget": {"steps": 0}},
        "cut": {"model": cut, "stages": ALL_BUT_THE_LOOP},
        "borrower": {"model": cut, "budget": {"steps": 0}, "stages": [{"borrow": everything}]},
        "damped": {"model": cut | {"update": "damped"}, "budget": {"steps": 0}},
    }
    confirm = {"metric": "test/loss", "seeds": 2, "baseline": "original"}
    space = write(folder, source("gemma2", True), book, budget={"flops": 2e8}, ladder=[0.5], arms=arms, confirm=confirm)
    return drive(space, folder)


def test_a_borrower_gets_the_parts_that_its_donors_checkpoint_leaves_out(healed):
    losses = {trial.id: trial.scores["test/loss"].value for trial in trials_of(healed)}
    assert [losses["borrower-c0"], losses["borrower-c1"]] == [losses["cut-c0"], losses["cut-c1"]]


def test_untrained_arms_stand_beside_a_ladder(healed):
    assert "Score against training FLOPs" in report_page(healed)


def test_the_commands_work_on_it(healed, capsys, tmp_path):
    for arm in ("original", "cut"):
        assert command_json(capsys, "replay", healed.path, arm)["identical"]
    scores = command_json(capsys, "evaluate", healed.path, "cut", "--set", "unrolls=[1,2]")["metrics"]
    assert scores["test/unrolls_2/loss"] == pytest.approx(healed.snapshot().trial("cut").scores["test/loss"].value)
    assert command(capsys, "status", healed.path)[0] == 0
    assert command(capsys, "check", healed.path / "space.yaml")[0] == 0
    again = ["launch", "--space", healed.path / "space.yaml", "--out", tmp_path, "--estimate"]
    assert command_json(capsys, *again)["seconds"] > 0


def test_an_exported_space_starts_from_the_trials_weights(healed, tmp_path):
    (tmp_path / "again.yaml").write_text(api.open_study(healed.path).export("cut", weights=True), encoding="utf-8")
    [trial] = trials_of(drive(tmp_path / "again.yaml", tmp_path, ["budget.steps=0"]))
    assert trial.scores["test/loss"].value == healed.snapshot().trial("cut").scores["test/loss"].value


_WITHOUT_OUR_PACKAGE = """
import json, sys, torch
for name in ("study", "models", "tasks", "search_spaces"):
    sys.modules[name] = None
from transformers import AutoModelForCausalLM
from tokenizers import Tokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = Tokenizer.from_file(sys.argv[1] + "/tokenizer.json")
tokens = torch.tensor([tokenizer.encode("the king kept a dog").ids])
written = model.generate(tokens, max_new_tokens=5, min_new_tokens=5, do_sample=False)[0, 1:].tolist()
print(json.dumps([model(tokens).logits[0, 1:].tolist(), tokenizer.decode(written, skip_special_tokens=False)]))
"""


def test_the_exported_folder_gives_our_logits_and_text_without_our_package(healed, capsys, tmp_path):
    assert command_json(capsys, "export", healed.path, "cut", "--transformers", tmp_path / "plain")["layers"] == 7
    script = [sys.executable, "-c", _WITHOUT_OUR_PACKAGE, tmp_path / "plain"]
    logits, text = json.loads(subprocess.run(script, cwd=tmp_path, capture_output=True, check=True).stdout)
    model = api.open_study(healed.path).load_model("cut")
    prompt = "the king kept a dog"
    torch.testing.assert_close(model.logits([{"prompt": prompt}])[-1, 0], torch.tensor(logits), atol=1e-4, rtol=0)
    assert prompt + model.predict([{"prompt": prompt, "tokens": 5, "temperature": 0}])[0] == text


def test_a_loop_that_plain_layers_cannot_express_is_not_exported(healed, capsys, tmp_path, book):
    status, _, error = command(capsys, "export", healed.path, "damped", "--transformers", tmp_path / "plain")
    assert (status, "its update is damped" in error) == (2, True)

    by_number = write_source(tmp_path / "by_number", "gpt2", scale_attn_by_inverse_layer_idx=True)
    folder = drive(write(tmp_path, by_number, book, TWICE), tmp_path)
    status, _, error = command(capsys, "export", folder.path, "main", "--transformers", tmp_path / "plain")
    assert (status, "may depend on their number" in error) == (2, True)
    assert not (tmp_path / "plain").exists()


def test_a_table_of_questions_is_scored_by_exact_match_and_by_the_answers_loss(tmp_path, source):
    rows = [(f"Who has number {number}?", ["the cat", "my aunt"][number % 2]) for number in range(60)]
    table = tmp_path / "questions.csv"
    table.write_text(
        "input,target\n" + "".join(f"{question},{answer}\n" for question, answer in rows), encoding="utf-8"
    )
    arms = {"frozen": {}, "taught": {"budget": {"steps": 80}, "train": {"batch_size": 16, "lr": 1e-2}}}
    folder = drive(write(tmp_path, source(), table, task={"kind": "sequences"}, arms=arms), tmp_path)
    results = api.open_study(folder.path)

    examples = results.examples("taught")
    assert set(zip(examples["input"], examples["target"], strict=True)) <= set(rows)
    assert examples["correct"].to_list() == (examples["answer"] == examples["target"]).to_list()
    assert folder.snapshot().trial("taught").scores["test/accuracy"].value == pytest.approx(examples["correct"].mean())
    assert examples["correct"].any()
    assert results.load_model("taught").predict(examples["input"].to_list()) == examples["answer"].to_list()

    tokenizer = Tokenizer.from_file(str(source() / "tokenizer.json"))
    library = librarys_model(source())
    losses = []
    for question, answer in zip(examples["input"], examples["target"], strict=True):
        tokens = torch.tensor([tokenizer.encode(f"{question} {answer}\n").ids])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(tokenizer.encode(question).ids), -100)
        losses.append(library(tokens, labels=labels).loss.item())
    assert folder.snapshot().trial("frozen").scores["test/loss"].value == pytest.approx(sum(losses) / len(losses), 1e-5)


@pytest.mark.slow
def test_a_real_launch_keeps_one_copy_and_logs_a_model_that_loads_elsewhere(tmp_path, book):
    large = write_source(tmp_path / "large", hidden_size=256, intermediate_size=2048, shard="12MB")
    source_bytes = sum(file.stat().st_size for file in large.iterdir())
    study("launch", "--space", frozen_search(tmp_path, large, book), "--out", tmp_path / "runs")
    folder = Folder(tmp_path / "runs" / "space")
    runs = assert_mirrored(folder)
    sizes = {file.stat().st_ino: file.stat().st_size for file in (tmp_path / "runs").rglob("*") if file.is_file()}
    assert sum(sizes.values()) < 1.2 * source_bytes

    request = [{"prompt": "the cat", "tokens": 6, "temperature": 0}]
    expected = api.open_study(folder.path).load_model("twice").predict(request)
    model_id = runs["twice-c0"].data.tags["model"].rpartition("/")[2]
    [logged] = (tmp_path / "runs").glob(f"**/{model_id}/**/MLmodel")
    elsewhere = shutil.copytree(logged.parent, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "runs")
    shutil.rmtree(large)
    prediction = f"mlflow.pyfunc.load_model({str(elsewhere)!r}).predict({request})"
    script = f"import json, mlflow.pyfunc; print(json.dumps({prediction}))"
    found = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(found.stdout) == expected
    assert "transformers==" in (elsewhere / "requirements.txt").read_text(encoding="utf-8")


@pytest.mark.services
def test_a_healing_trial_on_a_node_without_the_hub_is_killed_and_ends_as_an_unbroken_one(tmp_path, book):
    own = write_source(tmp_path / "private" / "model", "gpt2")
    changes = {"budget": {"steps": 300}, "stages": ALL_BUT_THE_LOOP, "checkpoints": {"every_seconds": 0.5}}
    space = write(tmp_path, own, book, TWICE, **changes)
    folder = Folder(tmp_path / "runs" / "space")
    with socket.create_server(("127.0.0.1", 0)) as hub, RayCluster() as cluster:
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        empty = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "empty")}
        cluster.add(cpus=1, hidden=[own.parent], env=empty)
        process = start(
            "launch", "--space", space, "--out", tmp_path / "runs", "--address", cluster.address, env=cluster.env
        )
        wait_for(lambda: any(trial.checkpoints for trial in trials_of(folder)), "a checkpoint", process=process)
        nodes = [child for node in cluster.nodes for child in psutil.Process(node.process.pid).children(recursive=True)]
        [worker] = [each for each in nodes if "Trainable" in " ".join(each.cmdline())]
        worker.kill()
        assert not trials_of(folder)[0].finished
        finish(process)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody has called
            hub.accept()
    unbroken = drive(space, tmp_path)
    assert trials_of(folder)[0].checkpoints[-1].sha256 == trials_of(unbroken)[0].checkpoints[-1].sha256


def test_a_checkpoint_is_borrowed_by_a_study_with_other_files(healed, tmp_path, source):
    donor = healed.snapshot().trial("cut")
    renamed = shutil.copytree(source("gemma2", True), tmp_path / "renamed")
    (tmp_path / "other.txt").write_text(story(seed=1), encoding="utf-8")
    borrow = {part: {"file": str(healed.path / donor.checkpoints[-1].path)} for part in ("stem", "looped")}
    model = {"stem": 1, "skip": 1, "depth": 2}
    folder = drive(write(tmp_path, renamed, tmp_path / "other.txt", model, stages=[{"borrow": borrow}]), tmp_path)
    ours = api.open_study(folder.path).load_model("main").network
    torch.testing.assert_close(ours.state_dict(), api.open_study(healed.path).load_model("cut").network.state_dict())


def test_frozen_models_are_scored_on_a_whole_table(tmp_path, source):
    table = tmp_path / "questions.csv"
    table.write_text(
        "input,target\n" + "".join(f"{number} + 1 =,{number + 1}\n" for number in range(60)), encoding="utf-8"
    )
    arms = {"original": {}, "twice": {"model": TWICE}}
    space = write(tmp_path, source(), table, task={"kind": "sequences"}, eval={"test_data": str(table)}, arms=arms)
    folder = drive(space, tmp_path)
    assert [trial.scores["test/loss"].examples for trial in trials_of(folder)] == [60, 60]
    assert "padding" not in report_page(folder).partition("<body>")[2]
