"""Choosing an implementation, and reaching the kernel through `matmul`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import admission, choice, tiles
from tests.ops.test_matmul import exact
from tests.support import normal, relative_error

CONFIG = {"warpgroups": 1, "stages": 2, "split": 1}


@pytest.fixture
def operands():
    return jnp.asarray(normal(2, 300), jnp.bfloat16), nf.quantize(normal(70, 300), "nvfp4").T


@pytest.fixture
def pretend_hopper(monkeypatch):
    monkeypatch.setattr(admission, "why_no_kernels", lambda: None)
    choice._say_once.cache_clear()


def save_case(**case):
    known = {
        "kernel": "nvfp4",
        "rows": 16,
        "inputs": 512,
        "outputs": 64,
        "config": CONFIG,
        "xla_us": 8,
    }
    return admission.save({"cases": [known | case]})


def test_without_a_hopper_gpu(operands):
    chosen = nf.choose_implementation(*operands)
    assert chosen.implementation == "xla" and "Hopper" in chosen.reason
    with pytest.raises(ValueError, match=r"'pallas' cannot run.*Hopper"):
        nf.matmul(*operands, implementation="pallas")
    with pytest.raises(ValueError, match="unknown implementation"):
        nf.matmul(*operands, implementation="triton")


def test_without_a_record_xla_runs_and_says_so_once(operands, pretend_hopper):
    with pytest.warns(UserWarning, match="nfmt tune") as caught:
        results = [nf.matmul(*operands) for _ in range(2)]
    assert len(caught) == 1
    assert relative_error(results[0], exact(*operands)) < 2**-8


def test_the_record_decides(operands, pretend_hopper):
    x, q = operands
    save_case(admitted=True, kernel_us=2)
    w = nf.prepare(q)
    chosen = nf.choose_implementation(x, w)
    assert chosen.implementation == "pallas" and "4.00x" in chosen.reason
    assert "prepare(w)" in nf.choose_implementation(x, q).reason
    assert "bfloat16" in nf.choose_implementation(x.astype(jnp.float32), w).reason
    assert relative_error(nf.matmul(x, w, "xla"), exact(x, q)) < 2**-8
    save_case(admitted=False, kernel_us=16)
    assert nf.choose_implementation(x, w).implementation == "xla"


def test_a_record_for_other_kernel_source_is_not_used(monkeypatch):
    save_case(admitted=True, kernel_us=2)
    monkeypatch.setattr(admission, "source_hash", lambda: "edited")
    assert admission.load() is None


def test_a_damaged_record_names_the_fix():
    save_case().write_text("{")
    with pytest.raises(ValueError, match="damaged; run `nfmt tune`"):
        admission.load()


@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("interpret", marks=pytest.mark.kernel),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_through_matmul(operands, implementation):
    x, q = operands
    multiply = functools.partial(
        nf.matmul, w=nf.prepare(q, implementation), implementation=implementation
    )
    assert relative_error(multiply(x), exact(x, q)) < 2**-8
    assert relative_error(jax.vmap(multiply)(x), exact(x, q)) < 2**-8
    gradient = jax.grad(lambda x: multiply(x).sum())(x)
    assert relative_error(gradient, exact(jnp.ones((2, 70)), q.T)) < 2**-7


@pytest.mark.parametrize(
    "scheme",
    [
        *("nvfp4", "mxfp4", "int4", "fp8-tensor", "int8"),
        nf.get_scheme("nvfp4", block=32),
        nf.get_scheme("int4", block=96, symmetric=True, scale_format="fp16"),
        nf.get_scheme("int4", block=256),
    ],
)
@pytest.mark.parametrize("lookup", [False, True])
def test_the_kernels_layouts_keep_the_weights(scheme, lookup, pretend_hopper):
    w = normal(100, 200)
    w[7, 150] = np.nan if scheme != "fp8-tensor" else 1
    parts = [nf.quantize(part, scheme).T for part in (w[:70], 3 * w[70:])]
    kind = tiles.kind_of(parts[0].scheme)
    save_case(kernel=kind, admitted=True, kernel_us=2, config={"lookup": lookup and "fp" in kind})
    paired = nf.prepare(parts)
    assert paired._layout.layout.lookup == (lookup and "fp" in kind)
    expected = np.eye(200) @ np.hstack([nf.dequantize(part) for part in parts])
    np.testing.assert_allclose(nf.matmul(jnp.eye(200), paired), expected, rtol=3e-7)
