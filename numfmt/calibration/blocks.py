"""Calibrating one block: its inputs are transformed, and then its groups are rounded in turn."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import folding, gathering, gradients, rounding, schedule
from numfmt.calibration.gathering import Gathered, Options, Reference, Request, RowWeights
from numfmt.calibration.gradients import BlockGradients
from numfmt.calibration.network import Block, Network, Precisions, Stream
from numfmt.calibration.protocol import InputTransform, Layers, Pass, needs_of
from numfmt.calibration.recording import InputRounding, Runnable, roundings_of
from numfmt.calibration.results import BlockResult
from numfmt.calibration.rounding import Rounded
from numfmt.calibration.schedule import Span
from numfmt.ptq.correction import Regression
from numfmt.ptq.rotations import block_for
from numfmt.ptq.statistics import Statistics
from numfmt.quant import QArray, Scheme, dequantize, qarray, stack
from numfmt.quant.trees import as_leaf

_FEWEST_DENSE_BATCHES = 8


@dataclasses.dataclass(frozen=True)
class Batches:
    """A block's inputs in each batch; and, if a pass corrects errors, the original network's."""

    inputs: Sequence[Stream]
    original_inputs: Sequence[Stream] = ()
    original_outputs: Sequence[Stream] = ()


class BlockCalibration:
    """One block on its way from dense to quantized. `schemes` is by the number of a group."""

    def __init__(
        self,
        network: Network,
        block: Block,
        passes: Sequence[Pass],
        schemes: Mapping[int, Scheme],
        precisions: Precisions,
        batches: Batches,
        found: BlockGradients | None,
    ) -> None:
        self._network, self._block, self._groups = network, block, block.groups
        self._passes, self._needs = passes, needs_of(passes)
        self._schemes, self._precisions = schemes, precisions
        self._batches, self._gradients = batches, found
        self._corrects = self._needs.errors and len(batches.inputs) > 1
        self._output_hessians = {} if found is None else dict(found.output_hessians)
        self._result = BlockResult(dict(block.tensors))
        # By group: `[matrices, inputs]`, the factors on its inputs that no operation before takes.
        self._channel_scales: dict[int, jax.Array] = {}
        # By group: the matrices that are rounded so far, and which of the alternatives they took.
        self._rounded: dict[int, list[list[Rounded]]] = {number: [] for number in schemes}
        self._choices: dict[int, int] = {}

    def run(self, on_matrices: Callable[[int], Any]) -> BlockResult:
        for each in self._passes:
            self._transform(each)
        self._dense = self._block.dense(self._result.tensors)
        is_compared = self._corrects and any(g.makes_up_for == "inputs" for g in self._groups)
        self._unrounded = dict(self._dense) if is_compared else {}
        room, previous = self._network.hessian_bytes, None
        if self._network.sequential or self._corrects:
            turns = schedule.in_turn(self._block, self._schemes, room)
        else:
            turns = schedule.together(self._block, self._schemes, room)
        for spans in turns:
            self._round(spans, previous)
            on_matrices(sum(span.stop - span.start for span in spans))
            if spans[-1].stop == self._groups[spans[-1].group].shape(self._dense)[0] or (
                self._groups[spans[-1].group].scan
            ):
                previous = spans[-1].group
        return self._result

    # While the block is dense

    def _transform(self, each: Pass) -> None:
        """Asks one pass how to change each group's inputs, and makes those changes."""
        numbers = [n for n in self._schemes if self._groups[n].fold or self._groups[n].keeps_scales]
        changes: dict[int, list[InputTransform | None]] = {number: [] for number in numbers}
        for span, layers in self._dense_layers(each, numbers):
            changes[span.group].append(each.transform(layers))
        for number, of_matrices in changes.items():
            self._change_inputs(number, [change or InputTransform() for change in of_matrices])

    def _dense_layers(self, each: Pass, numbers: list[int]) -> Iterator[tuple[Span, Layers]]:
        tensors, groups, streams = self._result.tensors, self._groups, self._batches.inputs
        pooled = [n for n in numbers if folding.shares_scales(groups, groups[n], tensors)]
        count = max(int(len(streams) * each.needs.dense_batches), _FEWEST_DENSE_BATCHES)
        for spans in schedule.together(self._block, numbers, self._network.hessian_bytes, pooled):
            found: Sequence[Gathered | None] = [None] * len(spans)
            if each.needs.dense_batches:
                found = gathering.gathered(
                    self._network,
                    Runnable(self._block.apply, self._block.dense(tensors), {}),
                    streams[:count],
                    [self._request(span)._replace(pooled=span.group in pooled) for span in spans],
                    [span.start for span in spans],
                    [self._token_weights(span.group) for span in spans],
                    Options(sample=each.needs.sample),
                )
            for span, gathered in zip(spans, found, strict=True):
                w = groups[span.group].matrices(tensors)
                w = w.reshape(1, -1, w.shape[2]) if span.group in pooled else w
                for matrix in range(span.start, span.stop):
                    yield span, self._layers(span, matrix, w[matrix], gathered)[0]

    def _change_inputs(self, number: int, changes: list[InputTransform]) -> None:
        group, tensors = self._groups[number], self._result.tensors
        width = group.shape(tensors)[2]
        if any(change.scales is not None for change in changes):
            each = [np.ones(width) if c.scales is None else c.scales for c in changes]
            scales = jnp.stack([jnp.asarray(one, jnp.float32) for one in each])
            _check_scales(scales, folding.sources_of(group, width), group.weights[0])
            if group.fold is None:
                factors = self._channel_scales.get(number, jnp.ones_like(scales))
                factors = factors.astype(jnp.float32) / scales
                self._channel_scales[number] = factors.astype(qarray.CHANNEL_SCALE_DTYPE)
            else:
                folding.fold_scales(self._groups, group, scales, tensors, self._output_hessians)
                self._result.folded = True
        has_heads = group.fold is not None and block_for(group.fold.head) > 1
        if has_heads and all(change.rotates_heads for change in changes):
            folding.fold_rotation(self._groups, group, tensors, self._output_hessians)
            self._result.folded = True

    # Group by group

    def _round(self, spans: list[Span], previous: int | None) -> None:
        """Gathers for these spans in one pass over the batches, and rounds them."""
        needs, activations = self._needs, self._precisions.activations
        block = Runnable(self._block.apply, self._dense, self._roundings())
        weights = [self._token_weights(span.group, block) for span in spans]
        requests, reference = [self._request(span) for span in spans], None
        if self._corrects:
            (span,), group = spans, self._groups[spans[0].group]
            reference = self._reference(span.group, previous, block)
            sees_rounding = activations is not None and not needs.unrounded_inputs
            if sees_rounding:
                own = {name: self._input_rounding(span.group, name) for name in group.weights}
                block = block._replace(roundings=own | dict(block.roundings))
            side = "outputs" if group.makes_up_for == "block" else "inputs"
            errors = side if reference or sees_rounding else None
            requests = [requests[0]._replace(rounded=sees_rounding, errors=errors)]
        options = Options(
            sample=needs.sample,
            rotated_amax=needs.unrounded_inputs and self._precisions.static,
            size_power=needs.token_power if needs.robust and needs.token_power else 1,
        )
        starts, streams = [span.start for span in spans], self._batches.inputs
        found = gathering.gathered(
            self._network, block, streams, requests, starts, weights, options, reference
        )
        for span in spans:
            self._round_span(span, found.pop(0))

    def _reference(self, number: int, previous: int | None, block: Runnable) -> Reference | None:
        """Gives what a group's errors are measured from, or None if it makes up for none."""
        group, batches = self._groups[number], self._batches
        if group.makes_up_for == "block":
            return Reference(batches.original_outputs)
        if group.makes_up_for is None:
            return None
        if not group.routed:
            original = Runnable(block.apply, self._unrounded, {})
            return Reference(batches.original_inputs, original)
        # The original routes its rows otherwise, so only the experts' own layer before is undone.
        if previous is None or previous == number or not self._groups[previous].routed:
            return None
        undone = self._groups[previous].weights
        tensors = block.tensors | {name: self._unrounded[name] for name in undone}
        roundings = {name: each for name, each in block.roundings.items() if name not in undone}
        return Reference(batches.inputs, Runnable(block.apply, tensors, roundings))

    def _round_span(self, span: Span, gathered: Gathered) -> None:
        group = self._groups[span.group]
        matrices, choice = group.matrices(self._result.tensors), self._choices.get(span.group)
        # For each alternative: each matrix's parts, and the squared error of all their outputs.
        results: dict[int, list[list[Rounded]]] = {}
        errors: dict[int, float] = {}
        for matrix in range(span.start, span.stop):
            layers, weight = self._layers(span, matrix, matrices[matrix], gathered)
            if not all(np.isfinite(each).all() for each in (layers.w, layers.statistics.amax)):
                raise ValueError(f"NaN or infinity is in, or reaches, {group.weights[0]}")
            for part, rows in enumerate(self._parts(span.group)):
                forms = rounding.alternatives(
                    _some_rows(layers, rows), self._passes, group.may_rotate
                )
                for index in range(len(forms)) if choice is None else [choice]:
                    done = rounding.rounded(forms[index], self._passes, self._precisions.static)
                    of_matrices = results.setdefault(index, [])
                    of_matrices += [] if part else [[]]
                    of_matrices[-1].append(done)
                    error = float(done.powers[1].sum()) + weight * done.input_error
                    errors[index] = errors.get(index, 0) + error
        # A stack has one rotation, so its first matrices choose for the rest.
        self._choices[span.group] = choice = [*errors][rounding.least([*errors.values()])]
        self._rounded[span.group] += results[choice]
        self._keep(span)

    def _parts(self, number: int) -> list[slice]:
        """Gives the rows that are rounded together. No tile may straddle two layers."""
        group, scheme = self._groups[number], self._schemes[number]
        ends = np.cumsum([0, *group.heights(self._dense)]).tolist()
        shares_a_scale = scheme.two_level or scheme.block == "tensor"
        if isinstance(scheme.block, tuple) or (shares_a_scale and not group.fused):
            return [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        return [slice(0, ends[-1])]

    def _keep(self, span: Span) -> None:
        """Puts a span's rounded weights in the block; and in the result, if its stack is done."""
        group, result = self._groups[span.group], self._result
        done, start = self._rounded[span.group], 0
        heights = group.heights(self._dense)
        for place, (name, axes) in enumerate(zip(group.weights, group.axes, strict=True)):
            rows = slice(start, start := start + heights[place])
            own = [parts[place] if len(parts) > 1 else parts[0] for parts in done]
            rows = slice(None) if len(done[0]) > 1 else rows
            matrices = [self._stored(span.group, i, each.q[rows]) for i, each in enumerate(own)]
            shape = self._dense[name].shape
            if len(done) < axes.sizes(shape)[0]:
                values = jnp.stack([dequantize(q) for q in matrices[span.start :]])
                whole = axes.matrices(self._dense[name])
                whole = whole.at[span.start : span.stop].set(values.astype(whole.dtype))
                self._dense[name] = axes.restored(whole, shape)
                continue
            result.tensors[name] = as_leaf(
                stack(matrices) if axes.stack else matrices[0], shape, axes
            )
            self._dense |= self._block.dense({name: result.tensors[name]})
            result.notes[name] = [each.note for each in own]
            signal, noise = np.sum([each.powers[:, rows] for each in own], (0, 2))
            with np.errstate(all="ignore"):
                result.sqnr_db[name] = float(10 * np.log10(signal / noise))
            if scales := [each.input_scale for each in own if each.input_scale is not None]:
                # Experts share theirs. One that saw no inputs has no say.
                seen = [s for s, each in zip(scales, own, strict=True) if each.powers[0].any()]
                result.input_scales[name] = max(seen or scales)

    def _stored(self, number: int, matrix: int, q: QArray) -> QArray:
        if number not in self._channel_scales:
            return q
        return dataclasses.replace(q, channel_scale=self._channel_scales[number][matrix])

    # What both stages use

    def _request(self, span: Span) -> Request:
        group = self._groups[span.group]
        return Request(group.weights[0], group.axes[0], span.stop - span.start, routed=group.routed)

    def _token_weights(self, number: int, block: Runnable | None = None) -> RowWeights | None:
        """Without `block`, they are for the dense block on the original's inputs."""
        if self._gradients is None or self._needs.token_power is None:
            return None
        group, information = self._groups[number], self._gradients.information[number]
        if group.routed:
            if block is None:
                block = Runnable(self._block.apply, self._block.dense(self._result.tensors), {})
            streams, cotangents = self._batches.inputs, self._gradients.cotangents
            information = gradients.information_of(self._network, block, group, streams, cotangents)
        weights = gradients.token_weights(information, self._needs.token_power)
        return RowWeights(weights, float(self._gradients.correlations[number]))

    def _layers(
        self, span: Span, matrix: int, w: jax.Array, gathered: Gathered | None
    ) -> tuple[Layers, float]:
        """Gives one matrix as the passes see it, and the total weight of its rows."""
        group, width = self._groups[span.group], w.shape[1]
        outputs = self._output_hessians.get(span.group)
        has_outputs = outputs is not None and len(w) == outputs.shape[1]
        layers = Layers(
            w,
            self._schemes[span.group],
            None,  # type: ignore[arg-type]
            activations=self._precisions.activations,
            output_hessian=jnp.asarray(outputs[matrix]) if has_outputs else None,  # type: ignore[index]
            sources=np.unique(folding.sources_of(group, width), return_inverse=True)[1],
            head=1 if group.fold is None else group.fold.head,
        )
        weight = 0.0
        if gathered is not None:
            statistics, rows, weight, rotated_amax = gathered.totals(matrix - span.start)
            layers = layers._replace(
                statistics=statistics,
                samples=max(rows, 1),
                sample=gathered.sample,
                errors=gathered.errors(matrix - span.start, w),
                rotated_amax=rotated_amax,
            )
        if span.group in self._channel_scales:
            layers = _with_inputs_times(layers, self._channel_scales[span.group][matrix])
        return layers, weight

    def _roundings(self) -> dict[str, InputRounding]:
        """Gives the input rounding of each layer that is quantized, or whose stack partly is."""
        roundings = roundings_of(self._block, self._result, self._precisions.activations)
        for number, done in self._rounded.items() if self._precisions.activations else ():
            for name in self._groups[number].weights if done else ():
                if name not in roundings:
                    rotates = jnp.asarray(done[0][0].q.rotation > 1)
                    own = self._input_rounding(number, name)
                    roundings[name] = dataclasses.replace(own, rotates=rotates)
        return roundings

    def _input_rounding(self, number: int, name: str) -> InputRounding:
        group, activations = self._groups[number], self._precisions.activations
        assert activations is not None
        axes = group.axes[group.weights.index(name)]
        return InputRounding(activations, axes, channel_scale=self._channel_scales.get(number))


def _check_scales(scales: jax.Array, sources: np.ndarray, name: str) -> None:
    given = np.asarray(scales)
    if given.shape[1:] != sources.shape or not (np.isfinite(given) & (given > 0)).all():
        raise ValueError(f"a pass must give {name} {len(sources)} finite, positive scales")
    _, first, inverse = np.unique(sources, return_index=True, return_inverse=True)
    if (given[:, first[inverse]] != given).any():
        raise ValueError(f"a pass gave different scales to inputs of {name} that have one source")


def _some_rows(layers: Layers, rows: slice) -> Layers:
    if rows == slice(0, len(layers.w)):
        return layers
    outputs = layers.output_hessian
    return layers._replace(
        w=layers.w[rows],
        output_hessian=None if outputs is None else outputs[rows, rows],
        errors=tuple(half._replace(cross=half.cross[:, rows]) for half in layers.errors),
    )


def _with_inputs_times(layers: Layers, factors: jax.Array) -> Layers:
    """Gives the same layers as they are when their inputs are first multiplied by `factors`."""
    factors = factors.astype(jnp.float32)
    statistics: Statistics | None = layers.statistics
    errors = tuple(
        Regression(half.hessian * jnp.outer(factors, factors), half.cross * factors[:, None])
        for half in layers.errors
    )
    return layers._replace(
        w=layers.w / factors[None],
        statistics=None if statistics is None else statistics.divided(1 / factors),  # type: ignore[arg-type]
        sample=None if layers.sample is None else layers.sample * factors[None],
        errors=errors,
    )
