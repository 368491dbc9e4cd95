"""The attention kernels against float64, and a decoder's one call against its separate steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.llm.layers import attention, backward, cache
from numfmt.llm.layers.channels import Channels
from numfmt.llm.rope import Rope
from tests.ops.attention_reference import CASES, in_float64
from tests.support import normal, relative_error

pytestmark = pytest.mark.usefixtures("native")
YARN = Rope(kind="yarn", factor=4.0, partial_rotary_factor=0.75)
# The scheme, length, start, the cache's capacity, window, width and RoPE.
STEPS = {
    "plain decode": (None, 1, 37, 38, None, 80, Rope()),
    "no cache": (None, 35, 0, None, 11, 16, None),
    "int4 decode": (nf.get_scheme("int4", block=16), 1, 270, 300, None, 48, YARN),
    "nvfp4 prefill": ("nvfp4", 40, 50, 90, 70, 32, Rope()),
}


def run_small():
    """For another build of the kernels."""
    for name in CASES:
        test_attention_matches_float64(name)
    for name in STEPS:
        test_one_call_matches_the_steps(name)
    test_the_backward_pass_matches_jaxs(9)


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_float64(name):
    CASES[name].check("native")


def step_in(form, operands, window):
    return jax.jit(functools.partial(form, scoring=attention.Scoring(2, 0.2, window)))(*operands)


@functools.cache
def in_steps(name):
    scheme, length, start, capacity, window, width, rope = STEPS[name]
    past = capacity and tuple(jnp.asarray(normal(2, 2, 2, capacity, width, seed=1)))
    channels = None
    if scheme:
        past = tuple(cache._quantized(each, nf.get_scheme(scheme)) for each in past)
        channels = Channels(jnp.exp(normal(2, 5, width, seed=3) / 4), rope, 16, True)
    rotations = rope and rope.rotations(start + jnp.arange(length), width)
    operands = normal(2, length, 8, width), rotations, past, jnp.int32(start), channels
    form = functools.partial(attention.in_steps, implementation="xla")
    return operands, step_in(form, operands, window)


@pytest.mark.parametrize("name", STEPS)
def test_one_call_matches_the_steps(name):
    operands, (expected, expected_cache) = in_steps(name)
    mixed, longer = step_in(attention.in_one_call, operands, STEPS[name][4])
    assert relative_error(mixed, expected) < 2e-6
    for ours, theirs in zip(longer or (), expected_cache or (), strict=True):
        assert relative_error(ours, theirs) < 2e-7


@pytest.mark.parametrize("left", [9, 2**20])
def test_the_backward_pass_matches_jaxs(left):
    q, cotangent = normal(2, 2, 72, 6, 48)
    k, v = normal(2, 2, 2, 72, 48, seed=1)

    def in_jax(q, k, v):
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        return jax.nn.dot_product_attention(q, k, v, scale=1.0, local_window_size=(left, 0))

    def gradients(attend):
        return jax.jit(lambda *qkv: jax.vjp(attend, *qkv)[1](cotangent))(q / 4, k, v)

    found = gradients(lambda *qkv: backward.causal_attention(*qkv, left))
    for ours, theirs in zip(found, gradients(in_jax), strict=True):
        assert relative_error(ours, theirs) < 2e-6


def test_a_nan_code_is_not_read_as_a_number():
    codes = np.full((1, 3, 1, 16), 0x38, np.uint8)
    codes[0, 2, 0, 5] = 0xFF
    values = nf.QArray.from_codes(codes, np.ones((1, 3, 1, 1), np.float32), "fp8")
    operands = normal(1, 1, 1, 16), normal(1, 3, 1, 16), values
    found = nf.dot_product_attention(*operands, implementation="native")
    np.testing.assert_allclose(found, in_float64(*operands), 1e-6)
    assert np.isnan(found).sum() == 1
