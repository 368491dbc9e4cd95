"""The NVFP4 kernel: interpreted, compiled for sm_90a, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels.weight_only import nvfp4
from pallas_kernels.weight_only.config import TILE_INPUTS, TILE_OUTPUTS, Config
from tests.support import EVERYWHERE, normal

pytestmark = pytest.mark.usefixtures("no_race")


def values(codes, scales):
    elements = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return elements * scales.astype(np.float64).repeat(16, 1)[:, : codes.shape[1]]


def random_weight(inputs, outputs):
    rng = np.random.default_rng(1)
    scales = rng.integers(0, 127, (outputs, -(-inputs // 16)), np.uint8)
    return rng.integers(0, 16, (outputs, inputs), np.uint8), scales.view(ml_dtypes.float8_e4m3fn)


def multiply(x, codes, scales, scale, config, interpret):
    from pallas_kernels.weight_only import kernel

    tiles = jax.jit(nvfp4.pack)(codes, scales)
    y = kernel.matmul(jnp.asarray(x, jnp.bfloat16), tiles, jnp.float32(scale), config, interpret)
    return np.asarray(y).astype(np.float64)[:, : len(codes)]


def check_product(rows, inputs, outputs, config, interpret):
    x, weight = normal(rows, inputs).astype(ml_dtypes.bfloat16), random_weight(inputs, outputs)
    expected = x.astype(np.float64) @ values(*weight).T * 0.375
    actual = multiply(x, *weight, 0.375, config, interpret)
    np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=1e-4 * expected.std())


def test_the_layout_keeps_every_value_and_adds_no_bytes():
    codes, scales = random_weight(512, 128)
    scales = np.resize(np.arange(256, dtype=np.uint8), scales.shape).view(scales.dtype)
    tiles = jax.jit(nvfp4.pack)(codes, scales)
    assert tiles.nbytes == codes.size // 2 + scales.size
    unpacked = jax.jit(nvfp4.unpack, static_argnums=(1, 2))(tiles, 128, 512)
    np.testing.assert_array_equal(values(*map(np.asarray, unpacked)), values(codes, scales))


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "config"),
    [
        (1, 1024, 64, Config(stages=2)),
        (5, 576, 100, Config(warpgroups=2, stages=2)),
        (20, 776, 64, Config(split=3)),
        (64, 256, 64, Config()),
    ],
)
def test_product_matches_float64_without_a_race(rows, inputs, outputs, config, interpret):
    check_product(rows, inputs, outputs, config, interpret)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 9, 64])
@pytest.mark.parametrize("config", [Config(), Config(4, 2, 1), Config(2, 3, 5)])
def test_product_on_every_sm(rows, config):
    check_product(rows, 4096, 8448, config, interpret=False)


@pytest.mark.parametrize("interpret", EVERYWHERE)
def test_every_code_times_every_scale_is_exact(interpret):
    # On a GPU, every code also visits every place in a word.
    shifts = range(1 if interpret else 16)
    codes = np.uint8([(np.arange(64) + shift) % 16 for shift in shifts]).repeat(256, 0)
    scales = (np.arange(len(codes))[:, None] + [0, 64, 128, 192]).astype(np.uint8)
    scales = np.where(scales[:, :1] & 127 == 127, 127, np.where(scales & 127 == 127, 0, scales))
    scales = scales.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
    actual = multiply(np.eye(64), codes, scales, 1, Config(), interpret)
    np.testing.assert_array_equal(actual, values(codes, scales).T)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("rows", "config"), [(1, Config()), (16, Config(2, 4, 2)), (64, Config(4))]
)
def test_machine_code_meets_the_instruction_budget(rows, config):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import machine_code
    from pallas_kernels.weight_only import kernel

    code = machine_code(
        functools.partial(kernel.matmul, config=config),
        jax.ShapeDtypeStruct((rows, 8192), jnp.bfloat16),
        jax.ShapeDtypeStruct((32, 448, nvfp4.TILE_WORDS), jnp.uint32),
        jax.ShapeDtypeStruct((), jnp.float32),
    )
    products = sum(n for op, n in code.main_loop.items() if op.startswith("HGMMA") and "BF16" in op)
    assert products == TILE_INPUTS // 16  # so the loop is exactly one tile
    assert code.main_loop.total() / (TILE_INPUTS * TILE_OUTPUTS / 128) <= 5
    assert code.spilled_bytes == 0
    assert not code.serialized


@pytest.mark.kernel
def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="1 to 64 bf16 rows"):
        multiply(normal(65, 256), *random_weight(256, 64), 1, Config(), True)
