import itertools
import math

import pytest
import torch
from support import configure, resumed_at_every_step

from models.backend import Backend
from models.counter import counting_flops
from search_spaces.spec.curriculum import levels_at
from search_spaces.spec.schema import Asha, Eval, Train
from search_spaces.spec.slices import metric_names, slices
from search_spaces.validate.space import read_space
from study.training.checkpoint import Checkpoint
from study.training.interface import Assignment
from study.training.scoring.eval_batches import eval_batches
from study.training.scoring.evaluation import Evaluator
from study.training.steps.optimizer import Optimizer
from study.training.trainer import Trainer
from tasks.batch import Batch
from tasks.errors import BadInput

LOOPS = [{"unrolls": 2}, {"kind": "dynamic", "min_unrolls": 1, "max_unrolls": 4}, {"kind": "aligned", "margin": 1}]
EVALUATION = Eval(examples=30, times=4, test=[{"mapping": "cycle", "hops": 5, "unrolls": [1, 5]}])


def trainer(
    loop=LOOPS[0], budget=None, seed=0, device="cpu", evaluation=EVALUATION, asha=None, objective=None, **train
):
    config = {
        "task": {"kind": "pointer", "states": 6, "max_hops": 3},
        "model": {"width": 16, "loop": loop},
        "train": {"batch_size": 8, **train},
        "budget": budget or {"steps": 12},
    }
    return Trainer(Assignment(config, seed, evaluation, asha, objective), torch.device(device))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("loop", "optimizer"), list(itertools.product(LOOPS, ["adamw", "muon"])))
def test_a_checkpoint_at_any_step_continues_exactly(loop, optimizer, backend):
    settings = {"backend": backend, "loop": loop, "optimizer": optimizer, "dense_supervision": True, "curriculum": 0.5}
    whole = trainer(**settings)
    expected = list(whole.run())
    results, data = resumed_at_every_step(lambda: trainer(**settings))
    assert results == expected
    assert data == whole.checkpoint().to_bytes()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("curriculum", [0, 0.6])
def test_a_flop_budget_is_spent_within_one_step(loop, curriculum):
    run = trainer(loop, {"flops": 1e9}, curriculum=curriculum)
    last = list(run.run())[-1]
    assert 0 <= last.flops - 1e9 < run.config.step_flops(4)
    assert last.step == pytest.approx(run.config.steps, rel=0.1)


def test_rungs_are_met_exactly_and_none_is_skipped():
    asha = Asha(first_rung=0.1, reduction=3)
    reports = trainer(budget={"steps": 30}, asha=asha).run()
    assert [(report.step, report.rungs) for report in reports if report.rungs] == [(3, (0,)), (9, (1,)), (27, (2,))]
    assert [report.rungs for report in trainer(budget={"steps": 2}, asha=asha).run()] == [(0, 1), (2,)]


def test_it_learns():
    run = trainer({"kind": "aligned"}, {"steps": 600}, batch_size=32, lr=0.02, optimizer="muon", dense_supervision=True)
    assert list(run.run())[-1].metrics["test/accuracy"] > 0.9


def test_a_search_trial_never_sees_the_test_split():
    assert not any(name.startswith("test/") for r in trainer(objective="val/loss").run() for name in r.metrics)


def test_metric_names_are_known_before_training():
    run = trainer()
    expected = metric_names(run.config, EVALUATION, "val") | metric_names(run.config, EVALUATION, "test")
    assert list(run.run())[-1].metrics.keys() == expected | {"train/loss"}
    assert {"test/cycle_hops_5.unrolls_5/accuracy", "test/function_hops_2/accuracy"} < expected


@pytest.mark.parametrize("lr", [1e4, 1e25])
def test_a_diverged_trial_is_scored_at_its_last_finite_weights(lr):
    run = trainer()
    run.advance()
    expected = run.test(ended=True)
    run.config = trainer(lr=lr).config
    report = run.advance()
    assert report.outcome == "diverged"
    assert report.scores == expected
    assert "val/loss" not in report.metrics


def test_every_trial_is_scored_on_the_same_examples():
    def problems(run, split):
        part = slices(run.config.task, EVALUATION, split)[0]
        return torch.cat([examples.problems.table for examples in eval_batches(part, run.evaluator.splits, split)])

    first, second = trainer(), trainer(LOOPS[2], seed=5, batch_size=3)
    assert len(problems(first, "val")) == 30
    assert torch.equal(problems(first, "val"), problems(second, "val"))
    assert not torch.equal(problems(first, "val"), problems(first, "test"))


def test_the_best_unroll_count_is_picked_on_validation():
    evaluation = Eval(examples=40, test=[{"hops": list(range(1, 9)), "unrolls": list(range(1, 9))}])
    run = trainer(evaluation=evaluation, lr=0.03)
    list(run.run())
    parts, evaluator = (
        slices(run.config.task, evaluation, "test")[1:],
        Evaluator(Backend(run.model), run.evaluator.splits),
    )
    val, test = evaluator.scores(parts, "val"), evaluator.scores(parts, "test")
    picked, peeked = [], []
    for part in parts:
        at = {n: f"{part.name}.unrolls_{n}/accuracy" for n in part.unrolls}
        best = max(at, key=lambda n: val[f"val/{at[n]}"].value)
        picked.append(test[f"test/{part.name}.best_unrolls/accuracy"].value)
        peeked.append(max(test[f"test/{name}"].value for name in at.values()))
        assert picked[-1] == test[f"test/{at[best]}"].value
    assert picked != peeked


def test_dense_targets_follow_the_hops_and_end_on_the_answer():
    batch = Batch(torch.zeros(1, 1), targets=torch.tensor([[9]]), trace=torch.tensor([[[7, 8, 9]]]))
    assert [batch.targets_by_step(n).flatten().tolist() for n in (1, 2, 5)] == [[9], [7, 9], [7, 8, 9, 9, 9]]


def test_the_curriculum_raises_the_difficulty():
    config = trainer(curriculum=0.5).config
    hardest = [levels_at(config.train, config.task.levels(), share)[-1] for share in (0, 0.24, 0.26, 0.5, 1)]
    assert hardest == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", "cooldown"])
def test_a_trial_takes_the_rates_of_its_schedule_anew_in_each_stage(schedule):
    naive = {"cosine": lambda t: math.cos(math.pi * t / 2) ** 2, "linear": lambda t: 1 - t, "constant": lambda t: 1}
    naive["cooldown"] = lambda t: 0.5 if t == 7 / 8 else 1  # the last fifth is two steps
    # Of ten steps, the first two warm up, and the other eight follow the schedule from its start.
    expected = [1.0, 2.0, *(2 * naive[schedule](step / 8) for step in range(8))]
    config = {
        "task": {"kind": "pointer", "states": 4},
        "model": {"width": 4},
        "train": {"lr": 2, "warmup": 0.2, "schedule": schedule},
        "stages": [{}, {}],
        "budget": {"steps": 20},
    }
    run = Trainer(Assignment(config, 0, Eval(examples=1), objective="val/loss", backend="torch"), torch.device("cpu"))
    rates = []
    run.optimizer.step = lambda _, lr: rates.append(lr)
    list(run.run())
    assert rates == pytest.approx(expected * 2)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("clip", [0, 0.01, 1e6])
def test_clipping_scales_all_gradients_by_one_factor_down_to_its_norm(clip, backend):
    run = trainer(clip=clip, backend=backend)
    gradients = run.learner.step(*run.stream.draw(0, 0, 0, 0.0)).gradients
    whole = torch.cat([gradient.flatten() for gradient in gradients])
    assert 0.01 < whole.norm() < 1e6
    expected = whole * 0.01 / whole.norm() if clip == 0.01 else whole
    run.optimizer.step(gradients, lr=0.1)
    first_moments = [run.optimizer.state[f"mean.{name}"].flatten() for name in run.optimizer.parameters]
    torch.testing.assert_close(torch.cat(first_moments), 0.1 * expected, rtol=1e-4, atol=1e-10)


def test_a_trial_is_charged_what_each_step_says_it_cost():
    run = trainer(budget={"flops": 1000}, backend="reference")
    real_pass = run.learner.add_pass
    costs = iter([100, 700, 50, 300])
    run.learner.add_pass = lambda *arguments: real_pass(*arguments)._replace(flops=next(costs))
    assert [(result.step, result.flops) for result in run.run()] == [(2, 800), (4, 1150)]


@pytest.mark.parametrize(("precision", "backend"), [("auto", "kernel"), ("float32", "kernel"), ("bfloat16", "torch")])
def test_training_has_its_precision_and_scoring_is_in_float32(precision, backend):
    run = trainer(precision=precision)
    result = run.advance()
    exact = trainer(backend="reference").advance().metrics["train/loss"]
    error = abs(result.metrics["train/loss"] - exact)
    assert run.backend.name == backend
    assert 1e-5 < error < 0.05 if precision == "bfloat16" else error < 1e-5
    scores = Evaluator(Backend(run.model), run.evaluator.splits).scores(
        slices(run.config.task, EVALUATION, "val"), "val"
    )
    assert result.metrics["val/loss"] == pytest.approx(scores["val/loss"].value, abs=1e-5)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_optimizers_are_torchs(name, shape):
    ours, theirs = (torch.nn.Sequential(torch.nn.Linear(*shape, bias=False)) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    start = ours[0].weight.detach().clone()
    optimizer = Optimizer(ours, Train(optimizer=name, clip=0, weight_decay=0.1))
    if name == "adamw":
        reference = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.99), weight_decay=0.1)
    else:
        reference = torch.optim.Muon(theirs.parameters(), 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        theirs[0].weight.grad = torch.randn_like(start)
        optimizer.step([theirs[0].weight.grad.clone()], 0.01)
        reference.step()
    error = (ours[0].weight - theirs[0].weight).norm() / (theirs[0].weight - start).norm()
    assert error < (1e-4 if name == "adamw" else 0.05)  # torch's Muon works in bfloat16


def test_a_damaged_or_newer_checkpoint_is_refused():
    data = trainer().checkpoint().to_bytes()
    with pytest.raises(BadInput, match="damaged"):
        Checkpoint.from_bytes(data[:-9])
    with pytest.raises(BadInput, match="format 9"):
        Checkpoint.from_bytes(data.replace(b'format\\": 3', b'format\\": 9'))


@pytest.mark.parametrize("family", ["fixed", "looped", "aligned", "aligned_untied"])
def test_torchs_counter_gives_every_family_of_the_flagship_its_budget_with_the_optimizer(family):
    valid = read_space("iso_flop", settings=["budget.flops=1.5e9", "ladder=[0.5]", "train.backend=reference"])
    config = valid.configs_by_arm[family].configs[-1]
    run = Trainer(Assignment(config.model_dump(mode="json"), 0, Eval()), torch.device("cpu"))
    with counting_flops() as counter:
        while run.spent < config.budget.amount:
            run.train_steps()
    assert counter.get_total_flops() == run.state.flops
    assert run.state.flops == pytest.approx(1.5e9, rel=0.02)
    assert run.state.optimizer_flops == run.state.step * config.update_flops() > 0


def test_an_id_names_charging_only_where_it_is_on_and_the_optimizer_has_products():
    ids = {
        (optimizer, charged): configure(train={"optimizer": optimizer, "charge_optimizer": charged}).id
        for optimizer in ("adamw", "muon")
        for charged in (False, True)
    }
    assert ids["adamw", True] == ids["adamw", False]
    assert ids["muon", True] != ids["muon", False]


def test_frozen_matrices_are_not_charged():
    config = configure(train={"optimizer": "muon"}, frozen=["looped"], stem=1)
    run = Trainer(Assignment(config.model_dump(mode="json"), 0, Eval()), torch.device("cpu"))
    run.train_steps(1)
    assert run.state.optimizer_flops == config.update_flops()
    assert 2 * config.update_flops() == configure(train={"optimizer": "muon"}, stem=1).update_flops()
