"""Attention on the CPU's kernel, in csrc/attention, which reads codes where they lie."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import Format, IntFormat, decode
from numfmt.formats.hadamard import hadamard
from numfmt.formats.registry import BF16, E4M3, FP16, FP32
from numfmt.native import library
from numfmt.native.partitioning import per_shard
from numfmt.ops.attention.problem import Heads, Operands, Options, Results
from numfmt.quant import QArray, Scheme
from numfmt.quant.blocks import block_shape
from numfmt.quant.scale_codes import decode_scales

_FLOAT32, _BF16, _FP16, _INT8, _E4M3, _UINT4, _TABLE = range(7)  # as in keys_values.h
_DENSE = {"float32": _FLOAT32, "bfloat16": _BF16, "float16": _FP16}
_UNSCALED: dict[Format, int] = {BF16: _BF16, FP16: _FP16}
_CODES = 256


def why_not(operands: Operands) -> str | None:
    """Say why the kernel does not take this work, built or not, or return None if it does."""
    if operands.query.dtype.name not in _DENSE:
        return f"the kernel takes no {operands.query.dtype} queries"
    if not operands.query.size or not operands.key.size:
        return "an array is empty"
    return why_not_stored(operands.key) or why_not_stored(operands.value)


def why_not_stored(x: Heads) -> str | None:
    """Say why the kernel cannot read these keys or values, or return None if it can."""
    if not isinstance(x, QArray):
        return None if x.dtype.name in _DENSE else f"the kernel takes no {x.dtype} keys or values"
    scheme = x.scheme
    fmt = scheme.scale_format
    if x._axes != (-4, -3, -2, -1) or x._span:
        return "the kernel takes keys and values that were quantized along head_dim, untransposed"
    if x.permutation is not None or x.channel_scale is not None:
        return "the kernel takes no permutation or channel scales"
    if x.tensor_scale is not None and x.tensor_scale.ndim > 1:
        return "the kernel takes one tensor scale for each sequence at most"
    has_codes = scheme.element.bits <= 8 or (fmt is None and scheme.element in _UNSCALED)
    has_scales = fmt in (None, FP32, BF16, FP16) or (fmt is not None and fmt.bits <= 8)
    if not has_codes or not has_scales or scheme.offsets or scheme.nested:
        return f"the kernel does not decode {scheme}"
    pairs = zip(x._scale.shape[:3], x.shape[:3], strict=True) if fmt else ()
    if any(scales not in (1, length) for scales, length in pairs):
        return "the kernel takes no tiles that span some positions or heads, but not all"
    return None


def attend(
    operands: Operands, options: Options, portable: Callable[[Operands], Results] | None
) -> Results:
    """Attend on each device, which takes its share of the sequences and of the heads."""
    stored = "batch heads _ _" if options.heads_first else "batch _ heads _"

    def of_heads(x: Heads) -> Any:
        return jax.tree.map(lambda leaf: stored if leaf.ndim == 4 else "batch " * leaf.ndim, x)

    bias, mask = jax.tree.map(lambda _: "batch heads _ _", (operands.bias, operands.mask))
    key, value = of_heads(operands.key), of_heads(operands.value)
    names = Operands._make(("batch _ heads _", key, value, bias, mask, "batch _", ""))
    result_names = "batch _ heads _", "batch _ heads" if options.has_residual else None
    return per_shard(
        lambda _, share: _on_shard(share, options), [operands], names, result_names, None, portable
    )


def _on_shard(operands: Operands, options: Options) -> Results:
    query, key, value, bias, mask, sequences, scale = operands
    batch, length, heads, _ = query.shape
    results = (
        jax.ShapeDtypeStruct(query.shape, jnp.float32),
        jax.ShapeDtypeStruct((batch, length, heads if options.has_residual else 0), jnp.float32),
    )
    arrays = (
        _with_shared_factors(query.astype(jnp.float32) * scale, key),
        *leaves(key),
        *leaves(value),
        tables(key),
        tables(value),
        None if bias is None else bias.astype(jnp.float32),
        mask,
        sequences,
    )
    settings = (
        *storage(key, options.heads_first),
        *storage(value, options.heads_first),
        *(options.left, options.right, options.cap or 0.0),
    )
    output, residual = library.call(
        "attention", results, arrays, settings, vmap_method="broadcast_all"
    )
    output = _with_shared_factors(output, value).astype(query.dtype)
    return output, residual.astype(query.dtype) if options.has_residual else None


def _with_shared_factors(x: jax.Array, stored: Heads) -> jax.Array:
    """Apply the keys' rotation and tensor scale to queries, or the values' to outputs."""
    if not isinstance(stored, QArray):
        return x
    if stored.rotation > 1:
        x = hadamard(x, stored.rotation)
    return x if stored.tensor_scale is None else x * stored.tensor_scale.reshape(-1, 1, 1, 1)


def leaves(x: Heads) -> tuple[Any, Any, Any]:
    """List the `Leaves` of keys_values.h."""
    return (x.data, x._scale, x._zero_point) if isinstance(x, QArray) else (x, None, None)


def storage(x: Heads, heads_first: bool) -> list[int]:
    """List a `Storage` of keys_values.h."""
    if not isinstance(x, QArray):
        return [_DENSE[x.dtype.name], 8 * x.dtype.itemsize, x.shape[-1], 0, heads_first]
    scheme = x.scheme
    kinds: dict[Format, int] = {**_UNSCALED, E4M3: _E4M3, IntFormat(4, signed=False): _UINT4}
    if scheme.symmetric:
        kinds[IntFormat(8)] = _INT8
    kind = kinds.get(scheme.element, _TABLE)
    block = block_shape(scheme.block, x.shape)[-1]
    return [kind, scheme.element.bits, block, scheme.implied_zero, heads_first]


def tables(x: Heads) -> np.ndarray | None:
    """List the value of each element code, and then of each scale code that is one byte."""
    return _tables(x.scheme) if isinstance(x, QArray) and x.scheme.element.bits <= 8 else None


@functools.cache
def _tables(scheme: Scheme) -> np.ndarray:
    codes = np.arange(_CODES).astype(np.uint8)
    fmt = scheme.scale_format
    with jax.ensure_compile_time_eval():
        elements = decode(codes & np.uint8((1 << scheme.element.bits) - 1), scheme.element)
        scales = decode_scales(jnp.asarray(codes), fmt) if fmt and fmt.bits <= 8 else codes
        return np.concatenate([elements, scales], dtype=np.float32)
