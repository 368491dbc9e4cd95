"""The interpreter needs more of XLA's CPU threads than a kernel has warpgroups."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import numfmt as nf
from tests.support import normal

pytestmark = pytest.mark.kernel
COUNT_THREADS = """
import pathlib, jax
from pallas_kernels.common import _xla_threads
jax.numpy.ones(3).block_until_ready()
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(_xla_threads(), sum("XLAEigen" in name for name in names))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("setting", [{"NPROC": "3"}, {"NPROC": "3", "PJRT_NPROC": "7"}])
def test_the_count_of_threads_is_xlas_own(setting, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    command = [sys.executable, "-c", COUNT_THREADS]
    ours, started = subprocess.check_output(command, env=os.environ | setting).split()
    assert ours == started


def weight_only_product():
    w = nf.quantize(normal(256, 256), "nvfp4", axis=0)
    return nf.matmul(jnp.ones((256, 256), jnp.bfloat16), w, implementation="interpret")


def fp8_product():
    from pallas_kernels.fp8.config import Config
    from pallas_kernels.fp8.product import matmul

    a = jnp.ones((256, 256), jnp.float8_e4m3fn)
    return matmul(a, a, jnp.float32(1), Config(), interpret=True)


@pytest.mark.parametrize(("product", "warpgroups"), [(weight_only_product, 2), (fp8_product, 3)])
@pytest.mark.thorough
def test_too_few_threads_are_warned_of(product, warpgroups, monkeypatch):
    jax.devices()  # starts XLA, so that its real pool keeps its size

    def trace(threads):
        monkeypatch.setenv("PJRT_NPROC", str(threads))
        jax.clear_caches()
        jax.eval_shape(product)

    with pytest.warns(RuntimeWarning, match=f"{warpgroups} warpgroups need .* Set PJRT_NPROC"):
        trace(warpgroups)
    trace(warpgroups + 1)  # the warning would be an error here
