"""Where no kernel runs, XLA's temporary memory stays under a quarter of the dense bf16 matrix."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import xla
from tests.support import normal, relative_error

INPUTS, OUTPUTS = 4096, 14336
LOSSLESS = "fixed", "tiered"
matmul = functools.partial(nf.matmul, implementation="xla")


def weight(name, form, w):
    if name in LOSSLESS:
        w[3, 5], w[-1, -1] = 1e-20, 2.0**-40  # in the side list
        compress = functools.partial(nf.lossless.compress, layout=name)
        return compress(w.T) if form == "transposed" else compress(w).T
    q = nf.quantize(w.T, name) if form == "transposed" else nf.quantize(w, name).T
    return q if form in ("stored", "transposed") else nf.prepare(q, form)


def shape_of(name, form):
    if name in LOSSLESS:  # whose sizes depend on the data
        return weight(name, form, normal(4096, 2048).astype(jnp.bfloat16))
    dense = jax.ShapeDtypeStruct((OUTPUTS, INPUTS), jnp.bfloat16)
    return jax.eval_shape(functools.partial(weight, name, form), dense)


def gradient(x, w):
    return jax.grad(lambda x: matmul(x, w).astype(jnp.float32).sum())(x)


def quantized(x, w):
    return matmul(nf.quantize(x, "fp8", implementation="xla"), w)


CASES = [
    ("nvfp4", "xla", 1, matmul),
    ("int4", "xla", 4, matmul),
    ("int8", "stored", 512, matmul),
    ("fp8-tensor", "transposed", 16, matmul),
    ("fp8", "stored", 16, quantized),
    ("nvfp4", "xla", 16, gradient),
    ("fixed", "stored", 1, matmul),
]
MORE = [
    (name, form, rows, matmul)
    for name in (
        "nvfp4",
        "mxfp4",
        "int4",
        "int8",
        "fp8",
        "fp8-block",
        "mxfp6",
        "nf4",
        "q4_k",
        "fixed",
        "tiered",
    )
    for form in ("stored", "xla")[: 1 if name in LOSSLESS else 2]
    for rows in (1, 16, 512)
]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "form", "rows", "function"),
    [*CASES, *(pytest.param(*case, marks=pytest.mark.thorough) for case in MORE)],
)
@pytest.mark.sampled(3)
def test_memory_analysis_for_sm_80(name, form, rows, function):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for

    w = shape_of(name, form)
    compiled = compile_for(80, function, jax.ShapeDtypeStruct((rows, w.shape[0]), jnp.bfloat16), w)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * math.prod(w.shape) / 4


@pytest.mark.kernel
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_sharded_weight_is_tiled_and_not_gathered(axis):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import offline_devices

    mesh = jax.sharding.Mesh(offline_devices(2, 80), "a")

    def placed(leaf):
        spec = [None] * leaf.ndim
        if leaf.ndim >= -axis:
            spec[axis] = "a"
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )

    x = jax.ShapeDtypeStruct((16, INPUTS), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
    compiled = jax.jit(matmul).lower(x, jax.tree.map(placed, shape_of("nvfp4", "xla"))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= INPUTS * OUTPUTS / 4  # of its own half
    assert not re.search(r"u32\[.* all-gather", compiled.as_text())


@pytest.mark.parametrize("form", ["stored", "xla"])
def test_a_tpu_is_given_no_larger_float_array(form):
    """Its lowering needs no TPU compiler, and so gives shapes but no memory analysis."""
    x = jax.ShapeDtypeStruct((16, INPUTS), jnp.bfloat16)
    traced = jax.jit(matmul).trace(x, shape_of("nvfp4", form))
    shapes = re.findall(
        r"tensor<([\dx]+)x(?:bf16|f32)>", traced.lower(lowering_platforms=("tpu",)).as_text()
    )
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) <= INPUTS * OUTPUTS // 8


@pytest.mark.parametrize(
    ("name", "form", "rows"),
    [
        ("nvfp4", "xla", 1),
        ("int4", "stored", 5),
        ("fp8-block", "transposed", 5),
        (nf.get_scheme("int4", block="tensor"), "transposed", 5),
        ("fixed", "stored", 5),
        ("tiered", "transposed", 1),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_the_tiles_make_the_whole_product(name, form, rows, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(xla, "_TILE_WEIGHTS", 1)
    dense, x = normal(328, 300).astype(jnp.bfloat16), normal(rows, 300)
    w, stored = (weight(name, each, dense) for each in (form, form.replace("xla", "stored")))
    values = np.float64(stored if isinstance(stored, nf.QArray) else nf.lossless.decompress(stored))
    assert relative_error(matmul(x, w), x @ values) < 1e-6
    assert relative_error(gradient(x, w), np.ones((rows, 328)) @ values.T) < 1e-6
