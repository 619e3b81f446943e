"""A looped pretrained model against the library's own: logits, caches, counts and gradients."""

import random
from pathlib import Path

import pytest
import torch
from sources import ARCHITECTURES, ROWS, librarys_model, with_layers

from models import loss
from models.backend import Backend
from models.counter import flops_of
from models.fast.onednn import OneDnn
from models.loop import Run
from models.looped import outputs_of
from models.pretrained import counts
from search_spaces.spec.source_file import SourceFile
from search_spaces.spec.trial import TrialConfig
from study.training.checkpoint import build_model
from study.training.steps.targets import training_targets
from tasks.reading.files import Files

PARTS = ["embeddings", "stem", "looped", "coda", "head"]
CUT_AND_LOOPED = {"stem": 1, "skip": 1, "depth": 2, "coda": 1, "loop": {"unrolls": 2}}


def configure(source, book, train=(), context=12, **model):
    files = Files()
    settings = {
        "budget": {"steps": 1},
        "task": {"kind": "text", "context": context},
        "train": {"data": files.add(book), "batch_size": 1, **dict(train)},
        "model": {"kind": "pretrained", "source": SourceFile.add_to(files, Path(source), str(source)), **model},
    }
    return TrialConfig.of(settings, files)


@torch.no_grad()
def assert_equal_logits(config, theirs, start=()):
    batch = config.example(2)
    ours = build_model(config, 0).eval()(batch, config.model.loop.unrolls)[0]
    tokens = torch.cat([torch.tensor([start], dtype=torch.int64).expand(2, -1), batch.tokens], dim=1)
    torch.testing.assert_close(ours, theirs(tokens, use_cache=False).logits[:, len(start) :], atol=1e-4, rtol=0)


@torch.no_grad()
def assert_the_cache_changes_nothing(config):
    network = build_model(config, 0).eval()
    batch = config.example(2)
    unrolls = config.model.loop.unrolls
    advance = network.decoding(unrolls)
    cached = [advance(batch.tokens[:, :3]), *(advance(token[:, None]) for token in batch.tokens.T[3:])]
    torch.testing.assert_close(torch.stack(cached, dim=1), network(batch, unrolls)[0, :, 2:], atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_logits_are_those_of_the_library_with_its_layers_listed_so(source, book, architecture):
    folder = source(architecture)
    assert_equal_logits(configure(folder, book, stem=2, depth=2), librarys_model(folder))
    twice = configure(folder, book, stem=2, depth=3, loop={"unrolls": 2})
    assert_equal_logits(twice, with_layers(folder, [0, 1, 2, 3, 4, 2, 3, 4, 5]))
    untied = configure(folder, book, tied=False, **CUT_AND_LOOPED)
    assert_equal_logits(untied, with_layers(folder, [0, 2, 3, 2, 3, 5]))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cache_gives_the_same_logits(source, book, architecture):
    without_the_first_layers = {"skip": 3, "depth": 1, "update": "damped", "loop": {"unrolls": 3}}
    for model in (CUT_AND_LOOPED, without_the_first_layers):
        assert_the_cache_changes_nothing(configure(source(architecture), book, **model))


@pytest.mark.services
@pytest.mark.parametrize(("name", "layers"), [("openai-community/gpt2", 12), ("HuggingFaceTB/SmolLM2-135M", 30)])
def test_published_models_give_the_librarys_logits(book, monkeypatch, name, layers):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert_equal_logits(configure(name, book), librarys_model(name))
    twice = configure(name, book, stem=5, depth=2, loop={"unrolls": 2})
    assert_equal_logits(twice, with_layers(name, [*range(7), *range(5, layers)]))
    assert_the_cache_changes_nothing(twice)


def test_a_start_token_comes_first_if_the_tokenizer_adds_one(source, book):
    folder = source(start_token=True)
    assert_equal_logits(configure(folder, book), librarys_model(folder), start=[1])
    assert_the_cache_changes_nothing(configure(folder, book, **CUT_AND_LOOPED))


def test_the_loss_is_over_all_rows_of_the_head(source, book):
    config = configure(source(), book)
    assert config.task.layout().classes < ROWS
    assert config.layout.classes == ROWS


def test_an_injection_starts_by_passing_the_state_on(source, book):
    config = configure(source(), book, input_injection="concat", **CUT_AND_LOOPED)
    assert_equal_logits(config, with_layers(source(), [0, 2, 3, 2, 3, 5]))


@torch.no_grad()
def test_a_damped_update_takes_its_share_of_the_change(source, book):
    networks = [
        build_model(configure(source(), book, stem=1, **own), 0) for own in ({}, {"update": "damped", "step_size": 0.3})
    ]
    state = networks[0].begin(configure(source(), book).example())
    whole, damped = (network.step(state, 0).x - state.x for network in networks)
    torch.testing.assert_close(damped, 0.3 * whole)


def test_training_a_network_leaves_the_source_as_it_was(source, book):
    config = configure(source(), book)
    for weight in build_model(config, 0).parameters():
        weight.data.zero_()
    assert_equal_logits(config, librarys_model(source()))


@pytest.mark.parametrize("seed", range(44))
def test_the_counts_are_those_of_the_built_network(source, book, seed):
    generator = random.Random(seed)
    architecture = list(ARCHITECTURES)[seed % len(ARCHITECTURES)]
    halts = generator.random() < 0.25
    config = configure(
        source(architecture, start_token=seed % 11 == 0),
        book,
        stem=generator.randrange(3),
        skip=generator.randrange(2),
        depth=generator.randint(1, 2),
        coda=generator.randrange(2),
        tied=generator.random() < 0.7,
        input_injection=generator.choice([False, "concat"]),
        loop={"kind": "halting", "max_unrolls": 3} if halts else {"unrolls": 3},
    )
    frozen = {part for part in PARTS if generator.random() < 0.5}
    frozen |= config.model.inseparable() if frozen & config.model.inseparable() else set()
    run = Run(3, readouts=generator.randint(1, 3), untrained=generator.randrange(3))
    if architecture == "mamba":  # torch's counter fails on a view of a weight that is taken without gradients
        run = run._replace(untrained=0)
    network = build_model(config, 0).eval()
    for name, weight in network.named_parameters():
        weight.requires_grad_(not config.model.is_in(name, frozen))
    trained = [weight for weight in network.parameters() if weight.requires_grad]

    assert config.parameters == sum(weight.numel() for weight in network.parameters())
    assert config.parameters_in(set(PARTS) - frozen) == sum(weight.numel() for weight in trained)
    counted = flops_of(lambda: outputs_of(network, config.example(), run), trained)
    assert config.model.run_flops(config.layout, run, frozen) == counted


def test_the_flops_of_a_long_context_follow_from_shorter_ones():
    def flops(length):
        return 7 + 300 * length + 12 * length**2

    assert counts._at_length(flops, 8191) == flops(8191)


def test_a_mixture_of_experts_is_charged_for_the_experts_that_a_token_uses(source, book):
    sparse, dense = (configure(source(architecture), book) for architecture in ("mixtral", "llama"))
    one_more_expert_and_the_router = 2 * 32 * (3 * 48 + 3)
    more = sparse.forward_flops(sparse.example(), Run(1)) - dense.forward_flops(dense.example(), Run(1))
    assert more == 6 * 12 * one_more_expert_and_the_router


def loss_and_gradients(backend, config):
    weights = list(backend.network.parameters())
    batch = config.example(4)
    run = config.passes(2)[0].run
    found = backend.differentiator(weights)(batch, run, training_targets(batch, config, run), None)
    return [found.loss, *found.gradients]


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "opt"])
@pytest.mark.parametrize("loop", [{"unrolls": 2}, {"kind": "halting", "max_unrolls": 2}])
def test_the_loss_in_blocks_has_the_gradients_of_the_whole(source, book, monkeypatch, architecture, loop):
    config = configure(source(architecture), book, stem=1, depth=2, loop=loop)
    backend = Backend(build_model(config, 0).eval())
    whole = loss_and_gradients(backend, config)
    monkeypatch.setattr("models.backend.logits_at_once", lambda device: 1)
    monkeypatch.setattr(loss, "logits_at_once", lambda device: 1)
    torch.testing.assert_close(loss_and_gradients(backend, config), whole, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_onednn_gives_the_references_gradients(source, book, monkeypatch, architecture):
    monkeypatch.setattr("models.fast.onednn._LEAST_WEIGHTS", 1)
    config = configure(source(architecture), book, **CUT_AND_LOOPED)
    network = build_model(config, 0).eval()
    with torch.profiler.profile() as profiler:
        found = loss_and_gradients(OneDnn(network), config)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profiler.events()}
    torch.testing.assert_close(found, loss_and_gradients(Backend(network), config), atol=1e-4, rtol=1e-3)
