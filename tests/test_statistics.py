import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from search_spaces.spec.metrics import BUILT_IN, Metric
from study.analysis.statistics import Estimate, holm, verdicts, welch, wilson
from study.training.interface import Score


def estimate(values, examples=10**9, metric="test/accuracy"):
    return Estimate.of(Metric.of(metric, {}).measure, [Score(float(value), examples, 0.5) for value in values])


def test_the_interval_and_the_test_are_scipys():
    first, second = [0.5, 0.55, 0.62, 0.48], [0.7, 0.72, 0.6]
    assert estimate(first).interval == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    assert welch(estimate(first), estimate(second)) == pytest.approx(
        stats.ttest_ind(first, second, equal_var=False).pvalue
    )


@given(st.integers(1, 5000), st.integers(0, 100))
def test_wilson_is_scipys(examples, percent):
    right = percent * examples // 100
    expected = stats.binomtest(right, examples).proportion_ci(method="wilson")
    assert wilson(right / examples, examples) == pytest.approx(tuple(expected), abs=1e-9)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_one_seed_gives_no_interval_and_no_verdict():
    assert estimate([0.9]).interval is None
    [verdict] = verdicts({"a": estimate([0.9]), "b": estimate([0.1, 0.1])}, None, False)
    assert not verdict.clear and "two seeds" in str(verdict)


def test_perfect_seeds_still_have_an_interval_and_one_example_decides_nothing():
    assert estimate([1.0] * 5, 1024).interval == pytest.approx((0.99626, 1.0), abs=1e-5)
    [verdict] = verdicts({"a": estimate([1.0] * 5, 1024), "b": estimate([1023 / 1024] * 5, 1024)}, None, False)
    assert str(verdict).startswith("no clear difference")


def test_a_lower_loss_wins():
    arms = {"a": estimate([2.0, 2.1, 2.2], metric="test/loss"), "b": estimate([0.1, 0.2, 0.3], metric="test/loss")}
    assert [str(verdict)[:9] for baseline in (None, "a") for verdict in verdicts(arms, baseline, True)] == [
        "b beats a"
    ] * 2


def simulate(means, baseline, draw, studies=1000):
    generator = np.random.default_rng(0)
    return [
        verdicts({str(n): estimate(mean + draw(generator), 4096) for n, mean in enumerate(means)}, baseline, False)
        for _ in range(studies)
    ]


def spread(generator):
    return generator.normal(0, 0.05, 5)


def jumps(generator):
    """A seed either finds the algorithm or does not."""
    return 0.3 * generator.integers(2, size=5) + generator.normal(0, 0.02, 5)


@pytest.mark.parametrize("draw", [spread, jumps])
@pytest.mark.parametrize(("arms", "baseline"), [(2, None), (3, None), (9, None), (9, "0")])
def test_equal_arms_are_rarely_told_apart(arms, baseline, draw):
    claims = [any(verdict.clear for verdict in study) for study in simulate([0.5] * arms, baseline, draw)]
    assert np.mean(claims) <= 0.064  # 5%, and two standard errors of the simulation


def test_a_planted_difference_is_found():
    studies = simulate([0.5, 0.5, 0.7], None, spread, 300)
    assert np.mean([all(v.clear and v.reference == "2" for v in study) for study in studies]) > 0.9


def test_total_forgetting_on_every_seed_still_has_an_interval():
    estimate = Estimate.of(BUILT_IN["performance_maintenance"], [Score(-1.0, 100, 0.0)] * 5)
    assert estimate.interval == pytest.approx((-1, -0.963), abs=1e-3)
