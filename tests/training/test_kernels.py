"""Training through the kernels, against the same recipes in XLA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.autotune import training
from numfmt.autotune.trials import mismatch
from numfmt.ops import Choice
from numfmt.training import backends, operands
from numfmt.training.amaxes import Context
from pallas_kernels.fp8.config import Config
from tests.support import EVERYWHERE, in_a_new_process, normal

pytestmark = pytest.mark.usefixtures("no_race")
RECIPES = {"mxfp8": nf.MXFP8Scaling(backward="e5m2"), "nvfp4": nf.NVFP4Scaling(seed=5)}


def kernels(interpret, **settings):
    return Choice("interpret" if interpret else "pallas", "", Config(**settings))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def cast(x, role, recipe, choice):
    state = recipe.init_dot()
    randomness = operands.Randomness(state._key)
    return operands.cast(x, role, recipe, Context(state.lhs.amax), randomness, choice)


def block_kernel(name, interpret):
    return backends.Backends(family=f"{name}_training", kernels=kernels(interpret), named=True)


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
@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("mxfp8", "weights"),
        ("mxfp8", "gradients"),
        *(("nvfp4", r) for r in ("activations", "weights", "gradients")),
    ],
)
@pytest.mark.sampled(3)
def test_the_one_pass_cast_is_bit_equal_to_the_recipe(name, role, interpret):
    recipe, x = RECIPES[name], hard_values(*((140, 110) if interpret else (4100, 3000)))
    x = x.T.copy() if role == "activations" else x
    actual = cast(x, role, recipe, block_kernel(name, interpret))
    expected = cast(x, role, recipe, backends.XLA)
    for product, copy in expected.copies.items():
        assert_same_copy(actual.copies[product], copy)
    np.testing.assert_allclose(actual.counts, expected.counts, rtol=1e-6)
    assert expected.counts[-1] > 0


@pytest.mark.tma
@pytest.mark.parametrize("interpret", EVERYWHERE)
def test_mxfp8_scales_for_every_bf16_maximum(interpret):
    # A scale depends on the exponent, and on whether the mantissa is above 0.75.
    patterns = np.arange(1, 255)[:, None] << 7 | np.array([0, 95, 96, 97, 127])
    x = np.zeros((320, 128), np.uint16)
    x.reshape(-1, 32)[: patterns.size, 0] = patterns.ravel()
    recipe, x = nf.MXFP8Scaling(), x.view(jnp.bfloat16)
    actual = cast(x, "activations", recipe, block_kernel("mxfp8", interpret))
    assert_same_copy(actual.copies["output"], nf.quantize(x, nf.get_scheme("mxfp8", scale="ceil")))


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("fp8_training", marks=pytest.mark.hopper),
        pytest.param("nvfp4_training", marks=pytest.mark.tma),
    ],
)
def test_a_step_of_ragged_sizes_agrees_with_xla(kind, interpret):
    (given,), w = training.operands((120, 72), [100])
    actual, expected = (
        jax.jit(functools.partial(training.step, kind, choice))(given, w)
        for choice in (kernels(interpret), training.XLA)
    )
    assert mismatch(actual, expected) < (2**-7 if interpret else training.TOLERANCE)


def blackwell_step(kind, folder):
    from numfmt.bench.offline import compile_for

    (given,), w = jax.eval_shape(lambda: training.operands((512, 256), [1000]))
    step = functools.partial(training.step, kind, kernels(False))
    return compile_for(100, step, given, w, xla_dump_to=folder, xla_dump_emitter_re=".*").as_text()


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
        (program,) = tmp_path.glob("*step.before_optimizations.txt")
        assert program.read_text().count(mark) == 3
