"""`infer_layout`: find how a tensor is stored, from the weights that it should decode to."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from numfmt.checkpoints.layouts import candidates
from numfmt.checkpoints.layouts.buffers import as_bytes, from_buffers
from numfmt.checkpoints.layouts.candidates import Candidate
from numfmt.checkpoints.layouts.layout import Layout
from numfmt.checkpoints.layouts.packing import Shape
from numfmt.checkpoints.layouts.sampling import Fit, Sample, chosen_lines, fit
from numfmt.formats import IntFormat
from numfmt.quant import QArray, Scheme, dequantize, get_scheme
from numfmt.quant.scheme import NAMED_SCHEMES

MOST_BUFFERS = 16
_BEAM = 4  # distinct results that each stage passes on
_RANKED = 10
_LEAST_CORRELATION = 0.9
_LEAST_VALUES = 32
_SLOPE_TOLERANCE = 0.1


class Ranked(NamedTuple):
    """One candidate, measured on a sample of the matrix. The score is at most 1."""

    layout: Layout
    buffers: Mapping[str, str]
    score: float
    correlation: float
    slope: float
    residual: float


@dataclasses.dataclass(frozen=True, repr=False)
class InferredLayout:
    """The best candidate, measured on the whole matrix.

    Attributes:
      tensor: the buffers as the winner reads them, shaped like the known weights.
      layout: for `checkpoints.from_buffers`, which reads the file's other tensors with it.
      buffers: the name of the buffer in each role.
      correlation: of the decoded weights with the known ones.
      slope: of the decoded weights against the known ones; near 1 if no factor is missing.
      residual: the RMS difference, over the RMS of the known weights.
      gap: in score, to the best candidate that decodes differently.
      doubt: why the result is not certain, or None.
      ranking: the best candidates, no two of which decode alike.
    """

    tensor: QArray
    layout: Layout
    buffers: Mapping[str, str]
    correlation: float
    slope: float
    residual: float
    gap: float
    doubt: str | None
    ranking: tuple[Ranked, ...]

    @property
    def certain(self) -> bool:
        return self.doubt is None

    def __repr__(self) -> str:
        verdict = "certain" if self.certain else f"not certain: {self.doubt}"
        figures = f"correlation {self.correlation:.4f}, gap {self.gap:.3f}"
        return f"InferredLayout({self.layout}; {figures}; {verdict})"


def infer_layout(buffers: Mapping[str, Any], known: ArrayLike | QArray) -> InferredLayout:
    """Find the layout of one 4- or 8-bit matrix by decoding it in every plausible way.

    Args:
      buffers: its arrays or bytes, under any names and of any types. Spare ones do no harm.
      known: the same weights in a known precision, as `[out, in]` or `[in, out]`.

    Returns:
      The best layout and its tensor, the ranking, and whether the result is `certain`.

    Raises:
      ValueError: if no buffers have sizes that fit the known matrix.
    """
    weights = _checked(buffers, known)
    raw = {name: as_bytes(buffer) for name, buffer in buffers.items()}
    rows, columns = chosen_lines(weights, 0), chosen_lines(weights, 1)
    samples = {-1: Sample(raw, weights, rows, columns), -2: Sample(raw, weights.T, columns, rows)}
    alike: dict[bytes, list[Candidate]] = {}
    fits: dict[bytes, Fit] = {}
    for axis, sample in samples.items():
        for candidate in _finalists(sample, axis):
            decoded = sample.decoded(candidate)
            key = ((decoded if axis == -1 else decoded.T) + np.float32(0)).tobytes()  # -0 is 0
            alike.setdefault(key, []).append(candidate)
            fits[key] = fits.get(key) or fit(decoded, sample.known)
    if not fits:
        sizes = (
            ", ".join(f"{name} has {each.size}" for name, each in raw.items()) or "none is given"
        )
        raise ValueError(
            f"no buffers have the sizes of the 4- or 8-bit codes and the scales of a "
            f"{weights.shape[0]}x{weights.shape[1]} matrix; in bytes, {sizes}"
        )
    ranking = []
    for key in sorted(fits, key=lambda key: -fits[key].score)[:_RANKED]:
        layout, roles = max(
            alike[key], key=lambda c: _plausibility(c, buffers, samples[c.layout.axis].shape)
        )
        named = dataclasses.replace(layout, scheme=_named(layout.scheme))
        ranking.append(Ranked(named, roles, fits[key].score, *fits[key]))
    layout, roles, score, *_ = ranking[0]
    tensor = from_buffers(layout, {role: raw[name] for role, name in roles.items()}, weights.shape)
    whole, sample = fit(np.asarray(dequantize(tensor)), weights), samples[layout.axis]
    gap = score - max([0, *(each.score for each in ranking[1:])]) if score > 0 else 0.0
    doubt = _doubt(whole, sample.rounding_error(Candidate(layout, roles)), gap, sample.known.size)
    return InferredLayout(tensor, layout, roles, *whole, gap, doubt, tuple(ranking))


def _checked(buffers: Mapping[str, Any], known: Any) -> np.ndarray:
    if not isinstance(buffers, Mapping):
        raise TypeError(f"buffers is a mapping of names to arrays, not {type(buffers).__name__}")
    if len(buffers) > MOST_BUFFERS:
        raise ValueError(
            f"give the buffers of one tensor, at most {MOST_BUFFERS}; there are {len(buffers)}"
        )
    weights = np.asarray(dequantize(known) if isinstance(known, QArray) else known, np.float32)
    if weights.ndim != 2 or not weights.size:
        raise ValueError(f"the known weights must be one matrix, not of shape {weights.shape}")
    if not np.isfinite(weights).all():
        raise ValueError("the known weights hold NaN or infinity")
    return weights


def _finalists(sample: Sample, axis: int) -> list[Candidate]:
    """Each stage has a measure that the decisions still to come cannot change."""

    def refined(beam: list[Candidate], step: Any) -> list[Candidate]:
        return [each for start in beam for each in step(start, sample.raw, sample.shape)]

    def correlation(candidate: Candidate) -> float:
        return fit(sample.decoded(candidate), sample.known).correlation

    beam = _best(candidates.codes(sample.raw, sample.shape, axis), sample.code_match)
    beam = _best(refined(beam, candidates.scales), sample.scale_match)
    beam = _best(refined(beam, candidates.zero_points), correlation)
    return refined(beam, candidates.tensor_scales)


def _best(options: Iterable[Candidate], measure: Callable[[Candidate], float]) -> list[Candidate]:
    """Candidates that measure the same may still differ later, so they count as one."""
    measured = [(round(measure(each), 9), each) for each in options]
    values = sorted({value for value, _ in measured}, reverse=True)[:_BEAM]
    useful = [each for value, each in measured if value in values and value != 0]
    return useful or [each for _, each in measured[:_BEAM]]


def _plausibility(candidate: Candidate, buffers: Mapping[str, Any], shape: Shape) -> tuple:
    """Of candidates that decode alike, prefer one that explains the buffers' types and shapes."""
    given = {role: np.asarray(buffers[name]) for role, name in candidate.buffers.items()}
    types = candidate.layout.buffer_types(shape).items()
    hints = sum((given[role].itemsize == n) + (given[role].shape == s) for role, (n, s) in types)
    return len(given), hints, candidate.layout.axis


def _named(scheme: Scheme) -> Scheme:
    if isinstance(scheme.element, IntFormat):
        return get_scheme(scheme, name=f"int{scheme.element.bits}")
    family = scheme.element, scheme.scale_format
    same = [name for name, each in NAMED_SCHEMES.items() if each == scheme]
    like = [name for name, s in NAMED_SCHEMES.items() if (s.element, s.scale_format) == family]
    return get_scheme(scheme, name=next(iter(same + like), scheme.element.name))


def _doubt(whole: Fit, rounding: float, gap: float, count: int) -> str | None:
    if count < _LEAST_VALUES:
        return f"{count} weights are too few to tell"
    if whole.correlation < _LEAST_CORRELATION:
        return "no candidate matches the known weights"
    if abs(whole.slope - 1) > _SLOPE_TOLERANCE:
        return f"the best candidate is off by a factor of {whole.slope:.3g}; a scale may be missing"
    # GPTQ moves weights further than rounding does, and the known ones may be rounded too.
    if whole.residual > 2 * rounding + 0.04:
        return (
            f"the residual is {whole.residual:.3f}, and rounding explains only {rounding:.3f} of it"
        )
    if gap < max(0.001, (0.1 + 3 / np.sqrt(count)) * whole.residual):
        return "another candidate that decodes differently fits about as well"
    return None
