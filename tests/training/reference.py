"""Transformer Engine's casts, in float32 NumPy. Each rounds along the last axis of a matrix.

They return the values that the codes stand for, in float64.
"""

import ml_dtypes
import numpy as np

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
ONE = np.float32(1)


def largest(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


def rounded(x, dtype):
    return np.clip(x, -largest(dtype), largest(dtype)).astype(dtype).astype(np.float32)


def in_tiles(x, rows, columns):
    return x.reshape(len(x) // rows, rows, -1, columns)


def amaxes(tiles):
    return abs(tiles).max((1, 3), keepdims=True)


def rotated(x, transform):
    """Each group of values times the signs, times Sylvester's matrix."""
    points = transform.points
    matrix = np.ones((1, 1))
    while len(matrix) < points:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    signs = np.array([-1 if transform.signs >> i & 1 else 1 for i in range(points)])
    groups = np.pad(np.float64(x), ((0, 0), (0, -x.shape[1] % points))).reshape(-1, points)
    return np.float32(groups * signs @ matrix / np.sqrt(points)).reshape(len(x), -1)


def float32_scales(x, dtype, tile=None, power_of_two=False):
    """Current scaling, or with a tile, block scaling."""
    tiles = in_tiles(x, *tile or x.shape)
    factor = largest(dtype) / amaxes(tiles)
    if power_of_two:
        factor = np.ldexp(ONE, np.frexp(factor)[1] - 1)
    return (rounded(tiles * factor, dtype) * np.float64(ONE / factor)).reshape(x.shape)


def mxfp8(x, dtype=E4M3, rows=1):
    tiles = in_tiles(x, rows, 32)
    scale = 2.0 ** np.ceil(np.log2(np.float64(amaxes(tiles) / largest(dtype))))
    return (rounded(tiles / scale, dtype) * scale).reshape(x.shape)


def nvfp4(x, rows=1, four_over_six=None, row_scaled=False):
    """`four_over_six` is None, or the power of the errors that are compared."""
    tiles = in_tiles(x, rows, 16)
    amax = abs(x).max(1).reshape(-1, 1, 1, 1) if row_scaled else abs(x).max()
    top = np.float32(6 * (256 if four_over_six else 448))
    encoding = top / amax
    decoding = ONE / encoding

    def under(ideal):
        scale = rounded(ideal, E4M3)
        with np.errstate(divide="ignore"):
            factor = np.minimum(ONE / (scale * decoding), np.finfo(np.float32).max)
        return rounded(tiles * np.where(scale > 0, factor, 0), E2M1) * scale

    def errors(products):
        by_row = (abs(products * amax / top - tiles) ** four_over_six).cumsum(3)[..., -1:]
        while by_row.shape[1] > 1:
            by_row = np.add(*np.split(by_row, 2, 1))
        return by_row

    if four_over_six:
        ideal = amaxes(tiles) / np.float32(6) * encoding
        four, six = under(ideal * np.float32(1.5)), under(ideal)
        products = np.where(errors(four) < errors(six), four, six)
    else:
        products = under(amaxes(tiles) * (encoding * (ONE / np.float32(6))))
    return (products * np.float64(decoding)).reshape(x.shape)
