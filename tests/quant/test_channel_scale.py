"""A tensor's channel scales stay with it through every operation."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from tests.support import normal, relative_error

X = normal(3, 64, seed=5)


def scaled(seed, scheme="int4"):
    """A rotated tensor with channel scales, and its values."""
    q = nf.ptq.rotated(normal(8, 64, seed=seed), nf.get_scheme(scheme, block=32), block=16)
    factors = jnp.exp(normal(64, seed=seed + 1)).astype(jnp.bfloat16)
    return dataclasses.replace(q, channel_scale=factors), np.float64(q) * np.float64(factors)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("scheme", ["int4", "q4_1"])
def test_products_apply_them(scheme, implementation):
    (q, values), (other, more) = scaled(0, scheme), scaled(2, scheme)
    for w in q.T, nf.prepare(q.T, implementation):
        assert relative_error(nf.matmul(X, w, implementation), X @ values.T) < 1e-4
    stack = nf.prepare(nf.stack([q, other]).mT, implementation)
    assert (
        relative_error(nf.matmul(X, stack, implementation), X @ np.stack([values, more]).mT) < 1e-4
    )


def test_they_follow_indexing_and_joining():
    (q, values), (other, more) = scaled(0), scaled(2)
    plain = dataclasses.replace(other, channel_scale=None)
    for ours, expected in [
        (q[2:5], values[2:5]),
        (q.reshape(2, 4, 64)[1], values[4:]),
        (nf.stack([q, other])[1], more),
        (nf.concatenate([q, plain]), np.concatenate([values, np.float64(plain)])),
        (nf.concatenate([q, other], 1), np.concatenate([values, more], 1)),
    ]:
        assert relative_error(nf.dequantize(ours), expected) < 1e-6
    assert q.nbytes == plain.nbytes + 2 * 64 and nf.error_report(values, q).sqnr_db > 100


def test_what_has_no_place_for_them_refuses():
    q = scaled(0)[0]
    with pytest.raises(ValueError, match="its own channel scales"):
        nf.prepare([q.T, q.T])
    with pytest.raises(ValueError, match="permuted, rotated or scaled"):
        q[:, :32]
