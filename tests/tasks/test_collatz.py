import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.backend import Backend
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice
from study.training.interface import Assignment
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.probes import Labelled, Prober, probe
from study.training.trainer import Trainer
from tasks.batch import IGNORE
from tasks.collatz import Collatz, Integers
from tasks.draws import Draws

LARGEST = (2**63 - 2) // 3


def integers(task, split, size, seed=0):
    return task.draw(Draws.at(seed, split, 0, size), task.levels()).n.tolist()


def value(task, tokens):
    digits = [token for token in tokens if 0 <= token < task.base]
    assert task.padded or tokens[len(digits)] == task.base
    digits = digits if task.order == "most_first" else digits[::-1]
    assert len(digits) == len(tokens) if task.padded else digits[0]
    return sum(digit * task.base**place for place, digit in enumerate(reversed(digits)))


@pytest.mark.parametrize("base", range(2, 65))
def test_digits_and_targets_are_pythons(base):
    for largest in (10_000, base**5, base**5 - 1, LARGEST):
        for padded, order in [(p, o) for p in (False, True) for o in ("most_first", "least_first")]:
            task = Collatz(base=base, largest=largest, padded=padded, order=order)
            numbers, layout = [1, 2, largest - 1, largest, *integers(task, "train", 4, base)], task.layout()
            batch = task.encode(problems := Integers(torch.tensor(numbers)), layout, task.levels())
            expected = [3 * n + 1 if n % 2 else n // 2 for n in numbers]
            assert [value(task, row[: -layout.answers]) for row in batch.tokens.tolist()] == numbers
            assert (
                [value(task, row) for row in batch.targets.tolist()] == expected == task.decode(problems, batch.targets)
            )


def test_the_example_in_the_docstring():
    task = Collatz(largest=100)
    batch = task.encode(Integers(torch.tensor([27, 2])), task.layout(), task.levels())
    assert batch.tokens[0].tolist() == [3, 3, 8, 9, 10, 1, 2, 2]
    assert batch.targets.tolist() == [[1, 2, 2, 8], [1, 8, IGNORE, IGNORE]]


@given(st.integers(20, 400), st.integers(1, 8), st.integers(0, 99))
def test_the_splits_share_no_integer_and_leave_none_out(largest, tenths, seed):
    task = Collatz(largest=largest, test_tenths=tenths)
    train, val, test = (set(integers(task, split, 10_000, seed)) for split in ("train", "val", "test"))
    assert len(train) + len(val) + len(test) == largest
    assert train | val | test == set(range(1, largest + 1))
    donor = Collatz(rule="thirds", base=3, largest=2 * largest, test_tenths=tenths)
    assert not set(integers(donor, "train", 2000)) & test


def test_the_exam_asks_each_integer_once_and_is_even_handed():
    asked = integers(Collatz(test_tenths=5), "test", 5000)
    assert len(set(asked)) == 5000
    assert sum(n % 2 for n in asked) / 5000 == pytest.approx(0.5, abs=0.02)
    assert 4000 < sum(asked[:50]) / 50 < 6000


def test_a_lookup_is_scored_on_its_training_integers():
    task = Collatz(rule="lookup", largest=100)
    assert set(integers(task, "test", 70)) == set(integers(task, "train", 5000))


def test_an_overflow_and_a_leaking_slice_are_refused():
    with pytest.raises(ValueError, match="overflow"):
        Collatz(largest=LARGEST + 1)
    with pytest.raises(ValueError, match="test_tenths would be 5"):
        Collatz(test_tenths=5).check_fits(Collatz().layout())


def test_always_halving_gets_just_the_even_ones():
    task = Collatz()
    problems = task.draw(Draws.at(0, "test", 0, 500), task.levels())
    halved, targets = (
        task.shortcuts(problems, task.levels(), task.layout())["always_halve"],
        task.encode(problems, task.layout(), task.levels()).targets,
    )
    scores = task.score(problems, targets, halved, task.levels())
    assert (scores["even/accuracy"].nanmean(), scores["odd/accuracy"].nanmean()) == (1, 0)


def test_probes_read_what_is_planted_and_nothing_else():
    def planted():
        states = torch.randn(2, 1500, 8)
        signs = (states[1] > 0).long()
        return Labelled(
            states, {"sign": signs[:, 0], "xor": signs[:, 1] ^ signs[:, 2], "noise": torch.randint(2, [1500])}
        )

    scores = {name: score.value for name, score in probe(planted(), planted()).items()}
    readable = {("sign", 1, "linear"), ("sign", 1, "nonlinear"), ("xor", 1, "nonlinear")}
    assert all(score > 0.9 if name in readable else score < 0.6 for name, score in scores.items()), scores


@pytest.mark.slow
def test_a_probed_trial_has_its_controls_and_trains_as_any_other():
    config = {
        "task": {"kind": "collatz"},
        "model": {"kind": "encoder_decoder", "width": 16, "encoder": {"depth": 1}},
        "budget": {"steps": 3},
    }
    plain, probed = (
        Trainer(Assignment(config, 0, Eval(examples=64, times=1), probed=flag), torch.device("cpu"))
        for flag in (False, True)
    )
    before = probed.test(ended=True)
    [expected], [report] = plain.run(), probed.run()
    assert expected.metrics.items() < report.metrics.items()
    for name in ("parity.layer_0.linear", "mod_16.layer_1.nonlinear"):
        score, untrained = report.scores[f"test/probe.{name}/accuracy"], before[f"test/probe.{name}/accuracy"]
        assert score.shortcut == untrained.value == report.metrics[f"test/probe.{name}.untrained/accuracy"]
    assert {"test/erased_parity/accuracy", "test/erased_random/accuracy"} < report.scores.keys()


def test_erasure_removes_its_direction_and_no_other():
    config = {"task": {"kind": "collatz"}, "model": {"kind": "encoder_decoder", "width": 16}, "budget": {"steps": 1}}
    trainer, seen = Trainer(Assignment(config, 0, Eval(examples=8), probed=True), torch.device("cpu")), []
    trainer.model.decoder.looped[0].cross.value.register_forward_pre_hook(lambda _, given: seen.append(*given))
    part = Slice("", trainer.config.task, 8)
    Prober(trainer.evaluator, part, 0)._erased(torch.full([16], 0.25), torch.eye(16)[3], torch.eye(16)[3])
    seen[1:] = []
    Backend(trainer.model).logits(next(eval_batches(part, trainer.evaluator.splits, "test")).batch, 1)
    erased, plain = (states.mean(1) for states in seen)
    torch.testing.assert_close(erased, plain.index_fill(1, torch.tensor([3]), 0.25))
