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
