import functools
import itertools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.formats.rounding import Rounding
from numfmt.formats.types import Specials
from tests.formats.samples import probes
from tests.support import assert_same_floats

SOME_WIDTHS = [(1, 2), (4, 3), (5, 0), (8, 7), (8, 23), (0, 3), (9, 3), (5, 24), (5, -1)]


def check_sweep(widths, dtype, specials, **options):
    with np.errstate(over="ignore"):
        x = np.r_[probes()[::37], np.float32([np.nan, np.inf, -np.inf, -0.0, 65504])].astype(dtype)
    if options["rounding"] == "stochastic":
        options["key"] = jax.random.key(0)
    rounded = functools.partial(nf.round_to_bits, x, specials=specials, **options)
    sweep = jax.vmap(lambda e, m: rounded(exponent_bits=e, mantissa_bits=m))(*np.array(widths).T)
    for (exponent_bits, mantissa_bits), values in zip(widths, np.asarray(sweep), strict=True):
        try:
            fmt = nf.FloatFormat(exponent_bits, mantissa_bits, specials=specials)
            expected = nf.round_to(x, fmt, **options)
        except ValueError:
            assert np.isnan(values).all()
        else:
            assert values.dtype == expected.dtype
            assert_same_floats(values, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "specials", "options"),
    [
        (np.float32, "ieee", {"rounding": "nearest_even"}),
        (np.float16, "ieee", {"rounding": "up", "saturate": False}),
        (np.float64, "extended", {"rounding": "stochastic", "random_bits": 2}),
    ],
)
def test_a_sweep_equals_round_to_and_is_nan_where_that_refuses(dtype, specials, options):
    check_sweep(SOME_WIDTHS, dtype, specials, **options)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("specials", get_args(Specials))
@pytest.mark.parametrize("rounding", get_args(Rounding))
def test_many_widths_in_every_mode(rounding, specials):
    widths = [*itertools.product((1, 2, 5, 7, 8), (0, 1, 10, 23))]
    check_sweep(widths, np.float32, specials, rounding=rounding, saturate=False)
    check_sweep(widths, jnp.bfloat16, specials, rounding=rounding, saturate=True)


@pytest.mark.compiler
def test_widths_are_traced_once_and_the_gradient_passes_straight_through():
    traces = []

    @jax.jit
    @jax.value_and_grad
    def tripled(x, mantissa_bits):
        traces.append(mantissa_bits)
        return 3 * nf.round_to_bits(x, exponent_bits=5, mantissa_bits=mantissa_bits)

    results = [tuple(map(float, tripled(0.3, width))) for width in (1, 2)]
    assert (results, len(traces)) == ([(0.75, 3), (0.9375, 3)], 1)


def test_widths_that_are_known_are_checked():
    with pytest.raises(ValueError, match="1 to 8 exponent bits"):
        nf.round_to_bits(1.0, exponent_bits=9, mantissa_bits=2)
    with pytest.raises(TypeError, match="mantissa_bits must be one integer"):
        nf.round_to_bits(1.0, exponent_bits=5, mantissa_bits=np.arange(3))
    with pytest.raises(TypeError, match="exponent_bits must be one integer"):
        nf.round_to_bits(1.0, exponent_bits=5.0, mantissa_bits=2)
