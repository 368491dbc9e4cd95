import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numfmt as nf


def test_names_dtypes_and_values_are_the_same_format():
    spellings = ["e4m3", "E4M3", "e4m3fn", "float8_e4m3fn", jnp.float8_e4m3fn]
    assert {nf.get_format(s) for s in spellings} == {nf.FloatFormat(4, 3, specials="fn")}
    assert nf.get_format(jnp.int4) == nf.IntFormat(4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nf.get_format("fp7"), "unknown format 'fp7'"),
        (lambda: nf.get_format("e9m2"), "1 to 8 exponent bits"),
        (lambda: nf.FloatFormat(8, 3, specials="finite"), "outside float32"),
        (lambda: nf.FloatFormat(4, 0), "needs a mantissa bit"),
        (lambda: nf.IntFormat(9), "2 to 8 bits"),
        (lambda: nf.TableFormat((0, 1, 2)), "not 3"),
        (lambda: nf.TableFormat((1, 0)), "increasing"),
        (lambda: nf.encode(0.1, "fp32"), "too close to float32"),
        (lambda: nf.encode(1j, "e4m3"), "real numbers"),
        (lambda: nf.decode(1.5, "e4m3"), "must be integers"),
        (lambda: nf.pack(np.arange(3), 9), "1 to 8 bits"),
        (lambda: nf.unpack(np.zeros(2, np.uint8), 4, length=5), "hold 4"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


def test_a_long_table():
    fmt = nf.TableFormat(tuple(np.arange(32) ** 2))
    assert nf.round_to([0.4, 27.0, 2000.0], fmt).tolist() == [0, 25, 961]


@given(bits=st.integers(1, 8), length=st.integers(0, 21), axis=st.sampled_from([0, -1]))
def test_packing_is_a_little_endian_bit_stream(bits, length, axis):
    codes = np.random.default_rng(length).integers(2**bits, size=(3, length), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    expected = np.packbits(stream.reshape(3, length * bits), axis=-1, bitorder="little")
    packed = nf.pack(np.moveaxis(codes, -1, axis), bits, axis)
    np.testing.assert_array_equal(np.moveaxis(packed, axis, -1), expected)
    unpacked = nf.unpack(packed, bits, axis, length=length)
    np.testing.assert_array_equal(np.moveaxis(unpacked, axis, -1), codes)
