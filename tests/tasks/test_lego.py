import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from study.analysis.by_task.lego import similarity, weights
from tasks.answers import Answers
from tasks.draws import Draws
from tasks.lego import CORNERS, Chains, Lego, multiply, values

elements = st.integers(0, 5).map(torch.tensor)


def draw(task, size=4000, seed=0):
    return task.draw(Draws.at(seed, "test", 0, size), task.levels())


@given(elements, elements, elements)
def test_the_group_laws(a, b, c):
    assert multiply(multiply(a, b), c) == multiply(a, multiply(b, c))
    assert multiply(torch.tensor(0), a) == a == multiply(a, torch.tensor(0))
    [inverse] = (multiply(a, torch.arange(6)) == 0).nonzero()[0]
    assert multiply(inverse, a) == 0


def test_the_group_is_the_triangles():
    for a, b in itertools.product(range(6), repeat=2):
        composed = tuple(CORNERS[a][corner] for corner in CORNERS[b])
        assert CORNERS[multiply(torch.tensor(a), torch.tensor(b))] == composed
    assert sorted(CORNERS) == list(itertools.permutations(range(3)))


def read_clauses(task, tokens):
    """Solves a problem from its tokens alone."""
    compact = task.encoding == "compact"
    clauses = tokens.tolist() if compact else tokens.view(-1, 5)[:, [0, 2, 3]].tolist()
    known = {element: CORNERS[element] for element in range(task.order)}
    for _ in clauses:
        for name, operation, argument in clauses:
            if argument in known:
                known[name + compact * task.names] = tuple(CORNERS[operation - task.order][c] for c in known[argument])
    return [CORNERS.index(known[name + compact * task.names]) for name, _, _ in clauses]


@given(
    st.sampled_from([{"group": "z2"}, {}, {"experiences": 2}, {"shared_element": True, "mixed": True}]),
    st.sampled_from(["compact", "published"]),
    st.integers(2, 10),
    st.integers(0, 1000),
)
def test_every_label_follows_from_the_tokens(settings, encoding, variables, seed):
    task = Lego(**settings, encoding=encoding, variables=variables, supervised=variables)
    batch = task.encode(draw(task, 8, seed), task.layout(), task.levels())
    assert [read_clauses(task, tokens) for tokens in batch.tokens] == batch.targets.tolist()


@pytest.mark.parametrize(("shared", "elements"), [(False, [{0, 1}, {4, 5}, {2, 3}]), (True, [{0, 1}, {0, 3}, {0, 5}])])
def test_an_experience_is_a_flip_flop(shared, elements):
    found = []
    for experience in range(3):
        chains = draw(Lego(experiences=experience, shared_element=shared))
        assert set(chains.operations.flatten().tolist()) == {0, 2 * experience + 1}
        found.append(set(values(chains).flatten().tolist()))
    assert found == elements


def test_only_mixed_chains_cross_between_experiences():
    def most_reflections(**settings):
        return max(len(set(row) - {0}) for row in draw(Lego(shared_element=True, **settings)).operations.tolist())

    assert (most_reflections(), most_reflections(mixed=True)) == (1, 3)
    assert set(values(draw(Lego(shared_element=True, mixed=True))).flatten().tolist()) == {0, 1, 3, 5}


def test_neither_the_order_of_clauses_nor_a_name_gives_anything_away():
    chains = draw(Lego(), 30_000)
    shown = values(chains).gather(1, chains.order)
    for place in range(6):
        assert chisquare(chains.order[:, place].bincount()).pvalue > 1e-4
        for clue in (chains.order[:, place], chains.names.gather(1, chains.order)[:, place]):
            assert chi2_contingency((clue * 6 + shown[:, place]).bincount().view(-1, 6)).pvalue > 1e-4
    assert chi2_contingency((chains.order[:, 0] * 10 + chains.names[:, 0]).bincount().view(6, 10)).pvalue > 1e-4


def test_parity_gives_the_last_variable_and_no_other():
    task = Lego()
    chains = draw(task)
    targets = task.encode(chains, task.layout(), task.levels()).targets
    answers = task.shortcuts(chains, task.levels(), task.layout())["parity_of_all"]
    scores = task.score(chains, targets, answers, task.levels())
    assert scores["a6/accuracy"].mean() == 1
    assert [float(scores[f"a{n}/accuracy"].mean()) for n in range(1, 6)] == pytest.approx([0.5] * 5, abs=0.03)


def test_slices_and_dense_targets_of_one_chain():
    task = Lego(variables=4, supervised=3, shared_element=True, mixed=True)
    # 1, then 0, then 3, then 3; shown last first.
    chains = Chains(*map(torch.tensor, ([[0, 1, 2, 3]], [1], [[0, 1, 3, 0]], [[3, 2, 1, 0]], [0])))
    batch = task.encode(chains, task.layout(), task.levels())
    assert batch.trace[0].T.clamp(min=-1).tolist() == [[-1, -1, -1, 1], [-1, -1, 0, 1], [-1, 3, 0, 1], [-1, 3, 0, 1]]
    scores = task.score(chains, batch.targets, Answers(torch.tensor([[3, 5, 0, 1]])), task.levels())
    assert {name: float(score) for name, score in scores.items() if not score.isnan()} == {
        **{"accuracy": 0, "a1/accuracy": 1, "a2/accuracy": 1, "a3/accuracy": 0, "a4/accuracy": 1},
        **{"crossing/accuracy": 0, "reflection_0/accuracy": 1, "reflection_1/accuracy": 0},
    }


@pytest.mark.parametrize("encoding", ["compact", "published"])
def test_attention_weights_find_planted_heads(encoding):
    task = Lego(encoding=encoding)
    chains = draw(task, 5)
    tokens, size = task.encode(chains, task.layout(), task.levels()).tokens, task.layout().stride
    place = chains.order.repeat_interleave(size, 1)
    heads = [
        place[:, None, :] == (place[:, :, None] - 1).clamp(min=0),
        (place[:, None, :] == 0).expand(-1, 6 * size, -1),
    ]
    maps = torch.stack(heads, 1)[None] / size
    found = weights(maps, chains.order)[:, 0]
    torch.testing.assert_close(found[:2], torch.eye(2))
    if encoding == "published":
        same = (tokens[:, None, :] == tokens[:, :, None]) & ~torch.eye(30, dtype=torch.bool)
        assert weights(same[None, :, None].float(), chains.order)[2] == 1
    else:
        assert found[2, 0] == 0.5
    assert similarity(maps, maps) == pytest.approx(1)
    assert similarity(maps, maps.flip(2)) < 0.5
