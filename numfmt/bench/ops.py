"""Encoding, quantizing and multiplying, each against the fastest form of its peers."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from numfmt.bench.timing import interleaved
from numfmt.formats import encode
from numfmt.lossless import compress
from numfmt.nn.lossless import lossless_layout
from numfmt.ops import matmul, prepare
from numfmt.quant import Scheme, quantize

PREFILL_ROWS = 512
Forms = dict[str, Callable[[], Any]]
# qwix's name for the elements, and its tile along the contracted axis.
_IN_QWIX = {
    "fp8": (jnp.float8_e4m3fn, None),
    "int8": (jnp.int8, None),
    "int4": (jnp.int4, 128),
    "nvfp4": ("nvfp4", 16),
    "mxfp4": ("mxfp4", 32),
    "mxfp8": ("mxfp8", 32),
    "nf4": ("nf4", 64),
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Median milliseconds, ours and a peer's, from the same interleaved rounds."""

    work: str
    ms: float
    peer: str
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.ms


def has_qwix() -> bool:
    return importlib.util.find_spec("qwix") is not None


def compare_ops(size: int, schemes: Sequence[Scheme], rounds: int) -> Iterator[list[Comparison]]:
    """The comparisons for each piece of work on a `size` by `size` matrix."""
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.standard_normal((size, size), np.float32))
    x = jnp.asarray(rng.standard_normal((PREFILL_ROWS, size), np.float32))

    def compared(work: str, ours: Callable[[], Any], **peers: Forms) -> list[Comparison]:
        forms = {f"{peer} {name}".strip(): f for peer in peers for name, f in peers[peer].items()}
        ms = {k: t.median * 1e3 for k, t in interleaved({"": ours} | forms, rounds).items()}
        fastest = (
            min((f"{peer} {name}".strip() for name in named), key=ms.__getitem__)
            for peer, named in peers.items()
            if named
        )
        return [Comparison(work, ms[""], name, ms[name]) for name in fastest]

    host = np.asarray(w)
    yield compared(
        "float32 to E4M3 codes",
        _jitted(lambda w: encode(w, "e4m3"), w),
        ml_dtypes={"": lambda: host.astype(ml_dtypes.float8_e4m3fn)},
        astype={"": _jitted(lambda w: w.astype(jnp.float8_e4m3fn), w)},
    )
    qwix = {"": _jitted(lambda w: _qwix_quantize(w, "nvfp4", 1), w)} if has_qwix() else {}
    yield compared("nvfp4 quantize", _jitted(lambda w: quantize(w, "nvfp4"), w), qwix=qwix)

    row, turned = x[:1], w.T
    dense_row = {
        "float32 x @ w": _jitted(jnp.matmul, row, turned),
        "float32 w @ x": _jitted(jnp.matmul, w, row[0]),
        "bf16 x @ w": _jitted(jnp.matmul, row.astype(jnp.bfloat16), turned.astype(jnp.bfloat16)),
        "bf16 w @ x": _jitted(jnp.matmul, w.astype(jnp.bfloat16), row[0].astype(jnp.bfloat16)),
    }
    dense_rows = {"float32 x @ w": _jitted(jnp.matmul, x, turned)}
    for scheme in schemes:
        layout = lossless_layout(scheme.name)
        stored = compress(w.astype(jnp.bfloat16), layout) if layout else quantize(w, scheme)
        prepared, work = prepare(stored.T), f"{scheme.name} matmul"
        qwix = _qwix_products(row, w, scheme.name)
        yield compared(f"{work}, 1 row", _jitted(matmul, row, prepared), dense=dense_row, qwix=qwix)
        yield compared(f"{work}, {len(x)} rows", _jitted(matmul, x, prepared), dense=dense_rows)


def _jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function), *arguments)


def _qwix_quantize(w: jax.Array, name: str, axis: int) -> Any:
    import qwix

    element, tile = _IN_QWIX[name]
    tiled = {axis: tile} if tile else {}
    return qwix.quantize(w, element, channelwise_axes=[1 - axis], tiled_axes=tiled)


def _qwix_products(x: jax.Array, w: jax.Array, name: str) -> Forms:
    if not has_qwix() or name not in _IN_QWIX:
        return {}
    import qwix

    def product(axis: int) -> Callable[[], Any]:
        stored = jax.jit(_qwix_quantize, static_argnums=(1, 2))(w if axis else w.T, name, axis)
        dimensions: lax.DotDimensionNumbers = ((1,), (axis,)), ((), ())
        return _jitted(lambda x, w: qwix.dot_general(x, w, dimensions), x, stored)

    return {"[in, out]": product(0), "[out, in]": product(1)}
