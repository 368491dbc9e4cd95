"""Training through the kernels, against the same recipes in XLA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.bench import gpu_peers
from numfmt.ops.gpu import first_use, tuning_record
from numfmt.ops.gpu.kernel import mismatch
from numfmt.quant import platforms
from numfmt.training import Cast, Hadamard, backends, block_kernels, operands
from numfmt.training.amaxes import Context
from tests.support import EVERYWHERE, in_a_new_process, normal

pytestmark = pytest.mark.usefixtures("no_race")
ROLES = "activations", "weights", "gradients"
RECIPES = {
    "nvfp4": nf.NVFP4Scaling(seed=5),
    "mxfp8": nf.MXFP8Scaling(backward="e5m2", square_weights=True),
    "engine": nf.NVFP4Scaling(
        transformer_engine=True, gradient_scale="absmax", square_weights=False
    ),
    "mixed": nf.Recipe(
        activations=Cast("mxfp4"),
        weights=Cast("nvfp4"),
        gradients=Cast("mxfp8", rounding="stochastic"),
        input_gradient={"weights": Cast(nf.get_scheme("nvfp4", element="e4m3", block=32))},
        weight_gradient={"gradients": Cast(nf.get_scheme("mxfp4", block=16), hadamard=8)},
    ),
    "forward": nf.MXFP4Scaling(backward=None),
    "mxfp4": nf.MXFP4Scaling(seed=3),
}


def named(interpret):
    return "interpret" if interpret else "pallas"


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def cast(x, role, recipe, choice):
    state = recipe.init_dot()
    randomness = operands.Randomness(state._key)
    return operands.cast(x, role, recipe, Context(state.lhs.amax), randomness, choice)


def cast_by_kernel(x, role, recipe, interpret):
    traced = cast.trace(x, role, recipe, backends.Backends(gpu=named(interpret), named=True))
    assert "mpmd_map" in str(traced.jaxpr)
    return traced.lower().compile()(x)


def hard_values(rows, columns):
    """Blocks of every size, with ties, zeros and values that are not finite."""
    x = normal(rows, columns) ** 3 * 2.0 ** np.linspace(-14, 6, rows)[:, None]
    x[32:64, :64] = np.random.default_rng(0).integers(-24, 25, (32, 64)) / 4
    x[64:96, 32:96], x[70, 40], x[3, 100], x[99, 5] = 0, -0.0, np.nan, -np.inf
    return x.astype(jnp.bfloat16)


def assert_same_copy(actual, expected):
    """A block whose scale is NaN has no meaningful codes."""
    np.testing.assert_array_equal(actual.scale.view(np.uint8), expected.scale.view(np.uint8))
    np.testing.assert_array_equal(actual.tensor_scale, expected.tensor_scale)
    finite = np.isfinite(np.asarray(expected))
    np.testing.assert_array_equal(actual.codes[finite], expected.codes[finite])
    assert jax.tree.structure(actual) == jax.tree.structure(expected) and finite.mean() > 0.8


@pytest.mark.tma
@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(7)
def test_the_one_pass_cast_is_bit_equal_to_the_recipe(name, role, interpret):
    recipe, x = RECIPES[name], hard_values(*((140, 110) if interpret else (4100, 3000)))
    x = x.T.copy() if role == "activations" else x
    role = "weights" if name == "forward" and role == "gradients" else role
    actual = cast_by_kernel(x, role, recipe, interpret)
    expected = cast(x, role, recipe, backends.XLA)
    for product, copy in expected.copies.items():
        assert_same_copy(actual.copies[product], copy)
    np.testing.assert_allclose(actual.counts, expected.counts, rtol=1e-6)
    assert expected.counts[-1] > 0


@pytest.mark.tma
@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("rule", ["absmax", "ceil"])
@pytest.mark.parametrize("element", ["e5m2", "e4m3", "e2m1"])
@pytest.mark.sampled(2)
def test_mx_scales_for_every_bf16_maximum(element, rule, interpret):
    # A scale depends on the exponent, and on whether the mantissa is above the largest element's.
    patterns = np.arange(1, 255)[:, None] << 7 | np.array([0, 64, 65, 96, 97, 127])
    x = np.zeros((384, 128), np.uint16)
    x.reshape(-1, 32)[: patterns.size, 0] = patterns.ravel()
    scheme, x = nf.get_scheme("mxfp8", element=element, scale=rule), x.view(jnp.bfloat16)
    actual = cast_by_kernel(x, "activations", nf.Recipe(activations=scheme), interpret)
    assert_same_copy(actual.copies["output"], nf.quantize(x, scheme))


@pytest.mark.parametrize(
    "unserved",
    [
        Cast("int8"),
        Cast("mxfp6"),
        Cast("mxfp4", rounding="up"),
        Cast("mxfp4", hadamard=Hadamard(64, 1)),
        Cast("nvfp4", scaling="delayed"),
        Cast("nvfp4", four_over_six=True),
        Cast("nvfp4", row_scaled=True),
        Cast(nf.get_scheme("nvfp4", block=(16, 16)), hadamard=Hadamard(16, 1)),
        Cast(nf.get_scheme("nvfp4", block=(16, 32))),
        Cast(nf.get_scheme("nvfp4", scale="search")),
    ],
)
def test_other_casts_are_left_to_xla(unserved):
    assert block_kernels.rule_of(unserved) is None


def step(name, implementation):
    product = functools.partial(gpu_peers.by_recipe, name, implementation)
    return functools.partial(gpu_peers.passes, name, product)


def step_operands(rows, inputs, outputs):
    shapes = (rows, inputs), (rows, outputs), (inputs, outputs)
    x, dy, w = (normal(*shape, seed=i).astype(jnp.bfloat16) for i, shape in enumerate(shapes))
    return (x, dy), w


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("fp8_training", marks=pytest.mark.hopper),
        pytest.param("nvfp4_training", marks=pytest.mark.tma),
    ],
)
def test_a_step_of_ragged_sizes_agrees_with_xla(name, interpret):
    given = step_operands(100, 120, 72)
    actual, expected = (jax.jit(step(name, each))(*given) for each in (named(interpret), "xla"))
    assert mismatch(actual, expected) < (2**-7 if interpret else 2**-6)


@pytest.mark.kernel
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("name", ["fp8_training", "mxfp4_training"])
def test_the_platform_that_is_lowered_for_picks_the_kernels(name, monkeypatch):
    monkeypatch.setattr(platforms, "likely_platform", lambda _: "cuda")  # as on a GPU host
    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    monkeypatch.setattr(first_use, "why_not", lambda *_: None)
    traced = jax.jit(step(name, None)).trace(*step_operands(128, 128, 128))
    for platform in "cpu", "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("mosaic_gpu" in text) == (platform == "cuda")
        assert (
            ("numfmt_cast_codes" in text) == ("numfmt_scaled_matmul" in text) == (platform == "cpu")
        )


def blackwell_step(kind, folder):
    from numfmt.bench.offline import compile_for

    given = step_operands(1000, 512, 256)
    options = {"xla_dump_to": folder, "xla_dump_emitter_re": ".*"}
    return compile_for(100, step(kind, "pallas"), *given, **options).as_text()


@pytest.mark.kernel
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "launches", "mark"),
    [
        ("mxfp8_training", 3, "kind::mxf8f6f4.block_scale"),
        ("nvfp4_training", 6, "__op$block_scaled_dot"),
    ],
)
def test_a_whole_step_compiles_for_blackwell(kind, launches, mark, tmp_path):
    pytest.importorskip("jax_cuda13_plugin")
    text = in_a_new_process(blackwell_step, kind, str(tmp_path))
    assert len(re.findall(r'custom_call_target="mosaic_gpu', text)) == launches
    if kind == "mxfp8_training":
        assert sum(mark in path.read_text() for path in tmp_path.glob("*.ptx")) == 3
    else:  # a call to cuDNN, which XLA expands into plain operations where there is none
        (program,) = tmp_path.glob("*passes.before_optimizations.txt")
        assert program.read_text().count(mark) == 3
