"""Next-token prediction on a file, by characters, bytes and tokenizers of Hugging Face's."""

import itertools
import json
import math
import os
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    command,
    command_json,
    drive,
    randomized,
    report_page,
    resumed_at_every_step,
    trials_of,
    write_space,
)
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch.nn import functional as F

from models.backend import Backend
from models.fast.pruned import Pruned
from search_spaces.spec.examples import examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.api import open_study
from study.training import contract
from study.training.backends import backend_for
from study.training.interface import Assignment
from study.training.steps.step import Learner
from study.training.trainer import Trainer
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.reading.files import Files
from tasks.text.tokenizers import Pretrained, TokenizerFile

CPU = torch.device("cpu")


def prose(words, seed=0):
    vocabulary = ["the", "loop", "", "turns\r\n", "and\ta", "naïve", "café\xa0waits,", "<b>=1+1", "模型"]
    return " ".join(random.Random(seed).choices(vocabulary, k=words))


def config_of(text, files, model=(), train=(), **task):
    content = text if isinstance(text, bytes) else text.encode()
    settings = {
        "task": {"kind": "text", "context": 8, "held_out_at": "end", **task},
        "model": {"width": 16, "heads": 2, **dict(model)},
        "train": {"data": files.add_content(content, "corpus.txt"), "batch_size": 4, **dict(train)},
        "budget": {"steps": 4},
    }
    return TrialConfig.of(settings, files)


def trainer_of(config, files, **evaluation):
    return Trainer(Assignment(config.model_dump(mode="json"), 0, Eval(times=2, **evaluation)), CPU, files)


def tokens_by_split(config, files, **evaluation):
    splits = Splits(config, Eval(**evaluation), files)
    corpora = [examples_of(config.task, data, files).corpus for data in splits.data.values()]
    return [torch.tensor(np.concatenate(corpus.tokens()).astype(int)) for corpus in corpora]


def written(config, tokens):
    return config.task._tokenizer().decode(tokens.tolist())


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """A tokenizer file that asks for truncation and padding, as a model's file may."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([prose(2000)], trainer)
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=7)
    tokenizer.save(str(path := tmp_path_factory.mktemp("bpe") / "tokenizer.json"))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tokenizer", ["characters", "bytes", "bpe"])
def test_the_splits_are_the_text_as_it_is_written(bpe, tokenizer, encoding):
    files = Files()
    text = prose(20_000)
    config = config_of(text.encode(encoding), files, tokenizer=files.add(bpe) if tokenizer == "bpe" else tokenizer)
    parts = [written(config, tokens) for tokens in tokens_by_split(config, files)]
    assert "".join(parts) == text
    assert [round(20 * len(part) / len(text)) for part in parts] == [18, 1, 1]


def test_a_long_text_has_the_tokens_that_one_call_would_give(bpe):
    text = prose(30_000)
    whole = Tokenizer.from_file(str(bpe))
    whole.no_truncation()
    whole.no_padding()
    pieces = (text[start : start + 50_001] for start in range(0, len(text), 50_001))
    ours = Pretrained(TokenizerFile(bpe)).encode(pieces)
    assert [token for _, tokens in ours for token in tokens] == whole.encode(text).ids


def test_a_split_with_a_file_leaves_its_twentieth_to_training():
    files = Files()
    config = config_of("".join(map(chr, range(200, 400))), files)
    own = files.add_content(prose(9).encode(), "own.txt")
    assert list(map(len, tokens_by_split(config, files, test_data=own)[:2])) == [190, 10]
    assert len(tokens_by_split(config, files, val_data=own, test_data=own)[0]) == 200


def test_training_sees_every_token_of_its_part_and_no_other():
    files = Files()
    config = config_of("".join(map(chr, range(200, 400))), files, train={"batch_size": 4000})
    batch, _ = trainer_of(config, files).stream.draw(0, 0, 0, 0.0)
    assert {*batch.tokens.flatten().tolist(), *batch.targets.flatten().tolist()} == set(range(180))
    assert torch.equal(batch.tokens + 1, batch.targets)


@pytest.mark.parametrize("tokenizer", ["characters", "bytes", "bpe"])
def test_scores_are_means_over_every_token_of_the_split(bpe, tokenizer):
    files = Files()
    config = config_of(prose(700), files, tokenizer=files.add(bpe) if tokenizer == "bpe" else tokenizer)
    trainer = trainer_of(config, files)
    *_, result = trainer.run()
    tokens = tokens_by_split(config, files)[2]
    windows = [tokens[start : start + 9] for start in range(0, len(tokens) - 1, 8)]
    assert len(windows[-1]) < 9
    batches = (replace(config.example(), tokens=own[None, :-1], targets=own[None, 1:]) for own in windows)
    logits = torch.cat([trainer.model(batch, 1)[0, 0] for batch in batches]).detach()
    loss = float(F.cross_entropy(logits, tokens[1:]))
    assert result.metrics["test/loss"] == pytest.approx(loss, rel=1e-5)
    assert result.metrics["test/accuracy"] == pytest.approx(float((logits.argmax(1) == tokens[1:]).double().mean()))
    bits = loss * len(tokens) / math.log(2)
    assert result.metrics["test/bits_per_byte"] == pytest.approx(bits / len(written(config, tokens).encode()), rel=1e-5)


def test_the_best_shortcut_is_the_count_of_triples():
    files = Files()
    config = config_of(prose(3000), files)
    score = trainer_of(config, files).test(ended=True)["test/loss"]
    train, _, test = (tokens.tolist() for tokens in tokens_by_split(config, files))
    grams = Counter(tuple(train[at : at + n]) for n in (1, 2, 3) for at in range(len(train) - n + 1))

    def chance(context, token):
        lower = chance(context[1:], token) if context else 1 / config.layout.classes
        following = [count for gram, count in grams.items() if gram[:-1] == context]
        return (
            (grams[*context, token] + len(following) * lower) / (sum(following) + len(following))
            if following
            else lower
        )

    losses = [
        -math.log(chance(tuple(test[max(at - 2, (at - 1) // 8 * 8) : at]), test[at])) for at in range(1, len(test))
    ]
    assert (score.shortcut_name, score.shortcut) == ("triples", pytest.approx(sum(losses) / len(losses)))


@pytest.mark.parametrize("backend", ["reference", "torch", "kernel"])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"positions": "rotary", "tie_embeddings": True, "stem": 1, "coda": 1},
        {"positions": "alibi", "initial_state": "random", "input_injection": "concat", "update": "gate"},
    ],
)
def test_no_position_sees_a_later_token(model, backend):
    config = config_of(prose(99), Files(), {"loop": {"unrolls": 3}, **model})
    chosen = backend_for(randomized(config), config, backend)
    batch = config.task.encode(config.task.draw(Draws.at(0, "train", 0, 4), range(1, 2)), config.layout, range(1, 2))
    logits = chosen.logits(batch, 3, every_unroll=True)
    assert chosen.name == backend
    for place in range(8):
        tokens = batch.tokens.clone()
        tokens[:, place] = (tokens[:, place] + 1) % config.layout.vocabulary
        changed = chosen.logits(replace(batch, tokens=tokens), 3, every_unroll=True)
        assert torch.equal(changed[:, :, :place], logits[:, :, :place])
        assert not torch.allclose(changed[:, :, place], logits[:, :, place])


@pytest.mark.parametrize("tied", [False, True])
def test_the_counts_are_exact(tied):
    config = config_of(
        prose(999), Files(), {"tie_embeddings": tied, "loop": {"unrolls": 2}}, {"dense_supervision": True}
    )
    assert not any(contract.problems(config).values())
    network = randomized(config)
    assert (network.head.weight is network.tokens.weight) == tied


@pytest.mark.parametrize("frozen", [[], ["embeddings", "looped"]])
@pytest.mark.parametrize("backend", [Backend, Pruned])
@pytest.mark.parametrize("loop", [{"unrolls": 3}, {"kind": "halting", "max_unrolls": 3}])
def test_the_loss_in_blocks_is_the_loss_of_the_whole(monkeypatch, backend, frozen, loop):
    model = {"tie_embeddings": not frozen and "unrolls" in loop, "loop": loop}
    config = config_of(prose(99), Files(), model, {"dense_supervision": True})
    network = randomized(config)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not config.model.is_in(name, frozen))
    batch = config.example()
    batch = replace(batch, targets=batch.targets.index_fill(1, torch.tensor([7]), -100))
    whole = Learner(Backend(network), config, 0).step(batch, 3)
    sizes = []
    monkeypatch.setattr("models.backend.logits_at_once", lambda device: 9 * config.layout.outputs)
    monkeypatch.setattr("models.loss.logits_at_once", lambda device: 9 * config.layout.outputs)
    network.head.register_forward_pre_hook(lambda head, inputs: sizes.append(inputs[0].shape[:-1].numel()))
    monkeypatch.setattr("models.transformer.is_as_defined", lambda *_: True)
    in_blocks = Learner(backend(network), config, 0).step(batch, 3)
    assert sizes == [15, 9]  # a block has at most as many logits as the head has weights
    torch.testing.assert_close([in_blocks.loss, *in_blocks.gradients], [whole.loss, *whole.gradients])


def test_a_trial_with_tied_embeddings_resumes_exactly():
    files = Files()
    config = config_of(prose(300), files, {"tie_embeddings": True}, {"optimizer": "muon", "ema": 0.5})
    assert resumed_at_every_step(lambda: trainer_of(config, files))[0] == list(trainer_of(config, files).run())


def space_on(folder, text, task=(), **changes):
    (folder / "corpus.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    settings = {
        "task": {"kind": "text", "context": 8, **dict(task)},
        "model": {"width": 8, "heads": 2},
        "train": {"data": "corpus.txt", "batch_size": 4},
        "eval": {"times": 1},
        "arms": {"looped": {"model": {"loop": {"unrolls": 2}}}},
        "confirm": {"seeds": 1, "metric": "test/loss"},
    }
    return write_space(folder, **settings | changes)


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("", {}, "corpus.txt has no examples"),
        (prose(20), {"task": {"context": 99}}, "tokens in a row to train on, and task.context is 99"),
        ("twenty characters ..", {}, "the validation part of corpus.txt is empty"),
        (random.Random(0).randbytes(4000), {}, "corpus.txt is not a text file"),
        (prose(400), {"eval": {"test_data": "corpus.txt"}}, "also in the training part of corpus.txt, so most"),
        (prose(400), {"eval": {"test": [{"context": 16}]}}, "positions are learned"),
        (prose(400), {"eval": {"test": [{"tokenizer": "bytes"}]}}, "other tokens than the model is built for"),
        (prose(400), {"sweep": {"task.tokenizer": ["characters", "bytes"]}}, "Set it to test/bits_per_byte"),
        (prose(400), {"task": {"tokenizer": "corpus.txt"}}, "corpus.txt is no tokenizer.json"),
        (prose(400), {"task": {"tokenizer": "lost.json"}}, "line 6: Cannot read"),
        (prose(400), {"model": {"mixer": "mlp"}}, "lets a position see later ones"),
        (prose(400), {"train": {}}, "--set train.data=FILE"),
        (prose(400), {"model": {"tie_embeddings": True}, "stages": [{"freeze": ["head"]}]}, "share weights"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, capsys, text, changes, message):
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space_on(tmp_path, text, **changes))
    assert status == 2
    assert message in error


def test_a_bad_byte_far_into_a_file_is_told_with_its_line(tmp_path):
    with pytest.raises(BadInput, match="is not a text file from line 3000001 on"):
        read_space(space_on(tmp_path, "naïve\n".encode() * 3_000_000 + b"\xff"))


def test_characters_that_training_never_saw_are_scored_and_counted(tmp_path, capsys):
    (tmp_path / "other.txt").write_text("the QQ loop Z", encoding="utf-8")
    space = space_on(tmp_path, prose(400), eval={"test": [{"data": "other.txt"}]})
    notices = command_json(capsys, "launch", "--dry-run", "--space", space)["notices"]
    assert any(notice.startswith("3 of the 13 characters of other.txt never occur in training") for notice in notices)
    assert math.isfinite(trials_of(drive(space, tmp_path))[0].scores["test/other/loss"].value)


@pytest.mark.parametrize("metric", ["test/loss", "test/bits_per_byte"])
def test_a_tokenizer_that_loses_any_scored_text_has_no_bits_per_byte(tmp_path, capsys, bpe, metric):
    lossy = Tokenizer.from_file(str(bpe))
    lossy.normalizer = normalizers.Lowercase()
    lossy.save(str(tmp_path / "lower.json"))
    task = {"tokenizer": "lower.json", "held_out_at": "end"}
    space = space_on(tmp_path, prose(40_000) + " Q", task, confirm={"seeds": 1, "metric": metric})
    status, out, error = command(capsys, "launch", "--dry-run", "--space", space)
    assert status == (0 if metric == "test/loss" else 2)
    assert "lower.json does not give all the scored text of corpus.txt back" in out + error
    if status == 0:
        assert "test/bits_per_byte" not in trials_of(drive(space, tmp_path))[0].scores


def test_a_tokenizers_dropout_is_switched_off(tmp_path, bpe):
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "dropout.json"))
    with_it, without = (Pretrained(TokenizerFile(path)) for path in (tmp_path / "dropout.json", bpe))
    assert next(with_it.encode([prose(200)]))[1].tolist() == next(without.encode([prose(200)]))[1].tolist()


def test_a_tokenizer_that_prepends_a_space_does_so_once(tmp_path):
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate("▁ab")}, []))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = Pretrained(TokenizerFile(tmp_path / "tokenizer.json"))
    text = "ab ba " * 20_000
    encoded = list(ours.encode([text[:70_000], text[70_000:]]))
    assert [token for _, tokens in encoded for token in tokens] == tokenizer.encode(text).ids
    assert all(itertools.starmap(ours.gives_back, encoded))


def test_a_word_list_without_an_unknown_token_is_refused(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"the": 0}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    with pytest.raises(BadInput, match=r"words\.json cannot encode the text"):
        read_space(space_on(tmp_path, prose(400), {"tokenizer": "words.json"}))


def test_a_study_keeps_its_tokenizer_and_its_winner_goes_on_from_a_prompt(tmp_path, bpe):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "tokenizer.json").write_bytes(bpe.read_bytes())
    folder = drive(
        space_on(tmp_path, prose(900), {"tokenizer": "own"}, eval={"test": [{"unrolls": [1, 2]}]}), tmp_path / "runs"
    )
    for path in (tmp_path / "own" / "tokenizer.json", tmp_path / "corpus.txt"):
        path.unlink()
    model = open_study(folder.path).load_model("looped")
    asked = [{"prompt": prose(30), "tokens": 20, "seed": seed} for seed in (0, 0, 1)]
    first, again, other = model.predict(asked)
    assert first
    assert first == again != other
    [likeliest] = model.predict([{"prompt": "the loop", "tokens": 1, "temperature": 0}])
    token = int(model.logits(["the loop"])[-1, 0, -1].argmax())
    assert likeliest == Tokenizer.from_file(str(bpe)).decode([token])
    page = report_page(folder)
    assert "What the models write" in page
    assert "Test loss [95%] by unroll count" in page
    assert "<b>=" not in page

    worker = "import sys; sys.modules['tokenizers'] = None; from study import cli; sys.exit(cli.main(sys.argv[1:]))"
    replay = [sys.executable, "-c", worker, "replay", folder.path, "looped", "--json"]
    assert json.loads(subprocess.run(replay, cwd=ROOT, capture_output=True, check=True).stdout)["identical"]


def test_a_corpus_is_tokenized_once_for_a_study(tmp_path, capsys, monkeypatch):
    space = space_on(tmp_path, prose(400))
    drive(space, tmp_path / "runs")
    monkeypatch.setattr("tasks.text.task.write_tokens", lambda *arguments: pytest.fail("tokenized again"))
    assert command(capsys, "launch", "--dry-run", "--space", space, "--out", tmp_path / "runs")[0] == 0


def test_damaged_tokens_are_made_again(tmp_path, capsys):
    folder = drive(space_on(tmp_path, prose(400)), tmp_path / "runs")
    for path in folder.path.glob("files/made/*"):
        path.write_bytes(b"\1" + path.read_bytes()[1:])
    assert command_json(capsys, "replay", folder.path, "looped")["identical"]


def test_embeddings_of_other_characters_cannot_be_borrowed(tmp_path):
    (tmp_path / "other.txt").write_text(prose(400) + "W", encoding="utf-8")
    borrower = {"train": {"data": "other.txt"}, "stages": [{"borrow": {"embeddings": {"arm": "donor"}}}]}
    (tmp_path / "held.txt").write_text(prose(50, seed=1), encoding="utf-8")
    evaluation = {"val_data": "held.txt", "test_data": "held.txt"}
    changes = {
        "arms": {"donor": {}, "borrower": borrower},
        "eval": evaluation,
        "confirm": {"metric": "test/bits_per_byte"},
    }
    with pytest.raises(BadInput, match="does not fit: the vocabulary is"):
        read_space(space_on(tmp_path, prose(400) + "Q", **changes))


@pytest.mark.services
def test_gpt2s_vocabulary_trains_and_scores_with_dense_supervision_in_little_memory(tmp_path):
    """Without blocks, the logits alone would take 1.6 GB, and their gradients twice as much again."""
    changes = {
        "model": {"width": 16, "heads": 2, "tie_embeddings": True},
        "arms": {"looped": {"model": {"loop": {"unrolls": 4}}}},
        "train": {"data": "corpus.txt", "batch_size": 16, "dense_supervision": True},
        "eval": {"times": 1, "test": [{"unrolls": [1, 64]}]},
        "budget": {"steps": 1},
    }
    space = space_on(tmp_path, prose(9000), {"tokenizer": "openai-community/gpt2", "context": 128}, **changes)
    script = (
        "import re, sys; from support import drive, trials_of; "
        "print(trials_of(drive(*sys.argv[1:]))[0].scores['test/loss'].value); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "HF_HUB_OFFLINE": "0"}
    printed = subprocess.run(
        [sys.executable, "-c", script, space, tmp_path], env=environment, stdout=subprocess.PIPE, check=True
    )
    loss, kilobytes = map(float, printed.stdout.split())
    assert 9 < loss < 13
    assert kilobytes < 1_600_000
