import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import numfmt as nf
from numfmt.formats.registry import NAMED_FORMATS
from numfmt.testing import float_formats
from tests.formats.samples import probes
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
    high_nans = {"ieee": 2**fmt.mantissa_bits - 1, "fn": 1, "extended": int(not fmt.signed)}
    return gfloat.FormatInfo(
        name=fmt.name,
        k=fmt.bits,
        precision=fmt.mantissa_bits + 1,
        bias=fmt.bias,
        has_nz=fmt.signed and fmt.specials not in ("fnuz", "extended"),
        domain=gfloat.Domain.Extended if fmt.has_infinity else gfloat.Domain.Finite,
        num_high_nans=high_nans.get(fmt.specials, 0),
        has_subnormals=fmt.subnormals,
        is_signed=fmt.signed,
        is_twos_complement=False,
    )


def check_against_gfloat(fmt, mode, saturate, x):
    clamps = saturate or not fmt.has_nan
    expected = gfloat.round_ndarray(as_gfloat(fmt), x.astype(np.float64), MODES[mode], clamps)
    if fmt.flush_to_zero:
        zero = np.copysign(0, expected) if as_gfloat(fmt).has_nz else 0
        expected = np.where(np.abs(expected) < 2.0**fmt.min_exponent, zero, expected)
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


@pytest.mark.parametrize(
    "name", ["int2", "int3", "int8", "uint4", "uint7", "fixed8f4", "ufixed5f9", "fixed22f3"]
)
def test_integers_and_fixed_point(name):
    fmt, x = nf.get_format(name), probes()
    step = 2.0 ** -getattr(fmt, "fraction_bits", 0)
    least = -(2 ** (fmt.bits - 1)) if fmt.signed else 0
    wide = x.astype(np.float64) / step
    by_mode = {
        "nearest_even": np.rint(wide),
        "nearest_away": np.trunc(wide + np.copysign(0.5, wide)),
        "toward_zero": np.trunc(wide),
        "up": np.ceil(wide),
        "down": np.floor(wide),
        "odd": np.where(np.floor(wide) % 2 == 1, np.floor(wide), np.ceil(wide)),
    }
    for mode, expected in by_mode.items():
        in_range = expected.clip(least, least + 2**fmt.bits - 1)
        np.testing.assert_array_equal(nf.round_to(x, fmt, mode), in_range * step)


LONG_TABLE = nf.TableFormat(tuple((np.arange(-136, 164) / 136) ** 3))


@pytest.mark.parametrize("fmt", ["nf4", "ternary", LONG_TABLE], ids=str)
def test_table_modes(fmt):
    table = np.array(nf.get_format(fmt).values)
    middles = ((table[1:] + table[:-1]) / 2).astype(np.float32)
    points = np.r_[table.astype(np.float32), middles, np.float32([-3, 3])]
    x = np.r_[points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)]
    below = (np.searchsorted(table, x, "right") - 1).clip(0)
    above = np.searchsorted(table, x, "left").clip(0, len(table) - 1)
    lean = (x - table[below]) - (table[above] - x)
    by_mode = {
        "down": below,
        "up": above,
        "odd": np.where(below % 2 == 1, below, above),
        "toward_zero": np.where(x < 0, above, below),
        "nearest_away": np.where((lean > 0) | (lean == 0) & (x > 0), above, below),
        "nearest_even": np.where((lean > 0) | (lean == 0) & (above % 2 == 0), above, below),
    }
    for mode, expected in by_mode.items():
        np.testing.assert_array_equal(nf.encode(x, fmt, mode), expected, mode)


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


def test_a_key_gives_what_it_gave_in_release_0_4():
    x = np.linspace(-0.9, 0.9, 1000, dtype=np.float32)
    sums = {
        name: int(
            np.arange(1000) @ np.asarray(nf.encode(x, name, "stochastic", key=jax.random.key(3)))
        )
        for name in ("e4m3", "int4", "nf4")
    }
    assert sums == {"e4m3": 37397214, "int4": 775163, "nf4": 5042556}


@pytest.mark.parametrize("name", ["bf16", "e4m3", "e2m1", "p3109_k8p1se", "p3109_k8p4ue", "e8m0"])
def test_rounding_to_odd_takes_the_neighbour_with_the_odd_code(name):
    fmt = nf.get_format(name)
    values = gfloat.decode_ndarray(as_gfloat(fmt), np.arange(fmt.max_code + 1))
    x = np.abs(probes())
    below = (np.searchsorted(values, x, "right") - 1).clip(0)
    above = np.searchsorted(values, x, "left").clip(0, fmt.max_code)
    expected = values[np.where(below % 2 == 1, below, above)]
    assert_same_floats(nf.round_to(x, fmt, "odd"), expected)
    if fmt.signed:
        np.testing.assert_array_equal(nf.round_to(-x, fmt, "odd"), -expected)


def test_rounding_to_odd_overflows_only_past_an_even_code():
    x = jnp.array([1e6, -np.inf])
    assert nf.round_to(x, "fp16", "odd", saturate=False).tolist() == [65504, -np.inf]
    assert nf.round_to(x, "p3109_k8p4se", "odd", saturate=False).tolist() == [np.inf, -np.inf]


def test_rounding_to_odd_first_does_not_change_a_rounding_to_nearest():
    x = probes()
    assert_same_floats(
        nf.round_to(nf.round_to(x, "e5m4", "odd"), "e5m2"),
        x.clip(-57344, 57344).astype(jnp.float8_e5m2),
    )


@pytest.mark.parametrize(
    ("name", "random_bits", "saturate"),
    [
        ("e4m3", 1, True),
        ("e4m3", 3, False),
        ("bf16", 8, False),
        ("e2m1", 31, True),
        ("p3109_k8p1se", 4, False),
        ("p3109_k11p3sf", 21, True),
    ],
)
def test_few_random_bits_agree_with_gfloat(name, random_bits, saturate):
    x, key = probes(), jax.random.key(random_bits)
    drawn = np.asarray(jax.random.bits(key, x.shape, jnp.uint32), np.int64) % 2**random_bits
    info, mode = as_gfloat(nf.get_format(name)), gfloat.RoundMode.Stochastic
    expected = gfloat.round_ndarray(info, x.astype(np.float64), mode, saturate, drawn, random_bits)
    assert_same_floats(
        nf.round_to(x, name, "stochastic", saturate, key, random_bits=random_bits), expected
    )


@pytest.mark.parametrize("name", ["int4", "fixed6f2", "posit8", "ternary"])
def test_few_random_bits_follow_one_rule_in_every_format(name):
    key = jax.random.key(0)
    x = np.random.default_rng(0).integers(-(2**12), 2**12, 4096).astype(np.float32) / 2**12
    drawn = np.asarray(jax.random.bits(key, x.shape, jnp.uint32)) % 8
    near, far = (np.asarray(nf.round_to(np.abs(x), name, mode), float) for mode in ("down", "up"))
    eighths = np.rint(8 * np.nan_to_num((np.abs(x) - near) / (far - near)))
    expected = np.sign(x) * np.where(eighths + drawn >= 8, far, near)
    np.testing.assert_array_equal(
        nf.round_to(x, name, "stochastic", key=key, random_bits=3), expected
    )


def test_flush_to_zero_keeps_zero_and_the_sign():
    x = np.float32([0, -0.0, 2**-15, -(2**-20), 2**-14, 2**-14 - 2**-26, 1.5])
    expected = [0, -0.0, 0, -0.0, 2**-14, 2**-14, 1.5]
    assert_same_floats(nf.round_to(x, "fp16_ftz"), expected)
    assert_same_floats(nf.decode(np.array([1, 0x83FF, 0x400]), "fp16_ftz"), [0, -0.0, 2**-14])


def test_keys_go_with_stochastic_rounding_only():
    with pytest.raises(ValueError, match="needs a key"):
        nf.encode(1.0, "e4m3", "stochastic")
    with pytest.raises(ValueError, match="only by stochastic"):
        nf.round_to(1.0, "e4m3", key=jax.random.key(0))
    with pytest.raises(ValueError, match="unknown rounding 'nearest'"):
        nf.encode(1.0, "e4m3", "nearest")
    with pytest.raises(ValueError, match="random_bits is used only by stochastic"):
        nf.round_to(1.0, "e4m3", random_bits=3)
    with pytest.raises(ValueError, match="from 1 to 31, not 0"):
        nf.round_to(1.0, "e4m3", "stochastic", key=jax.random.key(0), random_bits=0)
    with pytest.raises(ValueError, match="15 random bits is too close to float32"):
        nf.round_to(0.1, "bf16", "stochastic", key=jax.random.key(0), random_bits=15)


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
        for name in "e4m3", "e8m0", "int4", "nf4", "posit8":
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
        (65504, jnp.float16, "posit8", 32768),
        (200, jnp.bfloat16, "fixed16f8", 127.5),
    ],
)
def test_the_range_ends_at_a_value_that_the_dtype_holds_too(value, dtype, name, expected):
    for x in np.array(value, dtype), jnp.array(value, dtype):
        rounded = nf.round_to(x, name)
        assert (rounded.dtype, float(rounded)) == (dtype, expected)
