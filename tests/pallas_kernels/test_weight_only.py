"""The weight-only kernels: interpreted, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import numfmt as nf
from pallas_kernels.weight_only.config import Config
from pallas_kernels.weight_only.layout import FLOAT_KINDS, Layout, pack, unpack
from tests.support import EVERYWHERE, here, normal

pytestmark = pytest.mark.usefixtures("no_race")
NVFP4 = Layout("nvfp4")
LAYOUTS = [
    *(Layout(kind, lookup) for kind in FLOAT_KINDS for lookup in (False, True)),
    Layout("int4"),
    Layout("int4", int4_group=32, float16_scales=True),
    Layout("int8"),
    Layout("nf4"),
]


def name(value):
    return value.kind + "-table" * value.lookup if isinstance(value, Layout) else None


def values(layout, codes, terms):
    """By way of ml_dtypes, in float64."""
    if layout.group is None:
        return codes.view(np.int8 if layout.kind == "int8" else ml_dtypes.float8_e4m3fn).astype(
            float
        )
    terms = terms.repeat(layout.group, 1)[:, : codes.shape[1]]
    if layout.kind == "nf4":
        table, scale = np.array(nf.get_format("nf4").values), terms.view(np.float32)
        entry, scale = (each.astype(jnp.bfloat16).astype(float) for each in (table[codes], scale))
        return (entry * scale).astype(jnp.bfloat16).astype(float)
    if layout.kind == "int4":
        scale = terms.astype(np.uint16).view(np.float16 if layout.float16_scales else jnp.bfloat16)
        exact = (codes - (terms >> 16 & 15).astype(float)) * scale.astype(jnp.bfloat16).astype(
            float
        )
        return exact.astype(jnp.bfloat16).astype(float)
    scale = terms.view(
        ml_dtypes.float8_e4m3fn if layout.kind == "nvfp4" else ml_dtypes.float8_e8m0fnu
    )
    return codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scale.astype(float)


def random_weight(layout, inputs, outputs):
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 16**layout.planes, (outputs, inputs), np.uint8)
    if layout.group is None:
        return np.where(codes & 127 == 127, 0, codes) if layout.kind == "fp8" else codes, None
    shape = outputs, -(-inputs // layout.group)
    if layout.kind == "nf4":
        return codes, normal(*shape).view(np.uint32)
    if layout.kind != "int4":
        return codes, rng.integers(
            *((0, 127) if layout.kind == "nvfp4" else (120, 130)), shape, np.uint8
        )
    scales = normal(*shape).astype(np.float16 if layout.float16_scales else jnp.bfloat16)
    return codes, (rng.integers(0, 16, shape, np.uint32) | 0x4300) << 16 | scales.view(np.uint16)


def multiply(x, layout, weight, config, interpret):
    from pallas_kernels.weight_only import kernel

    tiles = jax.jit(functools.partial(pack, layout))(*weight)
    scale = np.linspace(1, 2, 64 * tiles.shape[1], dtype=np.float32)
    y = kernel.matmul(
        jnp.asarray(x, jnp.bfloat16), tiles, scale, layout, here(config, interpret), interpret
    )
    return (np.asarray(y).astype(float) / scale)[:, : len(weight[0])]


def check_product(layout, rows, inputs, outputs, config, interpret):
    x, weight = normal(rows, inputs).astype(jnp.bfloat16), random_weight(layout, inputs, outputs)
    expected = x.astype(float) @ values(layout, *weight).T
    actual = multiply(x, layout, weight, config, interpret)
    np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=1e-4 * expected.std())


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
def test_the_layout_keeps_every_value_and_adds_no_bytes(layout):
    weight = random_weight(layout, 512, 128)
    tiles = jax.jit(functools.partial(pack, layout))(*weight)
    assert tiles.nbytes == weight[0].size * layout.planes // 2 + getattr(weight[1], "nbytes", 0)
    unpacked = jax.device_get(jax.jit(unpack, static_argnums=(0, 2, 3))(layout, tiles, 128, 512))
    np.testing.assert_array_equal(values(layout, *unpacked), values(layout, *weight))


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize(
    ("layout", "rows", "inputs", "outputs", "config"),
    [
        pytest.param(NVFP4, 1, 1024, 64, Config(stages=2), marks=pytest.mark.compiler),
        (Layout("nvfp4", lookup=True), 5, 576, 100, Config(warpgroups=2, stages=2)),
        (Layout("mxfp4"), 20, 776, 64, Config(split=3)),
        (Layout("fp8"), 130, 256, 64, Config()),
        (Layout("int8"), 64, 200, 64, Config()),
        (Layout("int4"), 3, 320, 64, Config()),
        (Layout("int4", int4_group=32, float16_scales=True), 8, 256, 64, Config()),
        (Layout("nf4"), 2, 1100, 100, Config(stages=3, tiles=2, mma=True)),
        (Layout("fp8"), 70, 600, 64, Config(split=2, mma=True)),
        (Layout("mxfp4"), 24, 256, 64, Config(mma=True)),
    ],
    ids=name,
)
@pytest.mark.sampled(5)
def test_product_matches_float64(layout, rows, inputs, outputs, config, interpret):
    check_product(layout, rows, inputs, outputs, config, interpret)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
@pytest.mark.parametrize("mma", [False, True], ids=["default", "mma"])
def test_product_on_every_sm(layout, mma):
    for rows, config in (1, Config(2, 3, 5, mma=mma)), (300, Config(2, tiles=2, mma=mma)):
        check_product(layout, rows, 4096, 8448, config, interpret=False)


@pytest.mark.parametrize("interpret", EVERYWHERE)
def test_tiled_forms_are_bit_identical_to_the_untiled(interpret):
    x, weight = normal(2, 256), random_weight(NVFP4, 256, 512)
    plain = multiply(x, NVFP4, weight, Config(), interpret)
    for config in Config(tiles=2), Config(2, tiles=2), Config(4, tiles=2):
        np.testing.assert_array_equal(multiply(x, NVFP4, weight, config, interpret), plain)


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("kind", FLOAT_KINDS)
@pytest.mark.sampled(2)
def test_both_decoders_are_exact_on_every_pattern(kind, interpret):
    from pallas_kernels.weight_only import proof

    layout = Layout(kind)
    codes, terms = proof.every_pattern(layout)
    pairs = codes if terms is None else codes + 16 * terms.astype(int).repeat(layout.group, 1)
    assert len(np.unique(pairs)) == (256 if terms is None else 16 * 256)
    mma = here(Config(), interpret).mma
    assert proof.decoders_agree(kind, interpret, mma)
    expected = values(layout, codes, terms)
    # MXFP4's least and greatest scales leave bf16's normal range.
    normal_range = (pairs >= 2 * 16) & (pairs < 253 * 16) | (kind != "mxfp4")
    normal_range &= ~np.isnan(expected) | (not mma)
    actual = np.asarray(proof.decoded(pack(layout, codes, terms)[0], None, layout, mma, interpret))
    np.testing.assert_array_equal(actual[normal_range], expected[normal_range])


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("config", [Config(split=2), Config(mma=True)], ids=["default", "mma"])
def test_each_tile_of_rows_takes_its_owners_matrix(config, interpret):
    from pallas_kernels.weight_only import kernel

    layout, owners = Layout("int8"), np.array([2, -1, 0], np.int32)
    x, (codes, _) = normal(3, 5, 300).astype(jnp.bfloat16), random_weight(layout, 300, 3 * 64)
    tiles = jax.jit(jax.vmap(lambda codes: pack(layout, codes, None)))(codes.reshape(3, 64, 300))
    scale = np.exp(normal(3, 64))
    y = kernel.grouped_matmul(x, owners, tiles, scale, layout, here(config, interpret), interpret)
    weights = values(layout, codes, None).reshape(3, 64, 300) * scale[..., None]
    expected = x.astype(float) @ weights[owners].mT * (owners >= 0)[:, None, None]
    np.testing.assert_allclose(np.float64(y), expected, rtol=2**-8, atol=1e-4 * expected.std())


@pytest.mark.kernel
def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="up to 256 inputs"):
        multiply(normal(2, 300), NVFP4, random_weight(NVFP4, 256, 64), Config(), True)
