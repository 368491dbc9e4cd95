"""Designed accumulators and plain sums, against exact fractions; and `matmul` as a JAX function."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.emulation import matmul
from numfmt.emulation.inputs import Input
from tests.emulation import samples
from tests.support import assert_same_floats, normal, relative_error

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
TO_INTEGER = {
    "nearest_even": round,
    "nearest_away": lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
    "toward_zero": math.trunc,
    "up": math.ceil,
    "down": math.floor,
}
hopper = functools.partial(matmul, inputs="e4m3", accumulator="H100")


def exponent(x, least):
    power = x.numerator.bit_length() - x.denominator.bit_length()
    return max(power - (abs(x) < Fraction(2) ** power), least)


def at_place(x, place, rounding):
    unit = Fraction(2) ** place
    return TO_INTEGER[rounding](x / unit) * unit


def in_format(x, fmt, rounding):
    """Round, or raise OverflowError."""
    rounded = at_place(x, exponent(x, fmt.min_exponent) - fmt.mantissa_bits, rounding)
    if abs(rounded) > fmt.max:
        raise OverflowError
    return rounded


def assert_follows(model, found, a, b, c):
    """Compare the results whose sums stay finite with `model(row, column, start)`."""
    found = np.asarray(found).astype(np.float64)
    compared = 0
    for kind, i, j in np.ndindex(c.shape):
        vectors = a[kind, i], b[kind, :, j], c[kind, i, j : j + 1]
        try:
            row, column, start = ([Fraction(x) for x in each.tolist()] for each in vectors)
            expected = model(row, column, *start)
        except (OverflowError, ValueError):
            continue
        assert found[kind, i, j] == expected, samples.KINDS[kind]
        compared += 1
    assert compared > c.size / 2


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    ("inputs", "name", "rounding"),
    [
        ("fp32", "fp32", "nearest_even"),
        *(thorough("fp32", name, mode) for name in ("fp32", "bf16") for mode in TO_INTEGER),
        thorough("e4m3", "fp16", "nearest_away"),
    ],
)
def test_a_plain_sum_rounds_once_at_each_step(inputs, name, rounding, implementation):
    fmt = nf.get_format(name)
    a, b, c = samples.problem(*[Input(nf.get_format(inputs))] * 2, (3, 7, 5), name)

    def model(row, column, total):
        for x, y in zip(row, column, strict=True):
            total = in_format(total + x * y, fmt, rounding)
        return total

    options = {"accumulator": name, "rounding": rounding, "implementation": implementation}
    assert_follows(model, matmul(a, b, c, inputs=inputs, **options), a, b, c)


@pytest.mark.parametrize("implementation", [None, thorough("xla")])
@pytest.mark.parametrize(
    "accumulator",
    [
        nf.Accumulator(group=3, bits=9, rounding="up", promote=6),
        *(thorough(nf.Accumulator(5, bits, mode)) for bits in (2, 33) for mode in TO_INTEGER),
    ],
    ids=str,
)
def test_a_designed_accumulator(accumulator, implementation):
    a, b, c = samples.problem(*[Input(nf.get_format("bf16"))] * 2, (3, 14, 5))
    total_format = nf.FloatFormat(8, min(accumulator.bits, 23))

    def summed(pairs, total):
        for first in range(0, len(pairs), accumulator.group):
            group = [(x, y) for x, y in pairs[first : first + accumulator.group] if x * y]
            exponents = [exponent(x, -126) + exponent(y, -126) for x, y in group]
            top = max([*exponents, exponent(total, -126) if total else -133])
            terms = [total, *(x * y for x, y in group)]
            whole = sum(at_place(term, top - accumulator.bits, "toward_zero") for term in terms)
            total = in_format(whole, total_format, accumulator.rounding)
        return total

    def model(row, column, total):
        pairs = list(zip(row, column, strict=True))
        if accumulator.promote is None:
            return summed(pairs, total)
        for first in range(0, len(pairs), accumulator.promote):
            partial = summed(pairs[first : first + accumulator.promote], Fraction(0))
            total = in_format(total + partial, nf.get_format("fp32"), "nearest_even")
        return total

    options = {"accumulator": accumulator, "implementation": implementation}
    assert_follows(model, matmul(a, b, c, inputs="bf16", **options), a, b, c)


def test_a_stochastic_sum_does_not_stall():
    ones = np.ones((64, 1024), np.float32)
    options = {"accumulator": "bf16", "rounding": "stochastic"}
    sums, others = (matmul(ones, ones[0], key=jax.random.key(i), **options) for i in range(2))
    assert np.mean(sums) == pytest.approx(1024, rel=0.02)
    assert np.std(sums) > 10
    assert not np.array_equal(sums, others)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 1, 3, 5), (4, 5, 2)),
        ((5,), (2, 5, 3)),
        thorough((2, 3, 5), (5,)),
        thorough((5,), (5,)),
        thorough((3, 0), (0, 2)),
        thorough((0, 5), (5, 2)),
    ],
)
def test_shapes_follow_matmul(a, b):
    a, b = np.round(normal(*a)), np.round(normal(*b, seed=1))
    assert_same_floats(hopper(a, b, 3), a @ b + 3)


def test_vmap_gives_the_same_bits():
    a, b = normal(3, 2, 40), normal(3, 40, 5, seed=1)
    stacked = np.asarray(hopper(a, b))
    assert_same_floats(jax.vmap(hopper)(a, b), stacked)
    assert_same_floats(np.asarray(jax.vmap(hopper, (0, None))(a, b[1]))[1], stacked[1])


def test_the_derivative_is_that_of_the_rounded_operands_product():
    a, b, c = normal(2, 40).astype(jnp.bfloat16), normal(40, 5, seed=1), normal(5)
    da, db, dc = jax.jit(jax.grad(lambda *x: hopper(*x).sum(), (0, 1, 2)))(a, b, c)
    x, w = (each.astype(jnp.float8_e4m3fn).astype(np.float32) for each in (a, b))
    assert da.dtype == a.dtype
    assert relative_error(da, np.ones((2, 5)) @ w.T) < 2**-8
    assert relative_error(db, x.T @ np.ones((2, 5))) < 1e-6
    assert_same_floats(dc, np.full(5, 2))


def test_other_scales_multiply_the_sums_of_their_blocks():
    rng = np.random.default_rng(0)
    x, w = (normal(rows, 80, seed=rows).astype(jnp.float8_e4m3fn) for rows in (2, 5))
    x_scale, w_scale = rng.random((2, 3), np.float32), rng.random((5, 1), np.float32)
    a = nf.QArray.from_codes(x, x_scale, nf.get_scheme("fp8", block=32))
    b = nf.QArray.from_codes(w, w_scale, "fp8").T
    blocks = (np.pad(each, ((0, 0), (0, 16))).reshape(-1, 3, 32) for each in (x, w))
    sums = matmul(next(blocks).swapaxes(0, 1), next(blocks).transpose(1, 2, 0), accumulator="H100")
    expected = c = normal(2, 5)
    for each, scale in zip(np.asarray(sums, np.float64), x_scale.T, strict=True):
        expected = (expected + each * np.outer(scale, w_scale)).astype(np.float32)
    assert_same_floats(matmul(a, b, c, accumulator="H100"), expected)


@pytest.mark.parametrize(
    ("inputs", "accumulator"),
    [
        thorough(("nvfp4", "nvfp4"), "B200"),
        thorough(("mxfp6", "mxfp4"), "B200"),
        thorough(("fp8-block", "fp8-tensor"), nf.Accumulator(16, 25)),
        thorough((nf.get_scheme("nf4"), "nvfp4"), "fp32"),
    ],
)
def test_a_scheme_quantizes_dense_operands(inputs, accumulator):
    a, b, c = normal(3, 200), normal(200, 4, seed=1), normal(3, 4, seed=2)
    x, w = nf.quantize(a, inputs[0]), nf.quantize(b, inputs[1], axis=0)
    found = matmul(a, b, c, inputs=inputs, accumulator=accumulator)
    assert_same_floats(found, matmul(x, w, c, accumulator=accumulator))
    assert relative_error(found, np.asarray(x, np.float64) @ np.asarray(w) + c) < 2e-6


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inputs": None}, "H100 does not multiply fp32. It takes fp16; bf16; tf32"),
        ({"inputs": "e4"}, "unknown format"),
        ({"accumulator": "H1000"}, "unknown accumulator 'H1000'; use a card"),
        ({"rounding": "up"}, "rounding and key are for a plain sum"),
        ({"accumulator": "fp16", "rounding": "stochastic"}, "needs a key"),
        ({"accumulator": "int8", "implementation": "native"}, "does not sum in int8"),
        ({"implementation": "pallas"}, "unknown implementation"),
        ({"c": np.ones(3)}, "does not broadcast"),
        ({"b": np.ones((3, 2))}, "do not share a contracted axis"),
        ({"a": np.ones((2, 32), int), "inputs": None}, "is no format"),
    ],
)
def test_errors_name_their_cause(options, reason):
    with pytest.raises(ValueError, match=reason):
        hopper(**{"a": normal(2, 32), "b": normal(32, 2)} | options)


def test_a_quantized_operand_must_be_as_the_card_reads_it():
    q = nf.QArray.from_codes(np.zeros((32, 32), np.uint8), np.zeros((32, 1), np.uint8), "mxfp8")
    with pytest.raises(ValueError, match="must be quantized along K"):
        matmul(q, q, accumulator="B200")
    with pytest.raises(ValueError, match="in mxfp8 already"):
        matmul(q, q.T, inputs="nvfp4", accumulator="B200")
