"""A decoder's embedding and output head, which lie outside its blocks."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import pricing
from numfmt.calibration.engine import Calibration
from numfmt.calibration.network import GroupKey, Tensors
from numfmt.calibration.protocol import Layers
from numfmt.calibration.rounding import best_rounding
from numfmt.llm.calibration.network import LanguageModel
from numfmt.llm.calibration.tensors import tensors_of
from numfmt.llm.files.naming import EMBEDDING, HEAD
from numfmt.llm.model import Decoder, with_blocks
from numfmt.ptq.statistics import Statistics
from numfmt.quant import Scheme

Key = GroupKey | str  # the numbers of a block and of a group in it, or a table's own name


def calibrated_tables(
    calibration: Calibration, schemes: Mapping[str, Scheme], outputs: list[jax.Array]
) -> Tensors:
    """Rounds the head for the last block's `outputs`; and with gradients, the embedding."""
    if not schemes:
        return {}
    lookups = calibration.gradients.input_hessian if calibration.needs.output_hessian else None
    tables = _tables(calibration, schemes, outputs, lookups)
    return {name: best_rounding(layers, calibration.passes).q for name, layers in tables.items()}


def estimated_kl(calibration: Calibration, options: Mapping[Key, Sequence[Scheme]]) -> np.ndarray:
    """Gives `[keys, options]`: the KL divergence that each choice alone would cost."""
    of_groups = {key: each for key, each in options.items() if not isinstance(key, str)}
    found, outputs = pricing.group_costs(calibration, of_groups)
    costs: dict[Key, np.ndarray] = {**found}  # type: ignore[dict-item]
    if first := {key: each[0] for key, each in options.items() if isinstance(key, str)}:
        lookups = calibration.gradients.input_hessian / (1 + calibration.needs.more_batches)
        for name, layers in _tables(calibration, first, outputs, lookups).items():
            # No output's gradient was weighted by its weights' power, as those in a block are.
            power = float(jnp.square(layers.w[:: -(-len(layers.w) // pricing.PRICED_ROWS)]).mean())
            costs[name] = power * pricing.matrix_costs(layers, options[name], calibration.passes)
    tokens = sum(output.shape[1] for output in outputs)
    return np.array([costs[key] for key in options]) / (2 * tokens)


def _tables(
    calibration: Calibration,
    schemes: Mapping[str, Scheme],
    outputs: list[jax.Array],
    input_hessian: jax.Array | None,
) -> dict[str, Layers]:
    """Gives those of the named tables that there is a Hessian for."""
    assert isinstance(calibration.network, LanguageModel)
    model: Decoder = calibration.network.model
    statistics = Statistics.init(model.config.hidden_size)
    for output in outputs:
        statistics = statistics.update(model.norm(output))
    hessians = {HEAD: statistics.hessian}
    if input_hessian is not None:
        lookups = input_hessian * model.config.embedding_scale**2
        is_tied = model.lm_head is None
        hessians[EMBEDDING] = statistics.hessian + lookups if is_tied else lookups
    tensors, tokens = tensors_of(with_blocks(model, [])), sum(each.shape[1] for each in outputs)
    return {
        name: Layers(
            tensors[name].astype(jnp.float32),
            scheme,
            statistics._replace(hessian=hessians[name]),
            tokens,
        )
        for name, scheme in schemes.items()
        if name in hessians and name in tensors
    }
