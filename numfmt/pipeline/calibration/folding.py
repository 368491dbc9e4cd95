"""Changes to a group's inputs that the layer before takes back, so that the function stays."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.hadamard import hadamard
from numfmt.llm import Config, LayerGroup
from numfmt.pipeline.calibration.layer_groups import Tensors
from numfmt.ptq.rotations import block_for

Hessians = dict[tuple[str, ...], jax.Array]  # of the outputs of each group, by its layers


def sources(group: LayerGroup, width: int) -> np.ndarray:
    return np.arange(width) if group.sources is None else np.asarray(group.sources)


def with_scales(
    tensors: Tensors, hessians: Hessians, group: LayerGroup, scales: jax.Array, config: Config
) -> tuple[Tensors, Hessians]:
    """The group's weights times `scales`, and its producer's over them."""
    name, changed = f"{group.producer}.weight", dict(tensors)
    weight = tensors[name].astype(jnp.float32)
    divisors = jnp.ones(len(weight), jnp.float32).at[sources(group, len(scales))].set(scales)
    if weight.ndim == 1:  # a norm is stored in its own type, so the scales take up its rounding
        one = float(config.norm == "rms+1")
        changed[name] = ((one + weight) / divisors - one).astype(tensors[name].dtype)
        exact = (one + weight) / (one + changed[name].astype(jnp.float32))
        usable = jnp.isfinite(exact) & (exact > 0)
        changed[name] = jnp.where(usable, changed[name], tensors[name])
        scales = divisors = jnp.where(usable, exact, 1)
    else:
        changed[name] = weight / divisors[:, None]
    if (bias := f"{group.producer}.bias") in tensors:
        changed[bias] = (tensors[bias].astype(jnp.float32) / divisors).astype(tensors[bias].dtype)
    changed |= {key: tensors[key].astype(jnp.float32) * scales[None] for key in group.weights}
    return changed, _following(hessians, tensors, group, lambda rows: rows * divisors[:, None])


def with_rotation(
    tensors: Tensors, hessians: Hessians, group: LayerGroup
) -> tuple[Tensors, Hessians]:
    """Each head's values, and the weights that read them, in a Hadamard basis."""
    if (block := block_for(group.head)) == 1:
        return tensors, hessians
    used = np.unique(sources(group, tensors[group.weights[0]].shape[1]))

    def turned(rows: jax.Array) -> jax.Array:
        return rows.at[used].set(hadamard(rows[used], block, 0))

    changed = {key: hadamard(tensors[key].astype(jnp.float32), block) for key in group.weights}
    name = f"{group.producer}.weight"
    changed[name] = turned(tensors[name].astype(jnp.float32))
    if (bias := f"{group.producer}.bias") in tensors:
        changed[bias] = turned(tensors[bias])
    return tensors | changed, _following(hessians, tensors, group, turned)


def _following(
    hessians: Hessians, tensors: Tensors, group: LayerGroup, change: Callable[..., jax.Array]
) -> Hessians:
    """`change` is what happens to the gradients of the producer's outputs, which are its rows."""
    if (layers := next((each for each in hessians if group.producer in each), None)) is None:
        return hessians
    ends = np.cumsum([0, *(len(tensors[f"{layer}.weight"]) for layer in layers)])
    at, hessian = layers.index(str(group.producer)), hessians[layers]
    rows = slice(ends[at], ends[at + 1])
    for _ in range(2):
        hessian = hessian.at[rows].set(change(hessian[rows])).T
    return hessians | {layers: hessian}
