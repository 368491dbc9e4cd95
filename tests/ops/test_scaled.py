"""Both operands quantized, as an accelerator takes them."""

import re

import jax
import numpy as np
import pytest

import numfmt as nf
from tests.support import normal, relative_error


def operands(scheme, *batch):
    return nf.quantize(normal(*batch, 512), scheme), nf.quantize(normal(256, 512, seed=1), scheme).T


@pytest.mark.parametrize(
    ("scheme", "batch"),
    [
        *((name, (2, 3)) for name in ("fp8", "fp8-tensor", "int8", "mxfp4", "mxfp8", "nvfp4")),
        ("fp8", ()),
        ("nvfp4", ()),
    ],
)
def test_native_products_match_float64(scheme, batch, as_on_a_gpu, blackwell_here, monkeypatch):
    # JAX has this product only for GPUs, so stand in for it.
    monkeypatch.setattr(
        jax.nn,
        "scaled_matmul",
        lambda a, b, s, t: (
            (a.astype("f4") * s.astype("f4").repeat(16, 2))
            @ (b.astype("f4") * t.astype("f4").repeat(16, 2)).mT
        ),
    )
    x, w = operands(scheme, *batch)
    assert "tensor cores" in nf.choose_implementation(x, w).reason
    expected = np.float64(nf.dequantize(x)) @ np.float64(nf.dequantize(w))
    assert relative_error(nf.matmul(x, w), expected) < 1e-6


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("scheme", "call"),
    [("fp8", r"__cublas\$lt\$matmul\$f8"), ("int8", r"s32\[256,256\].*__cublas")],
)
def test_w8a8_reaches_the_8_bit_tensor_cores(scheme, call):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for_hopper

    shapes = jax.eval_shape(lambda: operands(scheme, 256))
    compiled = compile_for_hopper(nf.matmul, *shapes, xla_gpu_enable_triton_gemm=False)
    assert re.search(call, compiled.as_text())


@pytest.mark.kernel
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_block_scaled_products_compile_for_blackwell(scheme, blackwell_here, tmp_path):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import compile_for_blackwell

    shapes = jax.eval_shape(lambda: operands(scheme, 256))
    compile_for_blackwell(nf.matmul, *shapes, xla_dump_to=str(tmp_path), xla_dump_emitter_re=".*")
    # NVFP4 is a call to cuDNN, which XLA expands into plain operations where there is none.
    files, mark = {
        "mxfp4": ("*.ptx", "kind::mxf4.block_scale"),
        "nvfp4": ("*before_optimizations.txt", "__op$block_scaled_dot"),
    }[scheme]
    assert any(mark in path.read_text() for path in tmp_path.glob(files))
