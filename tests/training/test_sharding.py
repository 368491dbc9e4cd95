"""JAX fixes its devices at start-up, so these run in child processes."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import numfmt as nf
from tests.training.test_dot import MATMUL

COMMAND = [sys.executable, "-m", "tests.training.on_devices"]


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, pytestconfig):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(pytestconfig.rootpath)


@pytest.mark.slow
def test_four_devices():
    assert subprocess.check_output(COMMAND, text=True, timeout=300).count("agrees") == 11


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    children = [
        # These seeds give the set of mesh axes a different order in each process.
        subprocess.Popen(
            [*COMMAND, port, index],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for index, seed in (("0", "0"), ("1", "2"))
    ]
    try:
        for child in children:
            assert child.communicate(timeout=200)[0].count(b"agrees") == 2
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
def test_kernels_run_on_local_shards_and_gather_nothing(monkeypatch):
    pytest.importorskip("jax_cuda13_plugin")
    from numfmt.bench.offline import offline_devices
    from numfmt.ops import tuning_record

    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    case = {
        "rows": 512,
        "inputs": 512,
        "outputs": 512,
        "kernel_us": 1,
        "xla_us": 2,
        "enabled": True,
    }
    kernels = "fp8_training", "fp8_forward"
    tuning_record.save({"cases": [case | {"kernel": k, "config": {"wide": True}} for k in kernels]})

    def product(x, w):
        state = nf.DelayedScaling().init_dot()
        return nf.training.dot_general(x, w, MATMUL, state=state, update=False)[0]

    mesh, specs = jax.sharding.Mesh(offline_devices(2), "a"), (jax.P(), jax.P(None, "a"))
    local = jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=specs[1])
    operands = [
        jax.ShapeDtypeStruct((512, 512), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for spec in specs
    ]
    for function, uses_kernels in (local, True), (product, False):
        with jax.default_device(mesh.devices[0]):
            text = jax.jit(function).lower(*operands).compile().as_text()
        assert ("mosaic_gpu" in text) == uses_kernels and "all-gather" not in text
