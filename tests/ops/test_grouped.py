"""Products for experts, in the form that each platform takes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from numfmt.ops.grouped import by_groups, summed_by_groups
from numfmt.ops.scaled import xla_product
from tests.ops.accelerators import cast, dots, lowered, take_branch, values
from tests.support import normal, relative_error

# Group 1 is empty, and there are more tiles than one batch takes.
GROUPS = 3
OWNERS = np.array([0, 0, 0, 2, 2, 2, 2, 2], np.int32)
USED = np.arange(8) < 7
PLATFORMS = "cpu", "cuda", "tpu"
SLOW = "int8", "nvfp4", "mxfp8", "fp8-128", "int4", "bfloat16", "float32"
SCHEMES = ["fp8", *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOW)]


def stack(x, scheme, axis):
    return jax.vmap(lambda matrix: cast(matrix, scheme, axis))(x)


def row_operands(scheme):
    x = normal(8, 16, 256) * USED[:, None, None]
    w = normal(GROUPS, 256, 24, seed=1) * np.float32([1, 1e3, 1e-3])[:, None, None]
    return stack(x, scheme, 1), stack(w, scheme, 0)


def sum_operands(scheme, shared, height=32):
    x, dy = normal(8, 16, height), normal(8, height, 24, seed=1)
    if shared:  # The same extreme in each row gives a group's tiles the same scales.
        x[:, :, 0] = dy[:, 0] = 8 + OWNERS[:, None]
    return stack(x * USED[:, None, None], scheme, 1), stack(dy * USED[:, None, None], scheme, 0)


def rows(a, b, owners=OWNERS, used=USED):
    return by_groups(a, b, jnp.asarray(owners), jnp.asarray(used), xla_product)


def sums(a, b, shared, owners=OWNERS, used=USED):
    owners, used = jnp.asarray(owners), jnp.asarray(used)
    return summed_by_groups(a, b, owners, used, GROUPS, xla_product, shared)


def expected_sums(a, b):
    products = values(a) @ values(b)
    return np.stack([products[USED & (group == OWNERS)].sum(0) for group in range(GROUPS)])


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_tile_meets_its_own_expert(scheme, platform, monkeypatch):
    take_branch(monkeypatch, platform)
    a, b = row_operands(scheme)
    y = jax.jit(lambda a, b: rows(a, b))(a, b)
    expected = values(a) @ values(b)[OWNERS]
    assert max(map(relative_error, y[:7], expected[:7])) < 1e-6 and not y[7].any()


@pytest.mark.parametrize(
    ("platform", "shared"), [("cpu", False), ("cuda", False), ("tpu", False), ("tpu", True)]
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_expert_gets_the_sum_of_its_tiles(scheme, platform, shared, monkeypatch):
    take_branch(monkeypatch, platform)
    a, b = sum_operands(scheme, shared)
    y = jax.jit(lambda a, b: sums(a, b, shared))(a, b)
    assert relative_error(y, expected_sums(a, b)) < 1e-6 and not y[1].any()


def test_a_block_as_long_as_a_tile_is_not_taken_as_shared(monkeypatch):
    take_branch(monkeypatch, "tpu")
    a, b = sum_operands("fp8-128", shared=False)
    assert relative_error(sums(a, b, shared=True), expected_sums(a, b)) < 1e-6


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.thorough
def test_nan_stays_with_its_expert(platform, monkeypatch):
    """A TPU's form cannot be checked here, where a ragged dot multiplies NaN by masked rows."""
    take_branch(monkeypatch, platform)
    w = normal(GROUPS, 256, 24)
    w[2] = np.nan
    y = rows(row_operands("fp8")[0], stack(w, "fp8", 0))
    np.testing.assert_array_equal(np.isnan(y).any((1, 2)), USED & (OWNERS == 2))


@pytest.mark.parametrize(
    ("scheme", "types"),
    [
        ("fp8", "f8E4M3FN f8E4M3FN {}f32"),
        pytest.param("int8", "i8 i8 {}i32", marks=pytest.mark.thorough),
        pytest.param("nvfp4", "bf16 bf16 {}f32", marks=pytest.mark.thorough),
    ],
)
def test_accelerators_get_narrow_grouped_products(scheme, types):
    operands = jax.eval_shape(lambda: (row_operands(scheme), sum_operands(scheme, True)))

    def both(for_rows, for_sums):
        return rows(*for_rows), sums(*for_sums, True)

    tpu, gpu = (lowered(platform, both, *operands) for platform in ("tpu", "cuda"))
    assert dots(tpu, "ragged_dot") == [types.format("i32 ")] * 2 and not dots(tpu)
    assert set(dots(gpu)) == {types.format("")} and not dots(gpu, "ragged_dot")


@pytest.mark.parametrize(
    "platform", [None, *(pytest.param(name, marks=pytest.mark.thorough) for name in PLATFORMS[1:])]
)
def test_both_work_under_vmap_scan_and_shard_map(platform, monkeypatch):
    if platform:
        take_branch(monkeypatch, platform)
    (a, w), (x, dy) = row_operands("fp8"), sum_operands("fp8", True)

    def both(used):
        return rows(a, w, used=used), sums(x, dy, True, used=used)

    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def local(used):
        return jax.lax.map(jax.vmap(both), used)

    y, total = local(np.stack([USED, np.zeros_like(USED)])[None])
    assert relative_error(y[0, 0], values(a) @ values(w)[OWNERS]) < 1e-6
    assert relative_error(total[0, 0], expected_sums(x, dy)) < 1e-6
    assert not y[0, 1].any() and not total[0, 1].any()


@pytest.mark.kernel
@pytest.mark.thorough
def test_a_gpu_multiplies_each_tile_once():
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for

    a, b = jax.eval_shape(
        lambda: (stack(jnp.ones((8, 128, 128)), "fp8", 1), stack(jnp.ones((4, 128, 256)), "fp8", 0))
    )
    text = compile_for(90, rows, a, b, OWNERS, USED).as_text()
    results = re.findall(r"= \((f32\[[\d,]+\]).*__cublas\$lt\$matmul\$f8", text)
    assert results == ["f32[8,128,256]"] and " dot(" not in text
