"""Whether a job holds a model in memory, or reads one block at a time."""

import warnings

import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.llm import Decoder
from numfmt.llm.loading import read_decoder
from numfmt.llm.memory import device_memory, return_freed_memory
from numfmt.llm.stored import StoredModel

_MOST_OF_MEMORY = 0.5  # the rest is for JAX itself, and for the work
_LARGE_BYTES = 10**9


def load(
    model: StoredModel,
    *,
    samples: bool = False,
    decodes: bool = False,
    copies: float = 2,
    dtype: DTypeLike = jnp.float32,
    dense: bool = False,
) -> Decoder:
    """Load a model for a job, streamed if it is large.

    A job that reads each block once or twice loses nothing by streaming. One that writes tokens
    reads every block for each of them, so it streams only if it must.

    Args:
      model: the stored model.
      samples: whether the job writes windows of tokens, which a text could stand in for.
      decodes: whether it writes tokens for another reason.
      copies: how many times the stored size the job holds, if it does not stream.
      dtype: the type to compute in.
      dense: whether to decode quantized weights.
    """
    _ = model.config  # a model that cannot be run is refused before its weights are fetched
    size = model.checkpoint.nbytes
    is_too_large = copies * size > _MOST_OF_MEMORY * device_memory()
    streamed = is_too_large or (size > _LARGE_BYTES and not samples and not decodes)
    if is_too_large:
        return_freed_memory()
    if streamed and samples:
        warnings.warn(
            f"{model} does not fit in memory, so sampling is slow; --text avoids it", stacklevel=2
        )
    return read_decoder(model, dtype=dtype, dense=dense, streamed=streamed)
