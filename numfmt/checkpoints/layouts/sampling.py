"""Candidates decoded on a grid of rows and columns, and how well they then match."""

import functools
from typing import NamedTuple

import numpy as np

from numfmt.checkpoints.layouts import buffers
from numfmt.checkpoints.layouts.candidates import Candidate, Raw
from numfmt.checkpoints.layouts.packing import Places, Shape
from numfmt.formats import Format, decode
from numfmt.quant.blocks import block_shape

_RUN = 8  # no block is shorter, so an aligned run has one scale and one zero point
_RUNS = 24  # along each axis
_MOST_FOR_A_FACTOR = 0.2


class Fit(NamedTuple):
    """Decoded values against known ones. `residual` is the RMS error over the known RMS."""

    correlation: float
    slope: float
    residual: float

    @property
    def score(self) -> float:
        """1 for a perfect match; about 0 or less for none.

        A wrong constant factor or offset costs only so much, so that the right order of codes with
        a missing tensor scale still ranks above a wrong order.
        """
        scatter = np.sqrt(max(1 - max(self.correlation, 0) ** 2, 0))
        return float(1 - scatter - np.clip(self.residual - scatter, 0, _MOST_FOR_A_FACTOR))


def fit(decoded: np.ndarray, known: np.ndarray) -> Fit:
    sums = np.zeros(6)
    x, y = decoded.reshape(-1), known.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, x.size, 2**16):
            a, b = (each[start : start + 2**16].astype(np.float64) for each in (x, y))
            sums += (
                a.sum(),
                b.sum(),
                *(_dot(*pair) for pair in [(a, a), (b, b), (a, b), (a - b,) * 2]),
            )
        mean_x, mean_y, xx, yy, xy, error = sums / x.size
        covariance, spread_x, spread_y = xy - mean_x * mean_y, xx - mean_x**2, yy - mean_y**2
        varied = spread_x > 1e-12 * xx and spread_y > 1e-12 * yy
        correlation = covariance / np.sqrt(spread_x) / np.sqrt(spread_y)
        if not varied or not np.isfinite(correlation):
            return Fit(0.0, 0.0, np.inf)
        figures = np.clip(correlation, -1, 1), covariance / spread_y, np.sqrt(error / yy)
    return Fit(*map(float, figures))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return np.einsum("i,i", a, b)  # BLAS would start threads for each


@functools.cache
def _values(fmt: Format) -> np.ndarray:
    return np.asarray(decode(np.arange(2**fmt.bits), fmt))


def chosen_lines(known: np.ndarray, axis: int) -> np.ndarray:
    """Seeded runs of indices along `axis`, where the weights are not all zero."""
    length = known.shape[axis]
    live = np.unique(np.flatnonzero(known.any(1 - axis)) // _RUN)
    live = live if live.size else np.zeros(1, int)
    starts = np.sort(np.random.default_rng(0).permutation(live)[:_RUNS]) * _RUN
    lines = (starts[:, None] + np.arange(_RUN)).reshape(-1)
    return lines[lines < length]


class Sample:
    """Some rows and columns of `known`, which is `[outputs, inputs]`."""

    def __init__(self, raw: Raw, known: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        self.raw, self.rows, self.columns = raw, rows, columns
        self.shape: Shape = known.shape[0], known.shape[1]
        self.known = known[np.ix_(rows, columns)]
        self._known_runs = self._centred(self.known)

    def decoded(self, candidate: Candidate) -> np.ndarray:
        step, zero = self._grid(candidate)
        with np.errstate(all="ignore"):
            return (self._elements(candidate) - zero) * step

    def code_match(self, candidate: Candidate) -> float:
        """The mean size of the correlation within runs, which no scale or zero point changes."""
        ours, known = self._centred(self._elements(candidate)), self._known_runs
        with np.errstate(all="ignore"):
            xy, xx, yy = (
                np.einsum("ij,ij->i", *p) for p in [(ours, known), (ours,) * 2, (known,) * 2]
            )
            return float(np.nan_to_num(np.abs(xy) / np.sqrt(xx * yy), posinf=0).mean())

    def scale_match(self, candidate: Candidate) -> float:
        """The correlation once each run is centred, which no zero point or tensor scale changes."""
        return fit(self._centred(self.decoded(candidate)), self._known_runs).correlation

    def rounding_error(self, candidate: Candidate) -> float:
        """The residual if each known value had taken the nearest point of this candidate's grid."""
        step, zero = self._grid(candidate)
        table = np.unique(_values(candidate.layout.scheme.element))
        table = table[np.isfinite(table)]
        with np.errstate(all="ignore"):
            nearest = table[np.searchsorted((table[1:] + table[:-1]) / 2, self.known / step + zero)]
            return fit((nearest - zero) * step, self.known).residual

    def _centred(self, matrix: np.ndarray) -> np.ndarray:
        run = min(_RUN, matrix.shape[1])
        runs = matrix[:, : matrix.shape[1] // run * run].reshape(-1, run).astype(np.float64)
        with np.errstate(all="ignore"):
            return runs - np.einsum("ij->i", runs)[:, None] / run

    def _elements(self, candidate: Candidate) -> np.ndarray:
        layout = candidate.layout
        places = layout.code_places(self.shape).at(self.rows, self.columns)
        codes = _fields(self.raw[candidate.buffers["codes"]], places, layout.bits)
        return _values(layout.scheme.element).take(codes)

    def _grid(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray | int]:
        layout, scheme = candidate.layout, candidate.layout.scheme
        raw = {role: self.raw[name] for role, name in candidate.buffers.items()}
        height, width = block_shape(scheme.block, self.shape)
        blocks = (
            raw["groups"].view("<i4")[self.columns] if "groups" in raw else self.columns // width
        )
        (rows, by_row), (blocks, by_column) = (
            np.unique(each, return_inverse=True) for each in (self.rows // height, blocks)
        )
        down, across = layout.scale_places(self.shape).at(rows, blocks)
        with np.errstate(all="ignore"):
            step = buffers.scale_items(layout, raw)[down[:, None] + across].astype(np.float32)
            if scheme.two_level:
                step *= buffers.tensor_scale(layout, raw)
        step = step[by_row][:, by_column]
        if scheme.symmetric:
            return step, scheme.implied_zero
        places = layout.zero_places(self.shape).at(rows, blocks)
        zero = buffers.zero_codes(layout, _fields(raw["zero_point"], places, layout.bits))
        return step, _values(scheme.element)[zero][by_row][:, by_column]


def _fields(data: np.ndarray, places: Places, bits: int) -> np.ndarray:
    index = places.rows[:, None] + places.columns
    if bits == 8:
        return data.take(index)
    return data.take(index >> 1) >> (index.astype(np.uint8) & 1) * 4 & 15
