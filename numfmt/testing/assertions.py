"""Assertions on concrete arrays and pytrees, which say where the first fault lies."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import FloatFormat, Format, TableFormat, get_format
from numfmt.formats.registry import FormatLike
from numfmt.formats.rounding import Rounding, check_mode
from numfmt.quant import QArray, dequantize, get_scheme
from numfmt.quant.scheme import SchemeLike
from numfmt.testing import bounds, grids, scaled_grids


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
    """Each value is one of `fmt`'s, and is the one that a saturating cast in this mode picks.

    Stochastic rounding may pick either neighbour of the original. NaN must stay NaN. If `actual`
    has a narrow dtype, the range ends where both hold a value, and a table's entries are rounded.

    Raises:
      AssertionError: naming a value that is not in the format, or that moved too far or the wrong
        way.

    Examples:
      >>> assert_within_format_bound(jnp.array([0.3125, 448]), jnp.array([0.3, 1000]), "e4m3")
    """
    check_mode(rounding)
    fmt = get_format(fmt)
    values, x, storage = _in_float64(actual, original)
    nan = np.isnan(x)
    if isinstance(fmt, FloatFormat) and fmt.has_nan and not fmt.signed:
        nan |= x < 0
    least, greatest = grids.allowed(np.where(nan, 0, x), fmt, rounding)
    if storage.any() and not isinstance(fmt, TableFormat):
        held = get_format(np.asarray(actual).dtype)
        least, greatest = (_held_by_both(each, fmt, held) for each in (least, greatest))
        storage = np.zeros_like(storage)
    with np.errstate(invalid="ignore"):
        matches = np.minimum(np.abs(values - least), np.abs(values - greatest)) <= storage
    wrong = np.where(nan, ~np.isnan(values), ~matches)
    if wrong.any():
        index, place = _first(wrong)
        choices = " or ".join(f"{each:.9g}" for each in {least[index]: 0, greatest[index]: 0})
        raise AssertionError(
            f"the error is past {fmt.name}'s bound {place}: {x[index]:.9g} became "
            f"{values[index]:.9g}, but {rounding} gives {'nan' if nan[index] else choices}"
        )


def assert_within_scheme_bound(
    actual: ArrayLike | QArray,
    original: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    rounding: Rounding = "nearest_even",
) -> None:
    """The values are a rounding of the originals to `scheme`, in blocks along `axis`.

    Each block must have a storable scale under which each value is the element that the mode picks.
    Each value must also be as near its original as rounding the element and the scale, and what
    that scale may clip, allow. With `scale="search"`, a block's root sum of squares bounds each of
    its values. NaN and infinity must not become numbers, and the rest of their block is not judged.

    Raises:
      AssertionError: naming a value that is too far, not in the scheme, or rounded the wrong way.
      ValueError: for a scheme whose scales are found by trial, such as `q4_k`.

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
    if scheme.scale_format is None:  # no scale can mark infinity, so it stays
        kept = np.isinf(x) & ~np.isfinite(values)
        finite = np.where(kept, np.zeros((), np.asarray(dense).dtype), dense)
        x = np.where(kept, 0, np.where(np.isinf(x), np.nan, x))
        assert_within_format_bound(finite, x, scheme.element, rounding)
        return

    def as_rows(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.atleast_1d(array), axis, -1)

    def as_given(rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, -1, axis).reshape(x.shape)

    spoiled = bounds.per_block(np.logical_or, ~np.isfinite(as_rows(x)), scheme)
    originals = np.where(spoiled, 0, as_rows(x))
    bound = bounds.scheme_bound(originals, scheme, steps)
    if scheme.scale == "search":
        bound = np.sqrt(bounds.per_block(np.add, bound**2, scheme))
    bound = as_given(bound) + storage
    with np.errstate(invalid="ignore"):
        strays = ~(np.abs(values - x) <= bound)
    wrong = np.where(as_given(spoiled), ~np.isfinite(x) & np.isfinite(values), strays)
    if wrong.any():
        index, place = _first(wrong)
        raise AssertionError(
            f"the error is past {scheme.name}'s bound {place}: {x[index]:.9g} became "
            f"{values[index]:.9g}, and may move by {bound[index]:.3g}"
        )

    results = np.where(spoiled, 0, as_rows(values))
    wrong = scaled_grids.unexplained(results, originals, scheme, rounding, as_rows(storage))
    if (wrong := as_given(wrong & ~spoiled)).any():
        index, place = _first(wrong)
        raise AssertionError(
            f"no scale of {scheme.name} explains the values {place}: {x[index]:.9g} became "
            f"{values[index]:.9g}, which is not in the scheme, or not what {rounding} gives"
        )


def _on_host(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf, order="C")


def _steps(rounding: Rounding) -> float:
    check_mode(rounding)
    return 0.5 if rounding.startswith("nearest") else 1.0


def _in_float64(actual: Any, original: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both, and what holding `actual` in a type narrower than float32 may have added."""
    a, b = np.asarray(actual), np.asarray(original)
    chex.assert_equal_shape([a, b])
    with np.errstate(invalid="ignore"):
        values, x = a.astype(np.float64), b.astype(np.float64)
    if a.itemsize >= 4 or not jnp.issubdtype(a.dtype, jnp.floating):
        return values, x, np.zeros_like(values)
    info = jnp.finfo(a.dtype)
    size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    return values, x, np.maximum(size * float(info.eps), float(info.smallest_subnormal)) / 2


def _first(wrong: np.ndarray) -> tuple[tuple[int, ...], str]:
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return index, f"in {wrong.sum()} of {wrong.size} values, first at {list(index)}"


def _held_by_both(values: np.ndarray, fmt: Format, held: Format) -> np.ndarray:
    """Values of `fmt`, moved inwards where the narrow type `held` lacks them."""
    for each in held, fmt:
        values = grids.allowed(values, each, "toward_zero")[0]
    if isinstance(fmt, FloatFormat) and isinstance(held, FloatFormat) and fmt.min > 0:
        return np.maximum(values, held.smallest)
    return values
