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
    assert nf.get_format("p3109_k8p4sf") == nf.get_format("e4m3fnuz")
    assert nf.get_format("tf32") == nf.get_format("e8m10")
    assert nf.get_format("posit8es2") == nf.get_format("posit8") == nf.PositFormat(8, 2)
    assert nf.get_format("ufixed8f3") == nf.FixedFormat(8, 3, signed=False)
    assert nf.get_format("fp16_ftz") == nf.FloatFormat(5, 10, flush_to_zero=True)
    assert nf.get_format("fp16_ftz") != nf.get_format("fp16")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nf.get_format("fp7"), "unknown format 'fp7'"),
        (lambda: nf.get_format("e9m2"), "1 to 8 exponent bits"),
        (lambda: nf.FloatFormat(8, 3, specials="finite"), "outside float32"),
        (lambda: nf.FloatFormat(4, 0), "needs a mantissa bit"),
        (lambda: nf.IntFormat(9), "2 to 8 bits"),
        (lambda: nf.TableFormat((0,)), "not 1"),
        (lambda: nf.get_format("p3109_k10p1se"), "float32 cannot hold p3109_k10p1se"),
        (lambda: nf.get_format("p3109_k32p24se"), "outside float32"),
        (lambda: nf.get_format("p3109_k4p5se"), "p from 1 to k"),
        (lambda: nf.get_format("posit32"), "2 to 16 bits"),
        (lambda: nf.PositFormat(16, 4), "outside float32"),
        (lambda: nf.get_format("fixed32f16"), "2 to 22 bits"),
        (lambda: nf.get_format("int8_ftz"), "no subnormals to flush"),
        (lambda: nf.get_format("e8m0_ftz"), "need a zero"),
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


def test_a_code_past_the_end_of_a_table_is_no_number():
    np.testing.assert_array_equal(nf.decode(np.arange(4), "ternary"), [-1, 0, 1, np.nan])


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
