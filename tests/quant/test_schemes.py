"""Every scheme against a plain NumPy version, and the properties that all must have."""

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numfmt as nf
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.support import assert_same_floats, normal, relative_error

F32 = np.float32
E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def cast(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -top, top).astype(dtype).astype(F32)


def amax(x):
    return np.abs(x).max(-1, keepdims=True)


def fp8(blocks):
    scale = amax(blocks) / F32(448)
    return cast(blocks / scale, E4M3) * scale


def int8(blocks):
    scale = amax(blocks) / F32(127)
    return np.round(blocks / scale) * scale + F32(0)


def int4(blocks):
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    scale = cast((high - low) / F32(15), ml_dtypes.bfloat16)
    zero = np.round(-low / scale)
    return (np.clip(np.round(blocks / scale) + zero, 0, 15) - zero) * scale


def nvfp4(blocks):
    tensor = np.abs(blocks).max() / F32(6 * 448)
    scale = cast(amax(blocks) / (6 * tensor), E4M3) * tensor
    return cast(blocks / scale, E2M1) * scale


def mx(dtype):
    def round_trip(blocks):
        top = np.floor(np.log2(float(ml_dtypes.finfo(dtype).max)))
        scale = np.exp2(np.floor(np.log2(amax(blocks), dtype=np.float64)) - top).astype(F32)
        return cast(blocks / scale, dtype) * scale

    return round_trip


def nf4(blocks):
    table = np.float32(nf.get_format("nf4").values)
    nearest = np.abs((blocks / amax(blocks))[..., None] - table.astype(np.float64)).argmin(-1)
    return table[nearest] * amax(blocks)


# Values in a block, for a [128, 256] tensor; the NumPy version; bits a weight.
REFERENCES = {
    "bf16": (1, lambda x: cast(x, ml_dtypes.bfloat16), 16),
    "fp16": (1, lambda x: cast(x, np.float16), 16),
    "fp8": (256, fp8, 8.125),
    "fp8-tensor": (128 * 256, fp8, 8.001),
    "int8": (256, int8, 8.125),
    "int4": (128, int4, 4.156),
    "nvfp4": (16, nvfp4, 4.501),
    "mxfp4": (32, mx(E2M1), 4.25),
    "mxfp6": (32, mx(ml_dtypes.float6_e2m3fn), 6.25),
    "mxfp8": (32, mx(E4M3), 8.25),
    "nf4": (64, nf4, 4.5),
}
ANYWHERE = ["default", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", ANYWHERE)
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.compiler
def test_values_equal_numpy_bit_for_bit(name, device):
    block, reference, bits = REFERENCES[name]
    w = cast(normal(128, 256) * 0.03, ml_dtypes.bfloat16)  # few mantissa bits make many ties
    for implementation in None, "xla":
        q = nf.quantize(w, name, implementation=implementation)
        assert_same_floats(nf.dequantize(q), reference(w.reshape(-1, block)).reshape(w.shape))
    assert q.bits_per_weight == pytest.approx(bits, abs=1e-3)


def test_a_named_implementation_that_cannot_run_says_why():
    with pytest.raises(ValueError, match=r"'native' cannot run.*absmax"):
        nf.quantize(normal(2, 32), nf.get_scheme("nvfp4", scale="search"), implementation="native")
    with pytest.raises(ValueError, match="unknown implementation"):
        nf.quantize(normal(2, 32), "nvfp4", implementation="pallas")


def test_fp8_block_scales_each_tile():
    w = normal(200, 300) * np.logspace(-3, 3, 300, dtype=F32)
    q = nf.quantize(w, "fp8-block")
    assert q.scale.shape == (2, 3)
    values = np.asarray(nf.dequantize(q))
    for row, column in np.ndindex(2, 3):
        tile = np.s_[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]
        assert_same_floats(values[tile].ravel(), fp8(w[tile].ravel()))


@given(
    st.sampled_from(["int4", "nvfp4", "mxfp6", "int8"]),
    st.lists(st.sampled_from([1, 3, 18]), min_size=1, max_size=3),
    st.data(),
)
def test_any_axis_is_the_last_one_moved_and_padded(name, shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    scheme = nf.get_scheme(name, **({} if name == "int8" else {"block": 8}))
    w = normal(*shape)
    q = nf.quantize(w, scheme, axis)
    assert q.shape == w.shape and q.scale.ndim == w.ndim and q.axis == axis % w.ndim - w.ndim
    rows = np.moveaxis(w, axis, -1)
    padded = np.zeros((18 * 18, 24), F32)  # one shape, so one compilation
    padded[: rows.size // shape[axis], : shape[axis]] = rows.reshape(-1, shape[axis])
    expected = np.asarray(nf.fake_quantize(padded, scheme))[
        : rows.size // shape[axis], : shape[axis]
    ]
    assert_same_floats(nf.dequantize(q), np.moveaxis(expected.reshape(rows.shape), -1, axis))


@pytest.mark.parametrize("name", ["fp8", "int4", "nvfp4", "mxfp4", "nf4"])
def test_search_never_loses_to_absmax_in_any_row(name):
    w = normal(32, 256) ** 3
    plain, searched = (
        np.square(nf.fake_quantize(w, nf.get_scheme(name, scale=rule)) - w).sum(1)
        for rule in ("absmax", "search")
    )
    assert (searched <= plain * 1.00001).all() and searched.sum() < plain.sum()


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp8", "nvfp4"])
def test_ceil_never_clips(name):
    w = normal(32, 256)
    q = nf.quantize(w, nf.get_scheme(name, scale="ceil"))
    extent = np.asarray(q.scale).astype(F32) * q.scheme.element.max
    extent *= 1 if q.tensor_scale is None else float(q.tensor_scale) * (1 + 1e-6)
    largest = amax(w.reshape(32, -1, q.scheme.block))[..., 0]
    assert (largest <= extent).all() and (largest > extent / 2).all()


@pytest.mark.parametrize("name", NAMED_SCHEMES)
def test_stochastic_rounding_is_unbiased_and_needs_a_key(name):
    w = np.tile(F32([1, 0.7003, -0.3001, 0.0501]), (2048, 8))
    scheme = nf.get_scheme(name)
    rounded = nf.fake_quantize(w, scheme, rounding="stochastic", key=jax.random.key(0))
    samples = np.asarray(rounded, np.float64).reshape(-1, 4)[:, 1 : 3 if name != "int4" else 2]
    errors = samples.mean(0) - w[0, 1 : 1 + samples.shape[1]]
    assert (np.abs(errors) < 4 * samples.std(0) / np.sqrt(len(samples))).all()
    with pytest.raises(ValueError, match="key"):
        nf.quantize(w, scheme, rounding="stochastic")


class FakeQuantize(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_keeps_the_dtype_and_passes_gradients_straight_through(self):
        w = jnp.asarray(normal(4, 32), jnp.bfloat16)
        rounded = self.variant(lambda w: nf.fake_quantize(w, "mxfp4"))(w)
        chex.assert_type(rounded, jnp.bfloat16)
        assert_same_floats(rounded, mx(E2M1)(np.asarray(w, F32)))
        gradient = self.variant(jax.grad(lambda w: (nf.fake_quantize(w, "nvfp4") * 3).sum()))(w)
        chex.assert_trees_all_equal(gradient, jnp.full_like(w, 3))


def test_a_searched_scale_is_the_least_squares_one_for_its_codes():
    w = normal(64, 32)
    values = np.float64(nf.quantize(w, nf.get_scheme("nf4", block=32, scale="search")))
    assert np.median(np.abs((values * w).sum(1) / (values * values).sum(1) - 1)) < 1e-6


def test_quantize_tree_picks_float_matrices_or_what_where_says():
    params = {
        "a": {"kernel": normal(32, 4), "bias": normal(4)},
        "ids": np.ones((2, 2), int),
        "n": 3,
    }
    tree = nf.quantize_tree(params, "int8")
    assert tree["a"]["kernel"].axis == -2 and tree["a"]["kernel"].scale.shape == (1, 4)
    assert relative_error(nf.dequantize(tree["a"]["kernel"]), params["a"]["kernel"]) < 0.01
    assert tree["a"]["bias"] is params["a"]["bias"] and tree["ids"] is params["ids"]
    assert nf.quantize_tree(tree, "nvfp4")["a"]["kernel"] is tree["a"]["kernel"]
    chosen = nf.quantize_tree(params, "int8", where=lambda path: path == "a/bias")["a"]
    assert isinstance(chosen["bias"], nf.QArray) and chosen["kernel"] is params["a"]["kernel"]


def test_error_report_counts_what_happened():
    w = F32([[7.5, 4, 0.1, 0] * 8])  # with a scale of 1: clipped, exact, flushed, already zero
    report = nf.error_report(w, "mxfp4")
    assert (report.clipped, report.flushed) == (0.25, 0.25)
    assert report.sqnr_db == pytest.approx(10 * np.log10((7.5**2 + 16.01) / (1.5**2 + 0.01)))
    assert nf.error_report(F32([1, 2]), "bf16").sqnr_db == np.inf


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nf.get_scheme("fp3"), "unknown scheme 'fp3'.*nvfp4"),
        (lambda: nf.get_scheme("nvfp4", block=0), "positive integer"),
        (lambda: nf.get_scheme("nvfp4", scale="best"), "unknown scale rule"),
        (lambda: nf.get_scheme("fp8", symmetric=False), "integer elements"),
        (lambda: nf.get_scheme("bf16", block=32), "no scales"),
        (lambda: nf.quantize(normal(2, 2), "fp8", axis=2), "axis 2"),
        (lambda: nf.error_report(normal(4), nf.quantize(normal(5), "fp8")), "shape"),
    ],
)
def test_mistakes_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("shape", [(3, 3, 16, 32), (7, 7, 3, 64), (5, 3, 32), (24, 128, 8)])
def test_quantize_tree_does_not_take_a_window_or_a_stack_for_inputs(shape):
    with pytest.raises(ValueError, match=r"first axis of kernel.*like="):
        nf.quantize_tree({"kernel": np.ones(shape, np.float32)}, "int4")


def test_quantize_tree_takes_the_first_axis_of_an_attention_kernel_or_when_told():
    assert nf.quantize_tree(normal(128, 2, 8), "int4").bits_per_weight < 4.3
    assert nf.quantize_tree(normal(3, 3, 16, 8), "int4", axis=0).axis == -4
