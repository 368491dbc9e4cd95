"""Choosing an implementation, and reaching the kernel through `matmul`."""

import functools
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import backends
from numfmt.ops.backends.weight_kernels import Experts
from numfmt.ops.gpu import cards, first_use, tuning_record
from numfmt.ops.layouts import tiles
from numfmt.ops.prepared import columns
from pallas_kernels import architectures
from tests.native.test_kernels import INPUTS, stored
from tests.ops.test_matmul import exact
from tests.support import normal, relative_error

CONFIG = {"warpgroups": 1, "stages": 2, "split": 1}


@pytest.fixture
def operands():
    return jnp.asarray(normal(2, 300), jnp.bfloat16), nf.quantize(normal(70, 300), "nvfp4").T


@pytest.fixture
def pretend_hopper(monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    first_use.why_not.cache_clear()
    yield
    first_use.why_not.cache_clear()


def save_case(**case):
    known = {
        "kernel": "nvfp4",
        "rows": 16,
        "inputs": 512,
        "outputs": 64,
        "config": CONFIG,
        "xla_us": 8,
    }
    return tuning_record.save({"cases": [known | case]})


@pytest.mark.usefixtures("native")
def test_a_cpu_runs_the_native_kernels_on_weights_that_suit_them(operands):
    x, q = operands
    lossless = nf.lossless.compress(normal(70, 300).astype(jnp.bfloat16)).T
    for w in q, nf.prepare(q), nf.prepare(lossless):
        assert nf.choose_implementation(x, w).implementation == "native"
    for w in lossless, nf.prepare(q, "xla"):
        chosen = nf.choose_implementation(x, w)
        assert chosen.implementation == "xla" and "prepare(w)" in chosen.reason


@pytest.mark.compiler
@pytest.mark.usefixtures("native")
def test_the_platform_that_is_lowered_for_decides(operands, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # as for CPU arrays on a GPU host
    x, q = operands
    fp8 = nf.quantize(normal(70, 300), "fp8").T

    def products(x, w, fp8):
        return nf.matmul(x, w), nf.matmul(nf.quantize(x, "fp8"), fp8)

    traced = jax.jit(products).trace(x, nf.prepare(q), fp8)
    for platform in "cpu", "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("numfmt_matmul" in text) == ("numfmt_quantize" in text) == (platform == "cpu")
        assert ("f8E4M3FN>) -> tensor<2x70xf32>" in text) == (platform != "cpu")


def test_a_back_end_is_one_entry_in_the_table(operands, monkeypatch):
    def multiply(x, w, factor):
        return (factor * x.astype("f4") @ w.values(w.column_scale[:, None]).T).astype(x.dtype)

    twice = backends.Backend(
        "twice", ("cpu",), lambda *_: nf.Choice("twice", "", 2), lambda w, _: w, multiply, ()
    )
    monkeypatch.setitem(backends.BACKENDS, "twice", twice)
    x, q = operands
    assert relative_error(nf.matmul(x, nf.prepare(q), "twice"), 2 * exact(x, q)) < 2**-8


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("name", ["int7", "mxfp6", "e5m6", "nf4", "fixed", "tiered"])
def test_each_back_end_reads_the_others_layout(name):
    (w, values), x = stored(name), normal(9, INPUTS)
    for layout, implementation in ("native", "xla"), ("xla", "native"):
        y = nf.matmul(x, nf.prepare(w, layout), implementation)
        assert relative_error(y, x @ values) < (1e-6 if implementation == "xla" else 1e-4)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "fp8-block", "bf16"])
def test_columns_are_looked_up_exactly(scheme, implementation):
    q = nf.quantize(normal(150, 140), scheme)
    found = jax.jit(columns)(nf.prepare(q.T, implementation), jnp.array([[149, 0], [-20, 150]]))
    expected = np.vstack([nf.dequantize(q), np.full((1, 140), np.nan)])[[[149, 0], [130, 150]], :]
    np.testing.assert_array_equal(found, expected)


def test_without_a_gpu(operands, as_on_a_gpu):
    chosen = nf.choose_implementation(*operands)
    assert chosen.implementation == "xla" and "Ampere" in chosen.reason
    with pytest.raises(ValueError, match=r"'native' cannot run"):
        nf.matmul(*operands, implementation="native")
    with pytest.raises(ValueError, match=r"'pallas' cannot run.*Ampere"):
        nf.matmul(*operands, implementation="pallas")
    with pytest.raises(ValueError, match="unknown implementation"):
        nf.matmul(*operands, implementation="triton")


KERNEL = "import pickle, sys; kernel = pickle.loads(bytes.fromhex(sys.argv[1]))"


def checked_by(script, monkeypatch):
    monkeypatch.setattr(first_use, "_CHECK", [sys.executable, "-c", script])


def test_without_a_record_one_check_admits_the_default(
    operands, pretend_hopper, monkeypatch, tmp_path
):
    log = tmp_path / "log"
    checked_by(f"{KERNEL}; print(kernel.name, file=open({str(log)!r}, 'a'))", monkeypatch)
    x, q = operands
    assert "prepare(w)" in nf.choose_implementation(x, q).reason and not log.exists()
    for _process in range(2):
        first_use.why_not.cache_clear()
        chosen = nf.choose_implementation(x, nf.prepare(q))
        assert chosen.implementation == "pallas" and "passed its check" in chosen.reason
    assert log.read_text() == "nvfp4\n"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("print('wrong result'); exit(1)", "wrong result"),
        ("import os; os.write(2, b'ptxas fatal'); os._exit(9)", r"(?s)crashed.*ptxas fatal"),
        ("import time; time.sleep(60)", "more than 1 s"),
    ],
)
def test_a_failed_check_leaves_xla_and_says_so_once(
    script, cause, operands, pretend_hopper, monkeypatch, private_cache
):
    checked_by(script, monkeypatch)
    monkeypatch.setattr(first_use, "_SECONDS", 1 if "sleep" in script else 60)
    x, q = operands
    with pytest.warns(UserWarning, match=cause) as caught:
        results = [nf.matmul(x, nf.prepare(q)) for _ in range(2)]
    assert len(caught) == 1 and not [*private_cache.glob("*.passed")]
    assert relative_error(results[0], exact(x, q)) < 2**-8


@pytest.mark.kernel
def test_the_real_check_names_what_stopped_it(pretend_hopper):
    with pytest.warns(UserWarning, match="ValueError: .*need an NVIDIA GPU"):
        assert first_use.why_not(Experts("int8"), jax.devices()[0])


@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_other_gpus_get_the_mma_body(architecture, operands, pretend_hopper, monkeypatch):
    checked_by("", monkeypatch)
    monkeypatch.setattr(architectures, "target", lambda _=False: architecture)
    x, q = operands
    for rows in 1, 500:
        assert nf.choose_implementation(x[:1].repeat(rows, 0), nf.prepare(q))._config.mma


def test_tiered_weights_have_no_gpu_kernel(pretend_hopper):
    w = normal(256, 300).astype(jnp.bfloat16)
    tiered, x = nf.lossless.compress(w, "tiered").T, jnp.eye(300, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(nf.matmul(x, nf.prepare(tiered)), w.T)
    with pytest.raises(ValueError, match="not as tiered"):
        nf.prepare(tiered, "pallas")


def test_the_record_decides(operands, pretend_hopper):
    x, q = operands
    save_case(enabled=True, kernel_us=2)
    w = nf.prepare(q)
    chosen = nf.choose_implementation(x, w)
    assert chosen.implementation == "pallas" and "4.00x" in chosen.reason
    assert "prepare(w)" in nf.choose_implementation(x, q).reason
    assert "bfloat16" in nf.choose_implementation(x.astype(jnp.float32), w).reason
    assert relative_error(nf.matmul(x, w, "xla"), exact(x, q)) < 2**-8
    save_case(enabled=False, kernel_us=16)
    assert nf.choose_implementation(x, w).implementation == "xla"


def test_a_weight_laid_out_for_the_kernel_keeps_it_at_any_row_count(operands, pretend_hopper):
    case = {"kernel": "nvfp4", "inputs": 512, "outputs": 64, "config": CONFIG, "xla_us": 8}
    won, lost = (
        {"rows": 1, "enabled": True, "kernel_us": 2},
        {"rows": 64, "enabled": False, "kernel_us": 9},
    )
    tuning_record.save({"cases": [case | won, case | lost]})
    x = jnp.ones((64, 300), jnp.bfloat16)
    assert nf.choose_implementation(x, nf.prepare(operands[1])).implementation == "pallas"


def test_a_records_key_follows_the_code_and_not_its_comments(tmp_path):
    root = Path(nf.__file__).parents[1]
    for package in "numfmt", "pallas_kernels":
        shutil.copytree(root / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc"))

    def key_after(path, text):
        (tmp_path / path).write_text((tmp_path / path).read_text() + text)
        return tuning_record.source_hash.__wrapped__(tmp_path)

    keys = [key_after("pallas_kernels/common.py", '\n# A comment.\n"""And a docstring."""\n')]
    assert keys == [tuning_record.source_hash()]
    for path in (
        "numfmt/ops/layouts/tiles.py",
        "numfmt/training/fp8_kernels.py",
        "numfmt/autotune/trials.py",
    ):
        keys.append(key_after(path, "CHANGED = 1\n"))
    assert len(set(keys)) == 4


def test_a_record_for_other_kernel_source_is_not_used(monkeypatch):
    save_case(enabled=True, kernel_us=2)
    monkeypatch.setattr(tuning_record, "source_hash", lambda: "edited")
    assert tuning_record.load() is None


@pytest.mark.parametrize("part", ["plugin", "ptxas", "driver"])
def test_a_record_for_other_cuda_software_is_not_used(part, monkeypatch):
    save_case(enabled=True, kernel_us=2)
    upgraded = cards.software() | {part: "newer"}
    assert upgraded.keys() == cards.software().keys() and tuning_record.load()
    monkeypatch.setattr(cards, "software", lambda: upgraded)
    assert tuning_record.load() is None


@pytest.mark.kernel
def test_the_versions_of_the_plugin_and_of_ptxas_are_found():
    pytest.importorskip("jax_cuda13_plugin")
    identity = tuning_record.identity()
    assert f"plugin {jax.__version__}" in identity["plugin"] and "release 13" in identity["ptxas"]


@pytest.mark.parametrize("step", ["stat", "read_bytes"])
def test_an_unreadable_cache_counts_as_empty(step, operands, pretend_hopper, monkeypatch):
    record, original = save_case(enabled=False, kernel_us=16), getattr(Path, step)

    def denied(path, **options):  # Root may read anything, so no real permissions would do.
        if path == record:
            raise PermissionError(13, "Permission denied")
        return original(path, **options)

    monkeypatch.setattr(Path, step, denied)
    checked_by("", monkeypatch)
    with pytest.warns(UserWarning, match="Permission denied.*NUMFMT_CACHE"):
        chosen = nf.choose_implementation(operands[0], nf.prepare(operands[1]))
    assert "passed its check" in chosen.reason


def test_a_damaged_record_names_the_fix():
    save_case().write_text("{")
    with pytest.raises(ValueError, match="damaged; run `nfmt tune`"):
        tuning_record.load()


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
        *("nvfp4", "mxfp4", "int4", "fp8-tensor", "int8", "nf4"),
        nf.get_scheme("nf4", block=128),
        nf.get_scheme("nvfp4", block=32),
        nf.get_scheme("int4", block=96, symmetric=True, scale_format="fp16"),
        nf.get_scheme("int4", block=256),
    ],
)
@pytest.mark.sampled(4)
def test_the_kernels_layouts_keep_the_weights(scheme, pretend_hopper):
    w = normal(100, 200)
    w[7, 150] = np.nan if scheme != "fp8-tensor" else 1
    parts = [nf.quantize(part, scheme).T for part in (w[:70], 3 * w[70:])]
    kind = tiles.kind_of(parts[0].scheme)
    expected = np.eye(200) @ np.hstack([nf.dequantize(part) for part in parts])
    for lookup in {False, "fp" in kind}:
        save_case(kernel=kind, enabled=True, kernel_us=2, config={"lookup": lookup})
        paired = nf.prepare(parts)
        assert paired._layout.layout.lookup == lookup
        np.testing.assert_allclose(nf.matmul(jnp.eye(200), paired), expected, rtol=3e-7)
    np.testing.assert_allclose(columns(paired, jnp.array([3, 99])), expected.T[[3, 99]], rtol=3e-7)
