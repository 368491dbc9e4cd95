"""What the windows show of the inputs of a block's layers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.hadamard import hadamard
from numfmt.llm import LayerGroup
from numfmt.llm.devices import each_window
from numfmt.pipeline.calibration import tapping
from numfmt.pipeline.calibration.tapping import Watch
from numfmt.ptq import Statistics
from numfmt.ptq.correction import Fold
from numfmt.ptq.rotations import block_for
from numfmt.ptq.statistics import dot, with_products
from numfmt.quant import Scheme

_SAMPLE_ROWS = 256
_USUAL_ERROR = 3  # times the median, in squared norm


class Seen:
    """Of one group's input. Only the statistics, which are by expert, are kept for experts."""

    def __init__(self) -> None:
        self.rotated_amax = np.float32(0)
        self._totals: dict[int, Statistics] = {}
        self._crosses: dict[int, jax.Array] = {}
        self._rows: list[np.ndarray] = []
        self._of_inputs = False

    @property
    def statistics(self) -> Statistics:
        first, *others = self._totals.values()
        return tapping.summed(jax.tree.map(jnp.copy, first), *others) if others else first

    @property
    def sample(self) -> np.ndarray:
        """Rows, drawn by their weights."""
        return np.concatenate(self._rows)

    def folds(self, w: jax.Array) -> list[Fold]:
        """The even and the odd windows, if errors were gathered."""
        return [
            Fold(self._totals[fold].hessian[0], dot(cross, w.T) if self._of_inputs else cross)
            for fold, cross in self._crosses.items()
        ]

    def add_statistics(self, fold: int, seen: Statistics) -> None:
        total = tapping.summed(self._totals[fold], seen) if fold in self._totals else seen
        self._totals[fold] = jax.block_until_ready(total)

    def add_errors(self, fold: int, x: jax.Array, errors: jax.Array, of_inputs: bool) -> None:
        self._crosses[fold] = with_products(self._crosses.get(fold), x, errors)
        self._of_inputs = of_inputs

    def add_sample(self, x: jax.Array, chosen: np.ndarray) -> None:
        self._rows.append(np.asarray(x)[chosen])
        self.rotated_amax = np.maximum(self.rotated_amax, _rotated_amax(x))


def surveyed(
    block: Any,
    groups: Sequence[LayerGroup],
    streams: list,
    weights: np.ndarray,
    samples: bool = False,
) -> list[Seen]:
    """For each group of a dense block."""
    watch = Watch(tuple(group.layers[0] for group in groups))
    return gathered((block, {}), watch, streams, weights, None, samples)


def gathered(
    shared: tuple,
    watch: Watch,
    streams: list,
    weights: np.ndarray,
    activations: Scheme | None,
    samples: bool,
    targets: Sequence[jax.Array] = (),
) -> list[Seen]:
    """For each watched layer. `weights` is `[layers, windows, length]`.

    The errors are from `targets`, the outputs that the block should give; or else they are those
    of rounding the inputs, if that is watched.
    """
    corrects = bool(targets) or watch.rounded
    observe = tapping.observer(
        watch._replace(rows=samples or corrects, output=bool(targets)), activations
    )
    seen, rng = [Seen() for _ in watch.layers], np.random.default_rng(0)
    results = each_window(observe, shared, streams, [*weights.swapaxes(0, 1)])
    for window, (every, output) in enumerate(results):
        for each, found, own in zip(seen, every, weights[:, window], strict=False):
            each.add_statistics(fold := window % 2 * corrects, found.statistics)
            if corrects:
                errors = (targets[window] - output)[0] if targets else found.errors
                each.add_errors(
                    fold, found.x, _weighted(errors, found.x, own, watch.power), not targets
                )
            if samples:
                chances, count = own.astype(np.float64) + 1e-30, -(-_SAMPLE_ROWS // len(streams))
                each.add_sample(found.x, rng.choice(len(own), count, p=chances / chances.sum()))
    return seen


@functools.partial(jax.jit, static_argnums=3)
def _weighted(errors: jax.Array, x: jax.Array, weights: jax.Array, power: float) -> jax.Array:
    """Outliers are left uncorrected. An attention sink's error is vast, easy to predict and
    harmless, and fitting it would spoil the weights for every other token."""
    sizes = jnp.square(errors := errors.astype(jnp.float32)).sum(1)
    kept = jnp.fmin(_USUAL_ERROR * jnp.median(sizes) / sizes, 1)
    return errors * (kept * tapping.tempered(weights, x, power))[:, None]


@jax.jit
def _rotated_amax(x: jax.Array) -> jax.Array:
    return jnp.abs(hadamard(x, block_for(x.shape[1]))).max(0).max()
