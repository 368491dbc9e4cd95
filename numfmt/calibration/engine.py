"""The engine: it runs a list of passes over a network, a block at a time, and resumes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import jax

from numfmt.calibration import recording
from numfmt.calibration.block_state import BlockState
from numfmt.calibration.gradients import Gradients
from numfmt.calibration.groups import GroupRounding
from numfmt.calibration.input_transforms import transform_inputs
from numfmt.calibration.kept_inputs import with_kept_inputs
from numfmt.calibration.network import Block, Network, Precisions, Stream, Tensors
from numfmt.calibration.protocol import Pass, needs_of
from numfmt.calibration.recording import Runnable, roundings_of
from numfmt.calibration.results import BlockResult, Store
from numfmt.calibration.stream_file import StreamFile
from numfmt.calibration.tuning import Tuned, Tuning
from numfmt.quant import Scheme
from numfmt.reporting import Advance, Stage

_ENDS = "ends"


class Calibration:
    """A network and the passes to run on it. What does not depend on the schemes is found once.

    Each finished step goes to `store`, and is read from there in place of doing it again.
    """

    def __init__(
        self, network: Network, passes: Sequence[Pass], store: Store, stage: Stage
    ) -> None:
        self.network, self.passes, self.store, self.stage = network, tuple(passes), store, stage
        self.needs = needs_of(passes)
        # The original's stream before each block and after the last, if the backward pass left it.
        self._originals: StreamFile | None = None

    def inputs(self) -> list[Stream]:
        """Gives the first block's input in each batch."""
        return self.network.inputs(self.needs.more_batches)

    @functools.cached_property
    def gradients(self) -> Gradients:
        """The results of the backward pass, which runs when they are first wanted."""
        needs, network = self.needs, self.network
        found = Gradients(self.store.under(needs.more_batches, needs.robust, needs.output_hessian))
        if not found.are_found:
            streams = self.inputs()
            advance = self.stage("Weighing tokens", len(network.blocks))
            originals = found.find(network, streams, needs.robust, needs.output_hessian, advance)
            self._originals = originals if needs.errors else None
        return found

    def prepare(self) -> Gradients | None:
        """Runs the stages that come before the blocks, so that their progress shows first."""
        if self.needs.gradients and self.network.has_gradients:
            return self.gradients
        self.inputs()
        return None

    def blocks(
        self,
        precisions: Precisions,
        store: Store,
        on_matrices: Advance = lambda _: None,
        finish: Callable[[list[Stream]], Tensors] | None = None,
    ) -> Iterator[BlockResult]:
        """Gives each block's result. It is calibrated on the outputs of the quantized ones before.

        Args:
          precisions: what to round to.
          store: for the results. It must be one for these precisions alone.
          on_matrices: called with the count of each few matrices that are rounded.
          finish: gets the last block's outputs, and gives the tensors that `ends` will return.

        Raises:
          ValueError: if a pass needs activations and there are none, or a value is not finite.
        """
        if self.needs.activations and precisions.activations is None:
            raise ValueError("smoothquant needs --activations")
        if store.has(_ENDS):
            yield from self.results(store)
            return
        self.prepare()
        count = len(self.network.blocks)
        streams = self.inputs()
        originals = [*streams] if self.needs.errors else []
        for index, block in enumerate(self.network.blocks):
            is_last = index == count - 1
            compares_inputs = any(g.makes_up_for == "inputs" and not g.routed for g in block.groups)
            compares_outputs = any(g.makes_up_for == "block" for g in block.groups)
            original_inputs = originals if compares_inputs else []
            if originals and (compares_outputs or not is_last):
                originals = self._original_outputs(index, block, originals)
            if not store.has(f"block{index}"):
                state = self._state(index, block, precisions, streams)
                with _naming_block(index, count):
                    transform_inputs(state)
                    GroupRounding(state, original_inputs, originals).run(on_matrices)
                store.put(f"block{index}", state.result.as_tensors())
                streams = [*state.inputs]
                del state
            # A run that goes on from here then sees the very same bytes as one that resumes.
            result = result_in(store, index)
            if not is_last or finish is not None:
                streams = self._outputs(block, result, precisions.activations, streams)
            if is_last:
                store.put(_ENDS, {} if finish is None else finish(streams))
            yield result

    def finished_blocks(self, store: Store) -> int:
        return sum(store.has(f"block{index}") for index in range(len(self.network.blocks)))

    def results(self, store: Store) -> Iterator[BlockResult]:
        """Gives what `blocks` has kept in `store`."""
        return (result_in(store, index) for index in range(len(self.network.blocks)))

    def tuned(self, precisions: Precisions, store: Store) -> Tuned | None:
        """Runs the pass that tunes the whole network, if there is one, once `blocks` has ended."""
        tuner = next((each for each in self.passes if each.needs.tuning), None)
        if tuner is None:
            return None
        student = self.network.student(
            [*self.results(store)], ends_in(store), precisions.activations
        )
        return tuner.tune(Tuning(student, store, self.stage))

    def _state(
        self, index: int, block: Block, precisions: Precisions, inputs: Sequence[Stream]
    ) -> BlockState:
        schemes = {number: each for (at, number), each in precisions.schemes.items() if at == index}
        gradients = self.prepare() if self.needs.gradients else None
        found = None if gradients is None else gradients.of_block(index)
        return BlockState(self.network, block, self.passes, schemes, precisions, inputs, found)

    def _outputs(
        self,
        block: Block,
        result: BlockResult,
        activations: Scheme | None,
        inputs: Sequence[Stream],
    ) -> list[Stream]:
        """Runs a block, with the tensors of `result`, on each batch."""
        roundings = roundings_of(block, result, activations)
        runnable = Runnable.of(block, block.dense(result.tensors), roundings)
        if activations is None:
            inputs = with_kept_inputs(self.network, block, runnable, inputs, len(block.groups))
        return self._run(runnable, inputs)

    def _original_outputs(self, index: int, block: Block, inputs: list[Stream]) -> list[Stream]:
        if self._originals is not None:
            return self._originals[index + 1]
        return self._run(Runnable.of(block), inputs)

    def _run(self, block: Runnable, inputs: Sequence[Stream]) -> list[Stream]:
        return jax.block_until_ready([*self.network.each_batch(recording.run, block, inputs)])


@contextlib.contextmanager
def _naming_block(index: int, count: int) -> Iterator[None]:
    """Adds a block's number to an error, since the names within each block are the same."""
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        raise ValueError(f"{error} of block {index}") from error


def result_in(store: Store, index: int) -> BlockResult:
    """Gives the result that `Calibration.blocks` has kept for one block."""
    return BlockResult.from_tensors(store.get(f"block{index}"))


def ends_in(store: Store) -> Tensors:
    """Gives what the `finish` of `Calibration.blocks` returned."""
    return store.get(_ENDS)
