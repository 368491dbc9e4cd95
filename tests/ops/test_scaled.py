"""Both operands quantized, as an accelerator takes them."""

import re

import jax
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import blackwell
from tests.support import normal, relative_error


def operands(scheme, *batch):
    return nf.quantize(normal(*batch, 512), scheme), nf.quantize(normal(256, 512, seed=1), scheme).T


def traced_shapes(scheme):
    """Trace `matmul` once, since its CPU branch cannot fill its tables on a compile-only device."""
    shapes = jax.eval_shape(lambda: operands(scheme, 256))
    jax.eval_shape(nf.matmul, *shapes)
    return shapes


@pytest.mark.parametrize(
    ("scheme", "batch"),
    [*((name, (2, 3)) for name in ("fp8", "fp8-tensor", "int8", "mxfp4", "mxfp8")), ("fp8", ())],
)
def test_native_products_match_float64(scheme, batch, as_on_a_gpu, blackwell_here):
    x, w = operands(scheme, *batch)
    assert "tensor cores" in nf.choose_implementation(x, w).reason
    expected = np.float64(nf.dequantize(x)) @ np.float64(nf.dequantize(w))
    assert relative_error(nf.matmul(x, w), expected) < 1e-6


@pytest.mark.parametrize("batch", [(2, 3), ()])
def test_cudnn_gets_the_nvfp4_operands_that_it_documents(batch, as_on_a_gpu, blackwell_here):
    """It runs only on a GPU, so stop at its call: JAX has checked the shapes by then."""
    x, w = operands("nvfp4", *batch)
    program = jax.make_jaxpr(blackwell.product)(x, w)
    equations = program.jaxpr.eqns
    (at,) = (i for i, each in enumerate(equations) if "scaled_matmul" in str(each))
    before = program.jaxpr.replace(eqns=equations[:at], outvars=equations[at].invars)
    given = jax.core.eval_jaxpr(before, program.consts, *jax.tree.leaves((x, w)))
    assert [a.dtype.name for a in given] == ["float4_e2m1fn"] * 2 + ["float8_e4m3fn"] * 2
    for q, codes, scale in zip((x, w.T), given[:2], given[2:], strict=True):
        values = np.float32(codes) * (np.float32(scale) * q.tensor_scale).repeat(16, -1)
        np.testing.assert_array_equal(values, np.asarray(q).reshape(1, -1, 512))

    after = program.jaxpr.replace(
        eqns=equations[at + 1 :], invars=[*program.jaxpr.invars, *equations[at].outvars]
    )
    ones = np.ones(equations[at].outvars[0].aval.shape, np.float32)
    (y,) = jax.core.eval_jaxpr(after, program.consts, *jax.tree.leaves((x, w)), ones)
    np.testing.assert_array_equal(y, np.full((*batch, 256), x.tensor_scale * w.tensor_scale))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("scheme", "call"),
    [("fp8", r"__cublas\$lt\$matmul\$f8"), ("int8", r"s32\[256,256\].*__cublas")],
)
def test_w8a8_reaches_the_8_bit_tensor_cores(scheme, call):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for

    shapes = traced_shapes(scheme)
    compiled = compile_for(90, nf.matmul, *shapes, xla_gpu_enable_triton_gemm=False)
    assert re.search(call, compiled.as_text())


@pytest.mark.kernel
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.sampled(1)
def test_block_scaled_products_compile_for_blackwell(scheme, blackwell_here, tmp_path):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for

    shapes = traced_shapes(scheme)
    compile_for(100, nf.matmul, *shapes, xla_dump_to=str(tmp_path), xla_dump_emitter_re=".*")
    # NVFP4 is a call to cuDNN, which XLA expands into plain operations where there is none.
    files, mark = {
        "mxfp4": ("*.ptx", "kind::mxf4.block_scale"),
        "nvfp4": ("*before_optimizations.txt", "__op$block_scaled_dot"),
    }[scheme]
    assert any(mark in path.read_text() for path in tmp_path.glob(files))
