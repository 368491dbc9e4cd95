"""A block's second stage: its groups are rounded in turn, each for the inputs that it then sees."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from numfmt.calibration import gathering, rounding, schedule
from numfmt.calibration.block_state import BlockState
from numfmt.calibration.gathering import Extras, Gathered, Reference
from numfmt.calibration.kept_inputs import with_kept_inputs
from numfmt.calibration.network import Stream
from numfmt.calibration.protocol import Layers
from numfmt.calibration.recording import InputRounding, Runnable, roundings_of
from numfmt.calibration.rounding import Rounded
from numfmt.calibration.schedule import Span
from numfmt.quant import dequantize, stack
from numfmt.quant.trees import as_leaf
from numfmt.reporting import Advance
from numfmt.tracing.axes import Axes


class GroupRounding:
    """Rounds the groups of the block in `state`, into its result.

    The original network's inputs and outputs of this block are needed only for a correction.
    """

    def __init__(
        self,
        state: BlockState,
        original_inputs: Sequence[Stream],
        original_outputs: Sequence[Stream],
    ) -> None:
        self._state = state
        self._groups = state.block.groups
        self._original_inputs = original_inputs
        self._original_outputs = original_outputs
        self._corrects = state.needs.errors and len(state.inputs) > 1
        self._dense = state.dense_block().tensors
        is_compared = self._corrects and any(g.makes_up_for == "inputs" for g in self._groups)
        self._unrounded = dict(self._dense) if is_compared else {}
        # By weight: the matrices of its stack that are rounded so far.
        self._rounded: dict[str, list[Rounded]] = collections.defaultdict(list)
        # By group: which of the passes' alternatives its first matrices took.
        self._choices: dict[int, int] = {}
        # The group that was rounded last before the one at hand.
        self._previous: int | None = None

    def run(self, on_matrices: Advance) -> None:
        state = self._state
        in_turn = state.network.sequential or self._corrects
        arrange = schedule.in_turn if in_turn else schedule.together
        latest = None
        for spans in arrange(state.block, state.schemes, state.network.hessian_bytes):
            if latest != spans[0].group:
                self._previous = latest
            found = self._gather(spans)
            for span in spans:
                self._round(span, found.pop(0))
                on_matrices(span.stop - span.start)
            latest = spans[-1].group

    def _gather(self, spans: list[Span]) -> list[Gathered]:
        """Makes one pass over the batches for these spans."""
        state, needs = self._state, self._state.needs
        block = Runnable.of(state.block, self._dense, self._roundings())
        if state.precisions.activations is None:
            final = spans[0].group + 1  # The inputs of so many groups will not change again.
            state.inputs = with_kept_inputs(state.network, state.block, block, state.inputs, final)
        weights = [state.row_weights(span.group, block) for span in spans]
        requests = [state.request(span) for span in spans]
        reference = None
        if self._corrects:
            (span,) = spans
            group = self._groups[span.group]
            reference = self._reference(span.group, block)
            sees_rounding = state.precisions.activations is not None and not needs.unrounded_inputs
            if sees_rounding:
                own = {name: self._input_rounding(span.group, name) for name in group.weights}
                block = block._replace(roundings=own | dict(block.roundings))
            if reference or sees_rounding:
                side = "outputs" if group.makes_up_for == "block" else "inputs"
                requests = [requests[0]._replace(rounded=sees_rounding, errors=side)]
        extras = Extras(
            sample=needs.sample,
            rotated_amax=needs.unrounded_inputs and state.precisions.static,
            size_power=needs.token_power if needs.robust and needs.token_power else 1,
        )
        starts = [span.start for span in spans]
        return gathering.gathered(
            state.network, block, state.inputs, requests, starts, weights, extras, reference
        )

    def _reference(self, number: int, block: Runnable) -> Reference | None:
        """Gives what a group's errors are measured from, or None if it makes up for none."""
        group = self._groups[number]
        if group.makes_up_for is None:
            return None
        if group.makes_up_for == "block":
            return Reference(self._original_outputs)
        if not group.routed:
            return Reference(self._original_inputs, Runnable.of(self._state.block, self._unrounded))
        # The original routes its rows otherwise, so only the experts' own layer before is undone.
        if self._previous is None or not self._groups[self._previous].routed:
            return None
        undone = self._groups[self._previous].weights
        tensors = block.tensors | {name: self._unrounded[name] for name in undone}
        roundings = {name: each for name, each in block.roundings.items() if name not in undone}
        return Reference(self._state.inputs, Runnable.of(self._state.block, tensors, roundings))

    def _round(self, span: Span, gathered: Gathered) -> None:
        """Rounds a span in each of the passes' alternatives, and keeps the one of least error."""
        state, group = self._state, self._groups[span.group]
        matrices = group.matrices(state.result.tensors)
        # By alternative: the parts of each matrix, and the squared error of all their outputs.
        results: dict[int, list[list[Rounded]]] = collections.defaultdict(list)
        errors: dict[int, float] = collections.defaultdict(float)
        for matrix in range(span.start, span.stop):
            layers = state.layers(span, matrix, matrices[matrix], gathered)
            if not all(np.isfinite(each).all() for each in (layers.w, layers.statistics.amax)):
                raise ValueError(f"NaN or infinity is in, or reaches, {group.weights[0]}")
            rows_weight = gathered.weight(matrix - span.start)
            for index, parts in self._in_each_alternative(span.group, layers).items():
                results[index].append(parts)
                errors[index] += sum(p.powers[1].sum() + rows_weight * p.input_error for p in parts)
        choice = [*errors][rounding.least([*errors.values()])]
        self._choices[span.group] = choice  # a stack has one rotation, so the rest must follow
        for matrix, parts in enumerate(results[choice], span.start):
            self._add_matrix(span.group, matrix, parts)
        for name, axes in zip(group.weights, group.axes, strict=True):
            self._put_in_block(name, axes, span)

    def _in_each_alternative(self, number: int, layers: Layers) -> dict[int, list[Rounded]]:
        """Gives the rounded parts of one matrix, for each alternative that is still open."""
        state = self._state
        results = collections.defaultdict(list)
        for rows in self._parts(number):
            part = _some_rows(layers, rows)
            forms = rounding.alternatives(part, state.passes, self._groups[number].may_rotate)
            for index in [self._choices[number]] if number in self._choices else range(len(forms)):
                done = rounding.rounded(forms[index], state.passes, state.precisions.static)
                results[index].append(done)
        return results

    def _parts(self, number: int) -> list[slice]:
        """Gives the rows that are rounded together. No tile may straddle two layers."""
        scheme = self._state.schemes[number]
        rows = self._rows_of_layers(number)
        shares_a_scale = scheme.two_level or scheme.block == "tensor"
        if isinstance(scheme.block, tuple) or (shares_a_scale and not self._groups[number].fused):
            return rows
        return [slice(0, rows[-1].stop)]

    def _rows_of_layers(self, number: int) -> list[slice]:
        ends = np.cumsum([0, *self._groups[number].heights(self._dense)]).tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def _add_matrix(self, number: int, matrix: int, parts: list[Rounded]) -> None:
        """Gives each of a group's weights its rows of one rounded matrix."""
        names = self._groups[number].weights
        if len(parts) < len(names):
            (whole,) = parts
            parts = [
                whole._replace(q=whole.q[rows], powers=whole.powers[:, rows])
                for rows in self._rows_of_layers(number)
            ]
        scales = self._state.channel_scales.get(number)
        for name, part in zip(names, parts, strict=True):
            if scales is not None:
                part = part._replace(q=dataclasses.replace(part.q, channel_scale=scales[matrix]))
            self._rounded[name].append(part)

    def _put_in_block(self, name: str, axes: Axes, span: Span) -> None:
        """Lets later groups see a span's rounded matrices. A whole stack goes to the result."""
        done, dense = self._rounded[name], self._dense[name]
        if len(done) < axes.sizes(dense.shape)[0]:
            values = jnp.stack([dequantize(each.q, dense.dtype) for each in done[span.start :]])
            matrices = axes.matrices(dense).at[span.start : span.stop].set(values)
            self._dense[name] = axes.restored(matrices, dense.shape)
            return
        result = self._state.result
        q = stack([each.q for each in done]) if axes.stack else done[0].q
        result.tensors[name] = as_leaf(q, dense.shape, axes)
        self._dense |= self._state.block.dense({name: result.tensors[name]})
        result.notes[name] = [each.note for each in done]
        signal, noise = np.sum([each.powers for each in done], (0, 2))
        with np.errstate(all="ignore"):
            result.sqnr_db[name] = float(10 * np.log10(signal / noise))
        # Experts share their static scale, and one that saw no inputs has no say in it.
        used = [each for each in done if each.powers[0].any()] or done
        if scales := [each.input_scale for each in used if each.input_scale is not None]:
            result.input_scales[name] = max(scales)

    def _roundings(self) -> dict[str, InputRounding]:
        """Gives the input rounding of each layer that is quantized, or whose stack partly is."""
        state = self._state
        if state.precisions.activations is None:
            return {}
        roundings = roundings_of(state.block, state.result, state.precisions.activations)
        for number in self._choices:
            for name in {*self._groups[number].weights} - {*roundings}:
                rotates = jnp.asarray(self._rounded[name][0].q.rotation > 1)
                own = self._input_rounding(number, name)
                roundings[name] = dataclasses.replace(own, rotates=rotates)
        return roundings

    def _input_rounding(self, number: int, name: str) -> InputRounding:
        state, group = self._state, self._groups[number]
        assert state.precisions.activations is not None
        axes = group.axes[group.weights.index(name)]
        scales = state.channel_scales.get(number)
        return InputRounding(state.precisions.activations, axes, channel_scale=scales)


def _some_rows(layers: Layers, rows: slice) -> Layers:
    if rows == slice(0, len(layers.w)):
        return layers
    outputs = layers.output_hessian
    return layers._replace(
        w=layers.w[rows],
        output_hessian=None if outputs is None else outputs[rows, rows],
        errors=tuple(half._replace(cross=half.cross[:, rows]) for half in layers.errors),
    )
