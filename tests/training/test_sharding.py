"""JAX fixes its devices at start-up, so these run in child processes."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ops import Choice
from numfmt.ops.gpu import first_use, tuning_record
from numfmt.training import Cast, block_kernels, casting, shards
from numfmt.training.amaxes import Context
from numfmt.training.backends import XLA
from numfmt.training.casting import Use
from tests.collectives import moved, moved_bits
from tests.support import normal
from tests.training.test_dot import MATMUL

COMMAND = [sys.executable, "-m", "tests.training.on_devices"]


def thorough(*values):
    return pytest.param(*values, marks=[pytest.mark.thorough, pytest.mark.timeout(3600)])


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, pytestconfig):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.parametrize(("cases", "count"), [("some", 3), thorough("all", 45)])
def test_four_devices(cases, count):
    assert subprocess.check_output([*COMMAND, cases], text=True).count("agrees") == count


@pytest.mark.parametrize(("cases", "count"), [("some", 2), thorough("all", 14)])
def test_two_processes(cases, count):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    children = [
        # These seeds give the set of mesh axes a different order in each process.
        subprocess.Popen(
            [*COMMAND, cases, port, index],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for index, seed in (("0", "0"), ("1", "2"))
    ]
    try:
        for child in children:
            assert child.communicate(timeout=100 * count)[0].count(b"agrees") == count
    finally:
        for child in children:
            child.kill()


def test_shard_map_without_its_checks_is_refused():
    @jax.shard_map(
        mesh=jax.make_mesh((1,), "a"), in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    def local(x):
        return nf.training.dot_general(x, x, MATMUL, state=nf.DelayedScaling().init_dot())[0]

    with pytest.raises(ValueError, match="check_vma=True"):
        jax.jit(local)(jnp.ones((2, 2)))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("recipe", "kernels", "bits"),
    [
        (nf.DelayedScaling(), True, 8),
        thorough(nf.CurrentScaling(), True, 8),
        thorough(nf.CurrentScaling(), False, 8),
        thorough(nf.BlockScaling(), True, 8.01),
        thorough(nf.MXFP8Scaling(), True, 8.25),
        thorough(nf.NVFP4Scaling(), True, 4.04),
        thorough(nf.INT8Scaling(), False, 8.13),
        thorough(nf.MXFP4Scaling(), True, 4.25),
    ],
)
def test_on_gpus_fsdp_gathers_only_the_weights_codes(monkeypatch, recipe, kernels, bits):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import offline_devices

    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None if kernels else "none")
    monkeypatch.setattr(first_use, "why_not", lambda *_: None)

    def loss(operands, state):
        y, state = nf.training.dot_general(*operands, MATMUL, state=state)
        return jnp.square(y).sum(), state

    mesh = jax.sharding.Mesh(offline_devices(2), "a")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P()))
    x, w = (jax.ShapeDtypeStruct((rows, 512), jnp.bfloat16) for rows in (256, 512))
    state = jax.eval_shape(recipe.init_dot)
    shardings = {"in_shardings": (split, whole), "out_shardings": (whole, split, whole)}
    with jax.default_device(mesh.devices[0]):
        step = jax.jit(nf.training.value_and_grad(loss), **shardings)
        text = step.lower((x, w), state).compile().as_text()
    assert ("mosaic_gpu" in text) == kernels
    # The forward and the backward pass each gather their own copy.
    assert 0 < moved_bits(text) <= 2 * bits * w.size, moved(text)


@pytest.mark.thorough
@pytest.mark.kernel
def test_a_shard_of_the_nvfp4_kernel_rounds_as_the_whole_does(monkeypatch):
    """The interpreter cannot run under `per_shard`, so this places one shard by hand."""
    x = jnp.asarray(normal(64, 64), jnp.bfloat16).at[40, 40].set(50)  # The shard holds the amax.
    cast = Cast(nf.get_scheme("nvfp4", scale="ceil"), rounding="stochastic")
    uses = [Use(cast, 1), Use(cast, 0)]
    settings = uses, Context(jnp.float32(1)), list(jax.random.split(jax.random.key(0)))
    whole = casting.cast_matrix(x, *settings, XLA)

    monkeypatch.setattr(shards, "origin", lambda *_: jnp.array([32, 32, 64, 64], jnp.uint32))
    monkeypatch.setattr(shards, "whole_shape", lambda *_: x.shape)
    own = block_kernels.cast(x[32:, 32:], *settings, Choice("interpret", "asked for"))
    for part, result in zip(own, whole, strict=True):
        np.testing.assert_array_equal(
            nf.dequantize(part.copy), nf.dequantize(result.copy)[32:, 32:]
        )
