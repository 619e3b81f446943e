"""Each fast path against the reference: the loss, every gradient, logits, decoding and the optimizer."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import randomized
from torch.utils.flop_counter import FlopCounterMode

from models.backend import Backend
from models.fast.kernel.backend import Kernel
from models.fast.kernel.build import load_library
from models.fast.pruned import Pruned
from models.fast.tracing import Graphs, Signature
from models.loop import Run
from search_spaces.spec.schema import Train
from search_spaces.spec.trial import TrialConfig
from study.training.backends import backend_for
from study.training.checkpoint import build_model
from study.training.scoring.decoding import write
from study.training.steps.optimizer import KernelOptimizer, Optimizer
from study.training.steps.step import Learner
from tasks.batch import IGNORE
from tasks.draws import Draws

POINTERS = [{"kind": "pointer", "states": states, "max_hops": 3} for states in (2, 7, 33)]
LEGOS = [{"kind": "lego"}, {"kind": "lego", "encoding": "published", "variables": 3, "supervised": 2}]
COUNTING = {"kind": "pointer", "states": 5, "max_hops": 7, "hop_digits": 3, "count_loss": True}
WORDS = {"kind": "word_problem", "group": "z60", "length": 5, "min_length": 2}
SUDOKU = {"kind": "sudoku", "size": 4}
WRITTEN = [
    {"kind": "pointer", "states": 5, "max_hops": 3, "scratchpad": True},
    {"kind": "collatz", "largest": 3000},
    {"kind": "path_star", "labels": 9, "length": 3},
    {"kind": "path_star", "encoding": "compact", "min_length": 3, "future_tokens": 3, "hard_weight": 2.5},
]


@pytest.fixture(scope="module")
def library():
    return load_library()


@pytest.fixture(scope="module", params=["torch", "kernel"])
def fast(request, library):
    return Pruned if request.param == "torch" else lambda network: Kernel(network, library)


REGRESSION = {"kind": "regression", "dimensions": 3, "points": 4}


@st.composite
def configs(
    draw, tasks=(*POINTERS, *LEGOS, *WRITTEN, COUNTING, WORDS, SUDOKU, SUDOKU, REGRESSION, REGRESSION), halting=True
):
    def one_of(*options):
        return draw(st.sampled_from(options))

    task = one_of(*tasks)
    heads = one_of(1, 2, 3)
    head_width = one_of(3, 5, 8, 16, 23)
    loop = {"unrolls": one_of(1, 2, 3), "backprop": one_of(None, None, 1, 2)}
    model = {
        "width": heads * head_width,
        "mlp_width": one_of(None, 1, 7, 32, 150),
        "heads": heads,
        "norm": one_of("pre", "post", "sandwich"),
        "normalizer": one_of("layer", "rms"),
        "activation": one_of("gelu", "gelu_tanh", "swiglu"),
        "positions": one_of("learned", "none", "alibi", "learned" if head_width % 2 else "rotary"),
        "loop": loop,
        "tied": one_of(True, True, False),
    }
    if task.get("scratchpad"):  # with its own positions, no other scheme has a graph
        model["positions"] = "learned"
    if task in WRITTEN and draw(st.booleans()):
        model |= {"kind": "encoder_decoder", "looped": one_of("encoder", "decoder", "both")}
        model |= {side: {"depth": 1, "stem": one_of(0, 1)} for side in ("encoder", "decoder")}
        frozen = one_of([], ["encoder"], ["decoder"])
        if halting and model["looped"] == "decoder" and draw(st.booleans()):
            loop |= {"kind": "halting", "max_unrolls": 3}
    else:
        model |= {"depth": one_of(1, 2), "stem": one_of(0, 1), "coda": one_of(0, 1), "embedding_width": one_of(None, 5)}
        model |= {flag: draw(st.booleans()) for flag in ("unroll_embeddings", "unroll_norm")}
        model["input_injection"] = one_of(False, True, "concat")
        model["initial_state"] = one_of("input", "zero", "random") if model["input_injection"] else "input"
        model["frozen_context"] = task in (*POINTERS, COUNTING) and draw(st.booleans())
        model["update"] = one_of("replace", "replace", "gate", "scaled")
        if task == SUDOKU:
            model["positions"] = one_of("grid", model["positions"])
        mixes = task in (*POINTERS, *LEGOS, SUDOKU) and model["positions"] not in ("rotary", "alibi")
        model["mixer"] = one_of("attention", "mlp") if mixes and not model["frozen_context"] else "attention"
        frozen = draw(st.lists(st.sampled_from(["embeddings", "looped", "head"]), max_size=2, unique=True))
        if task == COUNTING or (halting and one_of(False, False, True)):
            loop |= {"kind": "halting", "rule": one_of("act", "ponder", "entropy", "supervised"), "max_unrolls": 4}
            loop["backprop"] = None if loop["rule"] == "act" else loop["backprop"]
    train = {"batch_size": one_of(1, 5, 16, 37), "dense_supervision": draw(st.booleans())}
    train |= {"last_unrolls": one_of(None, None, 2), "progressive": one_of(0, 0, 0.3, 1)}
    can_carry = (
        model["tied"] and "kind" not in loop and model.get("looped") != "both" and not model.get("unroll_embeddings")
    )
    if can_carry and draw(st.booleans()):
        train |= {"segments": 3, "refill": task != REGRESSION and draw(st.booleans()), "progressive": 0}
    return TrialConfig(task=task, model=model, train=train, stages=[{"freeze": frozen}], budget={"steps": 1})


def batch_of(config, task=None):
    task = task or config.task
    problems = task.draw(Draws.at(0, "train", 0, config.train.batch_size), task.levels())
    batch = task.encode(problems, config.layout, task.levels())
    if batch.difficulty is None:
        batch = replace(batch, difficulty=torch.full([len(batch.tokens)], task.levels().start))
    return batch


def network_of(config):
    torch.manual_seed(0)
    network = randomized(config)
    for part in config.frozen(0):
        for parameter in config.part(dict(network.named_parameters()), part).values():
            parameter.requires_grad_(False)
    return network


def results(backend, config, batch):
    unrolls = config.model.most_unrolls(config.layout)
    learner = Learner(backend, config, 0)
    if learner.slots:  # every other example goes on from a first step
        learner.step(batch, unrolls)
        learner.state()["fresh"].copy_(torch.arange(len(batch.tokens)) % 2)
    step = learner.step(batch, unrolls, step_seed=config.parameters)
    carried = [tensor for tensor in learner.state().values() if tensor.is_floating_point()]
    return [step.loss, backend.logits(batch, unrolls + 1, True), *step.gradients, *carried]


def assert_agrees(fast, network, config, batch):
    """With the reference in float64, about as closely as the reference in float32 does."""
    in_float64 = replace(batch, values=None if batch.values is None else batch.values.double())
    exact = results(Backend(copy.deepcopy(network).double()), config, in_float64)
    rounded = results(Backend(network), config, batch)
    assert Graphs(network)[Signature.of(batch, Run(2))]  # without one, a fast path would be the reference itself
    largest_gradient = max(gradient.abs().max() for gradient in exact[2:])
    for ours, single, double in zip(results(fast(network), config, batch), rounded, exact, strict=True):
        allowed = 1e-4 * double.abs().max() + 1e-6 * largest_gradient + 20 * (single - double).abs().max()
        allowed += 1e-30  # a model that is sure and right has gradients whose terms underflow
        assert ours.shape == double.shape
        assert (ours - double).abs().max() <= allowed


@settings(max_examples=150)
@given(config=configs())
def test_the_loss_the_logits_and_every_gradient_are_the_references(fast, config):
    assert_agrees(fast, network_of(config), config, batch_of(config))


@given(config=configs(), scaled=st.sampled_from(["head.weight", "query.weight", "up.weight"]))
def test_they_are_with_extreme_logits_attention_and_activations_too(fast, config, scaled):
    network = network_of(config)
    for name, parameter in network.named_parameters():
        if name.endswith(scaled):
            parameter.data *= 300 if scaled == "head.weight" else 30
    assert_agrees(fast, network, config, batch_of(config))


@given(config=configs(POINTERS[2:]))
def test_they_are_on_a_shorter_input_with_its_own_positions(fast, config):
    assume(config.model.mixer == "attention")
    network = network_of(config)
    batch = batch_of(config, config.task.changed({"states": 5}))
    if config.model.positions in ("learned", "none"):
        assert_agrees(fast, network, config, batch)
    torch.testing.assert_close(fast(network).logits(batch, 2), network(batch, 2), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("threads", [1, 3])
def test_they_are_in_pieces_and_on_several_threads_and_repeat_exactly(fast, threads):
    config = TrialConfig(task=POINTERS[2], model={"width": 8}, train={"batch_size": 333}, budget={"steps": 1})
    network = network_of(config)
    torch.set_num_threads(threads)
    try:
        assert_agrees(fast, network, config, batch_of(config))
        first, second = (results(fast(network), config, batch_of(config)) for _ in range(2))
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, first, second))


@given(config=configs(WRITTEN, halting=False))
def test_decoding_with_a_cache_gives_the_logits_of_recomputing(fast, config):
    network = network_of(config)
    batch = batch_of(config)

    def logits_of(backend):
        seen = []

        def choose(logits, place):
            seen.append(logits.clone())
            return (batch.targets[:, place] + 1) % config.layout.classes

        write(backend, config.layout, batch, config.model.loop.unrolls, choose)
        return seen

    torch.testing.assert_close(logits_of(fast(network)), logits_of(Backend(network)), rtol=1e-3, atol=1e-3)


def test_pruning_spares_most_of_the_last_block_and_decoding_does_each_position_once():
    config = TrialConfig(task={"kind": "path_star", "length": 8}, model={"width": 16, "depth": 2}, budget={"steps": 1})
    backend = Pruned(network_of(config))
    batch = batch_of(config)

    def linear_flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return sum(count for name, count in counter.get_flop_counts()["Global"].items() if "mm" in str(name))

    whole = linear_flops(lambda: Backend(backend.network).logits(batch, 1))
    pruned = linear_flops(lambda: backend.logits(batch, 1))
    assert pruned < 0.7 * whole
    assert linear_flops(lambda: write(backend, config.layout, batch, 1, lambda logits, _: logits.argmax(-1))) == pruned


@pytest.mark.parametrize("weight", ["tokens.weight", "looped.0.up.weight", "looped.0.attention.value.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_gives_a_loss_that_is_not(fast, weight, value):
    config = TrialConfig(task=POINTERS[1], model={"width": 8}, budget={"steps": 1})
    network = network_of(config)
    network.get_parameter(weight).data[0, 0] = value
    assert not Learner(fast(network), config, 0).step(batch_of(config), 1).loss.isfinite()


@pytest.mark.parametrize(("field", "value"), [("tokens", -1), ("tokens", 10**9), ("targets", -1), ("targets", 7)])
def test_a_token_or_a_target_outside_the_layout_is_an_error(fast, field, value):
    config = TrialConfig(task=POINTERS[1], model={"width": 8}, budget={"steps": 1})
    batch = batch_of(config)
    batch = replace(batch, **{field: getattr(batch, field).clone().fill_(value)})
    with pytest.raises(IndexError):
        Learner(fast(network_of(config)), config, 0).step(batch, 1)


@given(config=configs(), name=st.sampled_from(["adamw", "muon"]), clip=st.sampled_from([0, 0.5, 1e4]))
def test_the_kernels_optimizer_takes_the_references_steps(library, config, name, clip):
    train = Train(optimizer=name, clip=clip, weight_decay=0.3)
    ours = KernelOptimizer(Kernel(network_of(config), library), train)
    theirs = Optimizer(network_of(config), train)
    for lr in (0.1, 0.03, 0.05):
        gradients = [torch.randn_like(parameter) for parameter in ours.parameters.values()]
        ours.step([gradient.clone() for gradient in gradients], lr)
        theirs.step(gradients, lr)
    torch.testing.assert_close(ours.parameters, theirs.parameters, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.state, theirs.state, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("width", [64, 70])
def test_they_are_for_layers_too_large_for_the_cache(fast, width):
    model = {"width": width, "heads": 2, "mlp_width": 1100, "depth": 2}
    config = TrialConfig(task=POINTERS[2], model=model, train={"batch_size": 3}, budget={"steps": 1})
    assert_agrees(fast, network_of(config), config, batch_of(config))


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ({"kind": "path_star", "length": 30, "labels": 99}, {"positions": "alibi"}),  # causal
        ({"kind": "pointer", "states": 140}, {}),
    ],
)
def test_they_are_where_attention_weights_are_too_many_to_save(fast, task, model):
    model = {"width": 8, "heads": 2, "depth": 2, **model}
    config = TrialConfig(task=task, model=model, train={"batch_size": 3}, budget={"steps": 1})
    assert config.layout.length > 128
    assert_agrees(fast, network_of(config), config, batch_of(config))


def cut_short(batch):
    """Each example keeps a random number of its first targets, as a table's rows do."""
    kept = torch.randint(1, batch.answers + 1, (len(batch.tokens),), generator=torch.Generator().manual_seed(0))
    is_padding = torch.arange(batch.answers) >= kept[:, None]
    return replace(batch, targets=batch.targets.masked_fill(is_padding, IGNORE), trace=None), kept


@given(config=configs([*WRITTEN, REGRESSION, *LEGOS, SUDOKU]))
def test_the_kernel_skips_padding_and_changes_no_result(library, config):
    network = network_of(config)
    batch, kept = cut_short(batch_of(config))
    assume(config.train.segments == 1 and (batch.targets != IGNORE).any())
    assert_agrees(lambda network: Kernel(network, library), network, config, batch)
    kernel = Kernel(network, library)
    is_needed = torch.arange(batch.answers) < kept[:, None]
    found = kernel.logits(batch, 1, needed_answers=kept)[0]
    torch.testing.assert_close(found[is_needed], kernel.logits(batch, 1)[0][is_needed], rtol=1e-4, atol=1e-4)


def test_the_kernel_never_reads_a_token_in_the_padding_of_a_whole_group(library):
    config = TrialConfig(task=WRITTEN[2], model={"width": 8}, train={"batch_size": 37}, budget={"steps": 1})
    batch = batch_of(config)
    batch.targets[:, -1] = IGNORE
    batch.tokens[:, -1] = 10**9
    assert Learner(Kernel(network_of(config), library), config, 0).step(batch, 1).loss.isfinite()


@given(config=configs(halting=False))
def test_the_kernel_in_bfloat16_is_as_close_to_float32_as_torch_is(library, config):
    if not library.has_bfloat16:
        pytest.skip("this CPU has no instructions for bfloat16")
    network = network_of(config)
    batch = batch_of(config)

    def gradients(backend):
        step = Learner(backend, config, 0).step(batch, config.model.most_unrolls(config.layout))
        return torch.cat([gradient.flatten() for gradient in step.gradients])

    exact = gradients(Backend(network))
    error = (gradients(Kernel(network, library, precision=torch.bfloat16)) - exact).norm()
    assert error <= 3 * (gradients(Backend(network, torch.bfloat16)) - exact).norm() + 0.01 * exact.norm()
    assert error >= 1e-5 * exact.norm()


@pytest.mark.parametrize(("width", "mlp_width"), [(64, 130), (100, 37), (160, 300)])
def test_the_kernels_muon_takes_the_references_steps_on_wide_layers(library, width, mlp_width):
    config = TrialConfig(task=POINTERS[1], model={"width": width, "mlp_width": mlp_width}, budget={"steps": 1})
    ours = KernelOptimizer(Kernel(network_of(config), library), Train(optimizer="muon"))
    theirs = Optimizer(network_of(config), Train(optimizer="muon"))
    gradients = [torch.randn_like(parameter) for parameter in ours.parameters.values()]
    ours.step([gradient.clone() for gradient in gradients], 0.1)
    theirs.step(gradients, 0.1)
    torch.testing.assert_close(ours.parameters, theirs.parameters, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("gate_bias", "least", "most"), [(3, 1, 3), (-1.5, 5, 16), (-9, 24, 24)])
def test_they_are_wherever_act_halts_under_a_high_cap(fast, gate_bias, least, most):
    loop = {"kind": "halting", "rule": "act", "max_unrolls": 24, "gate_bias": gate_bias}
    config = TrialConfig(task=POINTERS[1], model={"width": 8, "loop": loop}, budget={"steps": 1})
    network = build_model(config, 0)
    step = Learner(fast(network), config, 0).step(batch_of(config), 24)
    assert config.charged_flops(Run(least, least), 0) <= step.flops <= config.charged_flops(Run(most, most), 0)
    assert step.flops == Learner(Backend(network), config, 0).step(batch_of(config), 24).flops
    assert_agrees(fast, network, config, batch_of(config))


@pytest.mark.parametrize(
    ("model", "batch_size", "expected"),
    [
        ({"width": 16}, 1, "kernel"),  # torch would spend its time in Python
        ({"width": 256}, 1, "torch"),  # the kernel would compute a whole vector of examples
        ({"width": 256}, 16, "kernel"),
        ({"width": 256, "loop": {"unrolls": 400}}, 16, "torch"),  # its activations would fill the memory
    ],
)
def test_the_back_end_follows_from_the_shapes(model, batch_size, expected):
    model = {"loop": {"unrolls": 2}, **model}
    config = TrialConfig(task=POINTERS[2], model=model, train={"batch_size": batch_size}, budget={"steps": 1})
    assert backend_for(build_model(config, 0), config, "auto").name == expected


@settings(max_examples=150)
@given(config=configs())
def test_the_kernel_passes_its_proof_on_our_models_and_leaves_their_weights_as_they_were(config):
    network = build_model(config, 0)
    before = copy.deepcopy(network.state_dict())
    backend = backend_for(network, config, "auto")
    assert (backend.name, backend.notice) == ("kernel", "")
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [Backend, Pruned])
@given(config=configs(), size=st.sampled_from([1, 2, 7]))
def test_a_micro_batch_changes_no_gradient_beyond_rounding(backend, config, size):
    assume(not (config.model.loop.may_end_early and config.layout.count_digits))
    largest = []

    def in_pieces(network):
        if backend is Backend and hasattr(network, "tokens"):
            network.tokens.register_forward_hook(note)
        made = backend(network)
        made.micro_batch = size
        return made

    def note(_module, _arguments, embedded):
        largest.append(len(embedded) if torch.is_grad_enabled() else 0)

    assert_agrees(in_pieces, network_of(config), config, batch_of(config))
    assert max(largest, default=0) <= size
