"""Keeping a layer's inputs once they are final, so that later passes skip the work behind them."""

import functools
from collections.abc import Callable, Sequence

import jax

from numfmt.calibration import schedule
from numfmt.calibration.network import Block, Network, Stream
from numfmt.calibration.recording import Recorder, Runnable, WithInputs

_SMALL_BYTES = 2**26


def with_kept_inputs(
    network: Network, block: Block, runnable: Runnable, streams: Sequence[Stream], groups: int
) -> Sequence[Stream]:
    """Adds to each stream the inputs that are worth keeping, among a block's first `groups`.

    Nothing before those groups may change again. Each input comes from one program, whatever has
    been rounded since, so a run that resumes finds the same bytes.
    """
    for group in block.groups[:groups]:
        name = group.weights[0]
        if not group.keeps_inputs or name not in dict(runnable.quick.axes):
            continue
        given = [WithInputs.of(stream) for stream in streams]
        width = group.shape(block.tensors)[2]
        size = 4 * width * sum(each.stream.size // each.stream.shape[-1] for each in given)
        if name in given[0].inputs or size > max(_SMALL_BYTES, schedule.hessian_bytes(width)):
            continue
        found = network.each_batch(_inputs_of(name), runnable, given)
        streams = [
            each._replace(inputs={**each.inputs, name: jax.block_until_ready(x)})
            for each, x in zip(given, found, strict=True)
        ]
    return streams


@functools.cache
def _inputs_of(name: str) -> Callable[[Runnable, WithInputs], jax.Array]:
    @jax.jit
    def inputs_of(block: Runnable, stream: WithInputs) -> jax.Array:
        watched = {name: dict(block.quick.axes)[name]}
        _, recorded = Recorder(block, stream, watched, lambda _, form, *__: form.x).run()
        (use,) = recorded[name]
        return use.values

    return inputs_of
