"""No text is scored that training has too: within one file, between files, or through a donor."""

import itertools
import random
import re
import string

import pytest
import torch
import yaml
from support import command, command_json, drive, trials_of, write_space

from search_spaces.spec.examples import examples_of
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.training.scoring.eval_batches import eval_batches
from tasks.reading.files import Files
from tasks.splits import TEST, TRAIN
from tasks.text import copies, spans
from tasks.text.letters import Letters


def lines(generator, count, letters=string.ascii_lowercase + "é模"):
    return ["".join(generator.choices(letters, k=generator.randint(5, 60))) + "\n" for _ in range(count)]


def text_of(count, seed=0):
    return "".join(lines(random.Random(seed), count))


def splits_on(text, task=(), **scored):
    files = Files()
    settings = {
        "task": {"kind": "text", "tokenizer": "bytes", "context": 16, **dict(task)},
        "model": {},
        "train": {"data": files.add_content(text.encode(), "train.txt")},
        "budget": {"steps": 1},
    }
    evaluation = Eval(**{key: files.add_content(own.encode(), f"{key}.txt") for key, own in scored.items()})
    return Splits(TrialConfig.of(settings, files), evaluation, files)


def spans_of(splits, split):
    return examples_of(splits.config.task, splits.data[split], splits.files).corpus.spans


def scored_bytes(splits, split):
    """The targets that evaluation really gets."""
    part = slices(splits.config.task, splits.evaluation, split)[0]
    targets = torch.cat([each.batch.targets.flatten() for each in eval_batches(part, splits, split)])
    return bytes(targets[targets >= 0].tolist())


def disguised(generator, passage):
    """A copy of some lines: wrapped anew, shuffled, or with other line ends."""
    whole = "".join(passage).replace("\n", "")
    width = generator.randint(7, 90)
    return generator.choice(
        [
            "".join(passage),
            "".join(passage).replace("\n", " \r\n\xa0\t\r\n"),
            "".join(f"  {whole[start : start + width]}\n" for start in range(0, len(whole), width)),
            "".join(generator.sample(passage, len(passage))),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_no_copied_token_is_scored(seed):
    """A text with planted copies, which are in capitals. Each has a twin that lies wholly in training."""
    generator = random.Random(seed)
    task = {"held_out_at": generator.choice(["blocks", "end"]), "held_out": generator.choice([0.02, 0.1, 0.25])}
    own_files = generator.sample(["val_data", "test_data"], generator.randint(0, 2))
    pieces = {name: lines(generator, 300) for name in ("train", *own_files)}
    originals = [lines(generator, generator.randint(25, 40), string.ascii_uppercase) for _ in range(3)]
    originals = [[f"{number}{line}" for line in passage] for number, passage in enumerate(originals)]
    for passage in originals:
        for name in ["train", "train", *generator.choices(list(pieces), k=4)]:
            copy = "".join(passage) if generator.random() < 0.4 else disguised(generator, passage)
            pieces[name].insert(generator.randrange(len(pieces[name])), copy)
    texts = {name: "".join(own) for name, own in pieces.items()}
    text = texts.pop("train").encode() + text_of(1500, seed + 100).encode()
    twins = "".join(["\n", *itertools.chain(*originals)]).encode()
    size = len(text) + len(twins)
    trained = [
        span for span, part in spans.stretches_of(bytes(size), task["held_out"], task["held_out_at"]) if not part
    ]
    place = text.index(b"\n", max(trained, key=len).start + 4)
    splits = splits_on((text[:place] + twins + text[place:]).decode(), task, **texts)
    assert any(place in span and place + len(twins) in span for span in spans_of(splits, TRAIN))
    for split in ("val", "test"):
        scored = scored_bytes(splits, split)
        assert scored
        assert not re.search(b"[A-Z]", scored)


def slowly_copied(text, own, other_text, others):
    """The places of the letters that the rule leaves out, from its definition."""

    def units(text, chosen):
        places = [place for place, byte in enumerate(text) if byte not in b" \n"]
        inside = set(itertools.chain(*chosen))
        passages = [places[start : start + 200] for start in range(len(places) - 199)]
        by_line = [[p for p in range(*line.span()) if text[p] != 32] for line in re.finditer(b"[^\n]+", text)]
        return passages, list(filter(None, by_line)), inside

    passages, by_line, inside = units(text, own)
    their_passages, their_lines, trained = units(other_text, others)

    def has(theirs):
        starts = {}
        for unit in (unit for unit in theirs if trained.intersection(unit)):
            starts.setdefault(bytes(other_text[p] for p in unit), set()).add(unit[0])
        return lambda unit: (
            starts.get(bytes(text[p] for p in unit), set()) - ({unit[0]} if text is other_text else set())
        )

    found = set(itertools.chain(*filter(has(their_passages), passages)))
    is_their_line = has(their_lines)
    for is_copied, run in itertools.groupby(by_line, lambda line: bool(is_their_line(line))):
        if is_copied and len(letters := list(itertools.chain(*run))) >= 200:
            found.update(letters)
    return found & inside, inside


@pytest.mark.parametrize("seed", range(40))
def test_just_what_the_rule_names_is_left_out(seed, monkeypatch):
    monkeypatch.setattr(copies, "_LETTERS_AT_ONCE", 257)
    monkeypatch.setattr(copies, "_ANCHORS_AT_ONCE", 3)
    monkeypatch.setattr(copies, "_powers", copies._powers.__wrapped__)
    monkeypatch.setattr(spans, "_BYTES_AT_ONCE", 301)
    generator = random.Random(seed)
    pool = lines(generator, 90, string.ascii_lowercase + "  ")

    def text():
        starts = (generator.randrange(len(pool)) for _ in range(14))
        taken = [pool[start : start + generator.randint(1, 12)] + lines(generator, 2, "xyz ") for start in starts]
        return "".join(itertools.chain(*taken)).encode()

    first = text()
    stretches = spans.stretches_of(first, generator.choice([0.05, 0.25]), "blocks")
    own, others = ([span for span, part in stretches if part == wanted] for wanted in (2, 0))
    letters = other_letters = Letters(first)
    second = first
    if seed % 2:
        second = text()
        own, others, other_letters = [range(len(first))], [range(len(second))], Letters(second)
    found = copies.copied(copies.Excerpt(letters, own), copies.Excerpt(other_letters, others))
    expected, inside = slowly_copied(first, own, second, others)
    assert {place for span in found for place in span if first[place] not in b" \n"} & inside == expected


@pytest.mark.parametrize("share", [0.001, 0.05, 0.25])
def test_blocks_are_spread_through_the_file_whatever_the_tokenizer_and_no_window_crosses_an_edge(share):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 20_000)))
    by_characters = splits_on(text, {"held_out": share, "tokenizer": "characters", "context": 5})
    blocks = spans_of(by_characters, TEST)
    assert blocks == spans_of(splits_on(text, {"held_out": share}), TEST)
    assert sum(map(len, blocks)) == pytest.approx(60_000 * share, abs=3 * len(blocks))
    assert len({4 * block.start // 60_000 for block in blocks}) == (4 if share > 0.001 else 1)
    used = []
    for data in by_characters.data.values():
        tokens = examples_of(by_characters.config.task, data, by_characters.files).at(slice(None)).tokens
        assert ((tokens.diff() == 1) | (tokens[:, 1:] < 0)).all()
        used += tokens[tokens >= 0].unique().tolist()
    assert sorted(used) == list(range(20_000))


def space_in(folder, files, **changes):
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    settings = {
        "budget": {"steps": 2},
        "task": {"kind": "text", "context": 8, "tokenizer": "bytes"},
        "model": {"width": 8, "heads": 2},
        "train": {"data": "train.txt", "batch_size": 4},
        "eval": {"times": 1},
        "arms": None,
        "confirm": {"seeds": 1, "metric": "test/loss"},
    }
    return write_space(folder, **settings | changes)


TEXT = text_of(300)
OTHER = text_of(40, seed=1)
SEARCHED = {"data": "train.txt", "lr": {"choice": [0.01, 0.02]}}
BOTH = {"val_data": "other.txt", "test_data": "other.txt"}
BORROWS = [{"borrow": {"looped": {"arm": "donor"}}}]


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        ({"train.txt": 2 * TEXT}, {}, "so most of it would be trained on"),
        ({"other.txt": TEXT[:900].replace("\n", "\r\n")}, {"eval": {"test_data": "other.txt"}}, "most of it would"),
        ({"other.txt": "".join(sorted(TEXT.splitlines(True)))}, {"eval": {"test": [{"data": "other.txt"}]}}, "most of"),
        ({}, {"eval": {"task": {"held_out": 0.25}}}, "task.held_out is both 0.05 and 0.25"),
        ({}, {"eval": {"test": [{"held_out_at": "end"}]}}, "task.held_out_at is both"),
        ({}, {"stages": [{}, {"task": {"held_out": 0.01}}]}, "task.held_out is both"),
        ({}, {"sweep": {"task.held_out": [0.05, 0.1]}}, "task.held_out is both"),
        ({}, {"task": {"kind": "text", "held_out": {"choice": [0.1, 0.2]}}}, "Give it one value, under task"),
        ({}, {"eval": BOTH, "train": SEARCHED}, "would pick on its test"),
        (
            {"copy.txt": OTHER.replace("\n", " ")},
            {"eval": BOTH | {"val_data": "copy.txt"}, "train": SEARCHED},
            "would pick on its test",
        ),
        (
            {"train.txt": "input,target\na,b\nb,a\n", "other.txt": "input,target\na a,b\n"},
            {"task": {"kind": "sequences"}, "model": {"positions": "none"}, "eval": BOTH, "train": SEARCHED},
            "would pick on its test",
        ),
        (
            {"more.txt": TEXT + OTHER[:400]},
            {"eval": BOTH, "arms": {"donor": {"train": {"data": "more.txt"}}, "borrower": {"stages": BORROWS}}},
            "borrows from the arm donor, which trains on",
        ),
        (
            {"more.txt": TEXT + OTHER[:400]},
            {"eval": BOTH, "sweep": {"train.data": ["train.txt", "more.txt"]}},
            "would be scored on different text",
        ),
    ],
)
def test_a_leak_is_refused(tmp_path, capsys, files, changes, message):
    space = space_in(tmp_path, {"train.txt": TEXT, "other.txt": OTHER} | files, **changes)
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space)
    assert status == 2
    assert message in error


def test_the_launch_says_how_much_is_left_out_and_validation_gives_way_to_the_test(tmp_path, capsys):
    files = {"train.txt": "a" * 300 + TEXT, "test.txt": OTHER + "a" * 300, "val.txt": text_of(90, 2) + OTHER}
    space = space_in(tmp_path, files, eval={"val_data": "val.txt", "test_data": "test.txt"}, train=SEARCHED)
    notices = command_json(capsys, "launch", "--dry-run", "--space", space)["notices"]
    size = len(OTHER.encode())
    assert f"300 of the {size + 300:,} bytes of test.txt are also in the training text, and are left out" in str(
        notices
    )
    assert re.search(f"{size - 1:,} of the [\\d,]+ bytes of val.txt are also in the test, and are left", str(notices))


def test_validation_may_be_the_test_where_nothing_is_picked(tmp_path, capsys):
    space = space_in(tmp_path, {"train.txt": TEXT, "other.txt": OTHER}, eval=BOTH)
    assert "so those are not held out" in str(command_json(capsys, "launch", "--dry-run", "--space", space)["notices"])


@pytest.mark.parametrize("own_text", [TEXT, TEXT[:6000].replace("\n", " ")], ids=["the same file", "another file"])
def test_a_donor_of_another_study_that_trained_on_scored_text_is_refused(tmp_path, capsys, own_text):
    space = space_in(tmp_path, {"train.txt": TEXT, "other.txt": OTHER, "own.txt": own_text}, eval=BOTH)
    folder = drive(space, tmp_path / "runs")
    borrower = yaml.safe_load(command(capsys, "export", folder.path, "main", "--weights")[1])
    (tmp_path / "borrower.yaml").write_text(yaml.safe_dump(borrower))
    launch = ["launch", "--dry-run", "--space", tmp_path / "borrower.yaml"]
    assert command(capsys, *launch)[0] == 0
    flags = ["eval.val_data=null", "eval.test_data=null", f"train.data={tmp_path / 'own.txt'}"]
    status, _, error = command(capsys, *launch, *(f"--set={flag}" for flag in flags))
    assert status == 2
    assert "bytes of the test part of own.txt that it is scored on" in error


def test_evaluate_scores_no_trained_text(tmp_path, capsys):
    files = {"train.txt": TEXT, "other.txt": OTHER, "mixed.txt": OTHER + TEXT[:400]}
    folder = drive(space_in(tmp_path, files), tmp_path / "runs")
    evaluate = ["evaluate", folder.path, "main"]
    assert command(capsys, *evaluate, "--set", "task.held_out=0.25")[0] == 2
    assert command(capsys, *evaluate, "--data", tmp_path / "train.txt")[0] == 2
    clean, mixed = (command_json(capsys, *evaluate, "--data", tmp_path / name) for name in ("other.txt", "mixed.txt"))
    assert mixed["metrics"]["test/loss"] == pytest.approx(clean["metrics"]["test/loss"], abs=2e-3)
    assert mixed["examples"] <= clean["examples"] + 1
    assert command_json(capsys, *evaluate)["metrics"]["test/loss"] == trials_of(folder)[0].scores["test/loss"].value


def test_a_slice_that_validation_holds_cannot_be_added_later(tmp_path, capsys):
    files = {"train.txt": TEXT, "val.txt": text_of(90, 2) + OTHER, "other.txt": OTHER}
    drive(space_in(tmp_path, files, eval={"val_data": "val.txt"}), tmp_path / "runs")
    grown = space_in(tmp_path, files, eval={"val_data": "val.txt", "test": [{"data": "other.txt"}]})
    status, _, error = command(capsys, "launch", "--dry-run", "--space", grown, "--out", tmp_path / "runs")
    assert status == 2
    assert "can be neither added to this study nor removed" in error
