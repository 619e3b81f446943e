"""What the verdicts promise, over seeded simulated studies with search luck."""

import pytest
from simulation import KINDS, coverage, difference_rates, finding_rate, multiplier_rates


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("arms", "looks"), [(2, (2, 3, 5)), (2, (5, 8, 12)), (6, (3, 5))])
def test_at_most_one_study_in_twenty_has_a_false_finding_though_searches_are_added(kind, arms, looks):
    assert finding_rate(kind, arms, looks, studies=600 // arms) <= 0.05


@pytest.mark.parametrize("kind", ["normal", "steady", "skewed", "saturated"])
@pytest.mark.parametrize("searches", [5, 10])
def test_an_arms_interval_covers_its_mean(kind, searches):
    """One time in twenty, five saturated runs are all perfect, and so show no spread to go by."""
    assert coverage(kind, searches, studies=800) >= (0.9 if (kind, searches) == ("saturated", 5) else 0.93)


def test_the_planners_multipliers_cover_and_equal_costs_are_rarely_told_apart():
    rates = multiplier_rates(repeats=8, span=1000, studies=120)
    assert rates.coverage >= 0.93
    assert rates.false_findings <= 0.05


def test_arms_that_differ_by_the_margin_are_rarely_called_equivalent():
    rates = difference_rates("steady", repeats=8, width=1.9, studies=200)
    assert rates.coverage >= 0.93
    assert rates.false_findings <= 0.05


def test_real_differences_are_found():
    assert finding_rate("normal", 3, (5,), studies=200, lead=0.2) > 0.9
    assert multiplier_rates(repeats=8, span=2, studies=10).power >= 0.9
