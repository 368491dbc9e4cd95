"""The XLA passes of a cast, against NumPy and `quantize`, and the words that they round with."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import numfmt as nf
from numfmt.training import passes
from numfmt.training.passes import Copy
from pallas_kernels.block_scaled.random import random_bits, seed_of
from tests.support import normal

E4M3, E2M1 = map(nf.get_format, ("e4m3", "e2m1"))
encoded = jax.jit(passes.encoded, static_argnums=1)


@pytest.mark.parametrize(("axis", "points"), [(0, 64), (1, 8)])
def test_stored_rows_are_rotated_by_the_hadamard_matrix(axis, points):
    x = normal(70, 21)
    copy = Copy(axis, E4M3, 0, "nearest_even", True, points, signs=0xA5C3_0F96_1234_D7E8)
    matrix = np.ones((1, 1))
    while len(matrix) < points:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    signs = [-1 if copy.signs >> i & 1 else 1 for i in range(points)]
    rows = np.pad(x if axis else x.T, [(0, 0), (0, -x.shape[axis] % points)])
    expected = (rows.reshape(-1, points) * signs) @ matrix / np.sqrt(points)
    actual = jax.jit(passes.stored_rows, static_argnums=1)(x, copy)
    np.testing.assert_allclose(actual, expected.reshape(rows.shape), atol=2e-6)


def test_maxima_codes_and_counts_are_those_of_numpy():
    x = normal(40, 9) ** 5
    x[3, 4] = -np.inf
    copies = (Copy(0, E4M3, 16, "nearest_even", False, marks_infinity=True),)
    (maxima,) = jax.jit(passes.maxima, static_argnums=1)(x, copies)
    blocks = np.pad(x.T, [(0, 0), (0, 8)]).reshape(9, 3, 16)
    np.testing.assert_array_equal(maxima, np.abs(blocks).max(-1))

    (codes,), statistics = encoded(x, copies, [np.float32(30)], [None])
    scaled = x.T * np.float32(30)
    expected = np.where(np.isinf(scaled), np.nan, scaled.clip(-448, 448))
    expected = expected.astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    counts = [(np.abs(scaled) > 464).sum(), (expected == 0).sum()]
    assert min(counts) > 1
    assert statistics.tolist() == [[np.inf, *counts]]


def test_a_matrix_and_its_shards_round_stochastically_as_quantize_does():
    x = normal(48, 44)
    key = jax.random.key(3)
    copies = tuple(Copy(axis, E2M1, 16, "stochastic", True) for axis in (1, 0))
    scheme = nf.Scheme(E2M1, block=16, scale_format="fp32")
    whole = [nf.quantize(x, scheme, c.axis, rounding="stochastic", key=key) for c in copies]
    steps = [whole[0]._scale[32:, 1:], whole[1]._scale[16:, 2:]]
    origin = np.array([32, 16, *x.shape], np.uint32)
    data, _ = encoded(x[32:, 16:], copies, steps, [seed_of(key)] * 2, origin)
    np.testing.assert_array_equal(data[0], whole[0].data[32:, 8:])
    np.testing.assert_array_equal(data[1], whole[1].data[16:, 16:])


def test_random_words_are_independent_across_strides_and_seeds():
    counters = np.arange(2**16, dtype=np.uint32)
    seed, other = (np.asarray(seed_of(jax.random.key(i))) for i in (0, 1))
    words = random_bits(seed, counters)
    partners = [random_bits(seed, counters + np.uint32(2**power)) for power in range(24)]
    for partner in [*partners, random_bits(other, counters)]:
        for shift in 0, 11, 17, 27:
            pairs = (words >> shift & 31) * 32 + (partner >> shift & 31)
            chi_square = np.square(np.bincount(pairs, minlength=1024) - 64).sum() / 64
            assert abs(chi_square - 1023) < 5 * np.sqrt(2 * 1023)
    np.testing.assert_array_equal(random_bits(jnp.asarray(seed), jnp.asarray(counters)), words)
