"""Every kind of format, as an element and as a scale, wherever a tensor goes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt import testing
from numfmt.checkpoints.conventions import own
from numfmt.checkpoints.conventions.compressed_tensors_writing import variant_for
from numfmt.checkpoints.finite import is_finite
from numfmt.checkpoints.layouts.layout import Layout
from numfmt.native import library
from numfmt.quant.scale_codes import largest_scale
from tests.support import assert_same_floats, normal, relative_error

UE5M3 = nf.get_scheme("nvfp4", scale_format="e5m3fnu")
TWELVE = nf.TableFormat(tuple(np.linspace(-1, 1, 12) ** 3))
IN_CI = {
    "e5m3fnu scales": UE5M3,
    "uint8 scales": nf.Scheme("int4", block=32, scale_format="uint8", two_level=True),
    "ternary": nf.Scheme("ternary", block=32, scale_format="bf16"),
    "p3109": nf.Scheme("p3109_k8p4se", block=32, scale_format="posit16"),
}
THOROUGH = {
    "e2m1 scales": nf.get_scheme("nvfp4", scale_format="e2m1"),
    "table scales": nf.get_scheme("nvfp4", scale_format="nf4"),
    "fixed scales": nf.get_scheme("int4", block=32, scale_format="ufixed16f14"),
    "tf32 scales": nf.get_scheme("int8", scale_format="tf32"),
    "p3109 scales": nf.get_scheme("mxfp4", scale_format="p3109_k8p1ue", scale="ceil"),
    "searched scales": nf.get_scheme("nvfp4", scale_format="uint6", scale="search"),
    "twelve entries": nf.Scheme(TWELVE, block=32),
    "long table": nf.Scheme(nf.TableFormat(tuple(np.linspace(-1, 1, 300))), block=32),
    "posit8": nf.get_scheme("posit8"),
    "posit16": nf.get_scheme("posit16"),
    "scaled posit": nf.get_scheme("posit4es0"),
    "fixed4f2": nf.get_scheme("fixed4f2"),
    "fixed12f6": nf.get_scheme("fixed12f6"),
    "flushing": nf.get_scheme("e4m3_ftz"),
    "p3109 nibbles": nf.get_scheme("p3109_k4p2se"),
    "tf32": nf.get_scheme("tf32"),
}
SCHEMES = [pytest.param(scheme, id=name) for name, scheme in IN_CI.items()] + [
    pytest.param(scheme, id=name, marks=pytest.mark.thorough) for name, scheme in THOROUGH.items()
]


def spoiled(*shape):
    """Weights with NaN in their first row, and infinity in their second."""
    w = normal(*shape)
    w[0, 3], w[1, 40] = np.nan, np.inf
    return w


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_is_quantized_indexed_saved_and_multiplied(scheme, tmp_path):
    w = spoiled(16, 64)
    q = nf.quantize(w, scheme)
    testing.assert_within_scheme_bound(q, w, scheme)
    values = np.asarray(q)
    assert np.isfinite(values[2:]).all() and not np.isfinite(values[[0, 1], [3, 40]]).any()
    assert not is_finite("weight", q) and is_finite("weight", q[2:])
    assert_same_floats(q[2:], values[2:])

    nf.checkpoints.save(tmp_path / "q.safetensors", {"q": q})
    testing.assert_bit_identical(nf.checkpoints.load(tmp_path / "q.safetensors")["q"], q)
    parts = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
    assert_same_floats(nf.QArray.from_codes(q.codes, q.scale, scheme, **parts), values)

    x = normal(2, 64, seed=1)
    for implementation in ["xla"] if library.why_not() else ["xla", "native"]:
        y = nf.matmul(x, nf.prepare(q.T, implementation=implementation))
        assert not np.isfinite(np.asarray(y)[:, :2]).any()
        assert relative_error(np.asarray(y)[:, 2:], x @ values[2:].T) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", [*IN_CI.values(), *THOROUGH.values()], ids=[*IN_CI, *THOROUGH])
def test_the_other_products_and_gptq(scheme, as_on_a_gpu):
    x, w = normal(32, 64, seed=1), normal(16, 64)
    a, b = nf.quantize(x, scheme), nf.quantize(w, scheme)
    assert relative_error(nf.matmul(a, b.T), np.asarray(a) @ np.asarray(b).T) < 1e-5
    assert relative_error(nf.matmul(x, b.T), x @ np.asarray(b).T) < 1e-5
    errors = [
        relative_error(x @ np.asarray(q).T, x @ w.T) for q in (nf.ptq.gptq(w, x.T @ x, scheme), b)
    ]
    assert errors[0] < errors[1]


def test_ue5m3_scales_are_those_of_a_reference():
    w = normal(16, 64) * np.logspace(-8, 0, 16, dtype=np.float32)[:, None]
    q = nf.quantize(w, UE5M3)
    maxima = np.abs(w.astype(np.float64)).reshape(16, 4, 16).max(-1)
    ideal = maxima / maxima.max() * 114688
    step = 2.0 ** (np.floor(np.log2(ideal)).clip(-14) - 3)
    np.testing.assert_array_equal(q.scale, np.rint(ideal / step) * step)
    assert q.nbytes == 16 * 32 + 16 * 4 + 4
    assert relative_error(np.asarray(q)[0], w[0]) < 0.15  # E4M3 scales would lose this row


@pytest.mark.parametrize(
    "scheme",
    [
        each
        for each in SCHEMES
        if each.id in ("e5m3fnu scales", "e2m1 scales", "uint8 scales", "flushing", "fixed12f6")
    ],
)
def test_a_recipe_casts_as_quantize_does(scheme):
    recipe = nf.Recipe(activations=scheme, weights=scheme, gradients=scheme)
    x, w = normal(32, 64), normal(64, 32, seed=1)
    x[0, 0] = np.inf

    @jax.jit
    def product(x, w):
        dimensions = ((1,), (0,)), ((), ())
        return nf.training.dot_general(x, w, dimensions, state=recipe.init_dot())[0]

    y = np.asarray(product(x, w))
    expected = np.asarray(nf.quantize(x, scheme))[1:] @ np.asarray(nf.quantize(w, scheme, 0))
    assert np.isnan(y[0]).all() and relative_error(y[1:], expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uint4", 15),
        ("int8", 127),
        ("uint8", 254),
        ("ufixed16f1", 32767),
        ("e2m1", 6),
        ("e5m3fnu", 114688),
    ],
)
def test_only_a_format_that_has_no_code_to_spare_gives_up_a_scale(name, expected):
    assert largest_scale(nf.get_format(name)) == expected


def test_flushing_elements_read_subnormal_codes_as_zero_in_a_product():
    q = nf.QArray.from_codes(
        np.full((16, 64), 3), np.ones((16, 1), np.float32), nf.Scheme("e4m3_ftz")
    )
    assert not np.asarray(jnp.ones((1, 64)) @ q.T).any()


def test_the_native_kernel_quantizes_to_a_short_table(native):
    by_kernel, by_xla = (
        nf.quantize(spoiled(16, 64), "ternary", implementation=each) for each in ("native", "xla")
    )
    testing.assert_bit_identical(by_kernel, by_xla, any_nan=True)


@pytest.mark.parametrize("element", ["p3109_k8p4se", "posit8es0", "fixed8f4", "e4m3_ftz"])
def test_the_native_kernel_declines_what_it_would_misread(element):
    with pytest.raises(ValueError, match="do not encode"):
        nf.quantize(normal(2, 32), element, implementation="native")


def test_quantize_takes_few_random_bits():
    # With one random bit, a quarter of a step rounds to no step, and three eighths to half of one.
    w = np.tile(np.float32([7, 0.25, 0.375]), (4096, 1))
    q = nf.quantize(
        w, nf.Scheme("int4"), rounding="stochastic", key=jax.random.key(0), random_bits=1
    )
    np.testing.assert_allclose(np.asarray(q).mean(0), [7, 0, 0.5], atol=0.03)


def test_other_tools_are_not_given_scales_that_they_would_misread():
    assert variant_for(nf.get_scheme("int8", scale_format="posit16"), None) is None
    assert variant_for(UE5M3, None) is None
    with pytest.raises(ValueError, match="scales that have a dtype"):
        Layout(UE5M3)


def test_a_scheme_of_earlier_releases_is_described_as_they_did():
    assert "flush_to_zero" not in json.dumps(own.scheme_to_json(nf.get_scheme("nvfp4")))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nf.Scheme("int4", scale_format=nf.TableFormat((-1, 0))), "a positive value"),
        (lambda: nf.get_scheme("q4_0", scale_format="int8"), "scales that have NaN"),
        (lambda: nf.QArray.from_codes([[3]], [[1.0]], nf.Scheme("ternary")), "does not fit"),
        (lambda: nf.QArray.from_codes([[1]], [[1.1]], UE5M3), "convert the float32 one"),
        (lambda: nf.QArray.from_codes([[1]], [[255]], IN_CI["uint8 scales"]), "stands for one"),
    ],
)
def test_mistakes_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
