"""The word problem's groups, inputs longer than the trained ones, and chain of thought as an arm."""

import itertools

import pytest
from support import TINY, drive, trials_of, write_space

from search_spaces.validate.space import read_space
from study import api
from study.analysis.by_task.word_problem import longest_solved, positions_per_unroll
from tasks.errors import BadInput
from tasks.word_problem import elements


def commutators(group):
    """The subgroup that the group's commutators generate."""

    def times(*permutations):
        result = permutations[0]
        for other in permutations[1:]:
            result = tuple(other[point] for point in result)
        return result

    inverse = {each: tuple(sorted(range(len(each)), key=each.__getitem__)) for each in group}
    found = {times(a, b, inverse[a], inverse[b]) for a, b in itertools.product(group, repeat=2)}
    while (more := {times(a, b) for a in found for b in found}) != found:
        found = more
    assert found <= set(group)
    return found


@pytest.mark.parametrize(
    ("name", "orders"),
    [("z2", [2, 1, 1]), ("z60", [60, 1, 1]), ("a4z5", [60, 4, 1]), ("a5", [60, 60, 60]), ("s5", [120, 60, 60])],
)
def test_each_group_has_its_derived_series(name, orders):
    group = set(elements(name))
    first = commutators(group)
    assert [len(group), len(first), len(commutators(first))] == orders


def test_the_speed_is_the_slope_of_the_longest_solved_length():
    cells = {(length, unrolls): float(length <= 2 * unrolls) for length in range(1, 13) for unrolls in (1, 2, 3, 8)}
    cells[12, 1] = 1.0  # by chance, beyond lengths that are not solved
    assert longest_solved(cells) == {1: 2, 2: 4, 3: 6, 8: 12}
    assert positions_per_unroll(longest_solved(cells), trained_unrolls=3) == pytest.approx(2)


@pytest.mark.parametrize(
    ("task", "longer"),
    [
        ({"kind": "word_problem", "group": "z2", "length": 3}, {"length": 12}),
        ({"kind": "path_star", "degree": 2, "length": 3, "labels": 20}, {"length": 6}),
        ({"kind": "lego", "variables": 3, "supervised": 2, "names": 10, "encoding": "published"}, {"variables": 8}),
    ],
)
def test_longer_inputs_are_scored_unless_positions_are_learned(tmp_path, task, longer):
    def space(positions):
        evaluation = {"examples": 8, "times": 1, "test": [longer | {"name": "longer"}]}
        model = {"width": 16, "positions": positions}
        return write_space(tmp_path, task=task, model=model, eval=evaluation, train={}, arms=None, confirm={"seeds": 1})

    with pytest.raises(BadInput, match=r"model\.positions"):
        read_space(space("learned"))
    [trial] = trials_of(drive(space("rotary"), tmp_path))
    assert trial.scores["test/longer/accuracy"].examples == 8


def test_a_scratchpad_is_asked_the_same_examples_pays_for_its_tokens_and_gets_a_verdict(tmp_path):
    arms = {"plain": {}, "written": {"task": {"scratchpad": True}}}
    folder = drive(write_space(tmp_path, model={"width": 16}, train={}, arms=arms, eval=TINY["eval"]), tmp_path)
    study = api.open_study(folder.path)
    asked = [study.examples(arm, "cycle_hops_5").select("input", "target") for arm in arms]
    assert asked[0].equals(asked[1])
    plain, written = (folder.snapshot().trial(arm) for arm in arms)
    assert written.flops > plain.flops
    assert written.scores["test/inference_flops"].value > plain.scores["test/inference_flops"].value
    assert study.comparisons()["finding"].to_list() == ["unclear"]
