"""`dot_product_attention` against JAX's and float64, and under JAX's transformations."""

import functools
import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from tests.ops.attention_reference import CASES, Case, causal, in_float64, masks
from tests.support import normal, relative_error

BACK_ENDS = pytest.mark.parametrize("implementation", [None, "xla"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_the_xla_form_matches_float64(name):
    CASES[name].check("xla")


def along_positions(x):
    return nf.quantize(x, nf.get_scheme("int4", block=16), axis=1)


def across_heads(x):
    return nf.quantize(x.reshape(*x.shape[:2], -1), "int8").reshape(x.shape)


@pytest.mark.parametrize(
    "keys", [along_positions, across_heads, "q4_k", nf.Scheme("int8", block=(3, 8)), "posit16"]
)
@pytest.mark.sampled(1)
def test_what_the_kernel_does_not_read_runs_in_xla(keys):
    options = causal(380, 7, heads_first=isinstance(keys, nf.Scheme))
    case = Case(keys, "int8", 2, 384, options=options)
    case.check(None)
    with pytest.raises(ValueError, match="'native' cannot run: the kernel"):
        case.check("native")


def test_it_has_the_signature_of_jaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (nf.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs


@BACK_ENDS
def test_it_agrees_with_jax_on_every_argument(implementation):
    q, k, v = normal(7, 4, 16), *normal(2, 9, 2, 16, seed=1)
    k = nf.quantize(k, "int8")
    options = masks(4, 7, 9, scale=0.4, local_window_size=3, is_causal=True, return_residual=True)
    options |= {"query_seq_lengths": np.int32([6]), "key_value_seq_lengths": np.int32([5])}
    ours = nf.dot_product_attention(q, k, v, implementation=implementation, **options)
    theirs = jax.jit(lambda: jax.nn.dot_product_attention(q, nf.dequantize(k), v, **options))()
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-6, strict=True)


@BACK_ENDS
def test_unfilled_positions_may_hold_anything_but_a_nan_that_is_seen_shows(implementation):
    q, k = normal(2, 3, 2, 16), normal(2, 300, 1, 16, seed=1)
    expected = in_float64(q, k, k, **causal(140, 20))
    k[0, 143:] = k[1, 22:] = np.nan
    packed = jnp.asarray(k)
    found = nf.dot_product_attention(
        q, packed, packed, implementation=implementation, **causal(140, 20)
    )
    assert relative_error(found[0], expected[0]) < 1e-6 and np.isnan(found[1, 2]).all()


def test_bf16_queries_give_bf16():
    q, k = jnp.asarray(normal(1, 2, 2, 16), jnp.bfloat16), nf.quantize(normal(1, 9, 1, 16), "fp8")
    for implementation in None, "xla":
        found = nf.dot_product_attention(q, k, k, implementation=implementation)
        assert found.dtype == jnp.bfloat16 and relative_error(found, in_float64(q, k, k)) < 0.01


def test_gradients_are_those_of_jax():
    q, v, bias = normal(1, 3, 4, 16), normal(1, 200, 2, 16, seed=1), normal(4, 3, 200)
    k, lengths = nf.quantize(normal(1, 200, 2, 16, seed=2), "int4"), np.int32([150])

    def gradients(attend, k):
        def loss(q, v, bias, scale):
            return jnp.sin(attend(q, k, v, bias, scale=scale, key_value_seq_lengths=lengths)).sum()

        return jax.jit(jax.grad(loss, range(4)))(q, v, bias, 0.3)

    ours = gradients(nf.dot_product_attention, k)
    theirs = gradients(jax.nn.dot_product_attention, nf.dequantize(k))
    assert max(map(relative_error, ours, theirs)) < 1e-5


@BACK_ENDS
def test_vmap(implementation):
    q, k = normal(3, 2, 2, 4, 16), normal(3, 2, 140, 2, 16, seed=1)
    k = jax.vmap(lambda keys: nf.quantize(keys, "nvfp4"))(k)
    v, bias, offsets = k[0], normal(3, 1, 140), np.array([0, 70, 138])

    def attend(q, k, bias, offset):
        options = {"is_causal": True, "query_offset": offset, "implementation": implementation}
        return nf.dot_product_attention(q, k, v, bias, **options)

    found = jax.jit(jax.vmap(attend))(q, k, bias, offsets)
    for i, keys in enumerate(np.asarray(k)):
        assert (
            relative_error(found[i], in_float64(q[i], keys, v, bias[i], **causal(offsets[i])))
            < 2e-6
        )


@pytest.mark.compiler
@pytest.mark.parametrize("form", ["native", "xla", "gradient"])
def test_no_dense_copy_of_the_cache_is_made(form):
    shape = 1, 8192, 4, 64
    cache = jax.eval_shape(lambda: nf.quantize(jnp.zeros(shape), "int4"))

    def attend(q, k, v, length):
        options = {"implementation": "xla" if form == "xla" else None}
        return nf.dot_product_attention(q, k, v, key_value_seq_lengths=length, **options).sum()

    function = jax.jit(jax.grad(attend) if form == "gradient" else attend)
    memory = function.lower(normal(1, 1, 8, 64), cache, cache, 5).compile().memory_analysis()
    dense_keys = 4 * np.prod(shape)
    assert memory.temp_size_in_bytes < dense_keys / (100 if form == "native" else 2)


@pytest.mark.slow
@pytest.mark.usefixtures("native")
def test_results_do_not_depend_on_threads_or_devices(pytestconfig):
    def digest(*arguments, **settings):
        command = [sys.executable, "-m", "tests.ops.attention_on_devices", *arguments]
        return subprocess.check_output(
            command, cwd=pytestconfig.rootpath, env=os.environ | settings
        )

    assert digest("sharded") == digest("one thread") != b""


ONES = jnp.ones((2, 3, 4, 8))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value": ONES[:, :2]}, ValueError, "value has shape"),
        ({"query": ONES[:1]}, ValueError, "differ in batch or head_dim"),
        ({"query": ONES[:, :, :3]}, ValueError, "must be a multiple"),
        ({"query": ONES[None]}, ValueError, "use vmap"),
        ({"key": ONES.astype(int)}, TypeError, "must hold floats"),
        ({"mask": ONES[0, 0, 0, :3]}, TypeError, "an additive one is a bias"),
        ({"bias": ONES}, ValueError, "does not broadcast"),
        ({"key_value_seq_lengths": np.ones(3, int)}, ValueError, "the batch has 2"),
        ({"query_seq_lengths": 1.5}, TypeError, "must hold integers"),
        ({"query_offset": 1}, ValueError, "has no effect"),
        ({"soft_cap": 0}, ValueError, "positive"),
        ({"scale": ONES}, ValueError, "one number"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "a pair"),
        ({"implementation": "cudnn"}, ValueError, "cuDNN is in jax.nn"),
    ],
)
def test_what_does_not_fit_is_refused(changes, error, message):
    attend = functools.partial(nf.dot_product_attention, query=ONES, key=ONES, value=ONES)
    with pytest.raises(error, match=message):
        attend(**changes)
