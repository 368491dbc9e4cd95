"""`xla_product`, as it is lowered for a GPU or a TPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import numfmt as nf
from numfmt.ops import narrow
from numfmt.ops.scaled import xla_product
from tests.ops.accelerators import cast, dots, lowered, take_branch, values
from tests.support import normal, relative_error

FP8, INT8, BF16 = "f8E4M3FN f8E4M3FN f32", "i8 i8 i32", "bf16 bf16 f32"
QUICK = [
    ("e5m2", "fp8", ["f8E5M2 f8E4M3FN f32"]),
    ("fp8-128", "fp8-block", [FP8]),
    ("nvfp4-rows", "nvfp4-2d", [BF16]),
    ("int4", "bfloat16", [BF16] * 2),
]
SLOW = [
    ("int8", "int8", [INT8]),
    ("fp8-tensor", "fp8-tensor", [FP8]),
    ("fp8-e8m0", "fp8-e8m0", [FP8]),
    ("fp8", "fp8-128", [FP8]),
    ("int8-256", "int8-128", [INT8]),
    ("fp8-128-e8m0", "fp8-128-e8m0", [BF16]),
    ("mxfp8", "mxfp8-2d", [BF16]),
    ("mxfp6", "mxfp4", [BF16]),
    ("nvfp4", "nvfp4-rows", [BF16]),
    ("int8", "fp8", [BF16]),
    ("bfloat16", "int4-channel", [BF16]),
    ("bf16", "mxfp8", [BF16]),
    ("bfloat16", "bfloat16", [BF16]),
    ("int4", "int4", [BF16] * 4),
    ("q8_0", "mxfp4", [BF16] * 3),
    ("nf4", "q4_k", [BF16] * 6),
]
PAIRS = QUICK + [pytest.param(*case, marks=pytest.mark.thorough) for case in SLOW]


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)


def operands(left, right, shape=(24, 300, 40), magnitudes=(1, 1)):
    rows, inputs, outputs = shape
    # Magnitudes differ along every axis, so that a misplaced scale shows.
    a = normal(rows, inputs) * np.exp(normal(rows, 1, seed=2)) * np.linspace(0.1, 1, inputs)
    b = normal(inputs, outputs, seed=1) * np.linspace(1, 0.2, inputs)[:, None]
    b *= np.exp(normal(1, outputs, seed=3))
    a, b = np.float32(a * magnitudes[0]), np.float32(b * magnitudes[1])
    return cast(a, left, 1), cast(b, right, 0)


def shapes(*arguments):
    return jax.eval_shape(lambda: operands(*arguments))


@pytest.mark.parametrize(("left", "right", "expected"), PAIRS)
def test_narrow_products_are_as_accurate_as_float32(left, right, expected, monkeypatch):
    inputs = 512 if right == "q4_k" else 300
    a, b = operands(left, right, (24, inputs, 40))
    for platform in "tpu", "cuda":
        assert dots(lowered(platform, xla_product, a, b)) == expected
    take_branch(monkeypatch, "tpu")
    multiply = jax.jit(lambda a, b: xla_product(a, b))
    for magnitudes in (1, 1), (1e35, 1e-33), (1e-35, 1e35), (1e-16, 1e-16), (1e17, 1e17):
        if {left, right} & {"q8_0", "q4_k"} and magnitudes != (1, 1):  # Their scales are fp16.
            continue
        a, b = operands(left, right, (24, inputs, 40), magnitudes)
        assert relative_error(values(multiply(a, b)), values(a) @ values(b)) < 1e-6, magnitudes


@pytest.mark.parametrize(("left", "right", "_"), PAIRS)
def test_nan_reaches_the_same_results_as_in_float32(left, right, _, monkeypatch):
    take_branch(monkeypatch, "tpu")
    inputs = 512 if right == "q4_k" else 300
    x, w = normal(24, inputs), normal(inputs, 40)
    x[3, 200] = w[7, 5] = np.nan
    a, b = cast(x, left, 1), cast(w, right, 0)
    np.testing.assert_array_equal(np.isnan(xla_product(a, b)), np.isnan(values(a) @ values(b)))


def test_infinity_is_not_turned_into_nan_by_a_term_of_zero(monkeypatch):
    take_branch(monkeypatch, "tpu")
    x, w = normal(24, 300), normal(300, 40)
    w[7, 5] = np.inf
    a, b = cast(x, "int4", 1), cast(w, "bfloat16", 0)
    with np.errstate(invalid="ignore"):
        expected = (values(a) * values(b)[:, 5]).sum(1)
    assert np.isinf(expected).any()
    np.testing.assert_array_equal(xla_product(a, b)[:, 5], expected)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("fp16", "float16", ["f16 f16 f32"]),
        pytest.param("float16", "mxfp4", [BF16] * 2, marks=pytest.mark.thorough),
        ("float32", "bfloat16", ["f32 f32 f32"]),
    ],
)
def test_wider_operands_keep_their_bits(left, right, expected, monkeypatch):
    a, b = operands(left, right)
    assert dots(lowered("cuda", xla_product, a, b)) == expected
    take_branch(monkeypatch, "cuda")
    assert relative_error(xla_product(a, b), values(a) @ values(b)) < 1e-6


def test_float32_follows_the_default_matmul_precision():
    a, b = shapes("float32", "fp8")
    assert "HIGHEST" not in lowered("tpu", xla_product, a, b)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in lowered("tpu", xla_product, a, b)


def test_a_long_int8_sum_does_not_overflow(monkeypatch):
    inputs = 2**17 + 5
    a = nf.QArray.from_codes(np.full((2, inputs), -128, np.int8), np.ones((2, 1), "f"), "int8")
    assert dots(lowered("tpu", xla_product, a, a.T)) == [INT8]
    take_branch(monkeypatch, "tpu")
    np.testing.assert_array_equal(xla_product(a, a.T), np.full((2, 2), 128.0**2 * inputs))


@pytest.mark.parametrize(("scheme", "expected"), [("fp8", FP8), ("int8", INT8)])
def test_matmul_gives_a_tpu_8_bit_operands(scheme, expected):
    text = lowered("tpu", nf.matmul, *shapes(scheme, scheme))
    assert dots(text) == [expected] and "HIGHEST" not in text and "algorithm" not in text


def test_the_loop_over_blocks_works_under_vmap_and_shard_map(monkeypatch):
    take_branch(monkeypatch, "tpu")
    a = jax.vmap(lambda x: cast(x, "fp8-128", 1))(normal(2, 8, 256))
    b = cast(normal(256, 256), "fp8-block", 1)  # stored along N, as for a backward pass
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    batched = jax.vmap(xla_product, (0, None))
    local = jax.shard_map(batched, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    assert relative_error(jax.jit(local)(a, b), values(a) @ values(b)) < 1e-6


@pytest.mark.parametrize("scheme", ["mxfp8", "nvfp4"])
def test_blackwells_scaled_dot_keeps_varying_axes(scheme, blackwell_here):
    """A cotangent must vary as its primal does, or JAX refuses the backward pass."""
    mesh = jax.sharding.AbstractMesh((2,), ("a",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    def local(a, b):
        for product in xla_product, nf.ops.scaled.tensor_core_product:
            y = product(a, b)
            assert jax.typeof(y).manual_axis_type.varying == {"a"}
        return xla_product(a, b)

    a, b = jax.eval_shape(
        lambda: (
            jax.vmap(lambda x: cast(x, scheme, 0))(jnp.ones((256, 128))),
            cast(jnp.ones((128, 128)), scheme, 0),
        )
    )
    assert "scaled_dot" in lowered("cuda", local, a, b)
    assert dots(lowered("tpu", local, a, b)) == [BF16]


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_blackwells_scaled_dot_takes_square_tiles_and_any_size(axis, blackwell_here, monkeypatch):
    a = cast(normal(8, 100), "mxfp8", 1)
    magnitudes = 4 ** np.arange(12.0).reshape(4, 3).repeat(32, 0).repeat(32, 1)
    b = cast(np.float32(normal(128, 96) * magnitudes)[:100, :72], "mxfp8-2d", axis)
    assert "scaled_dot" in lowered("cuda", lambda a, b: xla_product(a, b), a, b)
    take_branch(monkeypatch, "cuda")
    assert relative_error(xla_product(a, b), values(a) @ values(b)) < 1e-6


def compiled(architecture, left, right, shape=(256, 256, 256)):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for

    return compile_for(architecture, lambda a, b: xla_product(a, b), *shapes(left, right, shape))


def fp8_algorithms(text):
    """List the algorithm of each FP8 call to cuBLASLt. Only an explicit one rules out fast sums."""
    return re.findall(r'"__cublas\$lt\$matmul\$f8".*"algorithm":"(\w+)"', text)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("architecture", "left", "right"),
    [
        pytest.param(number, *pair, marks=[pytest.mark.thorough] * (number != 90))
        for number in (89, 90, 100)
        for pair in (("fp8", "fp8"), ("e5m2", "fp8"), ("fp8", "e5m2"))
    ],
)
def test_fp8_products_ask_for_float32_sums_under_default_flags(architecture, left, right):
    text = compiled(architecture, left, right).as_text()
    assert fp8_algorithms(text) == ["ALG_DOT_ANY_F8_ANY_F8_F32"] and " dot(" not in text


@pytest.mark.kernel
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("architecture", "left", "right", "shape"),
    [
        (80, "e5m2", "fp8", (256, 256, 256)),
        (90, "e5m2", "e5m2", (256, 256, 256)),
        (90, "fp8", "fp8", (1, 256, 256)),
        (90, "fp8", "fp8", (256, 256, 1)),
    ],
)
def test_fp8_is_widened_where_xla_refuses_the_algorithm(architecture, left, right, shape):
    text = compiled(architecture, left, right, shape).as_text()
    assert not fp8_algorithms(text) and "ALG_DOT_ANY_F8" not in text


@pytest.mark.kernel
@pytest.mark.thorough
def test_block_scales_need_no_result_for_each_block():
    program = compiled(90, "fp8-128", "fp8-block", (1024, 8192, 1024))
    assert fp8_algorithms(program.as_text()) == ["ALG_DOT_ANY_F8_ANY_F8_F32"]
    assert program.memory_analysis().temp_size_in_bytes < 8 * 4 * 1024**2  # of 64 results


@pytest.mark.kernel
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("left", "right", "rows", "specs"),
    [
        ("fp8", "fp8", 4, (P("a"), P())),
        ("fp8-128", "fp8-128", 256, (P(None, "a"), P(None, "a"))),
    ],
)
def test_a_product_that_xla_partitions_gathers_nothing(left, right, rows, specs, monkeypatch):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import offline_devices

    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert narrow.current_target().partitions == 4
    mesh = jax.sharding.Mesh(offline_devices(4), ("a",))

    def placed(q, spec):
        where = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), q)

    a, b = map(placed, shapes(left, right, (rows, 1024, 256)), specs)
    assert (
        "all-gather" not in jax.jit(lambda a, b: xla_product(a, b)).lower(a, b).compile().as_text()
    )
