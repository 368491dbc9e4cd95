"""Sharded weights on four virtual devices. `test_matmul.py` runs this."""

import itertools

import jax
from jax import P
from jax.sharding import AxisType

import numfmt as nf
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


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    kinds, specs = (AxisType.Auto, AxisType.Explicit), (P("a", None), P(None, "a"))
    for kind, spec, case in itertools.product(kinds, specs, [("nvfp4", 1), ("int8", 16)]):
        check(kind, spec, *case)
