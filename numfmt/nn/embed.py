"""An embedding that looks its rows up from packed bytes."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from numfmt.ops import matmul, prepare
from numfmt.ops.prepared import columns
from numfmt.quant import QArray


class QuantizedEmbed(nnx.Module):
    """A packed `nnx.Embed`, in float32. One prepared copy serves lookups and a tied head.

    Args:
      embedding: `[tokens, features]`, with blocks along the features.
    """

    def __init__(self, embedding: QArray) -> None:
        self.num_embeddings, self.features = embedding.shape
        self.embedding = nnx.Variable(prepare(embedding.T))

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        return _rows(self.embedding.get_value(), jnp.asarray(tokens))

    def attend(self, query: jax.Array) -> jax.Array:
        return matmul(query, self.embedding.get_value())


_rows = jax.jit(columns)
