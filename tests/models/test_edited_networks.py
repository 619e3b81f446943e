"""A network that a user has edited trains as it was built, on every back end."""

import random

import pytest
import torch
from support import command_json, drive, trials_of
from torch import nn
from torch.nn.utils import parametrizations, prune

from models.backend import Backend
from models.fast.kernel.backend import Kernel
from search_spaces.spec.trial import TrialConfig
from study import api
from study.training.backends import backend_for
from study.training.checkpoint import build_model
from study.training.scoring.decoding import write
from study.training.steps.step import Learner
from tasks.draws import Draws

WIDTH = 8
TASKS = [{"kind": "pointer", "states": 5}, {"kind": "path_star", "encoding": "compact", "labels": 9, "length": 3}]


class AcrossExamples(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def assign(path, make):
    def edit(network):
        owner, _, name = path.rpartition(".")
        setattr(network.get_submodule(owner), name, make(network))

    return edit


def on(path, act):
    return lambda network: act(network.get_submodule(path))


def like(path, **options):
    return lambda network: nn.Embedding(*network.get_submodule(path).weight.shape, **options)


def halve_gradient(parameter):
    parameter.grad = parameter.grad / 2


def halved(_module, _arguments, output):
    return 0.5 * output


def without_keys_and_values(attention):
    attention.key = attention.value = nn.Identity()


def transposed_in_memory(layer):
    layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)


# Each of these changes the loss or a gradient.
EDITS = {
    "a pruned layer": on("looped.0.up", lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "pruned keys": on("looped.0.attention.key", lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    "a weight norm": on("looped.1.up", parametrizations.weight_norm),
    "a norm without a bias": assign("looped.0.mlp_norm", lambda _: nn.LayerNorm(WIDTH, bias=False)),
    "a norm without weights": assign("looped.1.mlp_norm", lambda _: nn.LayerNorm(WIDTH, elementwise_affine=False)),
    "an RMS norm": assign("head_norm", lambda _: nn.RMSNorm(WIDTH)),
    "an RMS norm with an epsilon": assign("looped.0.attention_norm", lambda _: nn.RMSNorm(WIDTH, 1e-3)),
    "another epsilon": assign("looped.1.attention_norm.eps", lambda _: 3.0),
    "an extra loss": assign("looped.0.extra_loss", lambda network: lambda: network.head.weight.square().sum()),
    "a hook on attention": on("looped.0.attention", lambda layer: layer.register_forward_hook(halved)),
    "a hook on the keys": on("looped.1.attention.key", lambda layer: layer.register_forward_hook(halved)),
    "a hook on the tokens": on("tokens", lambda layer: layer.register_forward_hook(halved)),
    "a hook on the positions": on("positions", lambda layer: layer.register_forward_hook(halved)),
    "a hook on the unrolls": on("unrolls", lambda layer: layer.register_forward_hook(halved)),
    "a backward hook": on("head", lambda layer: layer.register_full_backward_hook(lambda _, own, __: (own[0] / 2,))),
    "a hook on a weight": on("looped.0.down", lambda layer: layer.weight.register_hook(torch.neg)),
    "a late hook on a weight": on("head", lambda layer: layer.bias.register_post_accumulate_grad_hook(halve_gradient)),
    "another mix": assign("looped.0.attention.mix", lambda _: torch.relu),
    "a layer as the mix": assign("looped.1.attention.mix", lambda _: nn.Sigmoid()),
    "a layer as the MLP": assign("looped.1.mlp", lambda _: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())),
    "another forward": assign("looped.0.down.forward", lambda _: lambda x: x[..., :WIDTH]),
    "a gate": assign("looped.0.gate", lambda _: nn.Linear(WIDTH, 4 * WIDTH)),
    "a gate of one feature": assign("looped.1.gate", lambda _: nn.Linear(WIDTH, 1)),
    "a layer without a bias": assign("looped.0.attention.out", lambda _: nn.Linear(WIDTH, WIDTH, bias=False)),
    "a padding token": assign("tokens", like("tokens", padding_idx=1)),
    "sparse gradients": assign("positions", like("positions", sparse=True)),
    "dropout": assign("unroll_norm", lambda _: nn.Dropout(0.5)),
    "a mean over the batch": assign("looped.0.after_mlp", lambda _: AcrossExamples()),
    "a shared weight": assign("looped.0.attention.value.weight", lambda net: net.looped[0].attention.query.weight),
    "keys that are the values": on("looped.1.attention", without_keys_and_values),
    "a shared block": lambda network: network.blocks.__setitem__(0, network.blocks[1]),
    "a frozen weight": on("looped.0.attention.query", lambda layer: layer.bias.requires_grad_(False)),
}
HARMLESS = {"a weight that is not contiguous": on("looped.1.down", transposed_in_memory)}
# The edits that the fast paths take. Each of the others leaves the network to the reference.
TRACED = {
    *("a norm without a bias", "a norm without weights", "an RMS norm", "an RMS norm with an epsilon"),
    *("another epsilon", "a layer as the MLP", "another forward", "a gate", "a gate of one feature"),
    *("a layer without a bias", "a shared weight", "a shared block", "a frozen weight", "keys that are the values"),
}


def config_of(task):
    model = {"width": WIDTH, "heads": 2, "depth": 2, "unroll_embeddings": True, "loop": {"unrolls": 2}}
    return TrialConfig(task=task, model=model, train={"batch_size": 1500}, budget={"steps": 1})


def edited(config, names):
    network = build_model(config, 0)
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for name in names:
        (EDITS | HARMLESS)[name](network)
    return network


def results(backend, config):
    """On a batch that is large enough to be worked in pieces."""
    levels = config.task.levels()
    batch = config.task.encode(config.task.draw(Draws.at(0, "train", 0, 1500), levels), config.layout, levels)
    torch.manual_seed(1)
    step = Learner(backend, config, 0).step(batch, 2)
    found = [step.loss, *step.gradients, backend.logits(batch, 3, every_unroll=True)]

    def choose(logits, place):
        found.append(logits.clone())
        return logits.argmax(-1) * 0

    if config.layout.feeds_back:
        write(backend, config.layout, batch.rows(slice(9)), 2, choose)
    return found


@pytest.mark.parametrize("name", EDITS)
def test_the_reference_uses_what_a_user_assigns(name):
    config = config_of(TASKS[1])
    plain, changed = (results(Backend(edited(config, names)), config) for names in ([], [name]))
    assert len(plain) != len(changed) or not all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs) for ours, theirs in zip(plain, changed, strict=True)
    )


def random_edits(seed):
    generator = random.Random(seed)
    chosen = generator.sample([*EDITS, *HARMLESS], generator.randint(2, 4))
    return [name for name in EDITS | HARMLESS if name in chosen]


@pytest.mark.parametrize("names", [*([name] for name in EDITS | HARMLESS), *map(random_edits, range(40))], ids=str)
def test_every_back_end_gives_the_references_results(names):
    config = config_of(TASKS[len(str(names)) % 2])
    network = edited(config, names)
    expected = results(Backend(network), config)
    for wanted in ("auto", "torch"):
        backend = backend_for(network, config, wanted)
        torch.testing.assert_close(results(backend, config), expected, rtol=2e-3, atol=2e-4)
        assert "wrong results" not in backend.notice  # so the proof is a second guard, and not the only one
        if len(names) == 1 or set(names) <= TRACED:  # of several edits, one may undo another
            assert backend.name == ({"auto": "kernel", "torch": "torch"}[wanted] if names[0] in TRACED else "reference")
        assert bool(backend.notice) == (backend.name == "reference")


def test_a_hook_on_all_modules_leaves_a_network_to_the_reference():
    config = config_of(TASKS[0])
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert backend_for(build_model(config, 0), config, "auto").name == "reference"


def test_a_fast_path_that_is_wrong_behind_a_layer_of_zeros_gives_way(monkeypatch):
    config = config_of(TASKS[0])
    network = build_model(config, 0)
    logits = Kernel.logits

    def with_other_queries(kernel, *arguments):
        network.looped[0].attention.query.weight.data *= 2
        found = logits(kernel, *arguments)
        network.looped[0].attention.query.weight.data /= 2
        return found

    monkeypatch.setattr(Kernel, "logits", with_other_queries)
    backend = backend_for(network, config, "auto")
    assert backend.name == "torch"
    assert "The back end kernel gives wrong results" in backend.notice


PLUGIN = """
from typing import Literal

from torch.nn.utils import parametrizations, prune

from study.plugin import TransformerConfig


class Edited(TransformerConfig):
    kind: Literal["edited"] = "edited"

    def build(self, sizes):
        network = super().build(sizes)
        prune.l1_unstructured(network.blocks[0].up, "weight", 0.5)
        parametrizations.weight_norm(network.blocks[0].attention.query)
        return network
"""


def test_an_edited_network_passes_the_check_trains_as_on_the_reference_and_loads_with_its_score(tmp_path, capsys):
    (tmp_path / "edited.py").write_text(PLUGIN)
    (space := tmp_path / "edited.yaml").write_text(
        "plugin: edited.py\nbudget: {steps: 9}\ntask: {kind: pointer, states: 6}\nmodel: {kind: edited, width: 8}\n"
        "train: {optimizer: muon}\neval: {times: 1, examples: 32}\nconfirm: {seeds: 1}"
    )
    assert command_json(capsys, "check", space)["passed"]
    folder = drive(space, tmp_path)
    [trial] = trials_of(folder)
    [reference] = trials_of(drive(space, tmp_path / "reference", ["train.backend=reference"]))
    assert trial.scores == reference.scores
    assert (
        command_json(capsys, "evaluate", folder.path, "main")["metrics"]["test/loss"] == trial.scores["test/loss"].value
    )
    assert api.open_study(folder.path).examples("main")["correct"].mean() == trial.scores["test/accuracy"].value
