"""Prints a digest of attention's results, on one core or on four devices. A test runs this."""

import functools
import hashlib
import os
import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import numfmt as nf
from tests.collectives import moved
from tests.support import normal, relative_error


def check_sharded(attend, operands, expected):
    """With sequences and heads split, each device attends alone."""
    spec = P("a", None, "b")
    for kind, implementation in (
        (AxisType.Auto, None),
        (AxisType.Explicit, None),
        (AxisType.Explicit, "xla"),
    ):
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))):
            placed = jax.device_put(operands, spec)
            function = jax.jit(functools.partial(attend, implementation=implementation))
            compiled = function.lower(*placed).compile()
            assert relative_error(compiled(*placed), expected) < 1e-6
            assert "all-gather" not in compiled.as_text()
            if implementation is None:
                assert "numfmt_attention" in compiled.as_text() and not moved(compiled.as_text())
            if kind == AxisType.Explicit:
                by_hand = jax.jit(jax.shard_map(function, out_specs=spec))
                assert relative_error(by_hand(*placed), expected) < 1e-6


def main(mode):
    if mode == "sharded":
        jax.config.update("jax_num_cpu_devices", 4)
    elif hasattr(os, "sched_setaffinity"):  # XLA's pool has a thread for each core.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cache = nf.quantize(normal(2, 700, 2, 32), "int8")
    for length in 150, 1:
        attend = functools.partial(nf.dot_product_attention, is_causal=True, query_offset=540)
        operands = normal(2, length, 4, 32, seed=1), cache, cache
        result = np.asarray(attend(*operands))
        print(hashlib.sha256(result).hexdigest())
    if mode == "sharded":
        check_sharded(attend, operands, result)


if __name__ == "__main__":
    main(sys.argv[1])
