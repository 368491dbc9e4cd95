"""Each product's predicted bits, against the kernel itself with an H100's sums put into it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.autotune import table, tuning
from numfmt.autotune.predictions import product_on
from numfmt.ops.backends.weight_kernels import Experts, Lossless, Quantized
from numfmt.ops.gpu import checks
from numfmt.ops.gpu.kernel import Workload, mismatch
from numfmt.training.fp8_kernels import Fp8Product
from pallas_kernels.weight_only.config import Config

HOPPER = nf.emulation.Accumulator.of("H100", "e4m3")


@pytest.fixture
def with_an_h100s_sums(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import common
    from pallas_kernels.fp8 import product
    from pallas_kernels.weight_only import kernel, mma

    def on_card(sums, a, b_smem):
        return nf.emulation.matmul(a, b_smem[...].T, sums, accumulator="H100", implementation="xla")

    def partial_product(a_smem, b_smem):
        partial = on_card(None, a_smem[...], b_smem)
        plgpu.commit_smem()  # Unlike a wgmma, plain loads need a fence.
        return partial

    monkeypatch.setattr(common, "plain_product", on_card)
    monkeypatch.setattr(mma, "plain_product", on_card)
    monkeypatch.setattr(product, "_partial_product", partial_product)
    traced = kernel._product, product.matmul, product.block_matmul
    for each in traced:
        each.clear_cache()
    yield
    for each in traced:
        each.clear_cache()


@pytest.mark.kernel
@pytest.mark.usefixtures("with_an_h100s_sums")
@pytest.mark.parametrize(
    ("kernel", "config"),
    [
        (Quantized("nvfp4"), Config(2, tiles=2, lookup=True)),
        (Quantized("nf4"), Config(mma=True)),
        (Quantized("int4"), Config(split=2)),
        (Quantized("fp8"), Config(split=3)),
        (Experts("int8"), Config(split=2)),
        (Lossless("fixed"), Config()),
        (Quantized("mxfp4"), Config()),
        (Fp8Product(blocks=True), None),
        (Fp8Product(), None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@pytest.mark.sampled(3)
def test_a_product_gives_its_predicted_bits(kernel, config):
    shape = 64, 700, 128
    config = config or kernel.default(shape, 90)
    x, w = kernel.operands(shape, jax.random.key(1))
    w = jax.jit(kernel.laid_out, static_argnums=1)(w, config)
    actual = jax.jit(functools.partial(kernel.run, config=config, interpret=True))(x, w)
    np.testing.assert_array_equal(actual, kernel.predicted(x, w, config, product_on(90)))


@dataclasses.dataclass(frozen=True)
class Promoting(Fp8Product):
    """An H100 that promotes its sums at this interval, in place of the kernel."""

    interval: int | None = None

    def run(self, x, w, config, interpret):
        accumulator = dataclasses.replace(HOPPER, promote=self.interval)
        return nf.emulation.matmul(x, w, accumulator=accumulator).astype(jnp.bfloat16)


def test_sums_that_are_not_promoted_pass_neither_the_check_nor_tuning():
    assert checks.check(Promoting(interval=128), True).error < 2**-7
    with pytest.raises(ValueError, match="wrong result"):
        checks.check(Promoting(), True)
    (x,), w, (expected,) = tuning.fresh_problem(Promoting(), Workload(2048, 16, (8,), 1))
    assert mismatch(Promoting().run(x, w, None, True), expected) > Promoting.tolerance


def test_a_wrong_prediction_is_reported_and_does_not_bar_a_kernel():
    assert checks.check(Promoting(interval=128), True, product_on(90)).as_predicted > 0.999
    assert checks.check(Promoting(interval=32), True, product_on(90)).as_predicted < 0.99
    assert product_on(120) is None


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_table_holds_what_each_architecture_runs(architecture):
    names = table.checked(architecture)
    assert {"nvfp4", "fixed", "int4_experts"} <= names.keys() >= table.tuned(architecture).keys()
    assert ("fp8_product" in names) == ("nvfp4_mma" in names) == (architecture == 90)
    assert any("stochastic-hadamard32" in name for name in names) == (architecture >= 90)


@pytest.mark.kernel
@pytest.mark.parametrize("kernel", [table.UNTUNED[-1], table.TUNED[-1]], ids=["experts", "cast"])
def test_kernels_lower_in_x64_mode(kernel):
    (shape,) = kernel.checked_shapes()
    config = kernel.default(shape, 90)
    with jax.enable_x64():
        x, w = jax.eval_shape(lambda: kernel.operands(shape, jax.random.key(0)))
        run = jax.jit(lambda x, w: kernel.run(x, kernel.laid_out(w, config), config, False))
        assert "mosaic_gpu" in run.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
