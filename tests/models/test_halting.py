"""Each way of stopping against a naive form that takes one answer and one unroll at a time."""

import math

import pytest
import torch
from support import batch_of, configure, randomized
from torch.nn import functional as F

from models.backend import Backend
from models.halting import Exit
from models.loop import Run
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import metric_names, slices
from search_spaces.spec.splits import Splits
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.evaluation import Evaluator
from study.training.scoring.prediction import Predictor
from study.training.scoring.stopping import Stopping
from study.training.steps.step import Learner
from tasks.batch import IGNORE
from tasks.draws import Draws

COUNTING = {"kind": "pointer", "states": 7, "max_hops": 7, "hop_digits": 3, "count_loss": True}
WORDS = {"kind": "word_problem", "group": "z2", "length": 4, "min_length": 2}


def halting(rule, task=None, dense=False, **loop):
    config = configure(dense, task, loop={"kind": "halting", "rule": rule, "max_unrolls": 5, **loop})
    torch.manual_seed(0)
    return config, randomized(config).double(), batch_of(config)


def each_answer(logits, batch):
    """The logits by unroll, the gate's chance by unroll and the target, of each answer that has one."""
    for example, place in (batch.targets != IGNORE).nonzero().tolist():
        own = logits[:, example, place]
        yield own[:, :-1], own[:, -1].sigmoid(), batch.targets[example, place]


def naive_act(logits, gates, threshold=0.99):
    total = 0
    mixed = 0
    for unroll, (own, gate) in enumerate(zip(logits, gates, strict=True), 1):
        if total + gate > threshold or unroll == len(gates):
            return mixed + (1 - total) * own, unroll, 1 - total
        total = total + gate
        mixed = mixed + gate * own
    raise AssertionError


def naive_chances(gates):
    chances = []
    going_on = 1
    for gate in gates[:-1]:
        chances.append(going_on * gate)
        going_on = going_on * (1 - gate)
    return [*chances, going_on]


def naive_loss(rule, logits, gates, target):
    if rule == "act":
        mixed, unrolls, remainder = naive_act(logits, gates)
        return F.cross_entropy(mixed, target) + 0.3 * (unrolls + remainder)
    loss = 0
    for unroll, chance in enumerate(naive_chances(gates)):
        prior = 0.2 * 0.8**unroll if rule == "ponder" else 1
        loss = loss + chance * F.cross_entropy(logits[unroll], target) + 0.3 * chance * (chance / prior).log()
    return loss


def assert_step_is(config, model, batch, loss):
    step = Learner(Backend(model), config, 0).step(batch, 5)
    torch.testing.assert_close(step.loss, loss, rtol=1e-5, atol=1e-6, check_dtype=False)
    expected = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close(step.gradients, list(expected), rtol=1e-4, atol=1e-6)
    return step


@pytest.mark.parametrize("task", [None, WORDS], ids=["one answer", "several"])
@pytest.mark.parametrize("gate_bias", [-2, 1])
@pytest.mark.parametrize("rule", ["act", "ponder", "entropy"])
def test_a_learned_rules_loss_and_charge_are_their_naive_forms(rule, gate_bias, task):
    config, model, batch = halting(rule, task, penalty=0.3, gate_bias=gate_bias)
    answers = list(each_answer(model(batch, 5, True), batch))
    step = assert_step_is(config, model, batch, sum(naive_loss(rule, *each) for each in answers) / len(answers))
    ran = max(naive_act(logits, gates)[1] for logits, gates, _ in answers) if rule == "act" else 5
    assert step.flops == config.run_flops(Run(ran, ran))
    assert (ran < 5) == (rule == "act" and gate_bias == 1)


@pytest.mark.parametrize("dense", [False, True])
def test_the_supervised_loss_teaches_the_state_the_count_and_the_halt_and_cuts_long_work_off(dense):
    config, model, batch = halting("supervised", COUNTING, dense, penalty=2)
    problems = config.task.draw(Draws.at(0, "train", 0, 6), config.task.levels())
    assert problems.hops.min() < 5 < problems.hops.max()
    logits = model(batch, 5, True)[:, :, 0]
    of_states = []
    of_counts = []
    for example, (table, state, hops) in enumerate(zip(*problems, strict=True)):
        for unroll in range(1, min(5, int(hops)) + 1):
            own = logits[unroll - 1, example]
            state = table[state]
            left = int(hops) - unroll
            if dense or left == 0:
                of_states.append(F.cross_entropy(own[:7], state))
            bits = torch.tensor([*map(int, reversed(f"{left:03b}")), left == 0], dtype=torch.float64)
            of_counts.append(
                F.binary_cross_entropy_with_logits(own[7:], bits, reduction="none") @ own.new([1, 1, 1, 2])
            )
    assert_step_is(config, model, batch, sum(of_states) / len(of_states) + sum(of_counts) / len(of_counts))


def naive_stop(by, logits, gates):
    """The logits, the unrolls, and whether it halted by itself."""
    if by == "act":
        mixed, unrolls, _ = naive_act(logits, gates)
        return mixed, unrolls, sum(gates) > 0.99
    for unroll, own in enumerate(logits.softmax(-1), 1):
        if by == "supervised":
            halts = gates[unroll - 1] > 0.5
        elif by in ("ponder", "entropy"):
            halts = 1 - math.prod(1 - gates[:unroll]) >= 0.5
        elif by.kind == "confidence":
            halts = own.max() >= by.level
        else:
            halts = unroll > 1 and F.kl_div(own.log(), logits[unroll - 2].softmax(-1), reduction="sum") < by.level
        if halts:
            break
    return logits[unroll - 1], unroll, halts


@pytest.mark.parametrize(
    ("by", "gate_bias"),
    [
        ("act", -3),
        ("ponder", -3),
        ("entropy", -3),
        ("supervised", 0),
        (Exit("confidence", 0.6), 0),
        (Exit("kl", 1e-4), 0),
    ],
)
@torch.no_grad()
def test_each_answer_stops_where_its_naive_form_does_also_beyond_the_trained_cap(by, gate_bias):
    exits = isinstance(by, Exit)
    config, model, batch = halting("ponder" if exits else by, WORDS | {"min_length": None}, gate_bias=gate_bias)
    stopped = Stopping(Backend(model), config, by if exits else None).stopped(batch, 23)
    expected = [naive_stop(by, logits, gates) for logits, gates, _ in each_answer(model(batch, 23, True), batch)]
    logits, unrolls, halted = zip(*expected, strict=True)
    torch.testing.assert_close(stopped.logits.flatten(0, 1)[:, :2], torch.stack(logits))
    assert stopped.unrolls.flatten().tolist() == list(unrolls)
    assert stopped.halted.flatten().tolist() == list(map(bool, halted))
    assert len(set(unrolls)) > 1
    assert max(unrolls) > 5


def scores_of(config, model, entries):
    evaluation = Eval(examples=12, test=entries, splits="streams")  # some slices have only a few problems
    scores = Evaluator(Backend(model), Splits(config, evaluation)).scores(
        slices(config.task, evaluation, "test"), "test"
    )
    assert scores.keys() == metric_names(config, evaluation, "test")
    return {name: score.value for name, score in scores.items()}, scores


@pytest.mark.parametrize(("gate_bias", "unrolls", "capped"), [(50, 1, 0), (-50, 11, 1)])
def test_the_unrolls_the_cap_and_the_cost_are_metrics(gate_bias, unrolls, capped):
    config, model, _ = halting("supervised", gate_bias=gate_bias, scored_cap=11)
    values, _ = scores_of(config, model, [{"hops": 9}, {"unrolls": 2}])
    for name in ("", "function_hops_9/"):
        assert (values[f"test/{name}unrolls"], values[f"test/{name}cap_reached"]) == (unrolls, capped)
        assert values[f"test/{name}inference_flops"] == config.model.run_flops(
            config.layout, Run(unrolls, unrolls), None
        )
    assert values["test/function_hops_2/unrolls"] == unrolls
    assert "test/unrolls_2/unrolls" not in values


@pytest.mark.parametrize(
    "model",
    [{}, {"task": {"kind": "path_star"}}, {"task": {"kind": "collatz"}, "kind": "encoder_decoder", "looped": "both"}],
    ids=["at once", "written", "two loops"],
)
def test_an_exit_that_is_always_or_never_taken_gives_the_first_or_the_last_unroll(model):
    config = configure(loop={"unrolls": 3}, **model)
    values, _ = scores_of(config, randomized(config), [{"exit": {"confidence": [1e-9, 1]}}, {"unrolls": [1, 3]}])
    for name, unrolls in (("exit_confidence_1e-09", 1), ("exit_confidence_1", 3)):
        assert values[f"test/{name}/unrolls"] == unrolls
        assert values[f"test/{name}/loss"] == pytest.approx(values[f"test/unrolls_{unrolls}/loss"], rel=1e-5)
        assert values[f"test/{name}/accuracy"] == values[f"test/unrolls_{unrolls}/accuracy"]
    assert values["test/inference_flops"] < values["test/exit_confidence_1/inference_flops"]  # for its checks


def test_a_capped_loop_has_to_beat_stopping_at_its_cap():
    config, model, _ = halting("supervised", COUNTING | {"mapping": "cycle"})
    _, scores = scores_of(config, model, [{"states": 2, "hops": 7}, {"states": 3, "hops": 6}])
    assert config.trained.hardest == 5
    assert scores["test/cycle_hops_6.states_3/accuracy"].shortcut == 1


def test_predict_lets_the_model_halt_unless_it_is_given_a_count():
    config, model, _ = halting("supervised", gate_bias=50)
    [examples] = eval_batches(
        slices(config.task.changed({"hops": 2}), Eval(examples=40), "test")[0], Splits(config, Eval()), "test"
    )
    records = [{"table": table, "start": start, "hops": 2} for table, start, _ in zip(*examples.problems, strict=True)]
    by_unroll = model(examples.batch, 5, True)[:, :, 0, :7].argmax(-1).tolist()
    assert Predictor(model, config).predict(records) == by_unroll[0] != by_unroll[4]
    assert Predictor(model, config).predict([record | {"unrolls": 5} for record in records]) == by_unroll[4]
