"""Intervals and tests against scipy's and against cases worked by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from search_spaces.spec.metrics import BUILT_IN
from search_spaces.spec.schema import Confirm
from study.analysis.scaling import Cost, Point, cost_to_reach, multipliers
from study.analysis.statistics import Difference, Estimate, clopper_pearson, holm, look_factor, units_needed, wilson
from study.analysis.verdicts import verdicts
from study.training.interface import Score
from study.training.scoring.by_example import pack, unpack


def estimate(values, examples=10**12, measure="accuracy"):
    return Estimate.of(BUILT_IN[measure], [[Score(float(value), examples, 0.5)] for value in values])


def test_the_interval_and_the_tests_are_scipys():
    first = [0.5, 0.55, 0.62, 0.48, 0.6]
    second = [0.7, 0.52, 0.6, 0.66]
    unbounded = Estimate.with_error(first, 0)
    assert unbounded.interval == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    ours = Difference.between(estimate(first), estimate(second))
    theirs = stats.ttest_ind(first, second, equal_var=False)
    assert (ours.p, *ours.interval()) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))
    one_sided = stats.ttest_ind([value + 0.15 for value in first], second, equal_var=False, alternative="greater")
    assert ours.p_outside(0.15) == pytest.approx(one_sided.pvalue)


@given(st.integers(1, 5000), st.integers(0, 100))
def test_the_intervals_of_a_proportion_are_scipys(examples, percent):
    right = percent * examples // 100
    test = stats.binomtest(right, examples)
    assert wilson(right / examples, examples) == pytest.approx(tuple(test.proportion_ci(method="wilson")), abs=1e-9)
    assert clopper_pearson(right, examples) == pytest.approx(tuple(test.proportion_ci(method="exact")), abs=1e-9)


def test_holm_and_the_looks():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert holm([0.01, 0.9, 0.02, 0.9], groups="aabb") == pytest.approx([0.02, 1, 0.04, 1])
    assert [0.05 / look_factor(look) for look in (1, 2, 3, 4)] == pytest.approx([0.04, 0.005, 0.0025, 0.00125])


def test_the_test_sets_error_is_added_and_lends_no_degrees_of_freedom():
    first = [1023, 1023, 1023]
    second = [996, 1004, 1012]
    arms = [estimate([right / 1024 for right in own], 1024) for own in (first, second)]
    difference = Difference.between(*arms)
    assert difference.freedom == pytest.approx(2)
    assert difference.p > stats.ttest_ind(first, second, equal_var=False).pvalue > 0.054

    low, high = estimate([0.49, 0.5, 0.51], 1024).interval
    by_seeds = stats.t.ppf(0.975, 2) * 0.01 / 3**0.5
    assert (high - low) / 2 == pytest.approx((by_seeds**2 + 1.96**2 * 0.25 / 1024) ** 0.5, rel=0.005)


def test_a_search_is_one_unit_however_many_seeds_confirm_it():
    units = [[Score(value, 10**12, 0.5) for value in own] for own in ([0.1, 0.2, 0.3], [0.8])]
    assert Estimate.of(BUILT_IN["accuracy"], units).values == pytest.approx((0.2, 0.8))


def test_one_seed_gives_no_interval_and_no_verdict():
    assert estimate([0.9]).interval is None
    [verdict] = verdicts({"a": estimate([0.9]), "b": estimate([0.1, 0.1])}, Confirm(), False)
    assert verdict.finding == "none"
    assert "two seeds" in verdict.obstacle


@pytest.mark.parametrize(("arms", "needed"), [(2, 3), (3, 4), (6, 5), (9, 6)])
def test_a_perfect_split_is_a_finding_only_from_the_units_that_are_said_to_be_needed(arms, needed):
    def found(units):
        estimates = {str(arm): estimate([float(arm == 0)] * units) for arm in range(arms)}
        return any(verdict.clear for verdict in verdicts(estimates, Confirm(), False))

    assert units_needed(arms * (arms - 1) // 2) == needed
    assert found(needed)
    assert not found(needed - 1)


def test_perfect_seeds_still_have_an_interval_and_one_example_decides_nothing():
    assert estimate([1.0] * 5, 1024).interval == pytest.approx((0.99626, 1.0), abs=1e-5)
    arms = {"a": estimate([1.0] * 5, 1024), "b": estimate([1023 / 1024] * 5, 1024)}
    assert verdicts(arms, Confirm(), False)[0].finding == "unclear"
    assert verdicts(arms, Confirm(margin=0.01), False)[0].finding == "equivalent"
    assert verdicts(arms, Confirm(margin=0.002), False)[0].finding == "unclear"


def test_a_lower_loss_wins():
    arms = {"a": estimate([2.0, 2.1, 2.2], measure="loss"), "b": estimate([0.1, 0.2, 0.3], measure="loss")}
    found = [verdict for baseline in (None, "a") for verdict in verdicts(arms, Confirm(baseline=baseline), True)]
    assert [(verdict.arm, verdict.finding) for verdict in found] == [
        ("a", "worse"),
        ("b", "better"),
    ]
    assert [verdict.difference for verdict in found] == pytest.approx([1.9, -1.9])


def test_the_correction_counts_the_named_pairs_the_baselines_or_all():
    arms = {
        name: estimate([mean - 0.1, mean, mean + 0.1, mean])
        for name, mean in zip("abcd", (0.7, 0.5, 0.6, 0.6), strict=True)
    }
    raw = 1.25 * Difference.between(arms["a"], arms["b"]).p
    plans = [Confirm(pairs=[["b", "a"]]), Confirm(baseline="a"), Confirm()]
    found = [{verdict.arm: verdict.p for verdict in verdicts(arms, plan, False)}["b"] for plan in plans]
    assert found == pytest.approx([raw, 3 * raw, 6 * raw])


def test_total_forgetting_on_every_seed_still_has_an_interval():
    found = Estimate.of(BUILT_IN["performance_maintenance"], [[Score(-1.0, 100, 0.0)]] * 5)
    assert found.interval == pytest.approx((-1, -0.963), abs=1e-3)


@pytest.mark.parametrize(
    ("scores", "cost"),
    [
        ([0.5, 0.8, 1.0], Cost(1000)),
        ([0.8, 0.2, 1.0], Cost(1000)),  # from the best so far, and not from the dip
        ([0.5, 0.9, 0.3], Cost(100)),
        ([0.95, 0.2, 1.0], Cost(1, "at_most")),
        ([0.5, 0.8, 0.89], Cost(10_000, "at_least")),
    ],
)
def test_a_cost_is_read_off_the_ladder_in_log_flops(scores, cost):
    for measure, sign in (("accuracy", 1), ("loss", -1)):
        curve = [Point(flops, sign * score) for flops, score in zip((1, 100, 10_000), scores, strict=True)]
        assert cost_to_reach(sign * 0.9, curve, BUILT_IN[measure])[:2] == (pytest.approx(cost.flops), cost.bound)


@pytest.mark.parametrize(
    ("ours", "theirs", "bound", "finding"),
    [
        (None, None, None, "better"),
        (None, "at_least", "at_least", "better"),
        ("at_most", "at_least", "at_least", "better"),
        ("at_least", None, "at_most", "unclear"),
        ("at_least", "at_least", "unknown", "unclear"),
    ],
)
def test_a_multiplier_is_a_bound_where_a_repeat_lies_outside_the_ladder(ours, theirs, bound, finding):
    costs = {
        "new": [Cost(1, ours), *map(Cost, (1, 2, 2))],
        "old": [*map(Cost, (10, 10, 20)), Cost(20, theirs)],
    }
    [row] = multipliers(costs, Confirm(baseline="old", target=0.9))
    assert (row.multiplier, row.flops, row.bound, row.finding) == (
        pytest.approx(10),
        pytest.approx(2**0.5),
        bound,
        finding,
    )
    if bound is None:
        assert (row.low, row.high, row.p) == pytest.approx((5, 20, 0.01), rel=0.05)
        [reverse] = multipliers(costs, Confirm(baseline="new", target=0.9))
        assert (reverse.finding, reverse.multiplier) == ("worse", pytest.approx(0.1))


def scored(right):
    return Score(right.mean(), len(right), right.std(), by_example=pack(right.astype(float)))


def test_arms_are_paired_on_their_examples():
    """`ahead` gets right what `behind` does, and 30 more of 1,000."""
    hardness = np.arange(1000)
    ahead, behind = (Estimate.of(BUILT_IN["accuracy"], [[scored(hardness < n)]] * 5) for n in (530, 500))
    paired = Difference.between(ahead, behind)
    assert paired.error == pytest.approx(((hardness < 530) & (hardness >= 500)).std() / 1000**0.5, rel=1e-4)
    assert paired.p < 0.01
    assert Difference.between(estimate([0.53] * 5, 1000), estimate([0.5] * 5, 1000)).p > 0.2


def test_a_runs_own_luck_on_the_examples_is_counted_once():
    generator = np.random.default_rng(0)
    arms = [Estimate.of(BUILT_IN["accuracy"], [[scored(generator.random(4000) < 0.5)] for _ in range(3)]) for _ in "ab"]
    assert Difference.between(*arms).by_test_set < 0.1 * (2 * 0.25 / 4000 / 3)


@pytest.mark.parametrize("examples", [100, 20_000])
def test_packed_examples_keep_the_variance_of_their_mean(examples):
    values = np.random.default_rng(0).normal(3, 2, examples)
    values[::4] = np.nan
    effects = unpack(pack(values))
    assert effects.var() / len(effects) == pytest.approx(np.nanvar(values) / (0.75 * examples), rel=0.1)


def test_a_multiplier_counts_the_test_sets_error_however_many_repeats_it_has():
    curve = [Point(1, 0.8, error=0.01), Point(2, 1.0, error=0.01)]
    costs = dict.fromkeys("ab", [cost_to_reach(0.9, curve, BUILT_IN["accuracy"])] * 1000)
    [row] = multipliers(costs, Confirm(baseline="a", target=0.9))
    assert np.log(row.high) == pytest.approx(1.96 * 2**0.5 * 0.01 * np.log(2) / 0.2, rel=0.01)


def test_arms_whose_means_agree_and_whose_typical_runs_do_not_are_not_equivalent():
    arms = {"steady": estimate([0.8] * 400), "split": estimate([0.9, 0.9, 0.9, 0.5] * 100)}
    assert verdicts(arms, Confirm(margin=0.05), False)[0].finding == "unclear"


def test_values_beyond_a_measures_bounds_get_an_unbounded_interval():
    percentages = Estimate.of(BUILT_IN["accuracy"], [[Score(value, 100, 40.0)] for value in (70.0, 80.0)])
    low, high = percentages.interval
    assert low < 70
    assert high > 80
