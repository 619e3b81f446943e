import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from support import command, command_json, drive, parse_examples, randomized, substance, write_space

from models.backend import Backend
from models.loss import Targets
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import metric_names, slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.analysis.by_task.path_star import is_clever_hans
from study.analysis.results import Results
from study.training.scoring.decoding import sample
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.evaluation import Evaluator, over_samples
from study.training.steps.stream import Stream
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.path_star import NONE, PathStar

SMALL = {"kind": "path_star", "degree": 2, "length": 3, "labels": 10}
LINE = "4,9|7,2|7,4|2,5/7,9=7,4,9"
CLEAN = f"{LINE}\n0,1|3,8|1,6|0,3/0,6=0,1,6\n"


def draw(task, size=64):
    problems = task.draw(Draws.at(0, "train", 0, size), task.levels())
    return problems, task.encode(problems, task.layout(), task.levels())


def encoded(**settings):
    task = PathStar(**SMALL, **settings)
    return task.encode(task.parse({"line": LINE}, task.layout())[0], task.layout(), task.levels())


def lines(problems):
    for edges, root, goal, path in zip(*(field.tolist() for field in problems), strict=True):
        graph = "|".join(f"{a},{b}" for a, b in edges if a != NONE)
        yield f"{graph}/{root},{goal}={','.join(str(node) for node in path if node != NONE)}\n"


def test_the_example_in_the_docstring_under_each_objective():
    question = [4, 9, 11, 7, 2, 11, 7, 4, 11, 2, 5, 12, 7, 9, 13]
    for objective, so_far, targets in [
        ({}, [7, 4], [7, 4, 9]),
        ({"reverse": True}, [9, 4], [9, 4, 7]),
        ({"teacherless": True}, [10, 10], [7, 4, 9]),
    ]:
        batch = encoded(**objective)
        assert (batch.tokens.tolist(), batch.targets.tolist()) == ([question + so_far], [targets])
    assert encoded(hard_weight=5).weights.tolist() == [[1, 5, 1]]


def test_dense_targets_walk_back_from_the_goal():
    problems, batch = draw(PathStar(length=5))
    assert torch.equal(batch.trace[:, 1], problems.path[:, [3, 2, 1, 1]])
    assert torch.equal(batch.trace[:, 0], problems.path[:, [0] * 4])


@given(st.integers(2, 5), st.integers(3, 7))
def test_generated_graphs_are_path_stars_that_read_back(degree, length):
    task = PathStar(degree=degree, length=length, min_length=3)
    problems = draw(task)[0]
    read = parse_examples(task, "".join(lines(problems)).encode(), "file")
    assert list(read.rows_by_level) == list(task.levels())
    for level in task.levels():
        [found] = read.pieces(level)
        own = (problems.path != NONE).sum(1) == level + 1
        assert all(torch.equal(ours[own], theirs) for ours, theirs in zip(problems, found, strict=True))


@pytest.mark.parametrize("degree", [2, 5])
def test_neither_the_order_of_edges_nor_the_size_of_labels_predicts_the_first_step(degree):
    problems = draw(PathStar(degree=degree), 20_000)[0]
    sources, ends = problems.edges.unbind(2)
    leaving = sources == problems.root[:, None]
    firsts, shown_at = (values[leaving].view(-1, degree) for values in (ends, torch.arange(3 * degree).expand_as(ends)))
    goal_at = (ends == problems.goal[:, None]).int().argmax(1, keepdim=True)
    clues = [shown_at, firsts, (firsts - problems.goal[:, None]).abs(), (shown_at - goal_at).abs()]
    for clue in clues:
        for guess in firsts.gather(1, clue.argsort(dim=1, stable=True)).T:
            assert binomtest(int((guess == problems.path[:, 1]).sum()), 20_000, 1 / degree).pvalue > 1e-4


@pytest.mark.parametrize("reverse", [False, True])
def test_clever_hans_gets_the_later_steps_and_guesses_the_first(reverse):
    task = PathStar(degree=4, length=5, min_length=3, reverse=reverse)
    problems, batch = draw(task, 4000)
    hans = task.shortcuts(problems, task.levels(), task.layout())["clever_hans"]
    scores = {name: float(v.nanmean()) for name, v in task.score(problems, batch.targets, hans, task.levels()).items()}
    assert scores["accuracy"] == scores["first_step/accuracy"] == pytest.approx(0.25, abs=0.025)
    assert scores["later_steps/accuracy"] == 1
    assert is_clever_hans(scores["first_step/accuracy"], 1, 4)
    assert not is_clever_hans(0.6, 1, 4)
    assert not is_clever_hans(0.25, 0.5, 4)


@pytest.mark.parametrize("encoding", ["published", "compact"])
def test_only_training_masks_the_path(encoding):
    def tokens(mask):
        config = TrialConfig(
            task={**SMALL, "mask": mask, "encoding": encoding},
            model={},
            train={"batch_size": 2000},
            budget={"steps": 1},
        )
        evaluation = next(eval_batches(slices(config.task, Eval(), "val")[0], Splits(config, Eval()), "val"))
        return Stream(Splits(config, Eval()), 0, torch.device("cpu")).draw(0, 0, 0, 1.0)[
            0
        ].tokens, evaluation.batch.tokens

    (masked, asked), (plain, usual) = tokens(0.3), tokens(0)
    assert torch.equal(asked, usual)
    assert torch.equal(masked[:, :-2], plain[:, :-2])
    assert (masked != plain).sum() / 4000 == pytest.approx(0.3, abs=0.03)


def test_the_loss_weighs_the_hard_token_and_looks_ahead():
    logits = torch.randn(1, 1, 3, 20, requires_grad=True)
    surprise = -logits.detach().view(3, 2, 10).log_softmax(-1)
    batch = encoded(hard_weight=5)
    loss = Targets(PathStar().loss, True, batch.targets[..., None], batch.weights, ahead=2).objective()(logits.detach())
    own, next_ = (
        surprise[0, 0, 7] + 5 * surprise[1, 0, 4] + surprise[2, 0, 9],
        5 * surprise[0, 1, 4] + surprise[1, 1, 9],
    )
    assert loss == pytest.approx((own + next_) / 13)


def test_samples_follow_the_temperature():
    config = TrialConfig(task=SMALL, model={"width": 8}, budget={"steps": 1})
    network, batch = randomized(config), encoded().rows(torch.zeros(4000, dtype=torch.int64))
    noise, logits = Draws.at(0, "test", 0, 4000).uniform(3), network(encoded(), 1)[0, 0, 0].detach()
    for temperature, expected in ((0.5, (2 * logits).softmax(0)), (0, (logits == logits.max()).float())):
        shares = (
            sample(Backend(network), config.layout, batch, 1, temperature, noise)[:, 0].bincount(minlength=10) / 4000
        )
        torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)
    evaluation = Eval(examples=8, test=[{"temperature": [0, 1.5], "samples": 3}])
    scores = Evaluator(Backend(network), Splits(config, Eval())).scores(slices(config.task, evaluation, "test"), "test")
    assert scores.keys() == metric_names(config, evaluation, "test")
    assert scores["test/temperature_0/repeat_rate"].value == 1


def test_success_within_n_and_repeats_on_samples_worked_by_hand():
    tokens = torch.tensor([[1, 1, 2, 1], [0, 0, 3, 0], [5, 0, 6, 0]])[..., None]
    found = over_samples((tokens[..., 0] == 0).float(), tokens)
    assert found["accuracy"].tolist() == [0, 0.75, 0.5]
    assert found["within_4/accuracy"].tolist() == [0, 1, 1]
    torch.testing.assert_close(found["repeat_rate"], torch.tensor([2 / 3, torch.nan, 0]), equal_nan=True)


def read(text):
    found = parse_examples(PathStar(**SMALL), text if isinstance(text, bytes) else text.encode(), "graphs.txt")
    return [field.tolist() for field in found.at(slice(None))]


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.strip(),
        "\n \n" + CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace(",", " , ").replace("|", "\xa0| ").replace("=", " = ").replace("/", " / "),
        "".join(f'"{line}"\n' for line in CLEAN.split()),
    ],
    ids=range(8),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(variant):
    assert read(variant) == read(CLEAN)
    assert read(CLEAN)[3] == [[7, 4, 9], [0, 1, 6]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("4,9|7,2|7,4|2,5", "it has no /"),
        ("4,9|7,2|7,4|2,5/7,9", "it has no ="),
        ("4,9|7|7,4|2,5/7,9=7,4,9", "an edge is '7'"),
        ("4,9|7,2|7,4|2,1 5/7,9=7,4,9", "an edge is '2,1 5'"),
        ("4,9|7,2|7,4|2,5/7,9=7,2,5", "the path 7,2,5 is wrong: the edges give 7,4,9"),
        ("4,9|7,2|7,4|2,5/7,8=7,4,8", "no path leads from the root 7 to 8"),
        ("4,9|9,4|7,2|2,5/7,9=7,4,9", "no path leads"),
        ("4,9|7,2|7,4|4,5/7,9=7,4,9", "not arms of one length"),
        ("4,9|7,2|7,4|2,5/7,7=7", "not arms of one length"),
        ("4,9|7,2|7,4|2,10/7,9=7,4,9", "the label 10, and the model is sized for labels below 10"),
        ("4,9|7,2|7,4|2,5|7,0|0,1/7,9=7,4,9", "degree 3 and length 3, and the model is sized for degree 2"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(BadInput, match=f"graphs.txt, line 4: .*{cause}"):
        read(f"{CLEAN}\n{line}\n")


any_edit = st.tuples(
    st.integers(0, len(CLEAN)), st.integers(0, 4), st.sampled_from([*',|/=\n "-07', "", "9" * 30, "\0", "é"])
)
other_label = st.tuples(st.sampled_from(range(0, len(CLEAN), 2)), st.just(1), st.sampled_from("0123456789"))


@settings(max_examples=500)
@given(st.lists(any_edit, max_size=3) | st.lists(other_label, max_size=2))
def test_a_mangled_file_is_read_as_it_is_written_or_refused(edits):
    text = CLEAN
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    expected = [naive_reading(line) for line in text.split("\n") if line.strip()]
    if expected and all(expected):
        assert read(text) == [list(field) for field in zip(*expected, strict=True)]
    else:
        with pytest.raises(BadInput, match=r"graphs\.txt"):
            read(text)


def naive_reading(line):
    """The edges, root, goal and path of a G(2,3) with labels below 10, or None for any other line."""
    line = re.sub(r'^"(.*)"$', r"\1", line.strip())
    found = re.fullmatch("N,N\\|N,N\\|N,N\\|N,N/N,N=N,N,N".replace("N", " *0{0,17}([0-9]) *"), line)
    if not found:
        return None
    *ends, root, goal, first, middle, last = map(int, found.groups())
    edges = [ends[index : index + 2] for index in range(0, 8, 2)]
    other_arm = [edge for edge in edges if edge not in ([first, middle], [middle, last])]
    is_a_star = len(other_arm) == 2 and any(a[0] == root and a[1] == b[0] for a, b in (other_arm, other_arm[::-1]))
    if not is_a_star or len(set(ends)) != 5 or (first, last) != (root, goal):
        return None
    return edges, root, goal, [first, middle, last]


def file_space(home, text=CLEAN):
    (home / "graphs.txt").write_text(text)
    settings = {"task": SMALL, "model": {"width": 16}, "train": {"data": "graphs.txt"}, "eval": {"examples": 40}}
    return write_space(home, arms={"main": {}}, **settings)


def test_training_on_a_file_sees_its_lines_alone_and_the_study_keeps_a_copy(tmp_path, capsys):
    folder = drive(space := file_space(tmp_path), tmp_path / "runs")
    config = TrialConfig.model_validate(folder.snapshot().trial("main").config)
    targets = (
        Stream(Splits(config, Eval(), folder.snapshot().files), 0, torch.device("cpu")).draw(0, 0, 0, 1.0)[0].targets
    )
    assert targets.unique(dim=0).tolist() == [[0, 1, 6], [7, 4, 9]]
    with pytest.raises(BadInput, match=r"train\.data was .*--name"):
        drive(file_space(tmp_path, LINE), tmp_path / "runs")
    with pytest.raises(BadInput, match=r"graphs\.txt, line 2: it has no /"):
        read_space(file_space(tmp_path, f"{LINE}\noops"))
    (tmp_path / "graphs.txt").unlink()
    with pytest.raises(BadInput, match=r"line \d+: Cannot read .*graphs\.txt"):
        read_space(space)
    assert substance(drive(folder.path / "space.yaml", tmp_path / "again")) == substance(folder)


def test_evaluate_scores_a_file_as_it_does_the_same_examples_of_the_test_split(tmp_path, capsys):
    folder = drive(file_space(tmp_path), tmp_path / "runs")
    splits = Results(folder).splits(folder.snapshot().trial("main"))
    [examples] = eval_batches(slices(splits.config.task, splits.evaluation, "test")[0], splits, "test")
    (path := tmp_path / "test.txt").write_text("".join(lines(examples.problems)))
    arguments = ("evaluate", folder.path, "main")
    assert command_json(capsys, *arguments, "--data", path) == command_json(capsys, *arguments)
    assert command_json(capsys, *arguments, "--data", tmp_path / "graphs.txt")["examples"] == 2
    assert "trained on 2 of the 2 test examples" in command(capsys, *arguments, "--data", tmp_path / "graphs.txt")[2]
    status, _, err = command(capsys, *arguments, "--set", "task.degree=3")
    assert status == 2
    assert "degree would be 3, and the model is built for 2" in err


@pytest.mark.parametrize(("reverse", "place"), [(False, 1), (True, 2)])
def test_the_first_steps_loss_is_that_of_its_token_alone(reverse, place):
    config = TrialConfig(task={"kind": "path_star", "reverse": reverse}, model={"width": 8}, budget={"steps": 1})
    model = randomized(config)
    parts = slices(config.task, Eval(examples=16), "val")
    [examples] = eval_batches(parts[0], Splits(config, Eval()), "val")
    logits = model(examples.batch, 1, False)[0, :, place]
    expected = torch.nn.functional.cross_entropy(logits, examples.problems.path[:, 1])
    found = Evaluator(Backend(model), Splits(config, Eval())).scores(parts, "val")
    assert found["val/first_step/loss"].value == pytest.approx(expected.item(), rel=1e-5)
