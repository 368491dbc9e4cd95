"""What rounding each group to each scheme would cost, to second order."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import gathering, recording, rounding, schedule
from numfmt.calibration.engine import Calibration
from numfmt.calibration.gathering import Extras, Request, RowWeights
from numfmt.calibration.network import GroupKey, Stream
from numfmt.calibration.protocol import Layers, Pass, needs_of
from numfmt.calibration.recording import Runnable
from numfmt.ptq.cholesky import remaining_power, shrinkage
from numfmt.quant import Scheme, error_report

PRICED_ROWS = 256


def group_costs(
    calibration: Calibration, options: Mapping[GroupKey, Sequence[Scheme]]
) -> tuple[dict[GroupKey, np.ndarray], list[Stream]]:
    """Prices each group's options on the given batches, in the dense network.

    Returns:
      For each group, twice the loss that each option alone would add over all those batches; and
      the last block's outputs.
    """
    network, gradients = calibration.network, calibration.gradients
    streams, costs = network.inputs(0), {key: np.zeros(len(each)) for key, each in options.items()}
    advance = calibration.stage("Pricing", len(network.blocks))
    for index, block in enumerate(network.blocks):
        dense = Runnable.of(block)
        found = gradients.of_block(index)
        numbers = [number for at, number in options if at == index]
        for spans in schedule.together(block, numbers, network.hessian_bytes):
            groups = [block.groups[span.group] for span in spans]
            requests = [
                Request(group.weights[0], group.axes[0], span.stop - span.start)
                for group, span in zip(groups, spans, strict=True)
            ]
            starts, weights = (
                [s.start for s in spans],
                [
                    RowWeights(found.information[s.group], found.correlations[s.group])
                    for s in spans
                ],
            )
            every = gathering.gathered(network, dense, streams, requests, starts, weights, Extras())
            for span, group, gathered in zip(spans, groups, every, strict=True):
                w, outputs = group.matrices(block.tensors), found.output_hessians.get(span.group)
                key = index, span.group
                for matrix in range(span.start, span.stop):
                    statistics, rows, _ = gathered.totals(matrix - span.start)
                    layers = Layers(w[matrix], options[key][0], statistics, max(rows, 1))
                    own = matrix_costs(layers, options[key], calibration.passes, group.may_rotate)
                    if outputs is not None:
                        all_rows = layers.samples * (1 + calibration.needs.more_batches)
                        own *= _left_by_feedback(outputs[matrix], all_rows)
                    costs[key] += own
        streams = [*network.each_batch(recording.run, dense, streams)]
        advance()
    return costs, streams


def matrix_costs(
    layers: Layers, schemes: Sequence[Scheme], passes: Sequence[Pass], may_rotate: bool = True
) -> np.ndarray:
    """Gives each scheme's relative error, times the power of the inputs that it meets."""
    some = layers._replace(w=layers.w[:: -(-len(layers.w) // PRICED_ROWS)])
    errors = []
    for scheme in schemes:
        # A pass puts what it changes last, and that is usually what wins.
        form = rounding.alternatives(some._replace(scheme=scheme), passes, may_rotate)[-1]
        errors.append(10 ** (-float(error_report(form.w, form.scheme).sqnr_db) / 10))
    hessian = form.statistics.hessian
    if needs_of(passes).rounding == "feedback":
        power = remaining_power(hessian, shrinkage(hessian, layers.samples))
    else:
        power = jnp.trace(hessian)
    return np.nan_to_num(np.array(errors) * float(power))


def _left_by_feedback(outputs: jax.Array, samples: int) -> float:
    """Gives the share of the error that remains once later outputs make up for earlier ones."""
    damping = shrinkage(outputs, samples)
    share = remaining_power(outputs, damping) / (jnp.trace(outputs) * (1 + damping))
    return float(np.nan_to_num(share, nan=1))
