"""`calibrate`: any JAX function, as a client of the engine."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from numfmt.calibration import budget, methods, pricing, schedule
from numfmt.calibration.engine import Calibration
from numfmt.calibration.methods import Method
from numfmt.calibration.network import Fold, GroupKey, Precisions
from numfmt.calibration.passes import OwnSamples, TokenWeights
from numfmt.calibration.protocol import Passes, needs_of
from numfmt.calibration.results import BlockResult, Store
from numfmt.calibration.traced import TracedFunction
from numfmt.defaults import check_range
from numfmt.quant import QArray, Scheme, get_scheme, qarray
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.trees import along
from numfmt.quant.where import Where
from numfmt.reporting import Progress, stages


def calibrate(
    apply: Callable[[Any, Any], Any],
    params: Any,
    batches: Iterable[Any],
    scheme: SchemeLike | Sequence[SchemeLike] | None = None,
    method: Method | None = None,
    *,
    effort: str | None = None,
    bits: float | None = None,
    activations: SchemeLike | None = None,
    rotate: bool | None = None,
    loss: Callable[[Any, Any], jax.Array] | None = None,
    folds: Mapping[str, Fold] | None = None,
    where: Where | None = None,
    budget: float = 2**30,
    progress: Progress | None = None,
) -> Any:
    """Quantizes a function's weights for the inputs that they see.

    It chooses weights and their axes as `quantize_tree(like=...)` does. A matrix that sees no
    input, such as an expert that is never chosen, is rounded plainly with a warning. A table that
    is only looked up has no inputs, and is rounded plainly too.

    Args:
      apply: it is called as `apply(params, batch)`.
      params: any pytree. A `QArray` in it stays as it is.
      batches: all are kept, since the function runs on them again for each group of layers.
      scheme: one; or with `bits`, several or None.
      method: a name or a list of passes, in place of an effort.
      effort: `"quick"`, `"standard"` or `"best"`. The default is `"standard"`. Only a language
        model can write the further samples that `"best"` adds, so here the two are the same.
      bits: picks each layer's scheme, for at most this many bits a parameter. If schemes are named,
        it counts the quantized weights alone.
      activations: the scheme that `transform` will be given for the layers' inputs.
      rotate: whether layers may rotate their inputs as they run. By default they may, under an
        effort.
      loss: `loss(result, batch)`. With it, rows and outputs count by its gradient. Without it,
        they count by their effect on the squared error of the result.
      folds: by a weight's path, the operation before it that can take a scale on its inputs. Any
        other scale stays in the weight, as its `channel_scale`.
      where: as in `quantize_tree`.
      budget: about how many bytes the Hessians that are held at once may take.
      progress: it is called with the stage, the work done and the total.

    Returns:
      The parameters, with a `QArray` for each chosen weight, for `transform`.

    Raises:
      ValueError: if there is no batch or no weight, options do not go together, one Hessian
        exceeds the budget, a fold would change the function, or a product cannot be rewritten.

    Examples:
      >>> w, x = jax.random.normal(jax.random.key(0), (2, 64, 64))
      >>> calibrate(lambda w, x: x @ w, w, [x], "int4", "gptq").shape
      (64, 64)
    """
    inputs = None if activations is None else get_scheme(activations)
    schemes = _schemes(scheme, bits)
    passes = _passes(methods.chosen(method, effort, "standard"), inputs, rotate, loss is not None)
    network = TracedFunction(apply, params, [*batches], loss, where, folds or {}, budget)
    if needs_of(passes).gradients or bits is not None:
        network.check_gradients(required=loss is not None or bits is not None)
    (block,) = network.blocks
    for group in block.groups if passes else ():
        if (size := schedule.hessian_bytes(group.shape(block.tensors)[2])) > budget:
            raise ValueError(
                f"a Hessian of {group.weights[0]} does not fit the budget; raise that "
                f"{math.ceil(size / budget)}-fold"
            )

    stage = stages(progress)
    calibration = Calibration(network, passes, Store(), stage)
    chosen = {(0, number): schemes[0] for number in range(len(block.groups))}
    table_scheme = schemes[0]
    if bits is not None:
        chosen, table_scheme = _within(calibration, network, schemes, bits, scheme is None)
    weights = {name: along(w, axes, table_scheme) for name, (w, axes) in network.tables.items()}
    if not passes and bits is None:
        for group in block.groups:
            each = zip(group.weights, group.axes, strict=True)
            weights |= {name: along(block.tensors[name], axes, schemes[0]) for name, axes in each}
        return network.with_tensors(weights)

    precisions, store = Precisions(chosen, inputs), Store()
    calibration.prepare()
    advance = stage("Calibrating", sum(group.shape(block.tensors)[0] for group in block.groups))
    (result,) = calibration.blocks(precisions, store, advance)
    _warn_of_fallbacks(result)
    tuned = calibration.tuned(precisions, store)
    return network.with_tensors((result.tensors if tuned is None else tuned.params) | weights)


def _schemes(given: SchemeLike | Sequence[SchemeLike] | None, bits: float | None) -> list[Scheme]:
    check_range("bits", bits, 0, 64)
    listed = [] if given is None else [given] if isinstance(given, str | Scheme) else [*given]
    if bits is None and len(listed) != 1:
        raise ValueError("give one scheme, or bits= to choose among several")
    if bits is not None and len(listed) == 1:
        raise ValueError("bits= chooses among schemes: give two or more, or none")
    return [*map(get_scheme, listed or methods.BUDGET_SCHEMES)]


def _passes(method: Method, inputs: Scheme | None, rotate: bool | None, has_loss: bool) -> Passes:
    passes = methods.passes_of(method, inputs)
    if methods.is_effort(method):
        passes = tuple(each for each in passes if each != OwnSamples())
    needs = needs_of(passes)
    if needs.activations and inputs is None:
        raise ValueError("smoothquant needs activations=")
    if rotate or (rotate is None and methods.is_effort(method)):
        passes = methods.rotating_online(passes)
    if has_loss and passes and needs.token_power is None:
        passes = TokenWeights(), *passes
    return passes


def _within(
    calibration: Calibration,
    network: TracedFunction,
    schemes: list[Scheme],
    bits: float,
    counts_all: bool,
) -> tuple[dict[GroupKey, Scheme], Scheme]:
    """Gives each group's scheme, and the tables', for the least estimated loss within `bits`."""
    (block,) = network.blocks
    keeps_scales = calibration.needs.dense_batches > 0

    def size(w: Any, axes: Any, scheme: Scheme) -> int:
        return jax.eval_shape(lambda w: along(w, axes, scheme), w).nbytes

    def group_size(number: int, scheme: Scheme) -> int:
        group = block.groups[number]
        count, _, width = group.shape(block.tensors)
        extra = count * width * np.dtype(qarray.CHANNEL_SCALE_DTYPE).itemsize
        extra *= keeps_scales and group.fold is None
        each = zip(group.weights, group.axes, strict=True)
        return sum(size(block.tensors[name], axes, scheme) + extra for name, axes in each)

    # Nothing prices a table, so it takes the finest scheme that keeps it within the average.
    tables = network.tables.values()
    table_sizes = {scheme: sum(size(w, axes, scheme) for w, axes in tables) for scheme in schemes}
    allowed = bits * sum(w.size for w, _ in tables) / 8
    fitting = [scheme for scheme in schemes if table_sizes[scheme] <= allowed]
    table_scheme = (
        max(fitting, key=table_sizes.__getitem__)
        if fitting
        else min(schemes, key=table_sizes.__getitem__)
    )

    quantized = {*network.tables, *(name for group in block.groups for name in group.weights)}
    others = [w for name, w in network.parameters.items() if counts_all and name not in quantized]
    values = sum(block.tensors[name].size for name in quantized) + sum(w.size for w in others)
    fixed = table_sizes[table_scheme] + sum(w.nbytes for w in others)
    numbers = range(len(block.groups))
    if not numbers:
        budget.spare_bytes(bits, values, fixed, np.zeros((0, 1)), schemes, "bits=")
        return {}, table_scheme
    sizes = np.array([[group_size(number, scheme) for scheme in schemes] for number in numbers])
    room = budget.spare_bytes(bits, values, fixed, sizes, schemes, "bits=")
    costs = pricing.group_costs(calibration, {(0, number): schemes for number in numbers})[0]
    columns = budget.cheapest_within(np.array([*costs.values()]), sizes, room)
    return {key: schemes[column] for key, column in zip(costs, columns, strict=True)}, table_scheme


def _warn_of_fallbacks(result: BlockResult) -> None:
    for name, notes in result.notes.items():
        assert isinstance(result.tensors[name], QArray)
        for index, note in enumerate(notes):
            if note is not None:
                label = f"{name}/{index}" if len(notes) > 1 else name
                warnings.warn(f"{label}: {note}", stacklevel=3)
