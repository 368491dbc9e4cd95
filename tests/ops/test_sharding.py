"""Products of sharded operands. JAX fixes its devices at start-up, so some run in a child."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import shards
from numfmt.ops.gpu import first_use, tuning_record
from numfmt.quant import platforms
from tests.collectives import moved, moved_bits
from tests.support import normal

COMMAND = [sys.executable, "-m", "tests.ops.on_devices"]


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("cases", "count"), [("some", 8), pytest.param("all", 71, marks=pytest.mark.thorough)]
)
def test_four_devices(pytestconfig, cases, count):
    output = subprocess.check_output([*COMMAND, cases], cwd=pytestconfig.rootpath)
    assert output.count(b"agrees") == count


@pytest.mark.thorough
def test_a_second_run_finds_its_sharded_programs_in_the_cache(pytestconfig, tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    stored = []
    for _ in range(2):
        subprocess.check_call(
            [*COMMAND, "some"], cwd=pytestconfig.rootpath, env=os.environ | settings
        )
        stored.append({file.name for file in tmp_path.glob("jit_product*")})
    assert stored[0] and stored[0] == stored[1]


@pytest.mark.kernel
@pytest.mark.parametrize("scheme", ["nvfp4", "int4", "fp8"])
def test_a_share_of_tiles_is_that_part_of_the_matrix(scheme):
    q = nf.quantize(normal(128, 512), scheme)
    layout = nf.prepare(q.T, "interpret")._layout
    leaves, structure = jax.tree.flatten(layout)
    for index, names in enumerate(shards.dimensions(layout).names):
        for axis, name in enumerate(names.split()):
            if name != "_":
                leaves[index] = jnp.split(leaves[index], 2, axis)[1]
    share = structure.unflatten(leaves).share(2, 2).unpacked(0, 64)
    values = share.values(share.column_scale[:, None])
    np.testing.assert_array_equal(values, nf.dequantize(q)[64:, 256:])


@pytest.mark.kernel
@pytest.mark.parametrize(
    "spec", [jax.P("a"), pytest.param(jax.P(None, "a"), marks=pytest.mark.thorough)]
)
def test_gpu_kernels_run_for_each_shard_and_gather_only_codes(monkeypatch, spec):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import offline_devices

    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    monkeypatch.setattr(first_use, "why_not", lambda *_: None)
    monkeypatch.setattr(platforms, "likely_platform", lambda _: "cuda")
    mesh = jax.sharding.Mesh(offline_devices(2), "a")
    x = jax.ShapeDtypeStruct((16, 1024), jnp.bfloat16)
    w = jax.ShapeDtypeStruct((512, 1024), jnp.float32)

    def product(x, w):
        return nf.matmul(x, nf.prepare(nf.quantize(w, "nvfp4").T))

    with jax.default_device(mesh.devices[0]):
        jitted = jax.jit(product, in_shardings=jax.NamedSharding(mesh, spec))
        text = jitted.lower(x, w).compile().as_text()
    assert "mosaic_gpu" in text
    bits_a_weight = 4.6 if spec == jax.P("a") else 0
    assert moved_bits(text) <= bits_a_weight * w.size, moved(text)
