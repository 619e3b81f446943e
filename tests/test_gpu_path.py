"""The GPU path, as far as it can be tested without a card. It needs neither Ray nor MLflow."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from search_spaces.schema import Eval
from study.training.compiled import Compiled
from study.training.loss import loss_and_gradients
from study.training.report import Assignment
from study.training.trainer import Trainer

POINTER = {"kind": "pointer", "states": 6, "max_hops": 3}
CASES = {
    "looped": (POINTER, {"depth": 2, "loop": {"kind": "dynamic", "min_unrolls": 1, "max_unrolls": 4}}),
    "frozen_context": (POINTER, {"frozen_context": True, "loop": {"kind": "aligned"}}),
    "lego": ({"kind": "lego", "shared_element": True, "mixed": True}, {"loop": {"unrolls": 2}}),
    "path_star": ({"kind": "path_star", "mask": 0.5, "hard_weight": 2, "future_tokens": 2}, {"loop": {"unrolls": 2}}),
    "collatz": ({"kind": "collatz"}, {"kind": "encoder_decoder", "decoder": {"depth": 1}, "encoder": {"depth": 1}}),
}


def trainer(case, seed=0, device="cpu", **train):
    task, model = CASES[case]
    config = {
        "task": task,
        "model": {"width": 16, "zero_init": False, **model},
        "train": {"batch_size": 8, **train},
        "budget": {"steps": 8},
    }
    return Trainer(Assignment(config, seed, Eval(examples=6, times=2), objective="val/loss"), torch.device(device))


def losses(run):
    return [report.metrics[name] for report in run.run() for name in ("train/loss", "val/loss")]


@pytest.mark.parametrize(("case", "graphs"), [("looped", 2), ("frozen_context", 1), ("collatz", 2)])
def test_blocks_compile_whole_once_for_every_unroll_and_trial_and_give_the_eager_numbers(case, graphs):
    def backend(graph, inputs):
        compiled.append(graph)
        return aot_eager(graph, inputs)

    torch._dynamo.reset()
    compiled = []
    for seed in range(2):
        run = trainer(case, seed)
        run.gradients = Compiled(run.model, backend)
        assert losses(run) == pytest.approx(losses(trainer(case, seed)), rel=1e-4)
        assert not run.gradients.problem and len(compiled) == graphs


def test_a_compiler_that_fails_leaves_a_warning_and_the_eager_path():
    def backend(graph, inputs):
        raise RuntimeError("no compiler")

    run = trainer("looped")
    run.gradients = Compiled(run.model, backend)
    with pytest.warns(UserWarning, match="training is eager"):
        assert losses(run) == losses(trainer("looped"))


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


@pytest.mark.parametrize("case", CASES)
def test_a_step_has_no_cpu_tensor_and_reads_nothing_back(case):
    """Reading a meta tensor raises. Fake CUDA tensors would need a build of torch that has CUDA."""
    run = trainer(case, device="meta", optimizer="muon", dense_supervision=True, examples=20)
    with Strays() as strays:
        run.train_step()
    assert not strays.found and {"aten::_fused_adamw_", "aten::embedding_dense_backward"} <= strays.seen


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_the_compiled_path_gives_the_eager_numbers(case):
    compiled, eager = (trainer(case, device="cuda") for _ in range(2))
    eager.gradients = partial(loss_and_gradients, eager.model)
    assert losses(compiled) == pytest.approx(losses(eager), rel=0.03) and not compiled.gradients.problem
