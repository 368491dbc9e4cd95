"""`dot_product_attention`: its checks, and the choice of a back end."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.native.launch import in_one_piece
from numfmt.ops.attention import native, xla
from numfmt.ops.attention.problem import UNLIMITED, Heads, Operands, Options, Results
from numfmt.quant import QArray, platforms
from numfmt.quant.kernel_choice import platform_branches
from numfmt.quant.leaves import check_leaves
from numfmt.quant.qarray import PackedArray
from numfmt.quant.sharding import partitioned, spec_of


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike | QArray,
    value: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    soft_cap: float | None = None,
    heads_first: bool = False,
) -> Any:
    """Compute `jax.nn.dot_product_attention`, on keys and values that may be `QArray`s.

    They are decoded a few positions at a time. Positions after the last that any query sees cost
    nothing, and may hold anything. As in JAX, a query that sees no key gets the mean of all values.

    Args:
      query: `[batch, length, heads, head_dim]`. All three inputs may lack the batch axis.
      key: `[batch, positions, key_heads, head_dim]`, where `key_heads` divides `heads`.
      value: of the same shape. It may have another scheme or type.
      bias: is added to the scores, and broadcasts to `[batch, heads, length, positions]`.
      mask: booleans that broadcast alike, and are true where a query sees a key.
      scale: multiplies the products; by default `head_dim ** -0.5`.
      is_causal: whether a query sees only the keys up to its own position.
      query_seq_lengths: an integer, or one for each sequence. Later queries give zeros.
      key_value_seq_lengths: the same for keys, of which later ones are not seen.
      local_window_size: how many positions a query sees before and after its own, or one for both.
      implementation: `"native"`, `"xla"`, or None for the faster.
      return_residual: whether to return the log-sum-exp of each query's scores too.
      query_offset: the position of the first query among the keys, for `is_causal` and the window.
        It is an integer or one for each sequence, and may be traced. By default it is zero.
      soft_cap: scaled products become `soft_cap * tanh(product / soft_cap)`, before the bias.
      heads_first: whether keys and values are `[batch, key_heads, positions, head_dim]`. A head's
        positions then lie together, which is faster to read.

    Returns:
      An array of the query's shape and type. With `return_residual`, it is paired with one of
      `[batch, length, heads]`, which has no gradient.

    Raises:
      ValueError: if shapes do not fit, an option is out of range, or a named implementation cannot
        run.
      TypeError: if an array has the wrong kind of type.

    Examples:
      >>> import numfmt as nf
      >>> cache = nf.quantize(jnp.ones((1, 128, 2, 64)), "int8")
      >>> query = jnp.ones((1, 1, 8, 64))
      >>> dot_product_attention(query, cache, cache, is_causal=True, query_offset=40).shape
      (1, 1, 8, 64)
    """
    if isinstance(query, PackedArray):
        raise TypeError("the query must be dense; only keys and values may be QArrays")
    shape = jnp.shape(query)
    queries: Any = _heads("query", query)
    keys = _heads("key", key)
    values = _heads("value", value)
    left, right = _window(local_window_size)
    counts = {
        "query_offset": query_offset,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    if query_offset is not None and not is_causal and local_window_size is None:
        raise ValueError("query_offset has no effect without is_causal or local_window_size")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be a positive number or None, not {soft_cap}")
    if scale is not None and jnp.ndim(scale):
        raise ValueError(f"scale is one number, not an array of shape {jnp.shape(scale)}")
    options = Options(
        left=left,
        right=min(right, 0) if is_causal else right,
        cap=None if soft_cap is None else float(soft_cap),
        heads_first=bool(heads_first),
        is_ragged=any(each is not None for each in counts.values()),
        has_residual=bool(return_residual),
    )
    _check_shapes(queries, keys, values, options)

    batch, length, heads, head_dim = queries.shape
    scores = batch, heads, length, keys.shape[options.position_axis]
    operands = Operands(
        queries,
        keys,
        values,
        bias=_like_scores("bias", bias, scores),
        mask=_like_scores("mask", mask, scores),
        sequences=_sequences(counts, scores),
        scale=jnp.asarray(max(head_dim, 1) ** -0.5 if scale is None else scale, _wide(queries)),
    )
    branches = _branches(operands, implementation)
    spec = spec_of(queries)

    def as_query_lies(results: Results) -> Any:
        return jax.tree.map(lambda each: jax.P(*spec[: each.ndim]), results)

    attend = functools.partial(_attend, options=options, branches=branches)
    output, residual = partitioned(attend, as_query_lies, operands)
    if not return_residual:
        return output.reshape(shape)
    return output.reshape(shape), lax.stop_gradient(residual).reshape(shape[:-1])


@functools.partial(jax.jit, static_argnames=("options", "branches"))
def _attend(operands: Operands, options: Options, branches: tuple[str, ...]) -> Results:
    """Attend with a branch for each platform: the kernel for "cpu", and XLA for "default"."""
    in_xla = functools.partial(xla.attend, options=options)
    if branches == ("default",):
        return in_xla(operands)
    portable = in_xla if "default" in branches else None
    natively = functools.partial(native.attend, options=options, portable=portable)
    forms = {platform: natively if platform == "cpu" else in_xla for platform in branches}

    @jax.custom_jvp
    def fastest(operands: Operands) -> Results:
        return in_one_piece(functools.partial(platforms.on_platforms, **forms), operands)

    fastest.defjvp(lambda primals, tangents: jax.jvp(in_xla, primals, tangents))
    return fastest(operands)


def _branches(operands: Operands, implementation: str | None) -> tuple[str, ...]:
    """Name the platforms that get a branch of their own."""
    if implementation not in (None, "native", "xla"):
        hint = "; cuDNN is in jax.nn.dot_product_attention" if implementation == "cudnn" else ""
        raise ValueError(f"implementation is None, native or xla, not {implementation!r}{hint}")
    branches = platform_branches(implementation, operands, lambda: native.why_not(operands))
    # Unless the kernel was named, XLA's form stands by for shards that the kernel cannot take.
    return ("cpu", "default") if implementation is None and "cpu" in branches else branches


def _wide(query: jax.Array) -> Any:
    return jnp.float64 if query.dtype == jnp.float64 else jnp.float32


def _heads(name: str, given: Any) -> Heads:
    """Check the query, the keys or the values, and add the axes that they lack in front."""
    if isinstance(given, QArray):
        check_leaves(given)
    elif isinstance(given, PackedArray):
        raise TypeError(f"{name} must be an array or a QArray, not {type(given).__name__}")
    else:
        given = jnp.asarray(given)
        if not jnp.issubdtype(given.dtype, jnp.floating):
            raise TypeError(f"{name} must hold floats, not {given.dtype}")
    if not 1 <= given.ndim <= 4:
        raise ValueError(f"{name} has shape {given.shape}; use vmap for more than one batch axis")
    return given if given.ndim == 4 else given[(None,) * (4 - given.ndim)]


def _check_shapes(query: jax.Array, key: Heads, value: Heads, options: Options) -> None:
    if key.shape != value.shape:
        raise ValueError(f"value has shape {value.shape}, but key has {key.shape}")
    if (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3]):
        raise ValueError(
            f"query has shape {query.shape} and key {key.shape}, which differ in batch or head_dim"
        )
    heads = query.shape[2]
    groups = key.shape[options.head_axis]
    if not groups or heads % groups:
        raise ValueError(f"the query's {heads} heads must be a multiple of the key's {groups}")


def _like_scores(name: str, given: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    """Check the bias or the mask, and give it four axes."""
    if given is None:
        return None
    array = jnp.asarray(given)
    if name == "mask" and array.dtype != bool:
        raise TypeError(f"mask must hold booleans, not {array.dtype}; an additive one is a bias")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, not {array.dtype}")
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) > 4 or any(own not in (1, full) for own, full in zip(shape, scores, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {scores}")
    return array.reshape(shape)


def _sequences(counts: dict[str, ArrayLike | None], scores: tuple[int, ...]) -> jax.Array:
    """Stack the offset and the two lengths, for each sequence."""
    batch, _, length, positions = scores
    columns = []
    for (name, given), default in zip(counts.items(), (0, length, positions), strict=True):
        column = jnp.asarray(default if given is None else given)
        if not jnp.issubdtype(column.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, not {column.dtype}")
        if column.shape not in ((), (batch,)):
            raise ValueError(f"{name} has shape {column.shape}, but the batch has {batch}")
        columns.append(column.astype(jnp.int32))
    stacked = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    return jnp.broadcast_to(stacked, (batch, 3))


def _window(size: int | tuple[int, int] | None) -> tuple[int, int]:
    if size is None:
        return UNLIMITED, UNLIMITED
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is an integer or a pair of them, not {size!r}")
    left, right = (max(min(operator.index(side), UNLIMITED), -UNLIMITED) for side in sides)
    return left, right
