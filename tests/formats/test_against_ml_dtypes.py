import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import numfmt as nf
from tests.support import ML_FLOATS, assert_same_floats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = [*ML_FLOATS, "bfloat16", "float16"]
ALL_16 = np.arange(2**16, dtype=np.uint16)


def all_codes(name):
    return np.arange(2 ** ml_dtypes.finfo(name).bits).astype(f"u{np.dtype(name).itemsize}")


def cast(x, name):
    return x.astype(name).view(f"u{np.dtype(name).itemsize}")


def ties(name):
    """Every value and midpoint, with the midpoint past the largest value, in float64."""
    values = all_codes(name).view(name).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.r_[0, values, 2 * values[-1] - values[-2], 2 * values[-1]]
    points = np.r_[values, (values[1:] + values[:-1]) / 2]
    return np.r_[points, -points]


def with_neighbours(x):
    return np.r_[x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)]


@pytest.mark.parametrize("name", NAMES)
def test_every_code_decodes(name):
    codes = all_codes(name)
    assert_same_floats(nf.decode(codes, name), codes.view(name).astype(np.float32))


@pytest.mark.parametrize("name", NAMES)
def test_limits(name):
    fmt, info = nf.get_format(np.dtype(name)), ml_dtypes.finfo(name)
    assert (fmt.bits, fmt.max, fmt.min) == (info.bits, float(info.max), float(info.min))
    assert fmt.smallest == float(info.smallest_subnormal)


@pytest.mark.compiler
class EncodeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_every_16_bit_pattern_and_tie(self):
        for name in NAMES:
            encode = self.variant(lambda x, name=name: nf.encode(x, name, saturate=False))
            random_bits = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
            singles = np.r_[with_neighbours(ties(name).astype(np.float32)), random_bits.view("f4")]
            for x in ALL_16.view(ml_dtypes.bfloat16), ALL_16.view(np.float16), singles:
                np.testing.assert_array_equal(encode(x), cast(x, name), f"{x.dtype} to {name}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.compiler
def test_float64_is_rounded_once(name):
    x = np.r_[with_neighbours(ties(name)), 1e300, -1e300, np.inf, np.nan]
    # A neighbour of a tie belongs to its own side, as does a value a little further out.
    nudged = np.r_[
        ties(name), ties(name) - abs(ties(name)) / 2**20, ties(name) + abs(ties(name)) / 2**20
    ]
    nudged = np.where(nudged == 0, x[:-4], nudged)
    expected = cast(np.r_[nudged, x[-4:]], name)
    if name in ("bfloat16", "float8_e8m0fnu"):  # their tiny values are not exact in float32
        keep = ~(np.abs(x) < 2.0**-120)
        x, expected = x[keep], expected[keep]
    np.testing.assert_array_equal(nf.encode(x, name, saturate=False), expected)
    with jax.enable_x64():
        traced = jax.jit(lambda x: nf.encode(x, name, saturate=False))(x)
    np.testing.assert_array_equal(traced, expected)


def test_int32_is_rounded_once():
    x = np.array([2**30 + 2**22 + 1, -(2**30 + 2**22 + 1), 2**30 + 2**22, -(2**31), 3], np.int32)
    expected = [2**30 + 2**23, -(2**30 + 2**23), 2**30, -(2**31), 3]
    assert nf.round_to(x, "bf16").tolist() == expected
    assert nf.round_to(jnp.asarray(x), "bf16").tolist() == expected


@pytest.mark.parametrize("name", ML_FLOATS)
def test_narrow_input(name):
    x = all_codes(name).view(name)
    assert_same_floats(nf.decode(nf.encode(x, "bf16", saturate=False), "bf16"), x.astype("f4"))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
@pytest.mark.compiler
def test_narrow_input_on_the_device(name):
    x = all_codes(name).view(name)
    codes = nf.encode(jnp.asarray(x), "bf16", saturate=False)
    assert_same_floats(nf.decode(codes, "bf16"), x.astype("f4"))


@pytest.mark.parametrize("name", ["int2", "int4", "int8", "uint2", "uint4", "uint8"])
def test_integer_codes_decode(name):
    codes = np.arange(2 ** nf.get_format(name).bits, dtype=np.uint8)
    np.testing.assert_array_equal(nf.decode(codes, name), codes.view(name).astype(np.float32))
