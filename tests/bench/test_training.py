import math

from numfmt.bench.training import lifts_at


def test_a_curve_lifts_only_if_it_stays_above():
    baseline = [2.0] * 100
    assert lifts_at([3.0] * 50 + [2.01] * 50, baseline) is None
    assert lifts_at([2.0] * 60 + [2.5] * 40, baseline) == 60
    assert lifts_at([2.0] * 70 + [math.nan] * 30, baseline) == 70
