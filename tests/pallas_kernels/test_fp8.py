"""The FP8 kernels: interpreted, compiled for sm_90a, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels.fp8.config import Config
from tests.support import EVERYWHERE, assert_same_floats, normal, relative_error

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LIMITS = {E4M3: 464, E5M2: 61440}

pytestmark = [pytest.mark.usefixtures("no_race"), pytest.mark.hopper]


def plain_cast(x, multiplier, dtype):
    """The codes as float64, and the amax and the two counts."""
    with np.errstate(all="ignore"):
        x, largest = x.astype(np.float32), float(ml_dtypes.finfo(dtype).max)
        scaled = x * np.float32(multiplier)
        values = scaled.clip(-largest, largest).astype(dtype).astype(np.float64)
        counts = (abs(scaled) > LIMITS[dtype]).sum(), ((values == 0) & (x != 0)).sum()
        return np.where(np.isinf(x), np.nan, values), (abs(x).max(), *counts)


def tolerance(interpret):
    """Rounding to bf16; on hardware also the tensor cores' short accumulator."""
    return 2**-8 if interpret else 2**-7


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_cast_of_every_bf16_pattern(dtype, interpret):
    from pallas_kernels.fp8.cast import cast_transpose

    x = np.random.default_rng(0).permutation(2**16).astype(np.uint16).view(ml_dtypes.bfloat16)
    x = x.reshape(128, 512)
    plain, transposed, seen = cast_transpose(x, jnp.float32(1.37), dtype, interpret)
    expected, expected_seen = plain_cast(x, 1.37, dtype)
    assert_same_floats(plain, expected)
    assert_same_floats(np.asarray(transposed).T, expected)
    np.testing.assert_array_equal(seen, expected_seen)


@pytest.mark.parametrize("interpret", EVERYWHERE)
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(256, 128, 256), (100, 600, 70)])
def test_product_matches_float64(m, k, n, blocks, interpret):
    from pallas_kernels.fp8 import product

    if not interpret:
        m, k, n = 9 * m, 3 * k, 9 * n
    a, b = normal(m, k).astype(E5M2), normal(n, k, seed=1).astype(E4M3)
    scales = [np.exp(normal(-(-k // 128), size, seed=size + 1)) for size in (m, n)]
    if blocks:
        y = product.block_matmul(a, b, *scales, Config(), interpret)
        a, b = (
            x.astype(float) * s.T.repeat(128, 1)[:, :k] for x, s in zip((a, b), scales, strict=True)
        )
    else:
        y = product.matmul(a, b, jnp.float32(0.25), Config(), interpret) * 4
    assert relative_error(y, a.astype(float) @ b.astype(float).T) < tolerance(interpret)


def operands(*names, size=8192):
    kinds = {
        "bf16": ((size, size), jnp.bfloat16),
        "fp8": ((size, size), E4M3),
        "scalar": ((), jnp.float32),
        "scales": ((size // 128, size), jnp.float32),
    }
    return [jax.ShapeDtypeStruct(*kinds[name]) for name in names]


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["matmul", "block_matmul"])
def test_the_main_loop_issues_faster_than_the_tensor_cores_work(name):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import machine_code
    from pallas_kernels.fp8 import product

    kernel, arguments = {
        "matmul": (product.matmul, operands("fp8", "fp8", "scalar")),
        "block_matmul": (product.block_matmul, operands("fp8", "fp8", "scales", "scales")),
    }[name]
    code = machine_code(functools.partial(kernel, config=Config()), *arguments)
    # An SM multiplies 4,096 FP8 pairs a cycle, so a 64 x N x 32 product takes N / 2 cycles.
    cycles = sum(
        n * int(op.split("x")[1]) // 2 for op, n in code.main_loop.items() if "QGMMA" in op
    )
    assert cycles == 512 and code.main_loop.total() < cycles
    # The prediction of its bits rests on which operations the compiler fuses.
    promotions = {op: code.main_loop[op] for op in ("FADD", "FMUL", "FFMA") if code.main_loop[op]}
    assert promotions == ({"FADD": 128} if name == "matmul" else {"FMUL": 128, "FFMA": 128})
    assert "USETMAXREG" in code.sass and "UTMALDG" in code.sass
    assert code.spilled_bytes == 0 and not code.serialized and code.shared_bytes <= 227 * 1024


@pytest.mark.kernel
def test_the_cast_compiles_to_the_hardware_conversion():
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import machine_code
    from pallas_kernels.fp8.cast import cast_transpose

    code = machine_code(functools.partial(cast_transpose, dtype=E4M3), *operands("bf16", "scalar"))
    assert "F2FP.SATFINITE.E4M3" in code.sass and code.spilled_bytes == 0
    assert code.main_loop.total() / 128 < 24  # at full bandwidth an H100 can issue 34 a value


@pytest.mark.kernel
@pytest.mark.parametrize("width", [120, 200, 256])
def test_operands_of_different_widths_are_refused(width):
    from pallas_kernels.fp8.product import matmul

    with pytest.raises(ValueError, match="matrices of one width"):
        matmul(jnp.ones((8, 100), E4M3), jnp.ones((8, width), E4M3), jnp.float32(1), Config(), True)
