import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import numfmt as nf
from numfmt.lossless import compress, decompress
from numfmt.testing import assert_bit_identical, shapes, tensors
from tests.lossless.samples import LAYOUTS, weights
from tests.support import normal, relative_error


@LAYOUTS
@pytest.mark.compiler
def test_every_pattern_comes_back(layout):
    w = normal(1024, 1024).astype(jnp.bfloat16)
    w.flat[::16] = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    c = compress(w, layout)
    assert c.layout != "raw"
    assert_bit_identical(jax.jit(decompress)(c), w)
    assert_bit_identical(decompress(c.T), w.T)


@pytest.mark.parametrize("exponent", [-125, 125])
@LAYOUTS
def test_the_ends_of_the_range(layout, exponent):
    w = (normal(64, 256).astype(float) * 2.0**exponent).astype(jnp.bfloat16)
    assert_bit_identical(decompress(compress(w, layout)), w)


@settings(max_examples=12)
@given(tensors(shapes(sides=[0, 1, 3, 30, 100, 1553]), jnp.bfloat16, finite=False), st.booleans())
@example(normal(2, 30, 100).astype(jnp.bfloat16), True)
@example(normal(3, 1553).astype(jnp.bfloat16), True)
def test_any_tensor(w, tiered):
    c = compress(w, "tiered" if tiered else "fixed")
    assert c.shape == w.shape and c.nbytes <= w.nbytes + 4
    assert_bit_identical(decompress(c), w)


HOSTILE = {
    "random bits": np.random.default_rng(0)
    .integers(0, 2**16, (64, 256), np.uint16)
    .view(jnp.bfloat16),
    "a constant": np.full((64, 256), 3),
    "half zeros": normal(64, 256) * (normal(64, 256, seed=1) > 0),
    "a row of outliers": normal(64, 256) * np.where(np.arange(64)[:, None] == 7, 1e20, 1),
}


@LAYOUTS
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_data_stays_exact_and_never_grows(name, layout):
    w = HOSTILE[name].astype(jnp.bfloat16)
    c = compress(w, layout)
    assert_bit_identical(decompress(c), w)
    assert c.nbytes == w.nbytes + 4 if name == "random bits" else c.bits_per_weight < 14


@LAYOUTS
def test_layers_stack_and_scan(layout):
    ws = [weights(64, 128, seed=0), normal(64, 128).astype(jnp.bfloat16)]
    stacked = nf.lossless.stack([compress(w, layout).T for w in ws])
    assert_bit_identical(decompress(stacked), np.stack(ws).swapaxes(1, 2))
    x = normal(1, 128, seed=3)
    expected = [x @ w.astype(float).T for w in ws]
    assert relative_error(jax.lax.map(lambda c: nf.matmul(x, c), stacked), expected) < 1e-6
    assert relative_error(nf.matmul(x, stacked), expected) < 1e-6


def test_capacity_and_mistakes():
    assert compress(weights(64, 128), capacity=500).capacity == 500
    with pytest.raises(ValueError, match="capacity of at least"):
        compress(weights(64, 128), capacity=5)
    with pytest.raises(TypeError, match="bfloat16, not float16"):
        compress(np.ones(4, np.float16))
    with pytest.raises(ValueError, match="unknown layout"):
        compress(weights(8, 8), "huffman")
    assert compress(weights(64, 512), "auto").layout == "tiered"


@LAYOUTS
@pytest.mark.parametrize(("rows", "transposed"), [(1, True), (3, True), (1, False)])
@pytest.mark.sampled(3)
def test_matmul_and_its_gradient(layout, rows, transposed):
    w = weights(701, 1600)  # two lanes, and two tiles that overlap
    c, dense = compress(w, layout), w.astype(float)
    assert c.layout == layout
    c, dense = (c.T, dense.T) if transposed else (c, dense)
    x, dy = normal(rows, len(dense), seed=1), normal(rows, dense.shape[1], seed=2)
    for w in c, nf.prepare(c):  # XLA's forms, and then the default's
        y, pull_back = jax.vjp(functools.partial(nf.matmul, w=w), x)
        np.testing.assert_allclose(y, x @ dense, rtol=1e-4, atol=2e-3)
        assert relative_error(pull_back(dy)[0], dy @ dense.T) < 1e-6


@pytest.mark.usefixtures("native")
def test_prepared_tiered_weights_stay_small_and_stack():
    ws = [(normal(128, 1024, seed=seed) / 50).astype(jnp.bfloat16) for seed in (0, 1)]
    stacked, x = nf.lossless.stack([compress(w, "tiered").T for w in ws]), normal(2, 1024)
    prepared = nf.prepare(stacked)
    assert prepared.nbytes < 1.01 * stacked.nbytes < 11 / 16 * 2 * ws[0].nbytes
    for w in prepared, jax.jit(nf.prepare)(stacked):
        assert relative_error(nf.matmul(x, w), [x @ w.astype(float).T for w in ws]) < 1e-6


@LAYOUTS
@pytest.mark.compiler
def test_one_row_builds_no_dense_matrix(layout):
    w = normal(1024, 1024).astype(jnp.bfloat16)
    compiled = jax.jit(nf.matmul).lower(normal(1, 1024), compress(w, layout).T).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.55 * w.nbytes


def test_entropy_by_field():
    w = np.array([1, -1, 2, -2, 1.5, -1.5, 3, -3], jnp.bfloat16)
    assert nf.lossless.entropy(w) == (1, 1, 1, 3, 9)
    assert nf.lossless.entropy(w.astype(jnp.float8_e4m3fn)).floor == 5
    assert nf.lossless.exponent_entropy(normal(512, 512).astype(jnp.bfloat16)) == pytest.approx(
        2.55, abs=0.02
    )
    assert 3.7 < nf.lossless.entropy(nf.quantize(normal(64, 64), "nf4")).whole < 4


def test_auto_picks_the_layout_that_every_gpu_has_a_kernel_for(monkeypatch):
    card = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA GeForce RTX 4090")
    monkeypatch.setattr("numfmt.lossless.encoding.likely_device", lambda _: card)
    assert compress(weights(64, 512), "auto").layout == "fixed"
