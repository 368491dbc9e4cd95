"""Weights with offsets or nested scales: their sizes once prepared, and their products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.checkpoints.conventions import ggml_blocks
from numfmt.ops import shards
from numfmt.ops.prepared import columns
from numfmt.quant.scheme import GGML_SCHEMES
from tests.support import normal, relative_error

pytestmark = pytest.mark.usefixtures("native")
OWN_SCHEMES = {
    "signed multiples": nf.get_scheme("q4_k", nested=nf.get_scheme("q8_0", block=4)),
    "three blocks": nf.get_scheme("q6_k", nested=nf.get_scheme("q8_0", block=3)),
    "nested offsets": nf.get_scheme("q4_k", nested=nf.get_scheme("q5_1", block=8)),
    "nested floats": nf.get_scheme("nf4", nested=nf.get_scheme("q8_0", block=4)),
    "padded blocks": nf.get_scheme("q4_k", block=24),
    "one block": nf.get_scheme("q4_k", block=512),
    "eight bits": nf.Scheme("uint8", block=32, offsets=True),
    "whole table": nf.get_scheme("iq4_nl", offsets=True),
}


@functools.cache
def from_random_bytes(name, outputs=40, inputs=512):
    """Every code and multiple occurs, and no fp16 number is over 2."""
    pieces = ggml_blocks.BLOCKS[name.upper()]
    scheme = GGML_SCHEMES[name]
    blocks = inputs // (256 if scheme.nested else scheme.block)
    shape = outputs, blocks, max(each.bytes.stop for each in pieces)
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for each in pieces:
        if each.part in ("d", "min"):
            data[..., each.bytes] &= 0xBF
    return ggml_blocks.from_bytes(name.upper(), data.reshape(outputs, -1))


@pytest.mark.parametrize("name", [*GGML_SCHEMES, "mxfp4", "nvfp4"])
def test_a_prepared_gguf_type_is_within_5_percent_of_its_size(name):
    q = jax.eval_shape(lambda: nf.quantize(jnp.zeros((256, 512)), name).T)
    assert jax.eval_shape(lambda q: nf.prepare(q, "native"), q).nbytes <= 1.05 * q.nbytes


def check_products(q):
    """Each back end reads both layouts, and so do lookups and gradients."""
    exact = np.float64(nf.dequantize(q))
    x = normal(6, len(exact), seed=1) + 1
    x[0] = np.rint(8 * x[0])
    in_bytes = nf.QArray.from_codes(np.int8(x[:1]), np.ones((1, 1), np.float32), "int8")

    @jax.jit
    def run(q, x):
        native, xla = nf.prepare(q, "native"), nf.prepare(q, "xla")
        ours = [nf.matmul(x[:1], native, "native"), nf.matmul(x, xla, "native")]
        ours.append(nf.matmul(in_bytes, native, "native"))
        plain = [nf.matmul(x[:1], xla, "xla"), nf.matmul(x, native, "xla")]
        gradient = jax.grad(lambda x: nf.matmul(x, native).sum())(x[0])
        return ours, plain, gradient, columns(native, jnp.array([-1, 3]))

    ours, plain, gradient, looked_up = run(q, x)
    assert all(relative_error(y, x[: len(y)] @ exact) < 6e-5 for y in ours)
    assert all(relative_error(y, x[: len(y)] @ exact) < 2e-6 for y in plain)
    assert relative_error(gradient, exact.sum(1)) < 2e-6
    assert relative_error(looked_up, exact.T[[-1, 3]]) < 1e-7


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "q4_1", "iq4_xs"])
@pytest.mark.sampled(2)
def test_gguf_types_match_float64(name):
    check_products(from_random_bytes(name).T)


@pytest.mark.parametrize("name", OWN_SCHEMES)
@pytest.mark.sampled(2)
def test_other_schemes_match_float64(name):
    check_products(nf.quantize(normal(37, 300), OWN_SCHEMES[name]).T)


@pytest.mark.kernel
def test_gpu_kernels_take_nested_scales_and_refuse_offsets():
    q = nf.quantize(normal(64, 256), OWN_SCHEMES["nested floats"]).T
    looked_up = jax.jit(lambda q: columns(nf.prepare(q, "interpret"), jnp.arange(3)))(q)
    np.testing.assert_array_equal(looked_up, nf.dequantize(q).T[:3])
    with pytest.raises(ValueError, match="no offsets"):
        nf.prepare(from_random_bytes("q4_1").T, "interpret")


def test_a_product_is_one_kernel_call():
    w = nf.prepare(from_random_bytes("q4_k").T)
    text = jax.jit(nf.matmul).lower(jnp.ones((1, 512)), w).as_text()
    assert text.count("custom_call @numfmt") == 1


def test_stacks_and_weights_side_by_side():
    q = from_random_bytes("q4_k")
    exact, x = np.float64(nf.dequantize(q)), normal(2, 512)
    stacked = nf.matmul(x, nf.prepare(q.reshape(2, 20, 512).mT))
    assert relative_error(stacked, x @ exact.reshape(2, 20, 512).mT) < 6e-5
    joined = nf.matmul(x, nf.prepare([nf.prepare(q.T), q.T]))
    assert relative_error(joined, np.tile(x @ exact.T, 2)) < 6e-5


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_share_of_a_layout_is_that_part_of_the_matrix(implementation):
    q = from_random_bytes("q4_k", outputs=64)
    layout = nf.prepare(q.T, implementation)._layout
    leaves, structure = jax.tree.flatten(layout)
    every_name, units = shards.dimensions(layout)
    assert units["k"] == 2  # super-blocks
    for index, names in enumerate(every_name):
        for axis, name in enumerate(names.split()):
            if name != "_":
                leaves[index] = jnp.split(leaves[index], 2, axis)[1]
    values = jax.jit(lambda w: w.share(2, 2).unpacked(0, 32).values())(structure.unflatten(leaves))
    assert relative_error(values, nf.dequantize(q)[32:, 256:]) < 1e-7


def test_outputs_that_cancel_are_refined():
    half = from_random_bytes("q4_k")
    q = nf.concatenate([half, half], 1).T
    large = 100 * normal(1, 512)
    x = np.hstack([large, normal(1, 512, seed=1) - large])
    assert relative_error(nf.matmul(x, nf.prepare(q)), x @ np.float64(nf.dequantize(q))) < 1e-4


def test_a_block_that_is_not_finite_spoils_only_its_column():
    w = normal(40, 512)
    w[3, 300] = np.inf
    y = nf.matmul(normal(1, 512), nf.prepare(nf.quantize(w, "q4_k").T))
    np.testing.assert_array_equal(np.isnan(y[0]), np.arange(40) == 3)
