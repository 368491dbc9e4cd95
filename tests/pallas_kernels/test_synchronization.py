"""Every kernel's waits and fences; and the check of them, proved on kernels with one removed."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import architectures
from pallas_kernels.block_scaled.config import Rule
from pallas_kernels.fp8.config import Config as Fp8Config
from pallas_kernels.weight_only.config import Config
from pallas_kernels.weight_only.layout import Layout
from pallas_kernels.weight_only.lossless_layout import LosslessLayout

pytestmark = pytest.mark.kernel
of = jax.ShapeDtypeStruct
BF16, FP8, SCALAR = jnp.bfloat16, jnp.float8_e4m3fn, of((), jnp.float32)
OWNERS = np.array([-1, 1], np.int32)


def weight_only(layout, config, rows=3):
    def launch(interpret):
        from pallas_kernels.weight_only import kernel

        patches = of((9,), jnp.uint32) if layout.kind == "fixed" else None
        operands = of((rows, 1700), BF16), of((7, 4, layout.tile_words), jnp.uint32)

        def run(x, tiles, scale, patches):
            return kernel.matmul(x, tiles, scale, layout, config, interpret, patches)

        return run, *operands, of((256,), jnp.float32), patches

    return launch


def experts(config):
    def launch(interpret):
        from pallas_kernels.weight_only import kernel

        layout = Layout("int8")
        run = functools.partial(
            kernel.grouped_matmul, layout=layout, config=config, interpret=interpret
        )
        tiles = of((2, 4, 1, layout.tile_words), jnp.uint32)
        return run, of((2, 5, 1024), BF16), OWNERS, tiles, of((2, 64), jnp.float32)

    return launch


def fp8(name, **options):
    def launch(interpret):
        from pallas_kernels.fp8 import cast, product

        x, w, scales = of((128, 768), BF16), of((256, 768), FP8), of((6, 256), jnp.float32)
        kernel, *operands = {
            "cast": (cast.cast_transpose, x, SCALAR),
            "product": (product.matmul, w, w, SCALAR),
            "block": (product.block_matmul, w, w, scales, scales),
        }[name]
        return functools.partial(kernel, interpret=interpret, **options), *operands

    return launch


def block_cast(rule):
    def launch(interpret):
        from pallas_kernels.block_scaled import cast

        def run(x, settings):
            rules = rule, rule
            return cast.maxima(x, rules, interpret), cast.cast(x, settings, rules, 0, interpret)

        return run, of((100, 120), BF16), of((2, 5), jnp.uint32)

    return launch


KERNELS = {
    "wgmma": weight_only(Layout("fp8"), Config(2, stages=3)),
    "wgmma prefill": weight_only(Layout("nvfp4", lookup=True), Config(2, 2, 2, tiles=2), 130),
    "wgmma fixed": weight_only(LosslessLayout("fixed"), Config(stages=2)),
    "wgmma experts": experts(Config(stages=2)),
    "mma": weight_only(Layout("mxfp4"), Config(stages=4, mma=True)),
    "mma prefill": weight_only(Layout("nf4"), Config(stages=2, split=2, tiles=2, mma=True), 70),
    "mma fixed": weight_only(LosslessLayout("fixed"), Config(stages=3, split=3, mma=True)),
    "mma experts": experts(Config(stages=3, mma=True)),
    "fp8 cast": fp8("cast", dtype=FP8),
    "fp8 product": fp8("product", config=Fp8Config()),
    "fp8 block": fp8("block", config=Fp8Config()),
    "mxfp8 cast": block_cast(Rule(FP8, 32, "e8m0")),
    "nvfp4 cast": block_cast(Rule(jnp.float4_e2m1fn, 16, "e4m3", square=True)),
}


def checked(name, interpret=False):
    from tests.pallas_kernels.synchronization import check

    return check(*KERNELS[name](interpret), known=[OWNERS])


@pytest.fixture
def on_ampere(monkeypatch):
    monkeypatch.setattr(architectures, "target", lambda _=False: 80)


@pytest.mark.parametrize("name", KERNELS)
def test_it_is_sound_and_the_interpreter_runs_the_same(name):
    compiled = checked(name)
    assert any(compiled) and checked(name, interpret=True) == compiled


@pytest.mark.parametrize("name", [name for name in KERNELS if name.startswith("mma")])
def test_cp_async_is_sound_and_makes_the_copies_that_tma_makes(name, request):
    def copies():
        return [[event for event in trace if event[0] == "copy in"] for trace in checked(name)]

    by_tma = copies()
    request.getfixturevalue("on_ampere")
    assert copies() == by_tma


def one_more(original):
    return lambda n: original(n + 1)


@pytest.mark.parametrize(
    ("name", "call", "caller", "change", "fault"),
    [
        ("wgmma", "wgmma_wait", "run_step", one_more, "TMA load follows a wgmma .* not waited"),
        ("wgmma", "commit_smem", "release", None, "TMA load follows a load .* no fence"),
        ("wgmma", "commit_smem", "_copy_out", None, "TMA store follows a store .* no fence"),
        ("wgmma", "barrier_wait", "run_step", None, "load follows a TMA load .* not waited"),
        ("wgmma", "barrier_wait", "refill", None, "not waited"),
        ("wgmma", "barrier_arrive", "release", None, "deadlock"),
        ("wgmma", "wait_smem_to_gmem", "_copy_out", None, "ends with a TMA store in flight"),
        ("mma", "commit_smem", "wait", None, "TMA load follows a load .* no fence"),
        ("mma prefill", "commit_smem", "synchronize", None, "load follows a store .* no barrier"),
        ("mma", "wait_gmem_to_smem", "<lambda>", one_more, "follows a cp.async .* not waited"),
        ("fp8 block", "commit_smem", "step", None, "TMA load follows a load .* no fence"),
        ("fp8 product", "wait_smem_to_gmem", "store", None, "store follows a TMA store"),
        ("nvfp4 cast", "commit_smem", "_along_rows", None, "no barrier"),
    ],
)
def test_a_broken_kernel_is_caught(name, call, caller, change, fault, monkeypatch, request):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    original = getattr(plgpu, call)
    changed = change(original) if change else lambda *_, **__: None

    def broken(*args, **kwargs):
        here = sys._getframe(1).f_code.co_name == caller
        return (changed if here else original)(*args, **kwargs)

    if call == "wait_gmem_to_smem":
        request.getfixturevalue("on_ampere")
    monkeypatch.setattr(plgpu, call, broken)
    assert_caught(name, fault)


def test_an_accumulator_that_is_read_too_soon_is_caught(monkeypatch):
    from jax._src.pallas.mosaic_gpu.primitives import wgmma_accumulator_deref_p as read

    bind = read.bind
    monkeypatch.setattr(read, "bind", lambda accumulator, wait_n: bind(accumulator, wait_n=None))
    assert_caught("fp8 product", "load follows a wgmma of Ref<regs>.* not waited")


def assert_caught(name, fault):
    from pallas_kernels.block_scaled import cast
    from pallas_kernels.fp8 import product
    from pallas_kernels.weight_only import kernel
    from tests.pallas_kernels.synchronization import Fault

    def forget():
        kernels = product.matmul, product.block_matmul, cast._cast, cast.maxima
        for each in kernel._product, *kernels:
            each.clear_cache()

    forget()
    try:
        with pytest.raises(Fault, match=fault):
            checked(name)
    finally:
        forget()
