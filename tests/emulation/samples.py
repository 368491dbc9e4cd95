"""Operands that reach every path of an accumulator. research/scripts/tensor_cores.py uses them."""

import numpy as np

import numfmt as nf
from numfmt.emulation.inputs import Input

KINDS = (
    "usual",
    "positive",
    "spread",
    "sparse",
    "cancelling",
    "small",
    "tiny",
    "huge",
    "any",
    "special",
)


def problem(a: Input, b: Input, shape, result="fp32", seed=0):
    """Give `a`, `b` and `c`, each a stack of one matrix of every kind. `shape` is M, K and N.

    An input with scales comes as a `QArray`, and any other as float32 values.
    """
    rng = np.random.default_rng(seed)
    rows, length, columns = shape
    result = nf.get_format(result)
    left = _operand(rng, a, (rows, length), result, repeat=1)
    right = _operand(rng, b, (columns, length), result, repeat=-1)
    starts = [_values(rng, result, (rows, columns), kind, _middle(kind, result)) for kind in KINDS]
    return left, right.mT, np.stack(starts)


def _middle(kind, result):
    """The exponent around which sums of this kind lie."""
    ends = {"tiny": result.min_exponent - 10, "huge": int(np.log2(result.max)) - 4}
    # Small values lie at the edge of those that the kernel sums in float32.
    return {"small": -74, **ends}.get(kind, 0)


def _operand(rng, given, shape, result, repeat):
    middles = [_middle(kind, result) // 2 for kind in KINDS]
    centres = middles if given.scale is None else [0] * len(KINDS)
    elements = np.stack(
        [_values(rng, given.element, shape, *each) for each in zip(KINDS, centres, strict=True)]
    )
    pairs = elements[KINDS.index("cancelling")]
    pairs[:, 1::2] = repeat * pairs[:, : shape[1] - 1 : 2]
    if given.scale is None:
        return _rounded(elements, given.element)
    blocks = shape[0], -(-shape[1] // given.block)
    scales = [_values(rng, given.scale, blocks, *each) for each in zip(KINDS, middles, strict=True)]
    scheme = nf.Scheme(given.element, block=given.block, scale_format=given.scale)
    codes = nf.encode(elements, given.element, saturate=False)
    return nf.QArray.from_codes(codes, nf.encode(np.abs(scales), given.scale), scheme)


def _values(rng, fmt, shape, kind, middle):
    least, most = np.log2(fmt.smallest), np.log2(fmt.max)
    middle = np.clip(middle, least + 2, most - 1)
    width = {"spread": 9, "sparse": 9, "tiny": 7, "huge": 3, "any": 150}.get(kind, 1)
    exponents = rng.uniform(max(middle - width, least - 1), min(middle + width, most), shape)
    x = 2**exponents * (1 if kind == "positive" else rng.choice([-1, 1], shape))
    if kind in ("sparse", "tiny", "special"):
        x *= rng.random(shape) < {"sparse": 0.2}.get(kind, 0.6)
    if kind == "special" and fmt.has_nan:
        specials = [np.inf, -np.inf, np.inf, np.nan] if fmt.specials == "ieee" else [np.nan]
        x = np.where(rng.random(shape) < 0.5 / shape[1], rng.choice(specials, shape), x)
    return _rounded(x.astype(np.float32), fmt)


def _rounded(x, fmt):
    """Round one shape of array for all, so that JAX compiles once for each format."""
    flat = np.zeros(-(-x.size // 4096) * 4096, np.float32)
    flat[: x.size] = x.ravel()
    pieces = [nf.round_to(each, fmt, saturate=False) for each in flat.reshape(-1, 4096)]
    return np.concatenate(pieces)[: x.size].reshape(x.shape)
