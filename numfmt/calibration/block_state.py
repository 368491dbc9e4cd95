"""One block on its way from dense to quantized, and how its layers look to a pass."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import folding, gradients
from numfmt.calibration.gathering import Gathered, Request, RowWeights
from numfmt.calibration.gradients import BlockGradients
from numfmt.calibration.network import Block, Network, Precisions, Stream
from numfmt.calibration.protocol import Layers, Needs, Pass, needs_of
from numfmt.calibration.recording import Runnable
from numfmt.calibration.results import BlockResult
from numfmt.calibration.schedule import Span
from numfmt.ptq.correction import Regression
from numfmt.quant import Scheme


@dataclasses.dataclass
class BlockState:
    """What the two stages of a block's calibration share. Groups go by their numbers.

    Attributes:
      schemes: those of the groups that are to be quantized.
      inputs: the block's input in each batch, from the quantized blocks before it.
      gradients: what the backward pass found in this block, or None if none was needed.
      result: the block's tensors as they now stand, and the figures so far.
      output_hessians: those of `gradients`, which follow each change of a producer's outputs.
      channel_scales: `[matrices, inputs]`, the factors on a group's inputs that nothing folds away.
    """

    network: Network
    block: Block
    passes: Sequence[Pass]
    schemes: Mapping[int, Scheme]
    precisions: Precisions
    inputs: Sequence[Stream]
    gradients: BlockGradients | None

    def __post_init__(self) -> None:
        self.needs: Needs = needs_of(self.passes)
        self.result = BlockResult(dict(self.block.tensors))
        self.output_hessians = dict(self.gradients.output_hessians) if self.gradients else {}
        self.channel_scales: dict[int, jax.Array] = {}

    def dense_block(self) -> Runnable:
        """Gives the block as it now stands, with no rounding of its inputs."""
        return Runnable.of(self.block, self.block.dense(self.result.tensors))

    def request(self, span: Span) -> Request:
        """Gives the request for the statistics of a span's inputs."""
        group = self.block.groups[span.group]
        return Request(group.weights[0], group.axes[0], span.stop - span.start, routed=group.routed)

    def row_weights(self, number: int, block: Runnable) -> RowWeights | None:
        """Gives how much each row counts, for a group of `block`, which is about to be run."""
        if self.gradients is None or self.needs.token_power is None:
            return None
        group = self.block.groups[number]
        information = self.gradients.information[number]
        if group.routed:  # its rows are no longer where the backward pass found them
            information = gradients.information_of(
                self.network, block, group, self.inputs, self.gradients.cotangents
            )
        weights = gradients.token_weights(information, self.needs.token_power)
        return RowWeights(weights, float(self.gradients.correlations[number]))

    def layers(self, span: Span, matrix: int, w: jax.Array, gathered: Gathered | None) -> Layers:
        """Gives one matrix of a span as the passes see it. Nothing may have been gathered."""
        group = self.block.groups[span.group]
        seen: dict[str, Any] = {"statistics": None}
        if gathered is not None:
            totals = gathered.totals(matrix - span.start)
            seen = {
                "statistics": totals.statistics,
                "samples": max(totals.rows, 1),
                "sample": gathered.sample,
                "errors": gathered.errors(matrix - span.start, w),
                "rotated_amax": totals.rotated_amax,
            }
        outputs = self.output_hessians.get(span.group)
        if outputs is not None and outputs.shape[1] == len(w):
            seen["output_hessian"] = jnp.asarray(outputs[matrix])
        layers = Layers(
            w,
            self.schemes[span.group],
            activations=self.precisions.activations,
            sources=np.unique(folding.sources_of(group, w.shape[1]), return_inverse=True)[1],
            head=1 if group.fold is None else group.fold.head,
            **seen,
        )
        if span.group not in self.channel_scales:
            return layers
        return _with_inputs_times(layers, self.channel_scales[span.group][matrix])


def _with_inputs_times(layers: Layers, factors: jax.Array) -> Layers:
    """Gives the same layers as they are when their inputs are first multiplied by `factors`."""
    factors = factors.astype(jnp.float32)
    errors = tuple(
        Regression(half.hessian * jnp.outer(factors, factors), half.cross * factors[:, None])
        for half in layers.errors
    )
    layers = layers._replace(w=layers.w / factors[None], errors=errors)
    if layers.statistics is not None:
        layers = layers._replace(statistics=layers.statistics.divided(1 / factors))
    if layers.sample is not None:
        layers = layers._replace(sample=layers.sample * factors[None])
    return layers
