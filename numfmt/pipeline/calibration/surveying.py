"""What the windows show of the inputs of a block's layers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.hadamard import hadamard
from numfmt.llm import LayerGroup
from numfmt.llm.devices import each_window
from numfmt.pipeline.calibration import tapping
from numfmt.ptq import Statistics
from numfmt.ptq.correction import Fold
from numfmt.ptq.rotations import block_for
from numfmt.ptq.statistics import with_products
from numfmt.quant import Scheme

_SAMPLE_ROWS = 256


class Seen:
    """Of one group's input. Only the statistics, which are by expert, are kept for experts.

    Args:
      originals: for each window, that input in the original model, if `folds` are wanted.
      samples: whether `sample` and `rotated_amax` are wanted.
    """

    def __init__(self, originals: Sequence[jax.Array] = (), samples: bool = False) -> None:
        self.originals, self.samples, self.rotated_amax = originals, samples, np.float32(0)
        self._totals: dict[int, Statistics] = {}
        self._crosses: dict[int, jax.Array] = {}
        self._rows: list[np.ndarray] = []

    @property
    def statistics(self) -> Statistics:
        first, *others = self._totals.values()
        return tapping.summed(jax.tree.map(jnp.copy, first), *others) if others else first

    @property
    def folds(self) -> list[Fold]:
        return [Fold(self._totals[n].hessian[0], cross) for n, cross in self._crosses.items()]

    @property
    def sample(self) -> np.ndarray:
        """Rows, drawn by their weights."""
        return np.concatenate(self._rows)

    def add(self, window: int, seen: Statistics, x: jax.Array, weights: Any, rng: Any) -> None:
        """`weights` are those of all the windows."""
        fold = window % 2 if self.originals else 0
        total = tapping.summed(self._totals[fold], seen) if fold in self._totals else seen
        self._totals[fold] = jax.block_until_ready(total)
        if self.originals:
            errors = _weighted_errors(self.originals[window], x, weights[window])
            self._crosses[fold] = with_products(self._crosses.get(fold), x, errors)
        if self.samples:
            chances, count = (
                weights[window].astype(np.float64) + 1e-30,
                -(-_SAMPLE_ROWS // len(weights)),
            )
            self._rows.append(np.asarray(x)[rng.choice(len(x), count, p=chances / chances.sum())])
            self.rotated_amax = np.maximum(self.rotated_amax, _rotated_amax(x))


def surveyed(
    block: Any,
    groups: Sequence[LayerGroup],
    streams: list,
    weights: np.ndarray,
    samples: bool = False,
) -> list[Seen]:
    """For each group of a dense block."""
    return gathered(
        (block, {}), {g: Seen(samples=samples) for g in first_layers(groups)}, streams, weights
    )


def first_layers(groups: Sequence[LayerGroup]) -> tuple[str, ...]:
    return tuple(group.layers[0] for group in groups)


def gathered(
    shared: tuple,
    seen: dict[str, Seen],
    streams: list,
    weights: np.ndarray,
    activations: Scheme | None = None,
) -> list[Seen]:
    """Fills `seen`, which is by layer. `weights` is `[layers, windows, length]`."""
    wants_rows = any(each.samples or each.originals for each in seen.values())
    observe, rng = tapping.observer((*seen,), activations, wants_rows), np.random.default_rng(0)
    for window, found in enumerate(
        each_window(observe, shared, streams, [*weights.swapaxes(0, 1)])
    ):
        for each, (statistics, x), own in zip(seen.values(), found, weights, strict=False):
            each.add(window, statistics, x, own, rng)
    return [*seen.values()]


@jax.jit
def _weighted_errors(original: jax.Array, x: jax.Array, weights: jax.Array) -> jax.Array:
    return (original - x) * weights[:, None]


@jax.jit
def _rotated_amax(x: jax.Array) -> jax.Array:
    return jnp.abs(hadamard(x, block_for(x.shape[1]))).max(0).max()
