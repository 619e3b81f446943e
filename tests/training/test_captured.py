"""The step that a card would replay. On a CPU, a tape of torch's operations stands in for a CUDA graph."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
from support import drive, resumed_at_every_step, trials_of, write_space
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.backend import Backend
from models.fast.cuda_graphs import CaptureFailed
from models.fast.proof import agree
from models.fast.pruned import Pruned
from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from study.training.backends import repays_compiling
from study.training.gpu_need import settled_seconds
from study.training.interface import Assignment
from study.training.trainer import Trainer

POINTER = {"kind": "pointer", "states": 6, "max_hops": 3}
TASKS = {
    "pointer": (POINTER, {}),
    "lego": ({"kind": "lego"}, {}),
    "path_star": ({"kind": "path_star", "mask": 0.5, "hard_weight": 2, "future_tokens": 2}, {}),
    "collatz": ({"kind": "collatz"}, {"kind": "encoder_decoder", "decoder": {"depth": 1}, "encoder": {"depth": 1}}),
    "word_problem": ({"kind": "word_problem"}, {}),
    "sudoku": ({"kind": "sudoku", "size": 6, "puzzles": 32}, {"mixer": "mlp", "positions": "grid"}),
}
LOOPS = {
    "aligned": ({"loop": {"kind": "aligned"}}, {"dense_supervision": True}),
    "dynamic": ({"loop": {"kind": "dynamic", "min_unrolls": 1, "max_unrolls": 3}}, {}),
    "untied": ({"tied": False, "loop": {"unrolls": 3}}, {"dense_supervision": True}),
    "truncated": ({"loop": {"unrolls": 3, "backprop": 1}, "input_injection": True}, {}),
    "progressive": ({"loop": {"unrolls": 2}, "input_injection": True}, {"progressive": 0.3}),
    "frozen_context": ({"frozen_context": True, "positions": "rotary", "loop": {"unrolls": 2}}, {}),
    "segments": ({"loop": {"unrolls": 2}, "input_injection": True}, {"segments": 3, "ema": 0.9}),
    "refill": ({"loop": {"unrolls": 2}, "input_injection": True, "update": "gate"}, {"segments": 3, "refill": True}),
    "scaled": ({"loop": {"unrolls": 2}, "update": "scaled"}, {}),
    "random_start": ({"initial_state": "random", "input_injection": "concat", "loop": {"unrolls": 2}}, {}),
    **{
        rule: ({"loop": {"kind": "halting", "rule": rule, "max_unrolls": 6}}, {})
        for rule in ("act", "ponder", "entropy", "supervised")
    },
}
SHAPED_BY_VALUES = (
    "aten::_local_scalar_dense",
    "aten::nonzero",
    "aten::masked_select",
    "aten::equal",
    "aten::_unique2",
)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it freezes Python's numbers, works on the same memory each time, and can read no value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        by_a_mask = function._schema.name == "aten::index" and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if function._schema.name in SHAPED_BY_VALUES or by_a_mask:
            raise RuntimeError(f"{function._schema.name} waits for the device")
        result = function(*arguments, **(options or {}))
        self.calls.append((function, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, result in self.calls:
            if function.is_view or torch.Tag.inplace_view in function.tags:
                continue
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def record(work):
    with Tape() as tape:
        work()
    return tape.replay


def trainer(task=POINTER, model=(), train=(), recorded=True, edit=None, backend=Pruned, **config):
    def make_backend(network, *_):
        if edit:
            edit(network)
        made = backend(network)
        made.recorder = (lambda: record) if recorded else None
        return made

    config = {
        "task": task,
        "model": {"width": 16, "zero_init": False, **dict(model)},
        "train": {"batch_size": 8, "warmup": 0.5, "lr": 3e-3, **dict(train)},
        "budget": {"steps": 48},
        "stages": [{}, {"freeze": ["embeddings"]}],
        **config,
    }
    assignment = Assignment(config, 0, Eval(examples=6, times=2), objective="val/loss")
    return Trainer(assignment, torch.device("cpu"), make_backend=make_backend)


def curve(run):
    return [
        value for at in run.run() for value in (at.step, at.flops, at.metrics["train/loss"], at.metrics["val/loss"])
    ]


def assert_replays_as_eager(**settings):
    run = trainer(**settings)
    assert curve(run) == pytest.approx(curve(trainer(**settings, recorded=False)), rel=2e-4)
    assert run.backend.notice == ""
    assert run.updates.backend_name == "captured"
    assert run.updates.replays > 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("name", TASKS)
def test_every_task_replays_to_the_eager_numbers_across_a_stage(name, optimizer):
    task, model = TASKS[name]
    stages = [{}, {"freeze": ["encoder" if name == "collatz" else "embeddings"]}]
    assert_replays_as_eager(task=task, model=model, train={"optimizer": optimizer}, stages=stages)


@pytest.mark.parametrize("backend", [Backend, Pruned])
@pytest.mark.parametrize("name", LOOPS)
def test_every_kind_of_loop_replays_to_the_eager_numbers_across_a_stage(name, backend):
    model, train = LOOPS[name]
    assert_replays_as_eager(model=model, train=train, backend=backend)


def test_act_is_charged_and_warmed_up_by_the_unrolls_that_it_needed():
    settings = {"model": LOOPS["act"][0], "budget": {"flops": 1e8}, "stages": []}
    assert_replays_as_eager(**settings)
    run = trainer(**settings)
    curve(run)
    assert run.state.flops < run.state.step * run.config.step_flops(6)


@pytest.mark.parametrize("name", ["aligned", "progressive", "act"])
def test_a_trial_that_replays_ends_exactly_as_one_that_is_resumed_at_every_step(name):
    model, train = LOOPS[name]
    whole = trainer(model=model, train=train)
    results = list(whole.run())
    assert resumed_at_every_step(lambda: trainer(model=model, train=train)) == (results, whole.checkpoint().to_bytes())


def test_a_step_moves_no_tensor_that_a_graph_knows():
    def addresses():
        tensors = [*run.model.parameters(), *run.optimizer.state.values(), run.updates.loss_sum]
        return [tensor.data_ptr() for tensor in tensors]

    run = trainer(stages=[], train={"optimizer": "muon", "ema": 0.9})
    before = addresses()
    curve(run)
    assert addresses() == before


class Noisy(nn.Module):
    """It draws from torch's generator, keeps a buffer in place, and adds to the loss."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.size = x.square().mean()
        if torch.is_grad_enabled():
            self.mean.lerp_(self.size.detach(), 0.1)
            x = nn.functional.dropout(x, 0.2)
        return x + self.mean

    def extra_loss(self):
        return 0.1 * self.size


class Reads(nn.Module):
    def forward(self, x):
        return x / max(1.0, float(x.detach().abs().max()))


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += torch.is_grad_enabled()
        return x * (1 + (self.calls > 20))


class Rebinds(Noisy):
    def forward(self, x):
        self.mean = self.mean + 0.01 * torch.is_grad_enabled()
        return super().forward(x)


class Draws(nn.Module):
    def forward(self, x):
        return x * (1 + (random.random() < 0.1))


class Peeks(nn.Module):
    """It reads a value in a way that the recorder does not see."""

    def forward(self, x):
        return x * (1 + 10 * x.tolist()[0][0][0])


def as_the_last_norm(layer):
    return lambda network: setattr(network, "head_norm", layer())


def test_a_users_layer_with_noise_a_buffer_and_a_loss_is_replayed():
    assert_replays_as_eager(edit=as_the_last_norm(Noisy), backend=Backend)


@pytest.mark.parametrize(
    ("layer", "model", "why"),
    [
        (Reads, {}, "waits for the device"),
        (Counts, {}, "changes something in Python"),
        (Rebinds, {}, "changes something in Python"),
        (Draws, {}, "changes something in Python"),
        (Peeks, {}, "does not give the eager step's results"),
        (Noisy, LOOPS["act"][0], "its loop can end early"),
    ],
)
def test_a_step_that_cannot_be_replayed_gives_way_with_a_notice_and_the_eager_numbers(layer, model, why):
    curves = []
    for recorded in (False, True):
        random.seed(0)
        run = trainer(
            edit=as_the_last_norm(layer), model=model, backend=Backend, recorded=recorded, budget={"steps": 24}
        )
        curves.append(curve(run))
    assert curves[1] == pytest.approx(curves[0], rel=2e-3)
    assert run.updates.backend_name == "reference"
    assert run.backend.notice.count(why) == 1


@pytest.mark.parametrize(("budget", "compiled"), [({"flops": 1e12}, False), ({"steps": 10**6}, True)])
def test_only_a_long_trial_is_compiled(budget, compiled):
    assert repays_compiling(TrialConfig(task=POINTER, model={}, budget=budget)) == compiled


def test_a_buffer_that_holds_infinities_is_no_reason_to_give_up():
    run = trainer(edit=lambda network: network.register_buffer("mask", torch.full([3, 3], -torch.inf).triu(1)))
    run.train_steps(8)
    assert (run.updates.replays > 0, run.backend.notice) == (True, "")
    assert not agree([[torch.tensor([1.0, 0])]], [[torch.tensor([1, -torch.inf])]], torch.float32)


def test_the_graphs_of_an_earlier_stage_are_freed_before_any_is_recorded():
    graphs = weakref.WeakSet()
    alive_at_recording = []

    def noting(work):
        alive_at_recording.append(len(graphs))
        graphs.add(graph := record(work).__self__)
        return graph.replay

    run = trainer()
    run.backend.recorder = lambda: noting
    run.restore(run.checkpoint())
    gc.disable()
    try:
        list(run.run())
    finally:
        gc.enable()
    assert alive_at_recording == [0, 0]


def test_the_eager_step_after_a_failed_recording_finds_its_memory_free():
    held = weakref.WeakSet()

    def failing(work):
        held.add(activations := torch.zeros(1))
        raise CaptureFailed(f"out of memory beside {activations}")

    run = trainer(backend=Backend)
    run.backend.recorder = lambda: failing
    run.restore(run.checkpoint())
    alive_in_a_step = []
    run.model.head.register_forward_hook(lambda *_: alive_in_a_step.append(len(held)))
    run.train_steps(4)
    assert alive_in_a_step == [0] * 4
    assert run.backend.capture_failed


def test_a_trial_whose_capture_failed_goes_on_eagerly_without_a_loss_being_counted(tmp_path, monkeypatch):
    def failing(work):
        raise CaptureFailed("operation not permitted when stream is capturing")

    def make_backend(network, config, wanted, precision):
        backend = Pruned(network)
        backend.recorder = None if wanted == "torch" else lambda: failing
        return backend

    monkeypatch.setattr("study.cluster.attempt.Trainer", partial(Trainer, make_backend=make_backend))
    folder = drive(write_space(tmp_path, budget={"steps": 40}), tmp_path)
    assert {(trial.outcome, trial.backend) for trial in trials_of(folder)} <= {
        ("completed", "torch"),
        ("pruned", "torch"),
    }


def test_only_replayed_steps_are_timed_for_sharing_a_card():
    run = trainer(model={"loop": {"kind": "dynamic", "max_unrolls": 8}}, budget={"steps": 2000})

    def steps_not_replayed(steps):
        before = run.updates.replays
        run.train_steps(steps)
        return steps - (run.updates.replays - before)

    assert settled_seconds(run, steps_not_replayed) == 0
