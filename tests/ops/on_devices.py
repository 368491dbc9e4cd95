"""Sharded weights on four virtual devices. `test_matmul.py` runs this."""

import itertools

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import numfmt as nf
from numfmt.native import library
from numfmt.ops import xla
from tests.support import normal, relative_error


def check(kind, spec, scheme, rows):
    w, x = normal(128, 512), normal(rows, 512, seed=1)
    expected = nf.dequantize(nf.quantize(w, scheme))
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        q = nf.quantize(jax.device_put(w, spec), scheme)
        prepared, local_x = nf.prepare(q.T), jax.device_put(x, P(None, spec[1]))
        assert relative_error(nf.dequantize(q), expected) == 0
        assert relative_error(nf.matmul(local_x, prepared), x @ jax.device_get(expected).T) < 1e-6
        assert "all-gather" not in jax.jit(nf.matmul).lower(local_x, prepared).compile().as_text()
    held = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(prepared))
    assert held < 0.28 * prepared.nbytes
    print("agrees:", kind, spec, scheme)


def check_shard_map(implementation):
    """Each device multiplies its own rows by its own weight, and differentiates that."""
    w, x = normal(4, 96, 300), normal(4, 9, 96, seed=1)
    stack = jax.vmap(lambda w: nf.quantize(w, "int4", axis=0))(w)
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def local(x, w):
        y, pull_back = jax.vjp(lambda x: nf.matmul(x, w, implementation), x)
        return y, pull_back(y)[0], nf.dequantize(nf.quantize(x, "nvfp4"))

    prepared, dense = nf.prepare(stack, implementation), np.float64(nf.dequantize(stack))
    y, gradient, rounded = local(x, prepared)
    assert (
        relative_error(y, x @ dense) < 1e-4
        and relative_error(gradient, x @ dense @ dense.mT) < 1e-4
    )
    assert relative_error(rounded[1], nf.fake_quantize(x[1], "nvfp4")) == 0
    native = implementation is None and library.why_not() is None
    assert ("numfmt_matmul" in local.lower(x, prepared).as_text()) == native
    print("agrees:", implementation)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    kinds, specs = (AxisType.Auto, AxisType.Explicit), (P("a", None), P(None, "a"))
    for kind, spec, case in itertools.product(kinds, specs, [("nvfp4", 1), ("int8", 16)]):
        check(kind, spec, *case)
    check_shard_map(None)
    check_shard_map("xla")
    xla._TILE_WEIGHTS = 1  # so that these are decoded in tiles
    for kind, spec in zip(kinds, specs[::-1], strict=True):
        check(kind, spec, "mxfp4", 9)
