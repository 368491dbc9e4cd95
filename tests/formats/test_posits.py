"""Posits, against their definition applied to strings of bits with exact fractions."""

import functools
from fractions import Fraction

import jax
import numpy as np
import pytest

import numfmt as nf
from tests.support import assert_same_floats

IN_CI = (8, 2), (16, 2), (5, 0), (9, 4)
FORMATS = [
    pytest.param(bits, es, marks=[pytest.mark.thorough] * ((bits, es) not in IN_CI))
    for bits in range(2, 17)
    for es in range(5)
    if (bits - 2) << es <= 126
]


def read(digits, es):
    """The value of a positive posit, from its bits after the sign."""
    run = len(digits) - len(digits.lstrip(digits[0]))
    regime = run - 1 if digits[0] == "1" else -run
    rest = digits[run + 1 :]
    exponent = int("0" + rest[:es].ljust(es, "0"), 2)
    significand = Fraction(int("1" + rest[es:], 2), 2 ** len(rest[es:]))
    return float(significand * Fraction(2) ** (regime * 2**es + exponent))


@functools.cache
def positive_posits(bits, es):
    return np.array([read(f"{code:0{bits - 1}b}", es) for code in range(1, 2 ** (bits - 1))])


@pytest.mark.parametrize(("bits", "es"), FORMATS)
def test_every_code_and_every_tie(bits, es):
    fmt, values = nf.PositFormat(bits, es), positive_posits(bits, es)
    assert_same_floats(nf.decode(np.arange(2**bits), fmt), [0, *values, np.nan, *-values[::-1]])

    # The ties are the posits of one more bit that lie between these.
    ties = positive_posits(bits + 1, es)[2:-1:2]
    points = np.float32([*values, *ties, 1e-44, 1e-38, 3e38])
    x = np.r_[points, np.nextafter(points, 0), np.nextafter(points, np.inf)]
    below = np.searchsorted(values, x, "right").clip(1)
    above = (np.searchsorted(values, x, "left") + 1).clip(1, len(values))
    lean = np.sign(x - np.r_[ties, np.inf][below - 1])
    by_mode = {
        "nearest_even": np.where((lean > 0) | (lean == 0) & (above % 2 == 0), above, below),
        "nearest_away": np.where(lean >= 0, above, below),
        "toward_zero": below,
        "odd": np.where(below % 2 == 1, below, above),
    }
    pairs = {mode: (codes, codes) for mode, codes in by_mode.items()}
    pairs |= {"up": (above, below), "down": (below, above)}
    for mode, (positive, negative) in pairs.items():
        codes = nf.encode(np.r_[x, -x], fmt, mode, saturate=False)
        np.testing.assert_array_equal(codes, np.r_[positive, 2**bits - negative], mode)


def test_zeros_infinities_and_nan():
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan])
    assert nf.encode(x, "posit8", saturate=False).tolist() == [0, 0, 128, 128, 128]
    assert nf.encode(x, "posit8").tolist() == [0, 0, 127, 129, 128]


def test_stochastic_rounding_is_unbiased_where_exponent_bits_are_cut_off():
    x = np.full(20_000, 2.0**22, np.float32)  # the tie between 2^20 and 2^24
    rounded = np.asarray(nf.round_to(x, "posit8", "stochastic", key=jax.random.key(0)))
    assert set(rounded) == {2**20, 2**24}
    assert abs((rounded == 2**24).mean() - 0.2) < 0.015
