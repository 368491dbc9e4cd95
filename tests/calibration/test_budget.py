import itertools

import numpy as np
import pytest

from numfmt.calibration import budget


def test_a_budget_is_spent_as_brute_force_would():
    rng = np.random.default_rng(0)
    costs, sizes = rng.random((6, 3)), rng.integers(10, 60, (6, 3))
    for allowed in sizes.min(1).sum() + np.array([0, 7.5, 40.5, 500]):
        plans = [(range(6), each) for each in itertools.product(range(3), repeat=6)]
        best = min(costs[plan].sum() for plan in plans if sizes[plan].sum() <= allowed)
        found = range(6), budget.cheapest_within(costs, sizes, allowed)
        assert sizes[found].sum() <= allowed and costs[found].sum() == pytest.approx(best)


@pytest.mark.parametrize("wrong_by", [0.4, 1, 3])
def test_a_kl_limit_is_met_by_measurement_however_wrong_the_estimate(wrong_by, monkeypatch):
    monkeypatch.setattr(budget, "_STEPS", 1024)
    rng, rows = np.random.default_rng(0), np.arange(40)
    sizes = rng.integers(50, 99, (40, 1)) * np.arange(2, 8)
    costs = rng.random((40, 1)) / 4.0 ** np.arange(2, 8)

    def measure(chosen):
        return wrong_by * costs[rows, chosen].sum()

    assert 0.085 <= measure(budget.measured_within(costs, sizes, 0.1, measure)) <= 0.1
    assert budget.measured_within(costs, sizes, 99, measure) == [0] * 40
    with pytest.raises(ValueError, match="of the finest schemes"):
        budget.measured_within(costs, sizes, 1e-9, measure)
