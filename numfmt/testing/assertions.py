"""Assertions on concrete arrays and pytrees, which say where the first fault lies."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import get_format
from numfmt.formats.registry import FormatLike
from numfmt.formats.rounding import Rounding, check_mode
from numfmt.quant import QArray, dequantize, get_scheme
from numfmt.quant.scheme import SchemeLike
from numfmt.testing import bounds


def assert_bit_identical(actual: Any, expected: Any, *, any_nan: bool = False) -> None:
    """Two arrays, `QArray`s or other pytrees have the same structure, shapes, dtypes and bits.

    So -0 differs from 0, and NaN matches only itself, unless `any_nan` lets it match any NaN.

    Raises:
      AssertionError: naming the first place that differs.

    Examples:
      >>> assert_bit_identical(jnp.array([0.0, jnp.nan]), np.float32([0, np.nan]))
    """
    chex.assert_trees_all_equal_structs(actual, expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        a, b, name = _on_host(ours), _on_host(theirs), f"actual{jax.tree_util.keystr(path)}"
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise AssertionError(f"{name} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}")
        left, right = (x.reshape(-1, 1).view(np.uint8) for x in (a, b))
        wrong = (left != right).any(1).reshape(a.shape)
        if any_nan:
            wrong &= (a == a) | (b == b)
        if wrong.any():
            index, place = _first(wrong)
            got, wanted = (f"{x[index]} (0x{x[index].tobytes()[::-1].hex()})" for x in (a, b))
            raise AssertionError(f"{name} differs {place}: {got}, not {wanted}")


def assert_within_format_bound(
    actual: ArrayLike, original: ArrayLike, fmt: FormatLike, rounding: Rounding = "nearest_even"
) -> None:
    """Each value is as near the original as a saturating cast to `fmt` leaves it.

    That is half a step for the nearest modes, and a whole step for the others. NaN must stay NaN.

    Raises:
      AssertionError: naming a value that is too far.

    Examples:
      >>> assert_within_format_bound(jnp.array([0.3125, 448]), jnp.array([0.3, 1000]), "e4m3")
    """
    fmt, (values, x, storage) = get_format(fmt), _in_float64(actual, original)
    nan = np.isnan(x)
    if fmt.has_nan and fmt.min >= 0:
        nan |= x < 0
    x = np.where(np.isinf(x), np.clip(x, fmt.min, fmt.max), x)
    bound = bounds.format_bound(x, fmt, _steps(rounding)) + storage
    wrong = np.where(nan, ~np.isnan(values), ~(np.abs(values - x) <= bound))
    _raise_at(wrong, values, x, bound, fmt.name)


def assert_within_scheme_bound(
    actual: ArrayLike | QArray,
    original: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    rounding: Rounding = "nearest_even",
) -> None:
    """Each value is as near the original as quantizing in blocks along `axis` must leave it.

    The bound allows for rounding the element and its scale, and for what that scale may clip.
    NaN and infinity must not become numbers, and the rest of their block is not judged. With
    `scale="search"`, a block's root sum of squares bounds each of its values.

    Raises:
      AssertionError: naming a value that is too far.

    Examples:
      >>> import numfmt as nf
      >>> w = jnp.linspace(-1, 1, 64)
      >>> assert_within_scheme_bound(nf.quantize(w, "nvfp4"), w, "nvfp4")
    """
    scheme, steps = get_scheme(scheme), _steps(rounding)
    dense = dequantize(actual) if isinstance(actual, QArray) else actual
    values, x, storage = _in_float64(dense, original)
    if not x.size:
        return
    rows = np.moveaxis(np.atleast_1d(x), axis, -1)
    spoiled = ~np.isfinite(rows)
    if scheme.scale_format is not None:
        spoiled = bounds.per_block(np.logical_or, spoiled, scheme)
    bound = bounds.scheme_bound(np.where(spoiled, 0, rows), scheme, steps)
    if scheme.scale == "search":
        bound = np.sqrt(bounds.per_block(np.add, bound**2, scheme))
    spoiled, bound = (np.moveaxis(each, -1, axis).reshape(x.shape) for each in (spoiled, bound))
    with np.errstate(invalid="ignore"):
        strays = ~(np.abs(values - x) <= bound + storage)
    wrong = np.where(spoiled, ~np.isfinite(x) & np.isfinite(values), strays)
    _raise_at(wrong, values, x, bound + storage, scheme.name)


def _on_host(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf, order="C")


def _steps(rounding: Rounding) -> float:
    check_mode(rounding)
    return 0.5 if rounding.startswith("nearest") else 1.0


def _in_float64(actual: Any, original: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Both, and what holding `actual` in a type narrower than float32 may have added."""
    a, b = np.asarray(actual), np.asarray(original)
    chex.assert_equal_shape([a, b])
    with np.errstate(invalid="ignore"):
        values, x = a.astype(np.float64), b.astype(np.float64)
    if a.itemsize >= 4 or not jnp.issubdtype(a.dtype, jnp.floating):
        return values, x, 0
    info = jnp.finfo(a.dtype)
    size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    return values, x, np.maximum(size * float(info.eps), float(info.smallest_subnormal)) / 2


def _first(wrong: np.ndarray) -> tuple[tuple[int, ...], str]:
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return index, f"in {wrong.sum()} of {wrong.size} values, first at {list(index)}"


def _raise_at(wrong: np.ndarray, values: Any, x: Any, bound: Any, name: str) -> None:
    if wrong.any():
        index, place = _first(wrong)
        raise AssertionError(
            f"the error is past {name}'s bound {place}: {x[index]:.9g} became "
            f"{values[index]:.9g}, and may move by {bound[index]:.3g}"
        )
