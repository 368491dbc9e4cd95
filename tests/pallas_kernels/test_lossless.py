"""The lossless kernels: interpreted, and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops.layouts import lossless_tiles
from pallas_kernels.weight_only import lossless_layout as packing
from pallas_kernels.weight_only.config import Config
from tests.lossless.samples import weights
from tests.support import EVERYWHERE, normal, relative_error


def tiles(w):
    c = nf.lossless.compress(w, "fixed")
    assert c.layout == "fixed"
    return jax.jit(lossless_tiles.of)(c.T)


def test_the_layout_keeps_every_pattern():
    w = weights(100, 600)
    w[3, :3] = np.inf, np.nan, 1e-40
    packed = tiles(w)
    unpacked = jax.jit(packing.unpack, static_argnums=0)(packed.layout, packed.data, packed.patches)
    np.testing.assert_array_equal(unpacked[:100, :600], w.view(np.uint16))


@pytest.mark.usefixtures("no_race")
@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("mma", [pytest.param(False, marks=pytest.mark.hopper), True])
def test_bit_identical_to_the_same_kernel_fed_plain_bf16(mma, interpret):
    shape = (60, 300) if interpret else (8448, 4000)
    config = Config(mma=mma) if interpret else Config(2, split=2, mma=mma)
    w = (0.02 * normal(*shape)).astype(jnp.bfloat16)
    w[:8] = weights(8, shape[1])  # more patches than a header holds
    x = jnp.asarray(normal(3, shape[1], seed=1), jnp.bfloat16)
    plain = lossless_tiles.LosslessTiles(
        packing.pack_bf16(w.view(np.uint16)), None, packing.LosslessLayout("bf16"), *shape[::-1]
    )
    expected = lossless_tiles.kernel_product(x, plain, config, interpret)
    assert relative_error(expected, np.float64(x) @ w.astype(float).T) < 2**-8
    actual = lossless_tiles.kernel_product(x, tiles(w), config, interpret)
    np.testing.assert_array_equal(actual, expected)
