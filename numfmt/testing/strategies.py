"""Formats, schemes and awkward tensors. Examples shrink toward named ones, and toward zeros."""

from collections.abc import Sequence
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from hypothesis import reject
from hypothesis import strategies as st
from jax.typing import DTypeLike

from numfmt.formats import (
    FixedFormat,
    FloatFormat,
    Format,
    IntFormat,
    PositFormat,
    TableFormat,
    get_format,
)
from numfmt.formats.registry import BF16, E4M3, E5M3FNU, E8M0, FP16, FP32, NAMED_FORMATS
from numfmt.formats.types import Specials
from numfmt.quant import Scheme
from numfmt.quant.scheme import NAMED_SCHEMES, WIDEST_SCALED

Shape = tuple[int, ...]
# Each shape costs a compilation, so there are few: those at and around the usual blocks.
_SIDES = 1, 3, 16, 17, 32, 130
_BLOCKS = 32, 16, 7, 1, 128, "channel", "tensor", (4, 8)
_TEXTURES = "zeros", "gaussian", "constant", "ties", "sparse", "outlier", "one-sided", "wide"


def float_formats(max_bits: int = 32) -> st.SearchStrategy[FloatFormat]:
    """The named floats, those of P3109, and signed ones of any split, bias and special values.

    Some of the last kind flush their subnormals to zero.
    """
    if max_bits < 2:
        raise ValueError(f"a format has at least 2 bits, not {max_bits}")

    @st.composite
    def invented(draw: st.DrawFn) -> FloatFormat:
        exponent = draw(st.integers(1, min(8, max_bits - 1)))
        mantissa = draw(st.integers(0, min(23, max_bits - 1 - exponent)))
        bias = 2 ** (exponent - 1) - 1 + draw(st.integers(-2, 7))
        specials = draw(st.sampled_from(get_args(Specials)))
        options = {"bias": bias, "specials": specials, "flush_to_zero": draw(st.booleans())}
        return _if_valid(FloatFormat, exponent, mantissa, **options)

    @st.composite
    def p3109(draw: st.DrawFn) -> FloatFormat:
        width = draw(st.integers(2, min(16, max_bits)))
        precision = draw(st.integers(max(1, width - 7), width))
        kind = draw(st.sampled_from(["se", "sf", "ue", "uf"]))
        return _if_valid(get_format, f"p3109_k{width}p{precision}{kind}")

    return st.one_of(_named(FloatFormat, max_bits), invented(), p3109())


def formats(max_bits: int = 32) -> st.SearchStrategy[Format]:
    """Floats, integers, fixed point, posits, and tables of any length up to 16."""

    @st.composite
    def fixed_point(draw: st.DrawFn) -> FixedFormat:
        bits = draw(st.integers(2, min(22, max_bits)))
        return FixedFormat(bits, draw(st.integers(0, bits + 2)), signed=not draw(st.booleans()))

    @st.composite
    def posits(draw: st.DrawFn) -> PositFormat:
        return PositFormat(draw(st.integers(2, min(16, max_bits))), draw(st.integers(0, 3)))

    entries = st.sets(st.integers(-256, 256), min_size=2, max_size=2 ** min(4, max_bits))
    tables = entries.map(lambda each: TableFormat(tuple(n / 256 for n in sorted(each))))
    named = _named(IntFormat | PositFormat | TableFormat, max_bits)
    return st.one_of(float_formats(max_bits), named, fixed_point(), posits(), tables)


@st.composite
def _invented_schemes(draw: st.DrawFn) -> Scheme:
    element = draw(formats(max_bits=8))
    usual_scales = st.sampled_from([FP32, BF16, FP16, E4M3, E8M0, E5M3FNU])
    scale_format = draw(formats(max_bits=16) if draw(st.booleans()) else usual_scales)
    return _if_valid(
        Scheme,
        element,
        block=draw(st.sampled_from(_BLOCKS)),
        scale_format=scale_format,
        scale=draw(st.sampled_from(["absmax", "ceil", "search"])),
        symmetric=not (isinstance(element, IntFormat) and draw(st.booleans())),
        two_level=scale_format.max <= WIDEST_SCALED and draw(st.booleans()),
    )


def schemes() -> st.SearchStrategy[Scheme]:
    """The named schemes, and any mix of element, block, scale format, rule and zero point."""
    return st.sampled_from([*NAMED_SCHEMES.values()]) | _invented_schemes()


def shapes(
    min_rank: int = 0, max_rank: int = 2, *, sides: Sequence[int] = (*_SIDES, 0)
) -> st.SearchStrategy[Shape]:
    """Scalars, empty tensors, and sizes that end a block exactly or leave it short."""
    return st.lists(st.sampled_from(sides), min_size=min_rank, max_size=max_rank).map(tuple)


def tensors(
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    dtype: DTypeLike = jnp.float32,
    *,
    finite: bool = True,
) -> st.SearchStrategy[np.ndarray]:
    """NumPy arrays of zeros, ties, outliers and one sign, at sizes from subnormal to the largest.

    Args:
      shape: a shape or a strategy for one; by default `shapes()`.
      dtype: a float type.
      finite: if false, some tensors also hold NaN and infinities.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"tensors are of a float type, not {np.dtype(dtype)}")
    info = jnp.finfo(jnp.float32 if np.dtype(dtype).itemsize > 4 else dtype)  # as formats reach
    edges = [0.0, -0.0, float(info.smallest_subnormal), float(info.max), -float(info.max)]
    edges += [] if finite else [np.nan, np.inf, -np.inf]
    sizes = shapes() if shape is None else shape

    @st.composite
    def tensor(draw: st.DrawFn) -> np.ndarray:
        size = draw(sizes) if isinstance(sizes, st.SearchStrategy) else sizes
        rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        x = _textured(draw(st.sampled_from(_TEXTURES)), rng, int(np.prod(size)))
        power = draw(st.integers(-8, 8) | st.integers(info.minexp - info.nmant, info.maxexp))
        x = np.clip(np.ldexp(x, power), -float(info.max), float(info.max))
        for edge in draw(st.lists(st.sampled_from(edges), max_size=2)) if x.size else []:
            x[rng.integers(x.size)] = edge
        return x.reshape(size).astype(dtype)

    return tensor()


def _textured(texture: str, rng: np.random.Generator, count: int) -> np.ndarray:
    x = rng.standard_normal(count)
    return {
        "zeros": np.zeros(count),
        "gaussian": x,
        "constant": np.full(count, rng.standard_normal()),
        "ties": np.round(8 * x) / 4,
        "sparse": x * (np.arange(count) // 32 % 2) * (rng.random(count) < 0.5),
        "outlier": x * np.where(np.arange(count) == count // 2, 1e4, 1),
        "one-sided": np.abs(x) + 4,
        "wide": x * 2.0 ** rng.integers(-30, 30, count),
    }[texture]


def _named(kind: Any, max_bits: int) -> st.SearchStrategy[Any]:
    fitting = [f for f in NAMED_FORMATS.values() if isinstance(f, kind) and f.bits <= max_bits]
    return st.sampled_from(fitting) if fitting else st.nothing()


def _if_valid(kind: Any, *arguments: Any, **options: Any) -> Any:
    """The classes know which combinations make sense."""
    try:
        return kind(*arguments, **options)
    except ValueError:
        reject()
