import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import numfmt as nf
from numfmt.formats.registry import NAMED_FORMATS
from numfmt.testing import float_formats
from tests.support import assert_same_floats

gfloat = pytest.importorskip("gfloat")  # absent from GPU machines
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
SIGNED_FLOATS = [
    name for name, f in NAMED_FORMATS.items() if isinstance(f, nf.FloatFormat) and f.signed
]


def as_gfloat(fmt):
    return gfloat.FormatInfo(
        name=fmt.name,
        k=fmt.bits,
        precision=fmt.mantissa_bits + 1,
        bias=fmt.bias,
        has_nz=fmt.signed and fmt.specials != "fnuz",
        domain=gfloat.Domain.Extended if fmt.specials == "ieee" else gfloat.Domain.Finite,
        num_high_nans={"ieee": 2**fmt.mantissa_bits - 1, "fn": 1}.get(fmt.specials, 0),
        has_subnormals=fmt.subnormals,
        is_signed=fmt.signed,
        is_twos_complement=False,
    )


def probes():
    """Every bf16 number, its float32 neighbours, and random patterns."""
    coarse = np.arange(2**16, dtype=np.uint32) << 16
    random = np.random.default_rng(0).integers(2**32, size=2**14, dtype=np.uint32)
    x = np.r_[coarse, coarse + 1, coarse - 1, coarse + 2**15, random].view(np.float32)
    return x[~np.isnan(x)]


def check_against_gfloat(fmt, mode, saturate, x):
    clamps = saturate or not fmt.has_nan
    expected = gfloat.round_ndarray(as_gfloat(fmt), x.astype(np.float64), MODES[mode], clamps)
    assert_same_floats(nf.round_to(x, fmt, mode, saturate), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SIGNED_FLOATS)
def test_modes_agree_with_gfloat(name, mode):
    for saturate in True, False:
        check_against_gfloat(nf.get_format(name), mode, saturate, probes())


@pytest.mark.parametrize("mode", list(MODES)[1:])
@pytest.mark.parametrize("name", ["e8m0", "e5m3fnu"])
def test_unsigned_modes_agree_with_gfloat(name, mode):
    fmt, x = nf.get_format(name), probes()
    check_against_gfloat(fmt, mode, True, x[x >= np.float32(fmt.smallest)])


@given(float_formats(), st.sampled_from(list(MODES)), st.booleans())
def test_any_split_agrees_with_gfloat(fmt, mode, saturate):
    assume(fmt.signed and fmt not in NAMED_FORMATS.values())  # those have their own tests
    assume(fmt.max_code >> fmt.mantissa_bits)  # or gfloat's maximum is not a code
    check_against_gfloat(fmt, mode, saturate, probes())


@pytest.mark.parametrize("name", ["int2", "int3", "int8", "uint4", "uint7"])
def test_integers(name):
    fmt, x = nf.get_format(name), probes()
    wide = x.astype(np.float64)
    by_mode = {
        "nearest_even": np.rint(wide),
        "nearest_away": np.trunc(wide + np.copysign(0.5, wide)),
        "toward_zero": np.trunc(wide),
        "up": np.ceil(wide),
        "down": np.floor(wide),
    }
    for mode, expected in by_mode.items():
        np.testing.assert_array_equal(nf.round_to(x, fmt, mode), expected.clip(fmt.min, fmt.max))


def test_nf4_modes():
    table = np.array(nf.get_format("nf4").values)
    middles = ((table[1:] + table[:-1]) / 2).astype(np.float32)
    points = np.r_[table.astype(np.float32), middles, np.float32([-3, 3])]
    x = np.r_[points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)]
    below = (np.searchsorted(table, x, "right") - 1).clip(0, 15)
    above = np.searchsorted(table, x, "left").clip(0, 15)
    lean = (x - table[below]) - (table[above] - x)
    by_mode = {
        "down": below,
        "up": above,
        "toward_zero": np.where(x < 0, above, below),
        "nearest_away": np.where((lean > 0) | (lean == 0) & (x > 0), above, below),
        "nearest_even": np.where((lean > 0) | (lean == 0) & (above % 2 == 0), above, below),
    }
    for mode, expected in by_mode.items():
        np.testing.assert_array_equal(nf.encode(x, "nf4", mode), expected, mode)


@pytest.mark.parametrize("name", [name for name in NAMED_FORMATS if name != "fp32"])
def test_stochastic_rounding_is_unbiased(name):
    fmt, draws = nf.get_format(name), 40_000
    tiny = 0.3 * fmt.smallest if getattr(fmt, "subnormals", False) else 0.013
    values = np.float32([0.3, 0.9, tiny, 0.7 * min(fmt.max, 1e30), -0.3 if fmt.min < 0 else 0.6])
    x = np.tile(values, (draws, 1))
    rounded = np.asarray(nf.round_to(x, fmt, "stochastic", key=jax.random.key(1)), np.float64)
    low, high = (np.asarray(nf.round_to(values, fmt, mode), np.float64) for mode in ("down", "up"))
    assert ((rounded == low) | (rounded == high)).all()
    assert (np.abs(rounded.mean(0) - values) <= 5 * (high - low) / 2 / draws**0.5).all()


def test_stochastic_rounding_of_far_smaller_values():
    x = np.full(100_000, 1e-20, np.float32)
    assert not nf.encode(x, "e4m3", "stochastic", key=jax.random.key(0)).any()


def test_keys_go_with_stochastic_rounding_only():
    with pytest.raises(ValueError, match="needs a key"):
        nf.encode(1.0, "e4m3", "stochastic")
    with pytest.raises(ValueError, match="only by stochastic"):
        nf.round_to(1.0, "e4m3", key=jax.random.key(0))
    with pytest.raises(ValueError, match="unknown rounding 'nearest'"):
        nf.encode(1.0, "e4m3", "nearest")


@pytest.mark.compiler
def test_e8m0():
    assert nf.round_to(jnp.array([1.125, 1.25, 5]), "e8m0", "up").tolist() == [2, 2, 8]
    assert nf.encode(jnp.array([0.0, jnp.inf, -1.0]), "e8m0").tolist() == [0, 254, 255]


@pytest.mark.compiler
def test_round_to_survives_jit():
    assert jax.jit(lambda x: nf.round_to(x, "bf16"))(jnp.pi) == 3.140625


@pytest.mark.parametrize("name", ["e2m1", "int4", "nf4", "e4m3"])
def test_round_to_keeps_nan(name):
    assert jnp.isnan(nf.round_to(jnp.nan, name))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_round_to_keeps_the_dtype_and_passes_gradients(dtype):
    x = jnp.array([0.3, -100.0, jnp.inf], dtype)
    y, pull_back = jax.vjp(lambda x: nf.round_to(x, "e2m1"), x)
    assert y.dtype == dtype and y.tolist() == [0.5, -6, 6]
    assert pull_back(jnp.array([1, 2, 3], dtype))[0].tolist() == [1, 2, 3]


@pytest.mark.compiler
def test_strict_promotion_and_vmapped_keys():
    keys = jax.random.split(jax.random.key(0), 2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for name in "e4m3", "e8m0", "int4", "nf4":
            draw = jax.vmap(
                lambda key, n=name: nf.round_to(jnp.full(64, 0.3), n, "stochastic", key=key)
            )
            first, second = draw(keys)
            assert (first != second).any()


@pytest.mark.parametrize(
    ("value", "dtype", "name", "expected"),
    [
        (65504, jnp.float16, "bf16", 65280),
        (-1e5, jnp.bfloat16, "fp16", -65280),
        (np.inf, jnp.float16, "bf16", 65280),
        (65504, jnp.float16, "e8m0", 32768),
        (0, jnp.float16, "e8m0", 2.0**-24),
        (3.38e38, jnp.bfloat16, "e8m2", 1.75 * 2.0**127),
        (448, jnp.float8_e4m3fn, "e5m1", 384),
        (448, jnp.float8_e4m3fn, "int8", 120),
    ],
)
def test_the_range_ends_at_a_value_that_the_dtype_holds_too(value, dtype, name, expected):
    for x in np.array(value, dtype), jnp.array(value, dtype):
        rounded = nf.round_to(x, name)
        assert (rounded.dtype, float(rounded)) == (dtype, expected)
