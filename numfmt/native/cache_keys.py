"""Keep programs with `custom_partitioning` in JAX's persistent compilation cache.

JAX names each such call by the address of a Python object, so no two runs would share a program.
Its option to leave that name out of the key would let different kernels share one. A hash of what
the call computes avoids both faults, at the price of touching JAX's private table of these calls.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
from jax._src.custom_partitioning import _sharding_callbacks
from jax.extend.core import jaxpr_as_fun
from jaxlib.mlir import ir


def name_by_content(call: Any, module: Any, jaxpr: Any, description: str) -> None:
    """Rename a lowered custom call, if programs are being cached.

    Args:
      call: the MLIR operation.
      module: the context that it was lowered in.
      jaxpr: what it computes on one device.
      description: all else that decides a shard's program.
    """
    if not jax.config.jax_compilation_cache_dir:
        return
    traced = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals)
    program = traced.lower(lowering_platforms=tuple(module.platforms)).as_text()
    name = hashlib.sha256(f"{_source_hash()} {description} {program}".encode()).hexdigest()
    address = ir.StringAttr(call.attributes["backend_config"]).value
    callbacks = _sharding_callbacks.setdefault(name.encode(), _sharding_callbacks[address.encode()])
    module.add_keepalive(callbacks)  # The table holds them weakly.
    call.attributes["backend_config"] = ir.StringAttr.get(name)
    call.attributes["numfmt.content"] = ir.StringAttr.get(name)  # JAX's option spares this one.


@functools.cache
def _source_hash() -> str:
    """Hash this package, since a shard's program has steps that one device's lacks."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
