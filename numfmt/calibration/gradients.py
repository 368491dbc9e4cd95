"""How much an error at each row, in each layer, would change the network's result."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import recording
from numfmt.calibration.gathering import LEAST_WEIGHT
from numfmt.calibration.network import Block, Group, Network, Stream, Tensors
from numfmt.calibration.recording import Recorded, Recorder, Runnable, by_example, summed_by_matrix
from numfmt.calibration.results import Store
from numfmt.calibration.stream_file import StreamFile
from numfmt.ptq.products import gram
from numfmt.ptq.statistics import dot, with_products
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul

_DIRECTION_POWER = -0.75  # a few rows have most of the gradient, but its direction says no more
_MOST_OUTPUTS, _ROWS_PER_OUTPUT = 8192, 8
_FINISHED = "input gradients"
Layer = tuple[str, Axes]


class BlockGradients(NamedTuple):
    """What the backward pass found in one block, by the number of a group.

    Attributes:
      information: for each batch, the Fisher information of each row's outputs. Each output counts
        by the power of its weights, since its rounding error grows with that.
      correlations: for each group, that of the gradients at two rows of one example.
      output_hessians: `[matrices, outputs, outputs]`, for the groups that have enough rows.
      cotangents: for each batch, the leaves of the gradient at the block's output. They are kept
        only for a block with routed groups, whose information must be found again.
    """

    information: dict[int, list[np.ndarray]]
    correlations: np.ndarray
    output_hessians: dict[int, jax.Array]
    cotangents: list[list[jax.Array]]

    def as_tensors(self) -> Tensors:
        tensors: Tensors = {f"hessian/{n}/0": each for n, each in self.output_hessians.items()}
        for number, batches in self.information.items():
            tensors |= {f"information/{number}/{i}": each for i, each in enumerate(batches)}
        for number, leaves in enumerate(self.cotangents):
            tensors |= {f"cotangent/{number}/{i}": each for i, each in enumerate(leaves)}
        return tensors | {"correlations/0/0": self.correlations}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "BlockGradients":
        found: dict[str, dict[int, list[Any]]] = collections.defaultdict(dict)
        names = (name.split("/") for name in tensors)
        for kind, number, index in sorted((kind, int(a), int(b)) for kind, a, b in names):
            found[kind].setdefault(number, []).append(tensors[f"{kind}/{number}/{index}"])
        hessians = {number: each[0] for number, each in found["hessian"].items()}
        correlations = np.asarray(found["correlations"][0][0])
        return cls(found["information"], correlations, hessians, [*found["cotangent"].values()])


class Gradients:
    """The results of one backward pass through the dense network, a block at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def are_found(self) -> bool:
        return self._store.has(_FINISHED)

    @property
    def input_hessian(self) -> jax.Array:
        """`G.T @ G`, for the gradients at the first block's input."""
        return jnp.asarray(self._store.get(_FINISHED)["hessian"])

    def of_block(self, index: int) -> BlockGradients:
        return BlockGradients.from_tensors(self._store.get(f"gradients{index}"))

    def find(
        self,
        network: Network,
        streams: list[Stream],
        robust: bool,
        output_hessians: bool,
        on_block: Callable[[], Any],
    ) -> StreamFile:
        """Runs the pass on the first block's inputs, `streams`.

        Returns:
          The streams before each block, and after the last.
        """
        dense = StreamFile()
        dense.append(streams)
        for block in network.blocks:
            streams = [*network.each_batch(recording.run, Runnable.of(block), streams)]
            dense.append(streams)
        cotangents = [
            jax.tree.leaves(network.output_gradient(output, batch, robust))
            for batch, output in enumerate(streams)
        ]
        for index in reversed(range(len(network.blocks))):
            streams = dense[index]
            goes_on = index > 0 or network.has_input_gradients
            found = _of_block(
                network, network.blocks[index], streams, cotangents, output_hessians, goes_on
            )
            self._store.put(f"gradients{index}", found.as_tensors())
            on_block()
        hessian = None
        for leaves in cotangents if network.has_input_gradients else ():
            rows = leaves[0].reshape(-1, leaves[0].shape[-1]).astype(jnp.float32)
            hessian = with_products(hessian, rows, rows)
        self._store.put(_FINISHED, {"hessian": np.zeros(0) if hessian is None else hessian})
        return dense


def information_of(
    network: Network,
    block: Runnable,
    group: Group,
    streams: Sequence[Stream],
    cotangents: Sequence[list[jax.Array]],
) -> list[np.ndarray]:
    """Gives one group's information for each batch, in the block as it now stands."""
    backward = _backward((_layers(group),), (), 0, False, network.examples_in)
    results = network.each_batch(backward, block, streams, cotangents)
    return [np.asarray(information[0]) for _, information, *_ in results]


def token_weights(information: Sequence[np.ndarray], power: float) -> list[np.ndarray]:
    """Gives each row's weight, from its information over the mean."""
    every = np.concatenate(information)
    with np.errstate(all="ignore"):
        mean = every.sum() / np.count_nonzero(every)
        weights = [np.nan_to_num((np.asarray(each) / mean) ** power, nan=1) for each in information]
    return [np.maximum(each, LEAST_WEIGHT).astype(np.float32) for each in weights]


def _layers(group: Group) -> tuple[Layer, ...]:
    return tuple(zip(group.weights, group.axes, strict=True))


def _of_block(
    network: Network,
    block: Block,
    streams: Sequence[Stream],
    cotangents: list[list[jax.Array]],
    output_hessians: bool,
    goes_on: bool,
) -> BlockGradients:
    """Replaces each of `cotangents` by the one at the block's input, if the pass `goes_on`."""
    kept = [*cotangents] if any(group.routed for group in block.groups) else []
    wanted = _within_memory(block, network.hessian_bytes) if output_hessians else ()
    backward = _backward(
        tuple(map(_layers, block.groups)), wanted, len(streams), goes_on, network.examples_in
    )
    information: dict[int, list[np.ndarray]] = {n: [] for n in range(len(block.groups))}
    hessians: dict[int, jax.Array] = {}
    results = network.each_batch(backward, Runnable.of(block), streams, cotangents)
    products = np.zeros((len(block.groups), 2))
    for batch, (gradient, by_group, pairs, own) in enumerate(results):
        products += np.asarray(pairs).reshape(-1, 2)
        cotangents[batch] = gradient
        for number, each in enumerate(by_group):
            information[number].append(np.asarray(each))
        for number, each in own.items():
            hessians[number] = _added(hessians[number], each) if number in hessians else each
        jax.block_until_ready(hessians)
    with np.errstate(all="ignore"):
        correlations = np.nan_to_num(products[:, 0] / products[:, 1]).clip(0, 1)
    correlations *= [not group.routed for group in block.groups]  # whose rows are in no order
    return BlockGradients(information, correlations.astype(np.float32), hessians, kept)


_added = jax.jit(jnp.add, donate_argnums=0)


def _within_memory(block: Block, room: float) -> tuple[int, ...]:
    """Gives the numbers of the groups whose output Hessians can be held at once, smallest first."""
    shapes = [group.shape(block.tensors) for group in block.groups]
    sizes = np.array([4 * count * outputs**2 for count, outputs, _ in shapes])
    order = np.argsort(sizes, kind="stable")
    return tuple(sorted(order[np.cumsum(sizes[order]) <= room].tolist()))


@functools.lru_cache(maxsize=64)
def _backward(
    groups: tuple[tuple[Layer, ...], ...],
    wanted: tuple[int, ...],
    batches: int,
    goes_on: bool,
    examples_in: Callable[..., int | None],
) -> Callable[..., Any]:
    """Gives the function of one batch: the input's gradient, and what was found of each group."""
    watched = {name: axes for group in groups for name, axes in group}

    def weights_power(_: str, form: Matmul, *__: jax.Array) -> jax.Array:
        squares = jnp.square(form.dense().astype(jnp.float32))
        # XLA would transpose the weight for a mean, and need not for a product.
        return dot(jnp.full(squares.shape[1], 1 / squares.shape[1], jnp.float32), squares)

    @jax.jit
    def backward(block: Runnable, stream: Stream, cotangent: list[jax.Array]) -> tuple:
        def run(probes: Any, moving: Stream) -> tuple[list[jax.Array], Any]:
            recorder = Recorder(block, moving if goes_on else stream, watched, weights_power)
            output, recorded = recorder.run(probes)
            return jax.tree.leaves(output), recorded

        probes = Recorder(block, stream, watched, weights_power).probes()
        _, pull_back, recorded = jax.vjp(run, probes, stream if goes_on else None, has_aux=True)
        gradients, at_input = pull_back(cotangent)

        def sizes(layer: Layer) -> tuple[int, int, int]:
            return layer[1].sizes(block.tensors[layer[0]].shape)

        information, pairs, hessians = [], [], {}
        for number, group in enumerate(groups):
            uses = [
                _Use(each, [recorded[name][index] for name, _ in group])
                for index, each in enumerate(zip(*(gradients[n] for n, _ in group), strict=True))
            ]
            information.append(jnp.concatenate([_NOTHING, *(u.information.ravel() for u in uses)]))
            pairs.append(
                sum((use.pair_products(examples_in(stream)) for use in uses), jnp.zeros(2))
            )
            count, outputs = sizes(group[0])[0], sum(sizes(layer)[1] for layer in group)
            rows = batches * information[-1].size // count
            # A wide layer's Hessian is costly, and pays only with many rows.
            widest = max(3 * sizes(groups[0][0])[2], min(rows // _ROWS_PER_OUTPUT, _MOST_OUTPUTS))
            whole = uses and all(use.has_outputs(outputs) for use in uses)
            if number in wanted and outputs <= widest and whole:
                hessians[number] = sum(use.hessian(count) for use in uses)
        return jax.tree.leaves(at_input), information, pairs, hessians

    return backward


_NOTHING = np.zeros(0, np.float32)


class _Use:
    """One use of a group: each layer's gradients `[tiles, rows, outputs]`, and what it recorded."""

    def __init__(self, gradients: Sequence[jax.Array], recorded: Sequence[Recorded]) -> None:
        self._gradients, self._slots = gradients, recorded[0].slots
        of_layers = (
            dot(jnp.square(gradient), tiles.values[..., None])[..., 0]
            for gradient, tiles in zip(gradients, recorded, strict=True)
        )
        self.information: jax.Array = functools.reduce(jnp.add, of_layers)

    def pair_products(self, examples: int | None) -> jax.Array:
        """Gives two sums over all pairs of rows in one example. Their ratio is the correlation.

        The first is of the products of the two gradients, and the second of the squares of one.
        """
        totals = jnp.zeros(2, jnp.float32)
        for gradient in self._gradients:
            if (rows := by_example(gradient, examples)) is not None:
                squares = jnp.square(rows).sum()
                products = jnp.square(rows.sum(2)).sum() - squares
                totals += jnp.stack([products, squares * (rows.shape[2] - 1)])
        return totals

    def has_outputs(self, outputs: int) -> bool:
        """Whether each tile meets all the rows of one matrix."""
        found = sum(gradient.shape[-1] for gradient in self._gradients)
        return found == outputs and self._slots.shape[1] == 1

    def hessian(self, count: int) -> jax.Array:
        weights = jnp.where(self.information > 0, self.information ** (_DIRECTION_POWER / 2), 0)
        tiles = jnp.concatenate(self._gradients, -1) * weights[..., None]
        if count == 1:
            return gram(tiles.reshape(-1, tiles.shape[-1]))[None]
        zeros = jnp.zeros((count, tiles.shape[-1], tiles.shape[-1]), jnp.float32)
        totals = summed_by_matrix(lambda g: (gram(g), ()), (zeros, ()), tiles, self._slots)
        return totals[0]
