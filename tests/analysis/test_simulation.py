"""What the verdicts promise, over seeded simulated studies with search luck."""

import pytest
from simulation import KINDS, coverage, finding_rate, multiplier_rates


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("arms", "looks"), [(2, (2, 3, 5)), (2, (5, 8, 12)), (3, (4, 6)), (6, (3, 5)), (6, (5, 8))])
def test_at_most_one_study_in_twenty_has_a_false_finding_though_searches_are_added(kind, arms, looks):
    assert finding_rate(kind, arms, looks, studies=1200 // arms) <= 0.05


@pytest.mark.parametrize("kind", ["normal", "steady"])
@pytest.mark.parametrize("searches", [5, 10, 30])
def test_an_interval_covers_a_normal_outcome(kind, searches):
    assert coverage(kind, searches, studies=1500) >= 0.93


@pytest.mark.parametrize("searches", [5, 10])
def test_a_multipliers_interval_covers_it_and_equal_costs_are_rarely_told_apart(searches):
    assert multiplier_rates(2, searches, studies=1000)[0] >= 0.93
    assert multiplier_rates(1, searches, studies=1000)[1] <= 0.05


def test_real_differences_are_found():
    assert finding_rate("normal", 3, (5,), studies=300, lead=0.2) > 0.9
    assert multiplier_rates(3, 5, studies=300)[1] > 0.9
