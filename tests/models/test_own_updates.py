"""A user's own update trains on the fast paths if it is a pure function of known operations, and always as written."""

import random
import textwrap

import numpy as np
import pytest
import torch
from support import drive, trials_of

from search_spaces.spec.trial import TrialConfig
from study.training.backends import backend_for
from study.training.steps.step import Learner
from tasks.draws import Draws

SOURCE = """
import itertools, math, random, time
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from study.plugin import Transformer, TransformerConfig

HALF = 0.5
CALLS = []
COUNT = 0
COUNTER = itertools.count()


def mix(a, b, share=0.25):
    return a + share * (b - a)


def count():
    global COUNT
    COUNT += 1
    return COUNT


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 3), nn.ReLU(inplace=True), nn.Linear(3, width), nn.Tanh())

    def forward(self, x):
        return self.layers(x)


class Own(Transformer):
    shared = [0]

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        width = self.settings.width
        self.linear = nn.Linear(width, width)
        self.wide = nn.Linear(3 * width, 2 * width)
        self.narrow = nn.Linear(width, 1)
        self.gate = Gate(width)
        self.by_unroll = nn.Embedding(9, width)
        self.vector = nn.Parameter(torch.randn(width))
        self.scalar = nn.Parameter(torch.tensor(0.3))
        self.scalars = nn.Parameter(torch.randn(9))
        self.table = nn.Parameter(torch.randn(99, width))
        self.register_buffer("fixed", torch.rand(1, 1, width))
        self.register_buffer("running", torch.zeros(()))
        self.dropout = nn.Dropout(0.3)
        self.no_dropout = nn.Dropout(0.0)
        self.activation = F.gelu
        self.rate = 0.7
        self.calls = 0

    def tick(self):
        self.calls += 1
        return self.calls

    def update(self, old, new, unroll):
{body}


class OwnConfig(TransformerConfig):
    kind: Literal["own"] = "own"
    network_class = Own
"""

# Each is an expression of the states {a} and {b}, and keeps their size within bounds.
PURE = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}.sigmoid()", "0.5 * {a}", "{a} / 2", "-{a}", "1 - {a}", "2 + {a}", "{a} - 1"),
    *("torch.add({a}, {b}, alpha=0.3)", "{a}.mul(HALF)", "{a} * self.rate", "{a} / math.sqrt(unroll + 1)"),
    *("np.sqrt(0.5) * {a}", "{a} / (1 + {b}.abs())", "1 / (2 + {a}.tanh())"),
    *("torch.sigmoid({a})", "F.sigmoid({a})", "F.gelu({a})", "F.gelu({a}, approximate='tanh')", "F.silu({a})"),
    *("torch.tanh({a})", "F.relu({a})", "F.leaky_relu({a}, 0.2)", "F.softplus({a})", "self.activation({a})"),
    *("{a}.tanh().exp()", "(1 + {a}.square()).log()", "(1 + {a} ** 2).sqrt()", "torch.rsqrt(1 + {a}.pow(2))"),
    *("{a}.tanh() ** 3", "{a}.clamp(-0.5, 0.7)", "torch.clamp({a}, min=0.1)", "torch.lerp({a}, {b}, 0.3)"),
    *("{a}.lerp({b}, self.vector.sigmoid())", "torch.addcmul({a}, {b}, self.vector, value=0.5)", "mix({a}, {b})"),
    *("{a}.detach() + {b}", "{a}.clone().mul_(0.5).add_({b})", "{a}.float().to(old.dtype).contiguous()"),
    *("self.vector * {a}", "{a} + self.scalar", "torch.sigmoid(self.scalar) * {a}", "{a} * self.scalars[unroll]"),
    *("{a} * self.scalars.tanh()[unroll]", "{a} * (1 - self.fixed)", "{a} + self.vector.view(1, 1, -1)"),
    *("{a} + self.table[: old.shape[1]]", "{a} * self.table[unroll]", "{a} + self.linear(self.table[unroll])"),
    *("{a} + self.by_unroll(torch.tensor(unroll, device=old.device))", "{a} + self.by_unroll.weight[unroll]"),
    *("self.linear({a})", "self.gate({a}) * {b}", "self.narrow({a}).sigmoid() * {b}", "self.no_dropout({a})"),
    *("mix(*self.wide(torch.cat([{a}, {b}, old], -1)).chunk(2, dim=-1))", "{a}[..., :1].tanh() * {b}"),
    *("torch.cat([{a}[..., 3:], {b}[:, :, :3]], dim=2)", "{a} + torch.zeros_like({b})", "torch.ones_like({a}) - {b}"),
    *("{a} - {a}.mean(-1, keepdim=True)", "{a} * {b}.sum(dim=-1).unsqueeze(-1).tanh()", "F.normalize({a}, dim=-1)"),
    *("{a} / (1 + {b}.norm(dim=-1, keepdim=True))", "{a} / (1 + {b}.std(-1, keepdim=True))", "sum([{a}, {b}]) / 2"),
    *("F.layer_norm({a} + self.vector, old.shape[-1:])", "F.rms_norm({a} + self.vector, (old.size(-1),))"),
    *("({a} if unroll % 2 else {b} / 3)", "({a} if self.training else {a} / 2)", "super().update({a}, {b}, unroll)"),
    *("self.vector.expand_as({a}) + {b}", "(lambda x: x + x)({a})", "(lambda x: x - 0.5 * x)({a})"),
]
# Hidden state, randomness, and what depends on values or on other examples. The late ones change after the proof.
IMPURE = [
    *("{a} + 0.1 * torch.randn_like({a})", "self.dropout({a})", "F.dropout({a}, 0.2, self.training)"),
    *("{a} * float(torch.rand(()))", "{a} * random.random()", "{a} * np.random.rand()", "{a} * (time.time() > 0)"),
    *("{a} * (self.tick() < 9)", "{a} * (count() < 9)", "{a} * (next(COUNTER) < 9)"),
    *("{a} * (CALLS.append(0) or len(CALLS) < 9)", "{a} * (self.shared.append(0) or len(self.shared) < 9)"),
    *("{a} * self.running.add_(0.1).clone()", "{a} * (setattr(self, 'rate', self.rate * 0.9) or self.rate)"),
    *("({a} if {b}.mean() > 0 else -{a})", "{a} - {b}.mean(0)", "{a} * (2 if old.shape[0] == 5 else 1)"),
    *("{a} * (2 if torch.is_grad_enabled() else 1)", "{a} * (2 if isinstance(old, torch.Tensor) else 1)"),
    *("{a} + {b}.roll(1, 1)", "{a} * (self.register_buffer('running', self.running + 1) or self.running < 9)"),
]
STATEMENTS = {
    "new += old\nreturn new": True,
    "x = new.clone()\ny = x\ny *= 2\nreturn x + y": True,
    "x = new.clone()\ny = x[..., :2]\ny *= 2\nreturn x": False,
    "with torch.no_grad():\n    g = self.linear(old)\n    v = old[:, :]\nreturn new + g + v": True,
    "for layer in [self.linear, self.gate]:\n    new = layer(new)\nreturn new": True,
    "try:\n    return new.roll(1, 1)\nexcept Exception:\n    return new": False,
    "import random as luck\nreturn new * luck.random()": False,
}
TASKS = [{"kind": "pointer", "states": 5}, {"kind": "path_star", "encoding": "compact", "labels": 9, "length": 3}]


def source_with(body):
    return SOURCE.format(body=textwrap.indent(body, " " * 8))


def config_of(task, **train):
    model = {"width": 8, "heads": 2, "loop": {"unrolls": 2}, "zero_init": False}
    return TrialConfig(task=task, model=model, train={"batch_size": 19, **train}, budget={"steps": 1})


def built(body, config):
    """A new network, from a new copy of the plug-in's classes and variables."""
    namespace = {"__name__": "own"}
    exec(source_with(body), namespace)
    torch.manual_seed(0)
    return namespace["OwnConfig"](**config.model.model_dump(exclude={"kind"})).build(config.layout), namespace


def results(backend, config, between_steps=lambda: None):
    """Several steps, so that hidden state has time to show, and then the logits."""
    levels = config.task.levels()
    batch = config.task.encode(config.task.draw(Draws.at(0, "train", 0, 19), levels), config.layout, levels)
    learner = Learner(backend, config, 0)
    found = []
    for seed in range(5):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        step = learner.step(batch, 2)
        found += [step.loss, *(gradient.clone() for gradient in step.gradients)]
        between_steps()
    backend.network.eval()
    return [*found, backend.logits(batch, 3, every_unroll=True)]


def assert_trains_as_written(body, is_traced, config):
    expected = results(backend_for(built(body, config)[0], config, "reference"), config)
    for wanted in ("kernel", "torch"):
        backend = backend_for(built(body, config)[0], config, wanted)
        assert backend.name == (wanted if is_traced else "reference"), backend.notice
        assert "wrong results" not in backend.notice  # the proof is a second guard, and not the only one
        torch.testing.assert_close(results(backend, config), expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("expression", [*PURE, *IMPURE])
def test_each_spelling_trains_as_written(expression):
    body = "return " + expression.format(a="new", b="old")
    assert_trains_as_written(body, expression in PURE, config_of(TASKS[len(body) % 2]))


@pytest.mark.parametrize("body", STATEMENTS)
def test_each_statement_trains_as_written(body):
    assert_trains_as_written(body, STATEMENTS[body], config_of(TASKS[0]))


@pytest.mark.parametrize("seed", range(45))
def test_a_random_update_trains_as_written(seed):
    generator = random.Random(seed)
    expressions = generator.choices(PURE, k=generator.randint(2, 7))
    if seed % 3 == 0:
        expressions[generator.randrange(len(expressions))] = generator.choice(IMPURE)
    names = ["old", "new"]
    lines = []
    for expression in expressions:
        lines.append(f"x{len(lines)} = " + expression.format(a=names[-1], b=generator.choice(names)))
        names.append(f"x{len(lines) - 1}")
    body = "\n".join([*lines, f"return {names[-1]} + new"])
    config = config_of(generator.choice(TASKS), **generator.choice([{}, {"segments": 2}, {"dense_supervision": True}]))
    assert_trains_as_written(body, seed % 3 != 0, config)


@pytest.mark.parametrize("wanted", ["kernel", "torch"])
@pytest.mark.parametrize("name", ["HALF", "rate"])
def test_a_constant_that_other_code_changes_is_read_again(wanted, name):
    config = config_of(TASKS[0])

    def with_changes(wanted):
        network, namespace = built("return HALF * old + self.rate * new", config)
        holder = namespace if name == "HALF" else vars(network)
        backend = backend_for(network, config, wanted)
        assert backend.name == wanted
        return results(backend, config, lambda: holder.update({name: holder[name] * 0.8}))

    torch.testing.assert_close(with_changes(wanted), with_changes("reference"), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("new + torch.randn_like(new)", "its Own.update uses torch.randn_like"),
        ("new * self.tick()", "its Own.tick assigns to calls"),
        ("new.roll(1, 1)", "it has the operation roll"),
        ("self.dropout(new)", "it has dropout"),
    ],
)
def test_the_notice_names_what_keeps_an_update_in_plain_torch(expression, reason):
    config = config_of(TASKS[0])
    assert reason in backend_for(built(f"return {expression}", config)[0], config, "auto").notice


def test_a_trial_whose_drawn_unroll_count_sometimes_has_no_graph_trains_as_on_the_reference(tmp_path):
    begin_run = """
def begin_run(self, inputs, run):
    state = self.begin(inputs)
    return state._replace(x=state.x.roll(1, 1)) if run.unrolls == 2 else state
"""
    plugin = source_with("return torch.lerp(old, new, self.vector.sigmoid())")
    (tmp_path / "own.py").write_text(
        plugin.replace("    def tick", textwrap.indent(begin_run, " " * 4) + "    def tick")
    )
    (space := tmp_path / "own.yaml").write_text(
        "plugin: own.py\nbudget: {steps: 12}\ntask: {kind: pointer, states: 6}\n"
        "model: {kind: own, width: 8, loop: {kind: dynamic, max_unrolls: 3}}\n"
        "eval: {times: 1, examples: 32}\nconfirm: {seeds: 1}"
    )
    [trial] = trials_of(drive(space, tmp_path))
    [reference] = trials_of(drive(space, tmp_path / "reference", ["train.backend=reference"]))
    assert trial.backend == "kernel"
    assert trial.scores["test/loss"].value == pytest.approx(reference.scores["test/loss"].value, rel=1e-4)
