"""The GPU path, as far as it can be tested without a card. It needs neither Ray nor MLflow."""

import gc
import os
from collections import defaultdict

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.backend import Backend
from models.fast.compiled import Compiled
from models.fast.cuda_graphs import CudaGraphs
from models.fast.pruned import Pruned
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import Slice
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from study.training import device as devices
from study.training.checkpoint import build_model
from study.training.gpu_need import measure_need, settled_seconds
from study.training.interface import Assignment
from study.training.scoring.eval_batches import eval_batches
from study.training.steps.step import Learner
from study.training.trainer import Trainer
from tasks.reading.files import Files

POINTER = {"kind": "pointer", "states": 6, "max_hops": 3}
DEVICES = ["cpu", *([pytest.param("cuda", id="on_a_gpu")] if torch.cuda.is_available() else [])]
on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CASES = {
    "looped": (POINTER, {"depth": 2, "loop": {"kind": "dynamic", "min_unrolls": 1, "max_unrolls": 4}}),
    "frozen_context": (POINTER, {"frozen_context": True, "loop": {"kind": "aligned"}}),
    "lego": ({"kind": "lego", "shared_element": True, "mixed": True}, {"loop": {"unrolls": 2}}),
    "path_star": ({"kind": "path_star", "mask": 0.5, "hard_weight": 2, "future_tokens": 2}, {"loop": {"unrolls": 2}}),
    "collatz": ({"kind": "collatz"}, {"kind": "encoder_decoder", "decoder": {"depth": 1}, "encoder": {"depth": 1}}),
}


def trainer(case, seed=0, device="cpu", compiler=None, steps=8, **train):
    task, model = CASES[case]
    config = {
        "task": task,
        "model": {"width": 16, "zero_init": False, **model},
        "train": {"batch_size": 8, "backend": "reference", **train},
        "budget": {"steps": steps},
    }
    assignment = Assignment(config, seed, Eval(examples=6, times=2), objective="val/loss")
    handed = {"make_backend": lambda network, *_: Compiled(network, compiler=compiler)} if compiler else {}
    return Trainer(assignment, torch.device(device), **handed)


def losses(run):
    return [report.metrics[name] for report in run.run() for name in ("train/loss", "val/loss")]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "graphs"), [("looped", 1), ("frozen_context", 2), ("collatz", 2)])
def test_blocks_compile_whole_once_for_every_unroll_and_trial_and_give_the_eager_numbers(case, graphs):
    def backend(graph, inputs):
        compiled.append(graph)
        return aot_eager(graph, inputs)

    torch._dynamo.reset()
    compiled = []
    for seed in range(2):
        run = trainer(case, seed, compiler=backend)
        assert losses(run) == pytest.approx(losses(trainer(case, seed)), rel=1e-4)
        assert run.backend.name == "compiled"
        assert len(compiled) == graphs


def test_a_compiler_that_fails_leaves_a_warning_and_the_eager_path():
    def backend(graph, inputs):
        raise RuntimeError("no compiler")

    run = trainer("looped", compiler=backend)
    with pytest.warns(UserWarning, match="training is slower"):
        assert losses(run) == pytest.approx(losses(trainer("looped")), rel=1e-4)
    assert run.backend.name == "torch"
    assert "no compiler" in run.backend.notice


class Strays(TorchDispatchMode):
    """Notes the operations that touch a tensor on the CPU, but for the plain numbers that torch wraps."""

    def __init__(self):
        super().__init__()
        self.found, self.seen = set(), set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        tensors = [leaf for leaf in tree_leaves((arguments, options, result)) if isinstance(leaf, torch.Tensor)]
        self.seen.add(function._schema.name)
        self.found |= {function._schema.name for tensor in tensors if tensor.device.type == "cpu" and tensor.dim()}
        return result


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("case", CASES)
def test_a_step_reads_nothing_back_and_has_no_cpu_tensor_once_its_problems_are_chosen(case, optimizer):
    """Reading a meta tensor raises. Fake CUDA tensors would need a build of torch that has CUDA."""
    run = trainer(case, device="meta", optimizer=optimizer, dense_supervision=True, examples=20)
    run.train_steps()  # it chooses the problems of the next steps too
    with Strays() as strays:
        run.train_steps()
    assert not strays.found
    assert {"aten::_fused_adamw_", "aten::embedding_dense_backward"} <= strays.seen


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_each_trial_of_a_worker_is_captured_and_gives_the_eager_numbers(case):
    for seed in range(2):
        run = trainer(case, seed, device="cuda", backend="auto", steps=40)
        assert losses(run) == pytest.approx(losses(trainer(case, seed, device="cuda", steps=40)), rel=0.03)
        assert run.updates.backend_name == "captured", run.backend.notice
        assert run.updates.replays
        del run
        assert devices.free_memory(torch.device("cuda"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_later_trials_hold_no_more_memory():
    held = []
    for seed in range(4):
        losses(trainer("looped", seed, device="cuda", backend="auto"))
        gc.collect()
        assert devices.free_memory(torch.device("cuda"))
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_a_tiny_trial_is_measured_to_leave_room():
    need = measure_need(trainer("looped", backend="auto").assignment, Files())
    assert 0 < need.busy < 0.9
    assert 0 < need.trial_bytes < need.gpu_bytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_on_a_gpu_a_trial_trains_as_on_the_cpu_without_waiting_for_it(optimizer):
    cpu, gpu = (trainer("frozen_context", device=device, optimizer=optimizer) for device in ("cpu", "cuda"))
    gpu.train_steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu.train_steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses = [list(run.run())[-1].metrics["val/loss"] for run in (cpu, gpu)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.parametrize("backend", [Backend, Pruned])
def test_under_autocast_the_residual_stream_stays_in_float32(backend):
    config = TrialConfig(task=POINTER, model={"width": 16, "embedding_width": 4}, budget={"steps": 1})
    batch = next(eval_batches(Slice("", config.task, 4), Splits(config, Eval()), "val")).batch
    learner = Learner(backend(build_model(config, 0), torch.bfloat16), config, 0)
    with Types() as types:
        learner.step(batch, 1)
    assert types.first_inputs["aten::native_layer_norm"] == {torch.float32}
    assert types.first_inputs["aten::addmm"] == {torch.bfloat16}


@pytest.mark.parametrize("backend", [Backend, Pruned])
@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_unrolls_without_gradients_leave_the_later_ones_theirs(backend, device):
    model = {"width": 16, "zero_init": False, "input_injection": True, "loop": {"unrolls": 3, "backprop": 1}}
    config = TrialConfig(task=POINTER, model=model, budget={"steps": 1})
    batch = next(eval_batches(Slice("", config.task, 32), Splits(config, Eval()), "val")).batch.to(device)
    exact, rounded = (
        Learner(backend(build_model(config, 0).to(device), precision), config, 0).step(batch, 3).gradients
        for precision in (torch.float32, torch.bfloat16)
    )
    for found, expected in zip(rounded, exact, strict=True):
        assert (found - expected).norm() <= 0.1 * expected.norm() + 1e-3


def test_the_compiler_is_not_asked_for_cuda_graphs_which_would_tie_its_code_to_one_trial():
    def backend(graph, inputs, mode=None, options=None):  # torch passes these on if they are not the defaults
        settings = {"triton.cudagraphs": inductor_config.triton.cudagraphs, **list_mode_options(mode or "default")}
        asked_for_graphs.append((settings | (options or {}))["triton.cudagraphs"])
        return graph.forward

    torch._dynamo.reset()
    asked_for_graphs = []
    losses(trainer("looped", compiler=backend))
    assert asked_for_graphs == [False]


def test_a_card_is_asked_for_exact_repeats(monkeypatch):
    monkeypatch.setattr(devices, "why_no_gpu", str)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    try:
        assert devices.prepare(1, gpu=True).type == "cuda"
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert "CUBLAS_WORKSPACE_CONFIG" in os.environ
    finally:
        torch.use_deterministic_algorithms(False)


class Types(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.first_inputs = defaultdict(set)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.first_inputs[function._schema.name].add(getattr(arguments[0], "dtype", None))
        return function(*arguments, **(options or {}))


def test_a_torch_that_cannot_use_the_card_says_why(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "a build without CUDA" in devices.why_no_gpu()

    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 9000).\nPlease update.")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    assert devices.why_no_gpu() == "The NVIDIA driver on your system is too old (found version 9000)"
    assert devices.prepare(1, gpu=True).type == "cpu"


@pytest.mark.parametrize("backend", [Backend, Pruned])
@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_a_tied_weights_gradients_are_summed_in_float32(backend, device):
    model = {"width": 16, "zero_init": False, "update": "scaled", "loop": {"unrolls": 256}}
    config = TrialConfig(task=POINTER, model=model, budget={"steps": 1})
    batch = next(eval_batches(Slice("", config.task, 8), Splits(config, Eval()), "val")).batch.to(device)
    exact, rounded = (
        Learner(backend(build_model(config, 0).to(device), precision), config, 0).step(batch, 256).gradients
        for precision in (torch.float32, torch.bfloat16)
    )
    names = [name for name, _ in build_model(config, 0).named_parameters()]
    place = names.index("looped.0.up.weight")
    assert (rounded[place] - exact[place]).norm() < 0.015 * exact[place].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_causal_attention_gets_no_mask_which_would_rule_flash_attention_out(device, monkeypatch):
    masks = []
    attention = F.scaled_dot_product_attention

    def noting(queries, keys, values, mask=None, *others, **options):
        masks.append(mask)
        return attention(queries, keys, values, mask, *others, **options)

    files = Files()
    train = {"data": files.add_content(b"some text " * 200, "text")}
    config = TrialConfig.of({"task": {"kind": "text"}, "model": {}, "train": train, "budget": {"steps": 1}}, files)
    network = build_model(config, 0).to(device)
    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    Pruned(network).logits(config.example().to(device), 1)
    assert masks == [None]


@pytest.mark.parametrize("device", DEVICES)
def test_steps_ask_for_deterministic_forms_until_an_operation_has_none(device):
    run = trainer("looped", device=device)
    strict = []

    def hook(*_):
        strict.append(not torch.is_deterministic_algorithms_warn_only_enabled())
        if run.state.step:
            torch.zeros(2, device=device).put_(torch.tensor([0], device=device), torch.ones(1, device=device))

    run.model.head.register_forward_hook(hook)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="deterministic"):
            run.train_steps(3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert strict == [True, True, False, False]


def captured_trainer(**config):
    settings = {"task": POINTER, "model": {"width": 16}, "budget": {"steps": 4000}, **config}
    return Trainer(Assignment(settings, 0, Eval(examples=6, times=2), objective="val/loss"), devices.prepare(1, True))


@on_a_card
def test_on_a_gpu_a_later_stage_replays_after_the_graphs_of_the_first_are_freed():
    run = captured_trainer(budget={"steps": 40}, stages=[{}, {"freeze": ["embeddings"]}])
    run.advance()
    run.advance(lambda: run.state.step > 30)
    gc.collect()
    torch.cuda.empty_cache()
    assert run.advance().outcome == "completed"
    assert run.updates.replays > 10


@on_a_card
def test_on_a_gpu_a_failed_recording_leaves_no_memory_held(monkeypatch):
    def failing(self, work):
        _held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(CudaGraphs, "__call__", failing)
    run = captured_trainer()
    run.train_steps(2)
    reserved = []
    monkeypatch.setattr(run.optimizer, "step", lambda *_: reserved.append(torch.cuda.memory_reserved()))
    run.train_steps(1)
    assert reserved[0] < 2**30


@on_a_card
def test_on_a_gpu_the_timed_steps_of_a_dynamic_loop_are_replays():
    run = captured_trainer(model={"width": 16, "loop": {"kind": "dynamic"}})

    def steps_not_replayed(steps):
        before = run.updates.replays
        run.train_steps(steps)
        return steps - (run.updates.replays - before)

    assert settled_seconds(run, steps_not_replayed) == 0
    assert torch.cuda.current_stream() != torch.cuda.default_stream()
