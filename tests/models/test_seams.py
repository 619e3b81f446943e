"""Reaching into the loop: its seams, another update, untied unrolls, and `Model.run`."""

import runpy

import pytest
import torch
from support import ROOT, batch_of, code_blocks, command, configure, drive, randomized, write_space
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.backend import Backend
from search_spaces.spec.trial import TrialConfig
from study import api
from study.training.checkpoint import build_model
from study.training.steps.step import Learner

GATED = ROOT / "examples" / "gated_update.py"
[TWO_STATES] = [block for block in code_blocks("loops.md", "python") if "memory" in block]
CHASES = [
    {"table": [1, 2, 3, 4, 5, 0], "start": 0, "hops": 3},
    {"table": [1, 2, 3, 4, 5, 0], "start": 1, "hops": 2},
    {"table": [1, 2, 3, 4, 5, 0], "start": 2, "hops": 3},
]


def study_of(home, **space):
    plain = {"model": {"width": 16}, "train": {"batch_size": 16}, "search": {}, "confirm": {"seeds": 1}}
    return api.open_study(drive(write_space(home, **plain | space), home).path)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return study_of(
        tmp_path_factory.mktemp("learned"),
        budget={"steps": 1500},
        model={"width": 24, "heads": 2, "tied": False, "loop": {"unrolls": 3}},
        train={"batch_size": 32, "optimizer": "muon", "lr": 0.01, "dense_supervision": True},
        arms={"untied": {}},
    )


@pytest.mark.parametrize("options", [{}, {"frozen_context": True, "coda": 1}, {"input_injection": True, "stem": 1}])
def test_forward_is_begin_step_and_read(options):
    config = configure(loop={"unrolls": 3}, **options)
    network = randomized(config)
    batch = batch_of(config)
    state = network.begin(batch)
    for unroll in range(4):
        state = network.step(state, unroll)
    assert torch.equal(network.read(state), network(batch, 4)[0])


@pytest.mark.parametrize("frozen_context", [False, True])
def test_an_untied_loop_is_a_stack_whose_last_blocks_serve_again(frozen_context):
    untied = configure(depth=2, tied=False, loop={"unrolls": 3}, frozen_context=frozen_context)
    loop = randomized(untied)
    stack = build_model(configure(depth=6, frozen_context=frozen_context), 1)
    stack.load_state_dict(loop.state_dict())
    batch = batch_of(untied)
    assert torch.equal(loop(batch, 3), stack(batch, 1))
    stack.looped.extend(stack.looped[4:])
    assert torch.equal(loop(batch, 4), stack(batch, 1))


def test_an_untied_loop_with_dense_supervision_learns_a_hop_an_unroll(learned):
    assert learned.trials()["backend"].to_list() == ["kernel"]
    assert learned.summary().filter(metric="test/accuracy")["mean"].item() > 0.9
    assert learned.load_model("untied").run(CHASES[:1]).logits.argmax(-1).flatten().tolist() == [1, 2, 3]


def test_an_untied_loop_has_a_block_for_each_unroll_of_each_stage(tmp_path):
    model = {"width": 16, "tied": False, "loop": {"kind": "aligned"}}
    with pytest.raises(api.BadInput, match="a stage runs 5 unrolls"):
        study_of(tmp_path, model=model, arms={"main": {"stages": [{}, {"task": {"max_hops": 5}}]}})


@pytest.mark.parametrize(("loop", "is_said"), [({"unrolls": 3}, True), ({"kind": "aligned"}, False)])
def test_a_launch_says_if_backprop_leaves_blocks_untrained(tmp_path, capsys, loop, is_said):
    space = write_space(tmp_path, arms={"main": {"model": {"tied": False, "loop": {"backprop": 2, **loop}}}})
    assert ("leaves untrained" in command(capsys, "launch", "--space", space, "--dry-run")[1]) == is_said


def test_a_network_that_does_more_than_its_seams_is_not_opened(learned):
    model = learned.load_model("untied")
    logits = model.logits(CHASES)
    model.network.register_forward_hook(lambda _module, _arguments, logits: -logits)
    assert torch.equal(model.logits(CHASES), -logits)
    with pytest.raises(api.BadInput, match="cannot be opened"):
        model.run(CHASES)
    with pytest.raises(api.BadInput, match="needs a method states"):
        model.states(CHASES)


def test_swapping_two_examples_states_swaps_their_answers(learned):
    model = learned.load_model("untied")
    plain = model.run(CHASES)
    swapped = model.run(CHASES, patch={2: plain.states[1][[1, 0, 2]]})
    answers = plain.logits[-1].argmax(-1).flatten()
    assert len(answers.unique()) > 1
    assert torch.equal(swapped.logits[0], plain.logits[0])
    torch.testing.assert_close(swapped.logits[1:], plain.logits[1:, [1, 0, 2]])
    torch.testing.assert_close(swapped.attention[2], plain.attention[2][:, [1, 0, 2]])


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({0: torch.zeros(3, 8, 24)}, "after 1 to 3 unrolls"),
        ({4: torch.zeros(3, 8, 24)}, "after 1 to 3 unrolls"),
        ({1: torch.zeros(8, 24)}, r"should be a tensor of \[3, 8, 24\]"),
        ({1: [0.0]}, "is a list"),
        (torch.zeros(3, 8, 24), "should be a dict"),
    ],
)
def test_a_patch_that_does_not_fit_is_bad_input(learned, patch, message):
    with pytest.raises(api.BadInput, match=message):
        learned.load_model("untied").run(CHASES, patch=patch)


ALIBI = {"width": 16, "positions": "alibi", "depth": 2, "loop": {"unrolls": 2}}
TWO_SIDES = {"kind": "encoder_decoder", "width": 16, "loop": {"unrolls": 2}}


@pytest.mark.parametrize(
    ("task", "model", "other"),
    [
        ({"kind": "pointer", "states": 6}, ALIBI | {"frozen_context": True}, {"states": 5}),
        ({"kind": "lego"}, ALIBI | {"norm": "post", "positions": None}, {"experiences": [1]}),
        ({"kind": "path_star"}, ALIBI, {"degree": 3}),
        ({"kind": "word_problem", "length": 4}, ALIBI, {"length": 7}),
        ({"kind": "collatz"}, TWO_SIDES, {"largest": 5000}),
        ({"kind": "collatz"}, TWO_SIDES | {"looped": "encoder"}, {"largest": 5000}),
    ],
    ids=range(6),
)
def test_a_studys_own_examples_can_be_run(tmp_path, task, model, other):
    evaluation = {"examples": 12, "times": 1, "test": [{"name": "other", **other}]}
    study = study_of(tmp_path, task=task, model=model, eval=evaluation, arms={"main": {}})
    loaded = study.load_model("main")
    frame = study.examples("main", "other")
    assert loaded.predict(frame) == frame["answer"].to_list()
    run = loaded.run(frame)
    torch.testing.assert_close(run.logits, loaded.logits(frame))
    assert torch.equal(run.states, loaded.states(frame))
    assert run.attention.shape[:5] == (2, 2, len(frame), 4, run.states.shape[2])
    torch.testing.assert_close(run.attention.sum(-1), torch.ones(run.attention.shape[:-1]))


def test_the_examples_update_trains_and_is_charged_what_it_computes(tmp_path, capsys):
    assert command(capsys, "check", GATED)[0] == 0
    loop = {"width": 16, "loop": {"unrolls": 2}}
    stages = [{}, {"freeze": ["looped"]}]
    arms = {"plain": {"model": loop}, "gated": {"model": {"kind": "gated", **loop}}}
    arms["frozen"] = {**arms["gated"], "stages": stages}
    study = study_of(tmp_path, plugin=str(GATED), arms=arms)
    flops = dict(study.trials().select("arm", "flops").rows())
    gates = 8 * 16 * 2 * 8  # steps, examples, unrolls, positions
    assert flops["gated"] - flops["plain"] == gates * 3 * 2 * (32 * 16)
    halfway, at_the_end = (study.load_model("frozen", step).network.gate.weight for step in (4, 8))
    assert torch.equal(halfway, at_the_end)
    assert not torch.equal(halfway, study.load_model("gated").network.gate.weight)


def test_the_manuals_loop_with_two_states_trains(tmp_path, capsys):
    (tmp_path / "two.py").write_text(TWO_STATES)
    assert command(capsys, "check", tmp_path / "two.py")[0] == 0
    arms = {
        kind: {"model": {"kind": kind, "width": 16, "loop": {"unrolls": 3}}} for kind in ("momentum", "transformer")
    }
    study = study_of(tmp_path, plugin="two.py", arms=arms)
    assert study.trials()["objective"].n_unique() == 2


@pytest.mark.parametrize("hooked", [False, True])
def test_a_loop_with_another_update_halts(hooked):
    loop = {"kind": "halting", "rule": "act", "max_unrolls": 8, "gate_bias": 3}
    model = runpy.run_path(str(GATED))["GatedTransformer"](width=16, loop=loop)
    config = TrialConfig(task={"kind": "pointer"}, model=model, train={"batch_size": 6}, budget={"steps": 1})
    network = build_model(config, 0)
    calls = []
    if hooked:
        network.register_forward_hook(lambda *_: calls.append(1))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step = Learner(Backend(network), config, 0).step(batch_of(config), 8)
    assert step.flops == config.step_flops(2)
    assert len(calls) == hooked
    assert (counter.get_total_flops() > 3 * step.flops) == hooked
