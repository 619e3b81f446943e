import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tasks.draws import Draws
from tasks.pointer import Chases, Pointer, walk

TRAINED = Pointer(states=64, max_hops=8).layout()


def test_the_stream_never_changes():
    """The generator's numbers must not change, because stored studies continue and replay on them."""
    assert Draws.at(0, "train", 0, 2).integers(1000, 3).tolist() == [[320, 538, 90], [250, 251, 833]]


def test_draws_are_uniform_and_independent():
    numbers = Draws.at(0, "train", 0, 40_000).integers(8, 2)
    within, between = numbers[:, 0] * 8 + numbers[:, 1], numbers[::2, 0] * 8 + numbers[1::2, 0]
    orders = Draws.at(0, "val", 0, 40_000).permutation(4) @ torch.tensor([64, 16, 4, 1])
    for outcomes, kinds in ((within, 64), (between, 64), (orders, 24)):
        counts = outcomes.unique(return_counts=True)[1]
        assert len(counts) == kinds
        assert chisquare(counts).pvalue > 0.001


@given(st.integers(2, 40), st.integers(0, 10**6))
def test_mappings_are_what_they_say(states, seed):
    draws, every = Draws.at(seed, "test", 0, 8), torch.arange(states).expand(8, -1)
    permutation = Pointer(states=states, mapping="permutation").draw(draws, range(1, 2))
    assert torch.equal(permutation.table.sort().values, every)
    cycle = Pointer(states=states, mapping="cycle").draw(draws, range(states, states + 1))
    assert torch.equal(walk(cycle, states - 1).sort().values, every)


def test_the_example_in_the_docstring():
    task = Pointer(states=4)
    chases = Chases(torch.tensor([[2, 0, 3, 1]]), torch.tensor([0]), torch.tensor([2]))
    batch = task.encode(chases, task.layout(), task.levels())
    assert batch.tokens.tolist() == [[2, 0, 3, 1, 5, 0]]
    assert batch.trace.tolist() == [[[2, 3, 3, 3]]]


def test_with_fewer_states_the_question_keeps_its_tokens_and_positions():
    small = Pointer(states=16, hops=1000)
    batch = small.encode(small.draw(Draws.at(0, "test", 0, 2), small.levels()), TRAINED, small.levels())
    assert batch.positions[0].tolist() == [*range(16), 64, 65]
    assert batch.tokens[0, 16] == TRAINED.vocabulary - 1


def shortcut_scores(trained, **settings):
    task = Pointer(states=64, **settings)
    problems = task.draw(Draws.at(0, "test", 0, 20_000), task.levels())
    targets = task.encode(problems, TRAINED, task.levels()).targets
    shortcuts = task.shortcuts(problems, task.levels(), Pointer(states=64, max_hops=trained).layout())
    return {name: float((answers.tokens == targets).float().mean()) for name, answers in shortcuts.items()}


@pytest.mark.parametrize(
    ("stop", "settings", "simulated"),
    [
        (8, {"hops": 64}, 0.433),
        (4, {"hops": 64}, 0.428),
        (16, {"hops": 64}, 0.669),
        (3, {"max_hops": 8}, 0.446),
        (4, {"hops": 64, "mapping": "permutation"}, 0.186),
    ],
)
def test_stopping_early_is_often_right(stop, settings, simulated):
    three_standard_errors = 0.011
    assert shortcut_scores(stop, **settings)[f"stop_after_{stop}"] == pytest.approx(
        simulated, abs=three_standard_errors
    )


@pytest.mark.parametrize("hops", [16, 32, 48])
def test_no_shortcut_is_right_by_chance_on_a_cycle(hops):
    scores = shortcut_scores(8, hops=hops, mapping="cycle")
    assert [scores[name] for name in ["answer_start", *(f"stop_after_{n}" for n in range(1, 9))]] == [0] * 9


def test_a_whole_turn_of_a_cycle_is_no_test():
    assert shortcut_scores(8, hops=64, mapping="cycle")["answer_start"] == 1


def test_within_the_trained_range_solving_is_no_shortcut():
    assert shortcut_scores(8, hops=5).keys() == {"answer_start", "most_common_target", "stop_after_1"}


def test_a_new_max_hops_goes_over_one_hop_count():
    assert Pointer(hops=4).changed({"max_hops": 16}).levels() == range(1, 17)
    assert Pointer().changed({"max_hops": 16, "hops": 3}).levels() == range(3, 4)
