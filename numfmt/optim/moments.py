"""Rounding one parameter's moments to a scheme, and decoding them again."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, decode
from numfmt.optim import eight_bits
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.leaves import check_leaves
from numfmt.quant.scheme import is_fitted
from numfmt.quant.serialization import serializable
from numfmt.quant.sharding import partitioned, spec_of
from numfmt.quant.storage import to_stored

EIGHT_BITS = Scheme("e4m3", block=256, scale_format="bf16", scale="ceil", name="fp8-256")


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moment:
    """A running average in few bits. An average of squares is held as its root, for the range."""

    values: QArray
    is_root: jax.Array


def is_moment(node: object) -> bool:
    return isinstance(node, Moment)


@functools.partial(jax.jit, static_argnums=2)
def rounded(
    first: jax.Array | None, second: jax.Array | None, scheme: Scheme, key: jax.Array
) -> tuple[Moment | None, Moment | None]:
    """Round a parameter's first and second moments stochastically. Either may be None."""
    like = second if first is None else first
    assert like is not None
    # Blocks run along the longest axis, so that they are full.
    axis = max(reversed(range(like.ndim)), key=like.shape.__getitem__)
    spec = list(spec_of(like))
    spec.append(spec.pop(axis))
    return partitioned(functools.partial(_rounded, scheme, axis), spec, first, second, key)


@jax.jit
def decoded(moment: Moment) -> jax.Array:
    """Decode a moment to float32, and square it if it is held as a root."""
    q = moment.values
    check_leaves(q)
    if eight_bits.takes(q.scheme):
        spec = [spec_of(q.data)[axis] for axis in q._axes]
        values = partitioned(eight_bits.dequantized, spec, q, moment.is_root)
    else:
        values = dequantize(q)
    return jnp.where(moment.is_root, jnp.square(values), values)


def _rounded(
    scheme: Scheme, axis: int, first: jax.Array | None, second: jax.Array | None, key: jax.Array
) -> tuple[Moment | None, Moment | None]:
    """Round the part of the moments that one device holds, in blocks along `axis`."""
    like = second if first is None else first
    assert like is not None
    stored, order = to_stored(like, axis)
    first_key, second_key = jax.random.split(key)

    def blocks_of(moment: jax.Array) -> jax.Array:
        return to_blocks(jnp.moveaxis(moment.astype(jnp.float32), axis, -1), scheme.block)

    def to_moment(blocks: jax.Array, wide: jax.Array, is_root: bool, key: jax.Array) -> Moment:
        if eight_bits.takes(scheme):
            q = eight_bits.quantized(
                blocks, wide, is_root, key, scheme=scheme, shape=stored.shape, order=order
            )
        else:
            blocks = _above_zero(blocks, scheme) if is_root else blocks
            values = jnp.moveaxis(from_blocks(blocks, scheme.block, stored.shape), -1, axis)
            q = quantize(values, _without_clipping(scheme), axis, rounding="stochastic", key=key)
        return Moment(q, jnp.array(is_root))

    first_moment = None
    second_moment = None
    overflowed = jnp.array(False)
    wide = jnp.array(False)
    if second is not None:
        # Infinity cannot be scaled. A weight whose squared gradient overflowed starts again, with
        # no momentum and with the smallest step of its block.
        roots = jnp.sqrt(jnp.maximum(blocks_of(second), 0))
        overflowed = jnp.isinf(roots)
        largest = eight_bits.block_amax(jnp.where(overflowed, 0, roots))
        roots = jnp.where(overflowed, largest, roots)
        wide = eight_bits.mostly_flushed(roots)
        second_moment = to_moment(roots, wide, True, second_key)
    if first is not None:
        # Momentum that has merely decayed, as for a rare token, may flush. Only the roots can tell
        # that from a spike.
        blocks = jnp.where(overflowed, 0, blocks_of(first))
        first_moment = to_moment(blocks, wide & eight_bits.mostly_flushed(blocks), False, first_key)
    return first_moment, second_moment


def _without_clipping(scheme: Scheme) -> Scheme:
    """Return `scheme` with its scales rounded up.

    An average grows by little in a step, so one that is clipped at every step never grows.
    """
    keeps_rule = scheme.scale_format is None or is_fitted(scheme)
    return scheme if keeps_rule else get_scheme(scheme, scale="ceil")


def _above_zero(roots: jax.Array, scheme: Scheme) -> jax.Array:
    """Raise the roots that rounding could make zero, since an update is divided by them."""
    least = roots.max(-1, keepdims=True) * _least_share(scheme)
    return jnp.where(roots > 0, jnp.maximum(roots, least), roots)


@functools.cache
def _least_share(scheme: Scheme) -> float:
    """Return the least share of a block's amax that stays above zero under a rounded-up scale."""
    if scheme.scale_format is None or scheme.element.bits > 16:
        return 0.0
    with jax.ensure_compile_time_eval():
        codes = np.arange(2**scheme.element.bits, dtype=np.uint32)
        values = np.asarray(decode(codes, scheme.element))
    fmt = scheme.scale_format
    margin = 1 + 2.0**-fmt.mantissa_bits if isinstance(fmt, FloatFormat) else 2
    return margin * float(values[values > 0].min()) / scheme.range[1]
