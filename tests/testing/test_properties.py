"""Rounding keeps within the bounds, for whatever the strategies draw."""

from typing import get_args

import jax
import jax.numpy as jnp
from hypothesis import given, settings
from hypothesis import strategies as st

import numfmt as nf
from numfmt import testing
from numfmt.formats.rounding import Rounding

MODES = st.sampled_from(get_args(Rounding))


def key_for(mode):
    return jax.random.key(0) if mode == "stochastic" else None


@given(
    testing.formats(), MODES, st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]), st.data()
)
def test_any_format(fmt, mode, dtype, data):
    x = data.draw(testing.tensors((256,), dtype, finite=False))
    rounded = nf.round_to(x, fmt, mode, key=key_for(mode))
    testing.assert_within_format_bound(rounded, x, fmt, mode)


@settings(max_examples=15)
@given(testing.schemes(), testing.shapes(), st.sampled_from([jnp.float32, jnp.bfloat16]), st.data())
def test_any_scheme(scheme, shape, dtype, data):
    axis = data.draw(st.integers(-max(len(shape), 1), -1))
    for _ in range(4):  # they share a compilation
        w = data.draw(testing.tensors(shape, dtype, finite=False))
        testing.assert_within_scheme_bound(nf.quantize(w, scheme, axis), w, scheme, axis)
