"""A function of parameters and a batch, as a network of one block whose groups tracing finds."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import folding, recording
from numfmt.calibration.network import Block, Fold, Group, Network, Stream, Tensors
from numfmt.calibration.recording import Runnable, roundings_of
from numfmt.calibration.results import BlockResult
from numfmt.calibration.tuning import HELD_OUT_SHARE
from numfmt.ptq import distillation
from numfmt.ptq.rotations import block_for
from numfmt.quant import QArray, Scheme, dequantize
from numfmt.quant.trees import weights_of
from numfmt.quant.where import Where
from numfmt.tracing.axes import Axes
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.walk import Product, dot_numbers

_FOLD_TOLERANCE = 0.03  # of the result's norm; bf16 weights alone move it by a third of that


class _OfTensors:
    """The user's function, of its array parameters by path.

    JAX's caches keep it alive, so it holds none of the user's arrays.
    """

    def __init__(
        self,
        apply: Callable[[Any, Any], Any],
        loss: Callable[[Any, Any], jax.Array] | None,
        program: Program,
        places: Mapping[str, int],
    ) -> None:
        self._apply, self._loss, self._structure = apply, loss, program.params
        self._paths = program.paths
        each = zip(program.paths, program.leaves, strict=False)
        self._constants = {path: leaf for path, leaf in each if path not in places}

    def floats(self, tensors: Tensors, batch: Any) -> list[jax.Array]:
        leaves = map(jnp.asarray, jax.tree.leaves(self._result(tensors, batch)))
        return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def loss(self, tensors: Tensors, batch: Any) -> jax.Array:
        assert self._loss is not None
        return self._loss(self._result(tensors, batch), batch)

    def _result(self, tensors: Tensors, batch: Any) -> Any:
        leaves = self._constants | tensors
        return self._apply(self._structure.unflatten(leaves[path] for path in self._paths), batch)


class TracedFunction(Network):
    """The client of `calibrate`.

    Attributes:
      parameters: the arrays and `QArray`s of the given parameters, by path.
      tables: each weight that is only looked up, with its axes.
    """

    sequential = False
    has_input_gradients = False

    def __init__(
        self,
        apply: Callable[[Any, Any], Any],
        params: Any,
        batches: list[Any],
        loss: Callable[[Any, Any], jax.Array] | None,
        where: Where | None,
        folds: Mapping[str, Fold],
        hessian_bytes: float,
    ) -> None:
        if not batches:
            raise ValueError("batches must hold at least one batch")
        self._batches, self._has_loss = batches, loss is not None
        self.hessian_bytes = hessian_bytes
        self._program = program = traced(apply, (params, batches[0]))
        self._places = {
            path: i for i, path in enumerate(program.paths) if program.avals[i] is not None
        }
        if len({*program.paths}) < len(program.paths):
            raise ValueError("two parameters have one path, since a key holds a slash")
        self.parameters = {path: program.leaves[index] for path, index in self._places.items()}
        tensors = {path: self._dense(path) for path in self._places}

        weights = weights_of(program, where)
        groups = _with_folds(_groups(program, weights), folds, tensors)
        multiplied = {name for group in groups for name in group.weights}
        self.tables = {
            program.paths[index]: (program.leaves[index], axes)
            for index, axes in weights.items()
            if program.paths[index] not in multiplied
        }
        self._function = _OfTensors(apply, loss, program, self._places)
        measured = self._function.floats if loss is None else self._function.loss
        self.blocks = [Block(jax.tree_util.Partial(measured), tensors, groups)]
        for group in groups:
            if group.fold is not None:
                self._check_fold(group)

    def inputs(self, more: int) -> list[Stream]:
        if more:
            raise ValueError("only a language model can write more samples; leave out OwnSamples")
        return [*self._batches]

    def output_gradient(self, output: Stream, batch: int, robust: bool) -> Stream:
        if self._has_loss:
            return jnp.ones_like(output)
        keys = jax.random.split(jax.random.key(batch), len(output))
        each = zip(keys, output, strict=True)
        return [jax.random.rademacher(key, y.shape, y.dtype) for key, y in each]

    @staticmethod
    def examples_in(stream: Stream) -> int | None:
        return next((len(leaf) for leaf in jax.tree.leaves(stream) if jnp.ndim(leaf)), None)

    def student(
        self, results: Sequence[BlockResult], ends: Tensors, activations: Scheme | None
    ) -> "_Student":
        (block,), (result,) = self.blocks, results
        original = block._replace(apply=jax.tree_util.Partial(self._function.floats))
        return _Student(original, result, activations, self._batches)

    def check_gradients(self, required: bool) -> None:
        """Finds whether the function has a reverse derivative. If not, every row counts alike."""
        (block,) = self.blocks
        weights = {name: block.tensors[name] for group in block.groups for name in group.weights}

        def backward(weights: Tensors, batch: Any) -> Any:
            output, pull_back = jax.vjp(lambda w: block.apply(block.tensors | w, batch), weights)
            if not jax.tree.leaves(output):
                raise ValueError("its result holds no floats")
            return pull_back(output)

        try:
            jax.eval_shape(backward, weights, self._batches[0])
        except (ValueError, NotImplementedError) as error:
            cause = f"the function has no gradient ({str(error).splitlines()[0]})"
            if required:
                raise ValueError(f"loss= and bits= need one, but {cause}") from error
            warnings.warn(f"all rows and outputs count alike, as {cause}", stacklevel=3)
            self.has_gradients = False

    def with_tensors(self, tensors: Tensors) -> Any:
        """Gives the parameters with these in their places. What was packed before stays so."""
        changed = {}
        for path, tensor in tensors.items():
            given, unchanged = self.parameters[path], self.blocks[0].tensors[path]
            if isinstance(tensor, QArray):
                changed[self._places[path]] = tensor
            elif not is_packed(given) and tensor is not unchanged:
                changed[self._places[path]] = tensor.astype(unchanged.dtype)
        return self._program.with_parameters(changed)

    def _dense(self, path: str) -> jax.Array:
        leaf, aval = self.parameters[path], self._program.avals[self._places[path]]
        if isinstance(leaf, QArray):
            return dequantize(leaf, aval.dtype)
        if is_packed(leaf):
            raise ValueError(f"calibrate takes dense parameters and QArrays, unlike {path}")
        return jnp.asarray(leaf)

    def _check_fold(self, group: Group) -> None:
        """Folds made-up scales, since a wrong fold would give a wrong model without a sign."""
        (block,), fold = self.blocks, group.fold
        assert fold is not None
        tensors = dict(block.tensors)
        count, _, width = group.shape(tensors)
        count = 1 if folding.shares_scales(block.groups, group, tensors) else count
        sources = folding.sources_of(group, width)
        scales = np.random.default_rng(0).choice(
            np.array([0.25, 4], np.float32), (count, sources.max() + 1)
        )
        run = jax.jit(self._function.floats)
        try:
            folding.fold_scales(block.groups, group, jnp.asarray(scales[:, sources]), tensors, {})
            if block_for(fold.head) > 1:
                folding.fold_rotation(block.groups, group, tensors, {})
            before, after = (
                run(block.dense(each), self._batches[0]) for each in (block.tensors, tensors)
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{fold.producer} does not fit the inputs of {group.weights[0]}"
            ) from error
        if not _relative_error(after, before) <= _FOLD_TOLERANCE**2:
            raise ValueError(
                f"folding a scale of {', '.join(group.weights)} into {fold.producer} changes the "
                "function; something else reads its outputs, or its bias is not named"
            )


def _groups(program: Program, weights: Mapping[int, Axes]) -> list[Group]:
    """Gives the weights that are multiplied, in order, with those that read one input together."""
    uses: dict[int, list[Product]] = {}
    for product in program.products:
        if product.flops and product.weight and product.weight.leaf in weights:
            uses.setdefault(product.weight.leaf, []).append(product)
    looked_up = {p.weight.leaf for p in program.products if p.weight and p.kind == "gather"}
    groups: dict[Any, Group] = {}
    for leaf, products in uses.items():
        name, axes, shape = program.paths[leaf], weights[leaf], program.avals[leaf].shape
        scan = _scan_of(products, axes, shape)
        routed = axes.sizes(shape)[0] > (1 if scan is None else scan[1])
        key: Any = leaf if routed else (_input_of(products, axes) or leaf, scan)
        alone = Group((), (), keeps_scales=True, makes_up_for="inputs", routed=routed, scan=scan)
        if leaf in looked_up:  # a correction for its product would spoil its rows
            key, alone = leaf, alone._replace(makes_up_for=None)
        group = groups.get(key, alone)
        groups[key] = group._replace(weights=(*group.weights, name), axes=(*group.axes, axes))
    return [*groups.values()]


def _scan_of(products: list[Product], axes: Axes, shape: Sequence[int]) -> tuple[int, int] | None:
    """Gives the scan whose steps take the stack's first axis in order, if there is one."""
    scans = {product.scans[:1] for product in products}
    if len(scans) > 1 or not (outermost := scans.pop()) or axes.stack[:1] != (0,):
        return None
    return outermost[0] if outermost[0][1] == shape[0] else None


def _input_of(products: list[Product], axes: Axes) -> tuple | None:
    """Gives what is equal for weights that are each multiplied once, and by the same rows."""
    product, weight = products[0], products[0].weight
    if len(products) > 1 or product.kind != "dot" or len(axes.inputs) > 1 or weight is None:
        return None
    inner, batch = (pair[1 - product.side] for pair in dot_numbers(product.eqn))
    if batch or len(inner) > 1 or weight.cut or weight.factors is None:
        return None
    return id(product.eqn.invars[1 - product.side]), tuple(inner), product.body


def _with_folds(groups: list[Group], folds: Mapping[str, Fold], tensors: Tensors) -> list[Group]:
    weights = {name for group in groups for name in group.weights}
    for name, fold in folds.items():
        if name not in weights:
            raise ValueError(f"there is a fold for {name}, which is no weight that is quantized")
        for part in fold.producer, fold.bias, *fold.readers:
            if part is not None and part not in tensors:
                raise ValueError(f"the fold of {name} names {part}, which is no parameter")
    return [
        group._replace(fold=next((folds[name] for name in group.weights if name in folds), None))
        for group in groups
    ]


def _relative_error(results: list[jax.Array], expected: list[jax.Array]) -> jax.Array:
    """Gives the squared error of all the results, over the expected ones' power."""
    pairs = [[y.astype(jnp.float32) for y in pair] for pair in zip(results, expected, strict=True)]
    error = sum(jnp.square(ours - theirs).sum() for ours, theirs in pairs)
    return jnp.divide(error, sum(jnp.square(theirs).sum() for _, theirs in pairs))


class _Student:
    """The quantized function, whose loss is the relative squared error of its results."""

    def __init__(
        self, block: Block, result: BlockResult, activations: Scheme | None, batches: list[Any]
    ) -> None:
        self.params, self._block, self._batches = result.tensors, block, batches
        self._roundings = roundings_of(block, result, activations)
        self._value = jax.jit(self._error)
        self._gradient = jax.jit(jax.grad(self._error))

    def examples(self, factor: int) -> tuple[list[Any], list[Any]]:
        if len(self._batches) < 2:
            raise ValueError("distillation needs two batches or more, as it holds some out")
        original = Runnable(self._block.apply, self._block.tensors, {})
        every = [(batch, recording.run(original, batch)) for batch in self._batches]
        held_out = math.ceil(len(every) / HELD_OUT_SHARE)
        return every[:-held_out] * factor, every[-held_out:]

    def loss(self, params: Tensors, examples: Sequence[Any]) -> float:
        error = functools.partial(self._value, distillation.no_moves(params), params)
        return float(np.mean([error(example) for example in examples]))

    def gradient(self, moves: Tensors, example: Any) -> Tensors:
        return self._gradient(moves, self.params, example)

    def _error(self, moves: Tensors, params: Tensors, example: Any) -> jax.Array:
        batch, expected = example
        tensors = self._block.dense(distillation.dense(params, moves))
        results = recording.run(Runnable(self._block.apply, tensors, self._roundings), batch)
        return _relative_error(results, expected)
