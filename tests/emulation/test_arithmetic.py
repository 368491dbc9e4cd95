"""Correctly rounded operations, against NumPy, ml_dtypes and MPFR."""

import operator

import gmpy2
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.emulation import Arithmetic
from numfmt.emulation.arithmetic import OPERATIONS, compute
from tests.support import assert_same_floats

FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}
MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}
SEED = jnp.array([0x243F6A88, 0x85A308D3], jnp.uint32)


def operands(count):
    """Pairs of any float32: far apart, nearly cancelling, short, tiny, huge and special."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2**32, (2, 6, count), np.uint32)
    b[1] = a[1] + (rng.integers(-30, 30, count) << 23).astype(np.uint32) ^ (b[1] & 0x807F_FFFF)
    b[2] = a[2] ^ (b[2] & 0x8000_00FF)
    a[3], b[3] = (each[3] & 0x83F8_0000 | 0x3C00_0000 for each in (a, b))
    a[4], b[4] = a[4] & 0x80FF_FFFF, b[4] & 0xBFFF_FFFF
    a[5], b[5] = (each[5] & 0x8FFF_FFFF | 0x3000_0000 for each in (a, b))
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4028235e38])
    pairs = np.meshgrid(special, special)
    return [np.append(each.view(np.float32), s) for each, s in zip((a, b), pairs, strict=True)]


def by_mpfr(operation, fmt, rounding, a, b):
    precision = fmt.mantissa_bits + 1
    exact = [[gmpy2.mpfr(value) for value in each.tolist()] for each in (a, b)]
    limits = {"emin": fmt.min_exponent - precision + 2, "emax": int(np.frexp(fmt.max)[1])}
    with gmpy2.context(precision=precision, round=MODES[rounding], subnormalize=True, **limits):
        if operation == "sqrt":
            return [float(gmpy2.sqrt(value)) for value in exact[0]]
        return [*map(float, map(FUNCTIONS[operation], *exact))]


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize(
    "name",
    ["fp32", "bf16", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("fp16", "e8m21"))],
)
def test_every_operation_is_correctly_rounded(name, rounding):
    a, b = operands(700)
    for operation in OPERATIONS:
        given = (a,) if operation == "sqrt" else (a, b)
        actual = compute(Arithmetic(name, rounding), operation, None, *given)
        assert_same_floats(actual, by_mpfr(operation, nf.get_format(name), rounding, a, b))


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [np.float16, np.float32, jnp.float8_e4m3fn])
def test_numpy_and_ml_dtypes_give_the_same_results(dtype):
    patterns = np.random.default_rng(0).bytes(2**18 * np.dtype(dtype).itemsize)
    a, b = np.frombuffer(patterns, dtype).reshape(2, -1)
    with np.errstate(all="ignore"):
        for operation, function in (FUNCTIONS | {"sqrt": np.sqrt}).items():
            given = (a,) if operation == "sqrt" else (a, b)
            actual = compute(Arithmetic(dtype), operation, None, *map(np.float32, given))
            assert_same_floats(actual, function(*given))


def test_ties_go_away_from_zero_and_near_ties_do_not():
    b = np.float32([2**-24, 2**-24 - 2**-48, 2**-8, 2**-8 - 2**-32])
    sums = [compute(Arithmetic(f, "nearest_away"), "add", None, 1.0, b) for f in ("fp32", "bf16")]
    assert sums[0][:2].tolist() == [1 + 2**-23, 1] and sums[1][2:].tolist() == [1 + 2**-7, 1]


@pytest.mark.parametrize(
    ("name", "operation", "given", "exact"),
    [
        ("fp32", "add", (1, 2**-26), 1 + 2**-26),
        ("e8m21", "sub", (1, 2**-27), 1 - 2**-27),
        ("fp32", "div", (1, 3), 1 / 3),
        ("fp32", "sqrt", (2,), 2**0.5),
        ("bf16", "mul", (2**-100, 1.25 * 2**-35), 1.25 * 2**-135),
    ],
)
def test_stochastic_rounding_sees_what_float32_would_lose(name, operation, given, exact):
    many = [np.full(2**16, each, np.float32) for each in given]
    results = np.float64(compute(Arithmetic(name, "stochastic"), operation, SEED, *many))
    low, high = np.unique(results)
    chance = (exact - low) / (high - low)
    assert 0 < chance < 1
    assert (results == high).mean() == pytest.approx(chance, abs=4 * (chance / 2**16) ** 0.5)


def test_a_format_next_to_float32_is_refused():
    with pytest.raises(ValueError, match="e8m22 is too close to float32"):
        Arithmetic("e8m22")
